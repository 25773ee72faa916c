"""What a GPU kernel's lowering can queue.

On the GPU every value is a dense buffer in its operator's order.
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import Block, Buffer
from recaffe.operators.backend.device import leaves
from recaffe.operators.backend.kernel import Engine, LoweringContext
from recaffe.operators.backend.loop import Window
from recaffe.operators.cuda.scalars import (
    MOST_ELEMENTS,
    UNROLL,
    Divisor,
    Pointer,
    device_function,
    narrow,
)
from recaffe.operators.cuda.templates import (
    MOST_THREADS,
    THREADS,
    Kernel,
    PerElement,
    PerGroup,
    Tiling,
)
from recaffe.operators.symbolic import greatest, least, power_of_two, select

CUDA = Engine("CUDA", MOST_ELEMENTS)

ENOUGH_THREADS = 1 << 18  # to fill the largest GPU
WARP = 32
# The values for each thread of a reduction, beside which combining the threads' totals costs little.
_PER_THREAD = 4 * UNROLL
# A thread's loads up to this many cost less than a second launch.
_SHORT = 8 * UNROLL


class Special(enum.Enum):
    # A pointer to an int32 that a kernel sets on data which it cannot use. The reference then takes over.
    FLAG = enum.auto()


FLAG = Special.FLAG


class Launch(NamedTuple):
    """Arguments are buffers, numbers, FLAG, functions that draw an integer, and tuples of those."""

    kernel: Kernel
    grid: int
    threads: int
    arguments: tuple[Any, ...]

    def blocks(self) -> Iterator[Block]:
        return (leaf.block for leaf in leaves(self.arguments) if isinstance(leaf, Buffer))

    @property
    def may_decline(self) -> bool:
        return any(leaf is FLAG for leaf in leaves(self.arguments))


class Product(NamedTuple):
    """c = a b for batches of matrices, each of which is contiguous along its rows or its columns."""

    a: Buffer
    b: Buffer
    c: Buffer
    accumulate: bool = False

    def blocks(self) -> Iterator[Block]:
        return (buffer.block for buffer in self[:3])

    @property
    def may_decline(self) -> bool:
        return False


class Loop(NamedTuple):
    """Marks where a loop starts, and where each of its turns ends. `until` is a count or a condition."""

    windows: tuple[Window, ...]
    until: Any

    def blocks(self) -> Iterator[Block]:
        return (leaf.block for leaf in leaves(self) if isinstance(leaf, Buffer))

    @property
    def may_decline(self) -> bool:
        return False


def sized(argument: Any, sizes: Callable[[Any], Any]) -> Any:
    """A launch, or any part of one, with a number for each symbol."""
    if isinstance(argument, Divisor):
        return Divisor.of(sizes(argument.size))
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), [sized(part, sizes) for part in argument])
    return argument.sized(sizes) if isinstance(argument, Buffer) else sizes(argument)


def per_element(ctx: LoweringContext, kernel: PerElement, count: int, *arguments: Any) -> None:
    if count:
        ctx.launches.append(Launch(kernel, -(-count // THREADS), THREADS, (count, arguments)))


class Groups(NamedTuple):
    """`inner` groups in a row are neighbours in memory. Where that is 1, a group's own values are."""

    number: int
    length: int
    inner: int = 1


def tiling(groups: Groups, one_part: bool = False) -> Tiling:
    """A warp reads neighbours, and a few long groups are still spread over the whole GPU."""
    number, length, inner = groups
    wanted = greatest(length // _PER_THREAD, WARP if inner == 1 else 1, ENOUGH_THREADS // number)
    lanes, side_by_side = power_of_two(least(wanted, -(-length // UNROLL))), least(inner, WARP)
    is_short = length <= _SHORT * MOST_THREADS // side_by_side
    most = MOST_THREADS if one_part else select(is_short, MOST_THREADS, THREADS)
    threads = least(greatest(power_of_two(lanes * side_by_side), THREADS), most)
    lanes = least(lanes, threads // side_by_side)
    slots, parts = threads // lanes, 1
    tiles = -(-number // slots)
    if not one_part and (length > _SHORT * lanes) & (tiles * threads < ENOUGH_THREADS // 2):
        parts = least(ENOUGH_THREADS // (tiles * threads), length // (2 * UNROLL * lanes))
    minor, half = Divisor.of(lanes if inner == 1 else slots), power_of_two(lanes) // 2
    return Tiling(number, length, threads, slots, lanes, parts, Divisor.of(tiles), inner == 1, minor, half)


def per_group(ctx: LoweringContext, kernel: PerGroup, groups: Groups, *arguments: Any) -> None:
    stages = [first := tiling(groups)]
    partials = Buffer.new((groups.number, first.parts, kernel.shared_floats))
    if first.parts > 1:
        stages.append(tiling(Groups(groups.number, first.parts), one_part=True))
    for merges, tiles in enumerate(stages):
        given = merges, tiles, partials, arguments
        ctx.launches.append(Launch(kernel, tiles.tiles.size * tiles.parts, tiles.threads, given))


class OptionalTensor(NamedTuple):
    """A tensor that may be absent. Then every index reads one stand-in, which is quicker than a branch."""

    values: Pointer
    step: int


def optional(ctx: LoweringContext, given: Buffer | None, stand_in: Any) -> OptionalTensor:
    return (
        OptionalTensor(given, 1)
        if given
        else OptionalTensor(ctx.compiler.table(np.full, 1, stand_in, stand_in.dtype), 0)
    )


@device_function
def read(tensor: OptionalTensor, index: int) -> Any:
    return tensor.values[narrow(index * tensor.step)]

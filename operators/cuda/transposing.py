"""A transposition whose reads and writes both coalesce."""

from collections.abc import Callable
from typing import Any

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.launch import Launch
from recaffe.operators.cuda.scalars import Pointer, divide, narrow, split
from recaffe.operators.cuda.templates import THREADS, Grid, Kernel
from recaffe.operators.cuda.tiles import BATCH, Tile, Tiles, held, load, shared_floats, tile_at, tiles_of

_CAPACITY = 2 * BATCH


def _swap(y: Pointer, tiles: Tiles, tile: Tile, thread: int, shared: Pointer) -> None:
    """One thread's share of writing a tile, column by column."""
    rows, columns, i = tiles.rows, tiles.columns, narrow(thread)
    while i < narrow(tile.outers * rows.size * columns.size):
        rest, row = divide(i, rows)
        outer, column = divide(rest, columns)
        if row < tile.rows and column < tile.columns:
            at = ((tile.outer + outer) * tiles.inner + tile.column + column) * tiles.length + tile.row + row
            y[narrow(at)] = held(shared, (outer * rows.size + row) * columns.size + column)
        i = narrow(i + THREADS)


class _Swap(Kernel):
    shared_floats = shared_floats(_CAPACITY)

    def build(self, grid: Grid) -> Callable[..., None]:
        (blocks, threads, barrier, _), write = grid, self.body

        def swap(block_count: int, given: tuple[Any, ...], shared: Pointer) -> None:
            tiles, x, y = given
            for block in blocks(block_count):
                stack, part = split(block, tiles.parts)
                tile = tile_at(tiles, stack, part)
                for thread in threads(THREADS):
                    load(x, tiles, tile, thread, shared, narrow(0))
                barrier()
                for thread in threads(THREADS):
                    write(y, tiles, tile, thread, shared)

        return swap


_swapping = _Swap(_swap)


def swap_last_axes(ctx: LoweringContext, x: Buffer) -> Buffer:
    """x is dense and has three axes, and so is the result."""
    tiles, y = tiles_of(x.shape, _CAPACITY), Buffer.new((x.shape[0], x.shape[2], x.shape[1]))
    ctx.launches.append(Launch(_swapping, tiles.stacks * tiles.parts, THREADS, (tiles, x, y)))
    return y

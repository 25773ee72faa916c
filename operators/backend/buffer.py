"""Memory as the compiler sees it: blocks that have no address yet, and strided views of them."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recaffe.operators.backend.device import Device, DeviceArray
from recaffe.operators.spec import FLOAT32, Array, DType, Shape, Spec
from recaffe.operators.symbolic import Symbol, greatest, is_symbolic, least

ALIGNMENT = 64  # a cache line, and the widest vector


def aligned_empty(shape: Shape, dtype: DType = FLOAT32) -> Array:
    """Like np.empty, but vector loads from it do not straddle cache lines."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % ALIGNMENT)


def address_of(array: Array) -> int:
    try:  # a fifth of the time, but only for an array that is contiguous, writable and not empty
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):
        return array.ctypes.data


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(eq=False)
class Block:
    """A run of bytes. Unless it comes with an `array`, the compiler decides where it lives."""

    nbytes: int
    dtype: DType = FLOAT32
    array: Array | DeviceArray | None = None
    gpu: Device | None = None
    table: Any = None  # a symbolic array, which is worked out when sizes are bound
    per_thread: bool = False  # scratch space, of which each thread has its own
    windows: tuple["Block", ...] = ()  # it has no memory, and a loop points it into one of these


@dataclass(frozen=True, slots=True)
class Buffer:
    """A view of a block, with the parts of ndarray's interface that move no data. Units are elements."""

    block: Block
    shape: Shape
    strides: Shape
    offset: int = 0
    dtype: DType = FLOAT32

    @classmethod
    def new(cls, shape: Shape, dtype: DType = FLOAT32, order: Sequence[int] | None = None) -> "Buffer":
        """A dense buffer. `order` lists its axes from the slowest-moving in memory to the fastest."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], size = size, size * shape[axis]
        return cls(Block(size * dtype.itemsize, dtype), shape, tuple(strides), 0, dtype)

    @classmethod
    def holding(cls, array: Array) -> "Buffer":
        buffer = cls.new(array.shape, array.dtype)
        if array.dtype == object and any(isinstance(item, Symbol) for item in array.flat):
            raise TypeError("NumPy made objects of symbols, and a kernel would take those for numbers")
        if is_symbolic(array):
            buffer.block.table = array
        else:
            buffer.block.array = np.asarray(array, order="C")
        return buffer

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def order(self) -> Shape:
        """Its axes from the slowest-moving in memory to the fastest."""
        return tuple(
            sorted(range(self.ndim), key=lambda axis: (bool(self.shape[axis] > 1), -self.strides[axis]))
        )

    @property
    def is_dense(self) -> bool:
        """Whether it is laid out like a C-contiguous array."""
        flat = self.reshape((self.size,))
        return flat is not None and flat.runs_along(0)

    @property
    def is_broadcast(self) -> bool:
        return any(not stride and size > 1 for size, stride in zip(self.shape, self.strides))

    def runs_along(self, axis: int) -> bool:
        """Whether neighbours along `axis` are neighbours in memory."""
        return bool(self.strides[axis] == 1 or self.shape[axis] <= 1)

    def sized(self, size_of: Callable[[Any], int]) -> "Buffer":
        """With a real size for each symbol."""
        shape, strides = tuple(map(size_of, self.shape)), tuple(map(size_of, self.strides))
        return Buffer(self.block, shape, strides, size_of(self.offset), self.dtype)

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Buffer":
        return Buffer(self.block, tuple(shape), tuple(strides), self.offset + shift, self.dtype)

    def transpose(self, axes: Sequence[int], /) -> "Buffer":
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def broadcast_to(self, shape: Shape) -> "Buffer":
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + strides)

    def __getitem__(self, index: Any) -> "Buffer":
        """Index with integers, slices and at most one ellipsis."""
        items = list(index) if isinstance(index, tuple) else [index]
        gap = items.index(...) if ... in items else len(items)
        items[gap : gap + 1] = [slice(None)] * (self.ndim - len(items) + (gap < len(items)))
        shape, strides, shift = [], [], 0
        for item, size, stride in zip(items, self.shape, self.strides):
            first, count, step = _chosen(item, size)
            if isinstance(item, slice):
                shape.append(count)
                strides.append(stride * step)
            shift += stride * first
        return self.view(shape, strides, shift)

    def reshape(self, shape: Sequence[int]) -> "Buffer | None":
        """The same elements in another shape, or None if that would take a copy."""
        if not self.size:
            return self.view(shape, [1] * len(shape))
        old = [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]
        strides, run, step, used = [], 1, 1, 1  # `used` of the `run` values that lie `step` apart
        for size in reversed(shape):
            if size != 1 and used == run:
                (run, step), used = old.pop(), 1
                while old and old[-1][1] == run * step:
                    run *= old.pop()[0]
            strides.append(step * used)
            used *= size
            if used > run:
                return None
        return self.view(shape, strides[::-1])

    def reshaped(self, *shape: int) -> "Buffer":
        """`reshape`, where it cannot fail: for a dense buffer, or when axes are only split."""
        buffer = self.reshape(shape)
        assert buffer is not None, f"{self} cannot be viewed as {shape}"
        return buffer

    def within(self, memory: Array, start: int = 0) -> Array:
        """This view as an array, given the contiguous memory in which its block starts at byte `start`."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        if self.dtype.hasobject:  # only ever viewed whole
            return memory.reshape(self.shape)
        item = self.dtype.itemsize
        return np.ndarray(
            self.shape, self.dtype, memory, start + self.offset * item, [s * item for s in self.strides]
        )


def _chosen(item: Any, size: int) -> tuple[int, int, int]:
    """The first position, the count and the step of an index. `range` would do, but pins symbols."""
    if not isinstance(item, slice):
        return item + size if item < 0 else item, 1, 1
    if (step := item.step or 1) < 0:
        start, stop = (
            default if end is None else greatest(end + size, -1) if end < 0 else least(end, size - 1)
            for end, default in ((item.start, size - 1), (item.stop, -1))
        )
        return start, greatest(-((start - stop) // step), 0), step
    start, stop = (
        default if end is None else greatest(end + size, 0) if end < 0 else least(end, size)
        for end, default in ((item.start, 0), (item.stop, size))
    )
    return start, size if item == slice(None) else greatest(-((start - stop) // step), 0), step


def merged(*buffers: Buffer) -> list[Buffer]:
    """Buffers of one shape, with axes in the first one's memory order and joined wherever all allow it."""
    views = [buffer.transpose(buffers[0].order) for buffer in buffers]
    shape: list[int] = []
    strides: list[list[int]] = []
    for size, *steps in zip(views[0].shape, *(view.strides for view in views)):
        if shape and strides[-1] == [step * size for step in steps]:
            shape[-1], strides[-1] = shape[-1] * size, steps
        elif size > 1:
            shape.append(size)
            strides.append(steps)
    return [view.view(shape or [1], [steps[k] for steps in strides] or [1]) for k, view in enumerate(views)]

"""Launches that are bound to memory and packed once, and then submitted run after run."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Block, Buffer
from recaffe.operators.backend.device import Address, Command, Device, DeviceArray, Matrices, map_leaves
from recaffe.operators.cuda.launch import FLAG, Launch, Product
from recaffe.operators.spec import INT32

# Gives a block's array if that is the same in every run, and otherwise its slot.
Locate = Callable[[Block], DeviceArray | int]


def _address(buffer: Buffer, locate: Locate) -> Address:
    return Address(locate(buffer.block), buffer.offset, buffer.dtype)


class Queue:
    """A run fills in only the addresses of its inputs and results, and the seeds of random kernels."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._commands: list[Command] = []
        self._flag: tuple[DeviceArray, Any] | None = None

    def extend(self, launches: Iterable[Launch | Product], locate: Locate) -> None:
        for launch in launches:
            if isinstance(launch, Product):
                self._commands.append(self._product(launch, locate))
            else:
                arguments = map_leaves(partial(self._bound, locate), launch.arguments)
                self._commands.append(self._device.pack_launch(*launch[:3], arguments))

    def run(self, arrays: Sequence[Any]) -> bool:
        """`arrays` are by slot. False if a kernel declined its data, which is the only thing waited for."""
        if self._flag is None:
            self._device.submit(self._commands, arrays)
            return True
        raised = self._flag[1]
        raised[0] = 0
        self._device.submit(self._commands, arrays)
        self._device.synchronize()
        return not raised[0]

    def _bound(self, locate: Locate, leaf: Any) -> Any:
        if isinstance(leaf, Buffer):
            return _address(leaf, locate)
        if leaf is FLAG:
            self._flag = self._flag or self._device.new_flag()
            return Address(self._flag[0], 0, INT32)
        if isinstance(leaf, int | np.integer):
            return np.int32(leaf) if -(2**31) <= leaf < 2**31 else np.int64(leaf)
        return leaf if callable(leaf) else np.float32(leaf)

    def _product(self, product: Product, locate: Locate) -> Command:
        def seen(x: Buffer) -> Matrices:
            """cuBLAS sees a row-major matrix as its transpose, so it is asked for c' = b' a'."""
            by_rows = x.runs_along(2)
            leading = max(x.strides[1], x.shape[2]) if by_rows else max(x.strides[2], x.shape[1])
            return Matrices(_address(x, locate), not by_rows, leading, x.strides[0])

        a, b, c, accumulate = product
        (batch, rows, columns), depth = c.shape, a.shape[2]
        return self._device.pack_product((batch, columns, rows, depth), seen(b), seen(a), seen(c), accumulate)

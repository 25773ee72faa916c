"""Launches that are bound to memory and packed once, and then submitted run after run."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Block, Buffer
from recaffe.operators.backend.device import (
    Address,
    Command,
    Device,
    DeviceArray,
    Matrices,
    leaves,
    map_leaves,
)
from recaffe.operators.cuda.launch import FLAG, Launch, Product
from recaffe.operators.spec import INT32

# Replaying a graph costs the host about as much as this many launches.
_LEAST_IN_GRAPH = 3

# Gives a block's array if that is the same in every run, and otherwise its slot.
Locate = Callable[[Block], DeviceArray | int]


def _address(buffer: Buffer, locate: Locate) -> Address:
    return Address(locate(buffer.block), buffer.offset, buffer.dtype)


class Queue:
    """Launches whose addresses never change are captured as graphs, once a second run shows that it pays."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._commands: list[Command] = []
        self._is_fixed: list[bool] = []
        self._flag: tuple[DeviceArray, Any] | None = None
        self._runs = 0

    def extend(self, launches: Iterable[Launch | Product], locate: Locate) -> None:
        for launch in launches:
            varies = any(isinstance(locate(block), int) for block in launch.blocks())
            if isinstance(launch, Product):
                self._commands.append(self._product(launch, locate))
            else:
                varies |= any(map(callable, leaves(launch.arguments)))
                arguments = map_leaves(partial(self._bound, locate), launch.arguments)
                self._commands.append(self._device.pack_launch(*launch[:3], arguments))
            self._is_fixed.append(not varies)

    def run(self, arrays: Sequence[Any]) -> bool:
        """`arrays` are by slot. False if a kernel declined its data, which is the only thing waited for."""
        if self._runs == 1:
            self._capture()
        self._runs += 1
        if self._flag is None:
            self._device.submit(self._commands, arrays)
            return True
        raised = self._flag[1]
        raised[0] = 0
        self._device.submit(self._commands, arrays)
        self._device.synchronize()
        return not raised[0]

    def _capture(self) -> None:
        commands: list[Command] = []
        for is_fixed, pairs in itertools.groupby(zip(self._is_fixed, self._commands), lambda pair: pair[0]):
            run = [command for _, command in pairs]
            commands += [self._device.capture(run)] if is_fixed and len(run) >= _LEAST_IN_GRAPH else run
        self._commands, self._runs = commands, 2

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

"""Launches that are bound to memory and packed once, and then submitted run after run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.device import Address, Command, Device, DeviceArray, Matrices, map_leaves
from recaffe.operators.cuda.launch import FLAG, Launch, Product
from recaffe.operators.spec import INT32

Locate = Callable[[Buffer], Address]


class Queue:
    """A flat list of launches with nothing for the host to do between them, which is what a CUDA graph takes.

    A run fills in only the addresses of its inputs and results, and the seeds of random kernels.
    """

    def __init__(self, device: Device, flag: DeviceArray) -> None:
        self._device, self._flag = device, Address(flag, 0, INT32)
        self._commands: list[Command] = []

    def add(self, launch: Launch | Product, locate: Locate) -> None:
        """For a launch with real sizes."""
        if isinstance(launch, Product):
            self._commands.append(self._product(launch, locate))
        else:
            with np.errstate(over="ignore"):  # a bound that is too large for float32 is infinite
                arguments = map_leaves(partial(self._bound, locate), launch.arguments)
            self._commands.append(self._device.pack_launch(*launch[:3], arguments))

    def submit(self, arrays: Sequence[Any]) -> None:
        """`arrays` are by slot."""
        self._device.submit(self._commands, arrays)

    def _bound(self, locate: Locate, leaf: Any) -> Any:
        if isinstance(leaf, Buffer):
            return locate(leaf)
        if leaf is FLAG:
            return self._flag
        if isinstance(leaf, int | np.integer):
            return np.int32(leaf) if -(2**31) <= leaf < 2**31 else np.int64(leaf)
        return leaf if callable(leaf) else np.float32(leaf)

    def _product(self, product: Product, locate: Locate) -> Command:
        def seen(x: Buffer) -> Matrices:
            """cuBLAS sees a row-major matrix as its transpose, so it is asked for c' = b' a'."""
            by_rows = x.runs_along(2)
            leading = max(x.strides[1], x.shape[2]) if by_rows else max(x.strides[2], x.shape[1])
            return Matrices(locate(x), not by_rows, leading, x.strides[0])

        a, b, c, accumulate = product
        (batch, rows, columns), depth = c.shape, a.shape[2]
        return self._device.pack_product((batch, columns, rows, depth), seen(b), seen(a), seen(c), accumulate)

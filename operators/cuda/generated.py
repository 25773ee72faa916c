"""Kernels whose bodies are generated: an element-wise pass, and a reduction of each group."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from recaffe.operators.cuda.scalars import Pointer, device_function, narrow
from recaffe.operators.cuda.source import ON_ARRAYS, ON_SCALARS, compiled
from recaffe.operators.cuda.templates import THREADS, Grid, Kernel, PerGroup, batched


def digest(*key: object) -> str:
    """What tells a generated kernel from all others, in its name and so in the cache."""
    return hashlib.sha256(repr(key).encode()).hexdigest()[:16]


class Elementwise(Kernel):
    """`store(i, values(i))` for each i. A thread takes `unroll` of them, and loads all before it stores."""

    def __init__(self, text: str, unroll: int) -> None:
        self.text, self.unroll, self._functions = text, unroll, compiled(text, ON_SCALARS)
        super().__init__(self._functions["values"], digest(text, unroll))

    def build(self, grid: Grid) -> Callable[..., None]:
        (blocks, threads, *_), unroll = grid, self.unroll
        values, store = batched(self.body, unroll), device_function(self._functions["store"])

        def elementwise(block_count: int, given: tuple[int, tuple[Any, ...]], shared: Pointer) -> None:
            count, arguments = given
            for block in blocks(block_count):
                for thread in threads(THREADS):
                    first, last = narrow(block * THREADS * unroll + thread), narrow(count - 1)
                    if first < count:
                        found = values((first, THREADS, last, (), arguments))
                        for j in range(unroll):
                            if narrow(first + j * THREADS) <= last:
                                store(narrow(first + j * THREADS), found[j], *arguments)

        return elementwise

    def on_arrays(self, block_count: int, given: tuple[Any, ...]) -> None:
        (count, arguments), functions = given, compiled(self.text, ON_ARRAYS)
        i = np.arange(min(count, block_count * THREADS * self.unroll), dtype=np.int32)
        functions["store"](i, functions["values"](i, *arguments), *arguments)


class Reducing(PerGroup):
    """`finish(group, totals)`, for the sums or the maxima of `terms(group, k)`."""

    def __init__(self, text: str, width: int, maximum: bool) -> None:
        self.text, self._maximum, functions = text, maximum, compiled(text, ON_SCALARS)
        terms, finish = functions["terms"], functions["finish"]
        super().__init__(terms, digest(text, maximum), finish=finish, width=width, maximum=maximum)

    def on_arrays(self, block_count: int, given: tuple[Any, ...]) -> None:
        (merges, tiling, partials, arguments), width = given, self.shared_floats
        functions, shape = compiled(self.text, ON_ARRAYS), (tiling.groups, tiling.length)
        group, k = (np.arange(count, dtype=np.int32) for count in shape)
        if merges:
            terms = [partials[(group[:, None] * tiling.length + k) * width + s] for s in range(width)]
        else:
            terms = [np.broadcast_to(x, shape) for x in functions["terms"](group[:, None], k, *arguments)]
        for part, columns in enumerate(np.array_split(k, tiling.parts)):
            totals = [self._total(x[:, columns]) for x in terms]
            if tiling.parts == 1:
                functions["finish"](group, totals, *arguments)
            for s, total in enumerate(totals if tiling.parts > 1 else ()):
                partials[(group * tiling.parts + part) * width + s] = total

    def _total(self, rows: Any) -> Any:
        return rows.max(1) if self._maximum else rows.sum(1, np.float64).astype(np.float32)


elementwise_kernel, reducing_kernel = functools.cache(Elementwise), functools.cache(Reducing)

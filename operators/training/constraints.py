"""What is done to a parameter between its steps: shrinking it, bounding it, and counting its rows' uses."""

import math

import numpy as np

from recaffe.operators.arrays import along_rows, flattened, soft_threshold
from recaffe.operators.base import Operator
from recaffe.operators.checks import require_one_value, require_per_row, require_positive, row_count
from recaffe.operators.registry import operator
from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.operators.spec import Array, Spec, require, wide
from recaffe.operators.training.schedules import iteration
from recaffe.operators.training.sparse_updates import rounds

_PORTS = "param indices:int grad:any? -> new_param"
_NEVER = 2**63 - 1


class RowConstraint(RowUpdate):
    """A function of each row at `indices`, applied as often as the row is named. `grad` is not read."""

    tables, looks_up = (0,), True

    def constrain(self, rows: Array) -> Array:
        raise NotImplementedError

    def infer(self, param: Spec, indices: Spec, grad: Spec | None = None) -> Spec:
        row_count("param", param)
        return param.like()

    def update(self, param: Array, indices: Array, grad: Array | None = None) -> None:
        for rows, _ in rounds(param, indices):
            param[rows] = self.constrain(wide(param[rows]))


@operator(_PORTS, aliases=["Float16SparseNormalize"])
class SparseNormalize(RowConstraint):
    """Scale the rows at `indices` to the length `norm`; with `use_max_norm`, only those that are longer."""

    use_max_norm: bool = True
    norm: float = 1.0

    def __post_init__(self) -> None:
        require(self.norm >= 0, f"norm cannot be negative, got {self.norm}")

    def constrain(self, rows: Array) -> Array:
        lengths = along_rows(np.linalg.norm(flattened(rows, 1), axis=1), rows)
        scaled = rows * (self.norm / (lengths + 1e-12))
        return np.where(lengths <= self.norm, rows, scaled) if self.use_max_norm else scaled


@operator(_PORTS)
class SparseLpRegularizer(RowConstraint):
    """Shrink the rows at `indices`: by the amount `reg_lambda` if `p` is 1, and by that share if it is 2."""

    p: float = 2.0
    reg_lambda: float = 1e-5

    def __post_init__(self) -> None:
        require(self.p in (1, 2), f"p must be 1 or 2, got {self.p}")
        require(0 < self.reg_lambda < 1, f"reg_lambda must lie between 0 and 1, got {self.reg_lambda}")

    def constrain(self, rows: Array) -> Array:
        return soft_threshold(rows, self.reg_lambda) if self.p == 1 else rows * (1 - self.reg_lambda)


@operator("param indices:int? grad:any? -> new_param")
class EnsureClipped(RowConstraint):
    """Clip a parameter to lie from `min` to `max`: the rows at `indices` if those are given, or else all."""

    min: float = -math.inf
    max: float = math.inf

    def infer(self, param: Spec, indices: Spec | None = None, grad: Spec | None = None) -> Spec:
        return super().infer(param, indices) if indices else param.like()

    def update(self, param: Array, indices: Array | None = None, grad: Array | None = None) -> None:
        if indices is None:
            param[...] = self.constrain(param)
        else:
            super().update(param, indices)

    def constrain(self, rows: Array) -> Array:
        return np.clip(rows, self.min, self.max)


@operator("x count:int -> y")
class WeightScale(Operator):
    """x * scale at every `stepsize`-th iteration before `upper_bound_iter`, and x at the others."""

    stepsize: int = _NEVER
    upper_bound_iter: int = _NEVER
    scale: float = 1.0

    def infer(self, x: Spec, count: Spec) -> Spec:
        require_positive("stepsize", self.stepsize)
        require_one_value(count=count)
        return x.like()

    def reference(self, x: Array, count: Array) -> Array:
        t = iteration(count) + 1
        return x * self.scale if t % self.stepsize == 0 and t < self.upper_bound_iter else x


@operator("last_seen:int uses:float indices:int count:int -> new_last_seen new_uses")
class RowWiseCounter(RowUpdate):
    """Count the uses of each row, of which half are forgotten in every `counter_halflife` iterations.

    Without a half-life, nothing is counted.
    """

    tables = (0, 1)
    counter_halflife: int = -1

    def infer(self, last_seen: Spec, uses: Spec, indices: Spec, count: Spec) -> tuple[Spec, Spec]:
        require_per_row(row_count("last_seen", last_seen), last_seen=last_seen, uses=uses)
        require_per_row(row_count("uses", uses), uses=uses)
        require_one_value(count=count)
        return last_seen.like(), uses.like()

    def update(self, last_seen: Array, uses: Array, indices: Array, count: Array) -> None:
        now, last_seen, uses = np.int64(iteration(count)), last_seen.reshape(-1), uses.reshape(-1)
        for rows, _ in rounds(uses, indices) if self.counter_halflife > 0 else ():
            idle = np.maximum(now - last_seen[rows].astype(float), 0)
            uses[rows] = 1 + uses[rows] * 0.5 ** (idle / self.counter_halflife)
            last_seen[rows] = np.maximum(last_seen[rows], now)

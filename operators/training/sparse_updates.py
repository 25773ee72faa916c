"""The steps that optimizers take on the rows of a table that a sparse gradient names."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from recaffe.operators.arrays import along_rows
from recaffe.operators.checks import require_one_value
from recaffe.operators.registry import operator
from recaffe.operators.signature import by_name
from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.operators.spec import Array, Spec, require, require_in_range, require_shape
from recaffe.operators.training.schedules import iteration
from recaffe.operators.training.updates import WithAdamMoments, WithMomentum, adagrad_moment

# Below this many effective samples, RAdam does not trust the second moment.
_LEAST_SAMPLES = 5


class SparseUpdate(RowUpdate):
    """`grad` has a row for each of `indices`. A row that is named twice takes two steps, in order."""

    # The inputs that have one value for each row of the parameter, not one for each element.
    per_row: ClassVar[tuple[str, ...]] = ()
    # Those that have one value in all.
    single: ClassVar[tuple[str, ...]] = ("lr", "count")

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        given = by_name(self.signature.inputs, inputs)
        param, indices = given["param"], given.pop("indices")
        require(param.ndim >= 1, "param should have rows, but is a scalar")
        require_shape("grad", given.pop("grad"), indices.shape + param.shape[1:])
        for name, spec in given.items():
            if name in self.single:
                require_one_value(**{name: spec})
            else:
                require_shape(name, spec, param.shape[:1] if name in self.per_row else param.shape)
        return tuple(inputs[index].like() for index in self.tables)

    def squares(self, grad: Array, table: str) -> Array:
        """The squared gradient, with each row's mean for a table that has one value for a row."""
        if table not in self.per_row:
            return np.asarray(grad * grad)
        return np.asarray(np.square(grad).reshape(len(grad), -1).mean(1))


def rounds(param: Array, indices: Array) -> Iterator[tuple[Array, Any]]:
    """Rows of the parameter, and their places in the gradient, in groups that name no row twice."""
    require_in_range("indices", indices, len(param))
    if indices.size and param.size:
        rows = indices.ravel()
        order = np.argsort(rows, kind="stable")
        earlier = np.arange(rows.size) - np.searchsorted(rows[order], rows[order])
        by_round = order[np.argsort(earlier, kind="stable")]
        for places in np.split(by_round, np.cumsum(np.bincount(earlier))[:-1]):
            yield rows[places], np.unravel_index(places, indices.shape) if indices.ndim else (None,)


@operator("grad moment lr:float param indices:int -> step new_moment new_param")
class SparseMomentumSGDUpdate(WithMomentum, SparseUpdate):
    """MomentumSGDUpdate for the rows that `indices` names."""

    tables = (0, 1, 3)

    def update(self, grad: Array, moment: Array, lr: Array, param: Array, indices: Array) -> None:
        for rows, places in rounds(param, indices):
            grad[places], moment[rows] = self.descend(grad[places], moment[rows], lr)
            param[rows] -= grad[places]


@operator("param moment:number indices:int grad lr:float -> new_param new_moment")
class SparseAdagrad(SparseUpdate):
    """Adagrad for the rows that `indices` names. The moment is converted to the parameter's type."""

    tables = (0, 1)
    epsilon: float = 1e-5
    weight_decay: float = 0.0
    counter_halflife: int = -1

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        param, moment = super().infer(*inputs)
        return param, adagrad_moment(param, moment)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        param, moment, *others = inputs
        return super().reference(param, moment.astype(param.dtype, copy=False), *others)

    def update(
        self, param: Array, moment: Array, indices: Array, grad: Array, lr: Array, uses: Array | None = None
    ) -> None:
        for rows, places in rounds(param, indices):
            old = param[rows]
            pull = self.weight_decay * old
            if uses is not None and self.counter_halflife > 0:
                pull *= along_rows(np.where(uses[rows] > 0, self.counter_halflife / uses[rows], 1), old)
            slope = grad[places] + pull
            moment[rows] += self.squares(slope, "moment")
            param[rows] = old + lr.reshape(()) * slope / along_rows(np.sqrt(moment[rows]) + self.epsilon, old)


@operator("param moment:number indices:int grad lr:float uses:float? -> new_param new_moment")
class RowWiseSparseAdagrad(SparseAdagrad):
    """SparseAdagrad with one moment for each row. A row's weight decay is scaled by halflife / uses."""

    per_row = ("moment", "uses")


_ADAM_PORTS = (
    "param first second indices:int grad lr:float count:int -> new_param new_first new_second direction?"
)


@operator(_ADAM_PORTS)
class SparseAdam(WithAdamMoments, SparseUpdate):
    """Adam for the rows that `indices` names. `enableRAdam` makes it Rectified Adam."""

    tables = (0, 1, 2, 4)
    enableRAdam: bool = False

    def update(
        self, param: Array, first: Array, second: Array, indices: Array, grad: Array, lr: Array, count: Array
    ) -> None:
        t = iteration(count) + 1
        for rows, places in rounds(param, indices):
            slope = grad[places]
            mean, square = self.moments(first[rows], second[rows], slope, self.squares(slope, "second"))
            first[rows], second[rows] = mean, square
            grad[places] = self.direction(mean, along_rows(square, mean), t)
            param[rows] += lr.reshape(()) * grad[places]

    def direction(self, first: Array, second: Array, t: int) -> Array:
        if not self.enableRAdam:
            return super().direction(first, second, t)
        left = np.power(self.beta2, t)
        most = np.divide(2, 1 - self.beta2) - 1
        samples = most - 2 * t * left / (1 - left)
        if samples < _LEAST_SAMPLES:
            return np.asarray(first / (1 - np.power(self.beta1, t)))
        trust = np.sqrt((samples - 4) * (samples - 2) * most / ((most - 4) * (most - 2) * samples))
        return np.asarray(trust * super().direction(first, second, t))


@operator(_ADAM_PORTS)
class RowWiseSparseAdam(SparseAdam):
    """SparseAdam with one second moment for each row."""

    per_row = ("second",)


@operator(
    "param first second last_seen:int indices:int grad lr:float count:int"
    " -> new_param new_first new_second new_last_seen"
)
class SmartDecaySparseAdam(WithAdamMoments, SparseUpdate):
    """Adam without its start-up correction, where a row first makes up for the steps that it sat out."""

    tables, per_row = (0, 1, 2, 3), ("last_seen",)

    def update(
        self, param: Array, first: Array, second: Array, last_seen: Array,
        indices: Array, grad: Array, lr: Array, count: Array,
    ) -> None:  # fmt: skip
        t = iteration(count) + 1
        for rows, places in rounds(param, indices):
            slope, old = grad[places], first[rows]
            steps = along_rows(t - last_seen[rows].astype(np.float64), slope)
            coasted = old * self.beta1 * (1 - self.beta1 ** np.maximum(steps - 1, 0)) / (1 - self.beta1)
            first[rows] = self.beta1**steps * old + (1 - self.beta1) * slope
            second[rows] = self.beta2**steps * second[rows] + (1 - self.beta2) * slope * slope
            param[rows] += lr.reshape(()) * (coasted + first[rows]) / (np.sqrt(second[rows]) + self.epsilon)
            last_seen[rows] = t

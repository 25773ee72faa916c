"""Between ragged batches and dense ones, in which every sequence is padded to one length."""

from collections.abc import Sequence

import numpy as np

from recaffe.operators.arrays import along_rows
from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import require_per_row, row_count, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.sequence.padding import blank
from recaffe.operators.spec import BOOL, Array, Spec, require, require_in_range
from recaffe.operators.tensor.lengths import checked_total, ids_of, positions_of


def _longest(lengths: Spec, rows: int | None = None) -> int:
    vector_size("lengths", lengths)
    checked_total(lengths.array(), rows)
    return int(lengths.array().max(initial=0))


def _present(lengths: Array, steps: int) -> Array:
    """For each sequence and step, whether that is one of its own."""
    return np.asarray(np.arange(steps) < lengths.reshape(-1, 1))


def _packed(lengths: Array, x: Array, steps: int) -> Array:
    y = blank((lengths.size, steps, *x.shape[1:]), x)
    y[_present(lengths, steps)] = x
    return y


def _unpacked_spec(lengths: Spec, x: Spec, axis: int, cut: bool = False) -> Spec:
    """`axis` is that of the steps. With `cut`, a sequence may be longer than those."""
    require(x.ndim >= 2, f"x needs axes for sequences and steps, got shape {x.shape}")
    require_per_row(x.shape[1 - axis], lengths=lengths)
    _longest(lengths)
    if not cut:
        require_in_range("lengths", lengths.array(), int(x.shape[axis]) + 1)
    return x.like((int(np.minimum(lengths.array(), int(x.shape[axis])).sum()), *x.shape[2:]))


@operator("lengths:int x -> y present?", gradient="lengths:int x dy -> dx")
class PackSegments(Operator):
    """The sequences as (sequences, steps, ...), padded with zeros or, for floats with `pad_minf`, -inf.

    There are as many steps as the longest has, or `max_length`, which cuts longer ones short.
    """

    types = "any"

    max_length: int = -1
    pad_minf: bool = False
    return_presence_mask: bool = False

    def infer(self, lengths: Spec, x: Spec) -> tuple[Spec, Spec]:
        rows = row_count("x", x)
        steps = self.max_length if self.max_length >= 0 else _longest(lengths, int(rows))
        shape = (vector_size("lengths", lengths), steps)
        return x.like((*shape, *x.shape[1:])), Spec(shape, BOOL)

    def reference(self, lengths: Array, x: Array) -> tuple[Array, Array]:
        checked_total(lengths, len(x))
        steps = self.max_length if self.max_length >= 0 else int(lengths.max(initial=0))
        y, present = _packed(lengths, x[positions_of(lengths) < steps], steps), _present(lengths, steps)
        if self.pad_minf and x.dtype.kind == "f":
            y[~present] = -np.inf
        return y, present

    def backward(self, lengths: Array, x: Array, dy: Array) -> tuple[None, Array]:
        checked_total(lengths, len(x))
        dx = np.zeros_like(x)
        dx[positions_of(lengths) < dy.shape[1]] = dy[_present(lengths, dy.shape[1])]
        return None, dx


@operator("lengths:int x -> y", gradient="lengths:int x dy -> dx")
class UnpackSegments(Operator):
    """Undo PackSegments."""

    types = "any"

    max_length: int = -1
    pad_minf: bool = False  # the gradient of a PackSegments may carry these
    return_presence_mask: bool = False

    def infer(self, lengths: Spec, x: Spec) -> Spec:
        fits = self.max_length < 0 or x.shape[1:2] == (self.max_length,)
        require(fits, f"x should have max_length {self.max_length} steps, got shape {x.shape}")
        return _unpacked_spec(lengths, x, 1, cut=self.max_length >= 0)

    def reference(self, lengths: Array, x: Array) -> Array:
        return np.asarray(x[_present(lengths, x.shape[1])])

    def backward(self, lengths: Array, x: Array, dy: Array) -> tuple[None, Array]:
        return None, _packed(lengths, dy, x.shape[1])


@operator("x lengths:int -> y")
class PackRNNSequence(Operator):
    """The sequences as (steps, sequences, ...), padded with zeros."""

    types = "any"

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        return x.like((_longest(lengths, int(row_count("x", x))), lengths.size, *x.shape[1:]))

    def reference(self, x: Array, lengths: Array) -> Array:
        return _packed(lengths, x, int(lengths.max(initial=0))).swapaxes(0, 1)

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(UnpackRNNSequence(), g.dy, g.inputs[1])]


@operator("x lengths:int -> y", gradient="x lengths:int dy -> dx")
class UnpackRNNSequence(Operator):
    """Undo PackRNNSequence."""

    types = "any"

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        return _unpacked_spec(lengths, x, 0)

    def reference(self, x: Array, lengths: Array) -> Array:
        return np.asarray(x[positions_of(lengths), ids_of(lengths)])

    def backward(self, x: Array, lengths: Array, dy: Array) -> Array:
        return _packed(lengths, dy, len(x)).swapaxes(0, 1)


class WithinLengths(Operator):
    """It works on (steps, sequences, ...), and is its own gradient."""

    types, keeps_type = "any", True

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        require(x.ndim >= 2, f"x should be (steps, sequences, ...), got shape {x.shape}")
        require_per_row(x.shape[1], lengths=lengths)
        return x.like()

    def present(self, x: Array, lengths: Array) -> Array:
        require_in_range("lengths", lengths.ravel(), len(x) + 1)
        return _present(lengths, len(x)).T

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(self, g.dy, g.inputs[1])]


@operator("x lengths:int -> y")
class ReversePackedSegs(WithinLengths):
    """Reverse each sequence of (steps, sequences, ...). Its padding stays where it is."""

    def reference(self, x: Array, lengths: Array) -> Array:
        steps = np.arange(len(x))[:, None]
        sources = np.where(self.present(x, lengths), lengths.ravel() - 1 - steps, steps)
        return np.asarray(x[sources, np.arange(lengths.size)])


@operator("x lengths:int -> y")
class VariableLengthSequencePadding(WithinLengths):
    """Zero what lies past the end of each sequence of (steps, sequences, ...)."""

    types = "number"

    def reference(self, x: Array, lengths: Array) -> Array:
        return np.where(along_rows(self.present(x, lengths), x), x, 0)

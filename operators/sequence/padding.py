"""Rows of padding around the sequences of a ragged batch. Without `lengths`, all rows are one sequence."""

from collections.abc import Sequence

import numpy as np

from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import require_size, row_count, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, Array, Spec, require, wide
from recaffe.operators.tensor.lengths import checked_total, positions_of
from recaffe.operators.tensor.shapes import Parted, ResizeLike
from recaffe.proto import OperatorError


class Padded(Operator):
    types = "any"

    padding_width: int = 1
    end_padding_width: int = -1

    def __post_init__(self) -> None:
        require(self.padding_width >= 0, f"padding_width must not be negative, got {self.padding_width}")

    @property
    def widths(self) -> tuple[int, int]:
        return (
            self.padding_width,
            self.padding_width if self.end_padding_width < 0 else self.end_padding_width,
        )

    def resized(self, x: Spec, lengths: Spec | None, sign: int) -> tuple[Spec, Spec]:
        """x and its lengths, with the padding added or taken away."""
        count = vector_size("lengths", lengths) if lengths else 1
        rows = row_count("x", x) + sign * count * sum(self.widths)
        require(rows >= 0, f"x has {x.shape[0]} rows, fewer than the padding of {count} sequences")
        return x.like((rows, *x.shape[1:])), Spec((count,), lengths.dtype if lengths else INT32)

    def ends(self, lengths: Array) -> tuple[Array, Array]:
        """Which rows are padding at a start, and which at an end, for lengths that include both."""
        for at in np.flatnonzero(lengths < sum(self.widths))[:1]:
            raise OperatorError(
                f"lengths[{at}] is {lengths[at]}, less than its padding of {sum(self.widths)}"
            )
        positions = positions_of(lengths)
        return positions < self.widths[0], positions >= np.repeat(lengths, lengths) - self.widths[1]


def _lengths(x: Array, lengths: Array | None) -> Array:
    lengths = np.array([len(x)]) if lengths is None else lengths
    checked_total(lengths, len(x))
    return lengths


@operator("x lengths:int? start? end? -> y new_lengths?")
class AddPadding(Padded):
    """Put `padding_width` rows of `start` before each sequence, and `end_padding_width` of `end` after it.

    The end is by default like the start, which is zeros.
    """

    def infer(self, x: Spec, lengths: Spec | None = None, *pads: Spec) -> tuple[Spec, Spec]:
        require_size(x.without([0]).size, **dict(zip(("start", "end"), pads)))
        return self.resized(x, lengths, 1)

    def reference(self, x: Array, lengths: Array | None = None, *pads: Array) -> tuple[Array, Array]:
        lengths = _lengths(x, lengths) + sum(self.widths)
        before, after = self.ends(lengths)
        y = blank((len(before), *x.shape[1:]), x)
        y[~(before | after)] = x
        if pads:
            y[before], y[after] = pads[0].reshape(x.shape[1:]), pads[-1].reshape(x.shape[1:])
        return y, lengths

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        outputs = g.outputs if len(g.outputs) == 2 else g.emitter.emit(self, *g.inputs, outputs=2)
        pads, grads = g.inputs[2:], [g(RemovePadding(**self.arguments()), g.dy, outputs[1]), None]
        if pads:
            gather = GatherPadding(**self.arguments(), parts=len(pads))
            sums = g.emitter.emit(gather, g.dy, outputs[1], outputs=len(pads))
            grads += [g(ResizeLike(), total, pad) for total, pad in zip(sums, pads)]
        return grads[: len(g.inputs)]


def blank(shape: Sequence[int], like: Array) -> Array:
    """Zeros, or empty strings."""
    return np.full(shape, b"" if like.dtype.hasobject else 0, like.dtype)


@operator("x lengths:int? -> y new_lengths?")
class RemovePadding(Padded):
    """Undo AddPadding."""

    def infer(self, x: Spec, lengths: Spec | None = None) -> tuple[Spec, Spec]:
        return self.resized(x, lengths, -1)

    def reference(self, x: Array, lengths: Array | None = None) -> tuple[Array, Array]:
        before, after = self.ends(lengths := _lengths(x, lengths))
        return x[~(before | after)], lengths - sum(self.widths)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        outputs = g.outputs if len(g.outputs) == 2 else g.emitter.emit(self, *g.inputs, outputs=2)
        return [g(AddPadding(**self.arguments()), g.dy, outputs[1])]


@operator("x lengths:int? -> start end?")
class GatherPadding(Padded, Parted):
    """The sums of the padding rows at the starts and at the ends. With one output, the sum of both."""

    types = "number"

    def infer(self, x: Spec, lengths: Spec | None = None) -> tuple[Spec, Spec]:
        row = self.resized(x, lengths, -1)[0].without([0])
        return row, row

    def reference(self, x: Array, lengths: Array | None = None) -> tuple[Array, Array]:
        before, after = self.ends(_lengths(x, lengths))
        return wide(x[before if self.parts > 1 else before | after]).sum(0), wide(x[after]).sum(0)


@operator("lengths:int features:any?* -> new_lengths padded?*")
class PadEmptySamples(Operator):
    """Give each empty sequence one row of zeros, in every feature."""

    def infer(self, lengths: Spec, *features: Spec) -> tuple[Spec, ...]:
        vector_size("lengths", lengths)
        added = int((lengths.array() == 0).sum()) if features else 0
        return lengths.like(), *(x.like((row_count("a feature", x) + added, *x.shape[1:])) for x in features)

    def reference(self, lengths: Array, *features: Array) -> tuple[Array, ...]:
        new_lengths = np.maximum(lengths, 1)
        outputs = [new_lengths]
        for x in features:
            checked_total(lengths, len(x))
            is_real = np.repeat(lengths > 0, new_lengths)
            outputs.append(blank((len(is_real), *x.shape[1:]), x))
            outputs[-1][is_real] = x
        return tuple(outputs)

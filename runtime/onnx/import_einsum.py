"""Einsum, as sums and matrix products, taken from left to right."""

import functools
import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from recaffe.operators import require
from recaffe.runtime.onnx.reader import Known, Reader, constant, ints, rule

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# A letter, or for an axis of the ellipsis its place from the end of that.
Label = str | int


class _Term(NamedTuple):
    value: Known
    labels: list[Label]


def _labels(text: str, spread: int) -> list[Label]:
    """`spread` is how many axes an ellipsis stands for."""
    found = _TERM.fullmatch(text)
    require(found, f"{text!r} is not a term of an equation")
    assert found is not None
    return [*found[1], *(range(-spread, 0) if found[2] else ()), *found[3]]


def _operand(g: Reader, x: Known, text: str) -> _Term:
    labels = _labels(text, x.rank - len(text) + 3 if "." in text else 0)
    require(x.sizes is None or x.rank == len(labels), f"{text!r} does not fit a tensor of shape {x.sizes}")
    return _Term(g.checked(x) if "." in text else x, labels)


def _arranged(g: Reader, term: _Term, labels: Sequence[Label]) -> Known:
    """With its axes in this order, and one of size 1 for each label that it lacks."""
    order = [term.labels.index(label) for label in labels if label in term.labels]
    x = term.value if order == sorted(order) else g("Transpose", term.value, axes=order)
    missing = [axis for axis, label in enumerate(labels) if label not in term.labels]
    return g("ExpandDims", x, dims=missing) if missing else x


def _summed(g: Reader, term: _Term, kept: Container[Label], zero: Known) -> _Term:
    """With each label that is kept once, and summed over the others. A repeated label is a diagonal."""
    x, labels = term
    repeats = [axis for axis, label in enumerate(labels) if labels.index(label) != axis]
    for axis in repeats:
        steps = g("Range", g.size(x, axis))
        pair = (
            _arranged(g, _Term(steps, [k]), range(len(labels))) for k in (labels.index(labels[axis]), axis)
        )
        x = g.where(g("EQ", *pair), x, zero)
    gone = [axis for axis, label in enumerate(labels) if label not in kept or axis in repeats]
    x = g("ReduceSum", x, axes=gone, keepdims=False) if gone else x
    return _Term(x, [label for axis, label in enumerate(labels) if axis not in gone])


def _sizes(g: Reader, term: _Term, labels: Sequence[Label]) -> list[Known]:
    return [g("Gather", g("Shape", term.value), ints([term.labels.index(label)])) for label in labels]


def _reshaped(g: Reader, x: Known, batch: int, sizes: Sequence[Known]) -> Known:
    """With its first `batch` axes as they are."""
    shape = g("Concat", g("Gather", g("Shape", x), ints(range(batch))), *sizes, axis=0)
    return g("Reshape", x, shape, allowzero=True)


def _matrices(g: Reader, term: _Term, batch: list[Label], *sides: list[Label]) -> Known:
    """A stack of matrices, whose rows and columns each run over some labels."""
    x = _arranged(g, term, [*batch, *sides[0], *sides[1]])
    if all(len(side) == 1 for side in sides):
        return x
    sizes = [
        functools.reduce(functools.partial(g, "Mul"), _sizes(g, term, side), ints([1])) for side in sides
    ]
    return _reshaped(g, x, len(batch), sizes)


def _product(g: Reader, a: _Term, b: _Term, kept: Container[Label], is_float: bool) -> _Term:
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ([label for label in shared if (label in kept) == stays] for stays in (True, False))
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Term(g("Mul", _arranged(g, a, labels), _arranged(g, b, labels)), labels)
    left, right = _matrices(g, a, batch, rows, inner), _matrices(g, b, batch, inner, columns)
    y = g("BatchMatMul", left, right, broadcast=True) if is_float else g("OnnxMatMul", left, right)
    if len(rows) == len(columns) == 1:
        return _Term(y, labels)
    return _Term(_reshaped(g, y, len(batch), [*_sizes(g, a, rows), *_sizes(g, b, columns)]), labels)


@rule("Einsum")
def _einsum(g: Reader, *inputs: Known, equation: str) -> Known:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_operand(g, x, text) for x, text in zip(inputs, left.split(","), strict=True)]
    every = [label for term in terms for label in term.labels]
    once = sorted(label for label in every if isinstance(label, str) and every.count(label) == 1)
    spread = len({label for label in every if isinstance(label, int)})
    wanted = _labels(right if arrow else "..." + "".join(once), spread)
    fits = len(set(wanted)) == len(wanted) and set(wanted) <= set(every)
    require(fits, f"the output of {equation!r} repeats a label, or has one that no input has")

    def needed(others: Sequence[_Term]) -> set[Label]:
        return {*wanted, *(label for term in others for label in term.labels)}

    zero = constant(0, inputs[0].element)
    y, *rest = (_summed(g, term, needed(terms[:k] + terms[k + 1 :]), zero) for k, term in enumerate(terms))
    for k, term in enumerate(rest):
        y = _product(g, y, term, needed(rest[k + 1 :]), inputs[0].is_float)
    return _arranged(g, y, wanted)

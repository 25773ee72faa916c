"""How far an output is from what it should be.

A sum is rounded in proportion to its terms, however small it comes out. An output is a sum of terms wherever
it is linear in an input, and the operator's reference can show both that and how large they are.
"""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from recaffe.operators import Array, Operator, Spec
from recaffe.operators.spec import FLOAT16, FLOAT32

# A sum may be off by this many machine epsilons of the sum of its terms' magnitudes.
_ROUNDINGS = 8
_TRIALS = 4
# An output counts as linear if it is so to this share of its terms, which is far more than rounding.
_LINEARITY = 1e-3


def relative_error(got: Array, want: Array, least_scale: float = 0.0) -> float:
    """The largest difference as a share of the largest value, or of `least_scale` if that is more.

    NaN and infinity must match exactly.
    """
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    return largest_finite(got[finite] - want[finite]) / max(largest_finite(want[finite]), least_scale, 1e-30)


def output_error(
    op: Operator, inputs: Sequence[Array], index: int, got: Array, want: Array, tolerance: float
) -> float:
    """The error of output `index`, to compare with `tolerance`.

    It is `relative_error`, unless that is too much and the output's terms cancel. They then excuse their
    rounding, but never more than `tolerance` of what they would come to with random signs.
    """
    error = relative_error(got, want)
    if not 0 < tolerance < error < np.inf or got.dtype.kind != "f" or op.random or op.has_effects:
        return error
    terms = max(op.flops([Spec.of(x) for x in inputs], [Spec.of(got)]) / got.size, 1)
    epsilon = float(np.finfo(np.promote_types(got.dtype, FLOAT32)).eps)
    # The sum of the terms' magnitudes is at most sqrt(terms) times their norm.
    share = min(_ROUNDINGS * epsilon * math.sqrt(terms) / tolerance, 1)
    return relative_error(got, want, share * _norm_of_terms(op, inputs, index))


def _norm_of_terms(op: Operator, inputs: Sequence[Array], index: int) -> float:
    """The largest over the output's values, and over the inputs in which it is linear."""
    inputs, norms = [x.astype(FLOAT32) if x.dtype == FLOAT16 else x for x in inputs], [0.0]
    for k in (k for k, x in enumerate(inputs) if x.dtype.kind == "f"):

        def output(x: Array, k: int = k) -> Array:
            return op(*inputs[:k], np.asarray(x, inputs[k].dtype), *inputs[k + 1 :])[index].astype(np.float64)

        # An input that cannot take any value, such as boxes, is not a linear one.
        with contextlib.suppress(RuntimeError), np.errstate(all="ignore"):
            norms.append(_norm_if_linear(output, inputs[k]))
    return max(norms)


def _norm_if_linear(output: Callable[[Array], Array], x: Array) -> float:
    """Terms with random normal weights add up to their Euclidean norm, in the root mean square."""
    rng, whole, offset = np.random.RandomState(0), output(x), output(np.zeros_like(x))
    squares, misfit = np.zeros(whole.shape), 0.0
    for _ in range(_TRIALS):
        part = x * rng.standard_normal(x.shape)
        first, second = output(part), output(x - part)
        if not whole.shape == offset.shape == first.shape == second.shape:
            return 0.0
        gap = first + second - offset - whole
        if (np.isfinite(whole) & ~np.isfinite(gap)).any():
            return 0.0
        squares, misfit = squares + (first - offset) ** 2, max(misfit, largest_finite(gap))
    norm = math.sqrt(largest_finite(squares) / _TRIALS)
    return norm if misfit <= _LINEARITY * norm else 0.0


def largest_finite(x: Array) -> float:
    """Of the finite magnitudes."""
    return float(np.abs(x).max(initial=0, where=np.isfinite(x)))

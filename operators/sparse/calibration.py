"""Reshaping the distribution of each dense feature, or of a model's scores. A column is a feature."""

import math
from collections.abc import Iterator

import numpy as np

from recaffe.operators.arrays import flattened, last_positions
from recaffe.operators.base import NoGradient, Operator
from recaffe.operators.checks import matrix_shape, require_size, row_count, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, INT64, Array, Spec, require, require_in_range, wide
from recaffe.operators.tensor.lengths import checked_total, starts_of

_LEAST_BASE = 1e-6


def _runs(lengths: Array, total: int) -> Iterator[slice]:
    """Each column's part of a list that holds the settings of all."""
    checked_total(lengths, total)
    return (slice(start, start + length) for start, length in zip(starts_of(lengths), lengths))


def _require_rising(name: str, values: Array) -> None:
    require((values[..., :-1] <= values[..., 1:]).all(), f"{name} must be in rising order")


@operator("x power shift -> y")
class BatchBoxCox(Operator):
    """((x + shift) ** power - 1) / power for each column, or the log where power is 0.

    x + shift counts as at least 1e-6.
    """

    min_block_size: int = 256  # which only tuned Caffe2's own loop

    def infer(self, x: Spec, power: Spec, shift: Spec) -> Spec:
        row_count("x", x)
        require_size(math.prod(x.shape[1:]), power=power, shift=shift)
        return x.like()

    def reference(self, x: Array, power: Array, shift: Array) -> Array:
        logs, power = np.log(np.maximum(wide(flattened(x, 1) + shift.ravel()), _LEAST_BASE)), power.ravel()
        return np.where(power == 0, logs, np.expm1(power * logs) / power)


@operator("x columns:int boundaries lengths:int -> y")
class BatchBucketize(NoGradient):
    """Bucketize for the chosen `columns` of x, each with its own run of `boundaries`."""

    def infer(self, x: Spec, columns: Spec, boundaries: Spec, lengths: Spec) -> Spec:
        require_size(vector_size("columns", columns), lengths=lengths)
        vector_size("boundaries", boundaries)
        return Spec((matrix_shape("x", x)[0], columns.size), INT32)

    def reference(self, x: Array, columns: Array, boundaries: Array, lengths: Array) -> Array:
        require_in_range("columns", columns, x.shape[1])
        runs = _runs(lengths.ravel(), boundaries.size)
        # The first boundary that is not below the value, even if they are out of order.
        found = [np.searchsorted(np.fmax.accumulate(boundaries[r]), x[:, k]) for k, r in zip(columns, runs)]
        return np.stack(found, 1)


def _percentiles(x: Array, known: Array, at: Array, lower: Array, upper: Array, side: str) -> Array:
    """`at` for a known value, and between two a line from the `upper` of one to the `lower` of the next."""
    require(known.size, "each column needs at least one known value")
    _require_rising("each column's known values", known)
    first, after = np.searchsorted(known, x), np.searchsorted(known, x, "right")
    left, right = np.maximum(first - 1, 0), np.minimum(first, known.size - 1)
    share = (x - wide(known[left])) / (wide(known[right]) - known[left])
    cases = [np.isnan(x), first < after, after == 0, first == known.size]
    exact = at[right if side == "first" else after - 1]
    return np.select(cases, [x, exact, 0, 1], upper[left] + share * (lower[right] - upper[left]))


@operator("x table lengths:int -> y")
class Percentile(NoGradient):
    """Interpolate in each column's run of `table`, whose rows are a value and its percentile.

    A value below all of them gives 0, and one above 1.
    """

    def infer(self, x: Spec, table: Spec, lengths: Spec) -> Spec:
        require_size(matrix_shape("x", x)[1], lengths=lengths)
        require(matrix_shape("table", table)[1] == 2, f"table should have two columns, got {table.shape}")
        return x.like()

    def reference(self, x: Array, table: Array, lengths: Array) -> Array:
        runs = (table[run].T for run in _runs(lengths.ravel(), len(table)))
        return np.stack([_percentiles(v, known, p, p, p, "first") for v, (known, p) in zip(x.T, runs)], 1)


@operator("x -> y")
class BisectPercentile(NoGradient):
    """Percentile with its table as arguments, in which a known value may span a range of percentiles."""

    percentile_raw: tuple[float, ...] = ()
    percentile_mapping: tuple[float, ...] = ()
    percentile_lower: tuple[float, ...] = ()
    percentile_upper: tuple[float, ...] = ()
    lengths: tuple[int, ...] = ()

    @property
    def table(self) -> tuple[tuple[float, ...], ...]:
        return self.percentile_raw, self.percentile_mapping, self.percentile_lower, self.percentile_upper

    def infer(self, x: Spec) -> Spec:
        require(len(set(map(len, self.table))) == 1, "the four lists of percentiles must have one length")
        columns = matrix_shape("x", x)[1]
        require(len(self.lengths) == columns, f"lengths needs a value for each of {columns} columns")
        return x.like()

    def reference(self, x: Array) -> Array:
        table = np.array(self.table, np.float32)
        runs = _runs(np.array(self.lengths), table.shape[1])
        return np.stack([_percentiles(v, *table[:, run], side="last") for v, run in zip(x.T, runs)], 1)  # type: ignore[misc]


@operator("x bounds? slopes? intercepts? -> y")
class PiecewiseLinearTransform(Operator):
    """slope * x + intercept, for the piece between two `bounds` that x is in. It is level outside them.

    Each column has its own pieces, given as inputs or as arguments. With `binary` there is one function,
    for the last of one or two columns, and the first of two becomes 1 minus that.
    """

    bounds: tuple[float, ...] = ()
    slopes: tuple[float, ...] = ()
    intercepts: tuple[float, ...] = ()
    binary: bool = False

    def infer(self, x: Spec, *given: Spec) -> Spec:
        listed = self.bounds, self.slopes, self.intercepts
        require(
            (len(given), sum(map(bool, listed))) in ((3, 0), (0, 3)),
            "needs bounds, slopes and intercepts, either all as inputs or all as arguments",
        )
        bounds, slopes, intercepts = [spec.size for spec in given] or map(len, listed)
        columns = 1 if self.binary and x.ndim == 1 else matrix_shape("x", x)[1]
        require(not self.binary or columns in (1, 2), f"binary needs one or two columns, got {columns}")
        groups = 1 if self.binary else columns
        require(
            groups and slopes and slopes % groups == 0 and (bounds, intercepts) == (slopes + groups, slopes),
            f"{bounds} bounds, {slopes} slopes and {intercepts} intercepts do not make {groups} functions",
        )
        return x.like()

    def reference(self, x: Array, *given: Array) -> Array:
        columns = flattened(x, 1).T[-1:] if self.binary else x.T
        settings = given or (self.bounds, self.slopes, self.intercepts)
        functions = zip(columns, *(np.array(each, x.dtype).reshape(len(columns), -1) for each in settings))
        y = np.stack([_piecewise(*function) for function in functions], 1)
        return y if y.size == x.size else np.hstack([1 - y, y])


def _piecewise(x: Array, bounds: Array, slopes: Array, intercepts: Array) -> Array:
    _require_rising("bounds", bounds)
    piece = np.where(x >= bounds[-1], slopes.size, np.searchsorted(bounds, x)).clip(1, slopes.size) - 1
    return np.asarray(slopes[piece] * x.clip(bounds[0], bounds[-1]) + intercepts[piece])


@operator("x -> y")
class NGramFromCategorical(NoGradient):
    """One id for each row's categories in the columns `col_ids`, the first of which varies fastest.

    x is rounded. `vals` lists each column's `categorical_limits` categories; any other counts as the first.
    """

    col_ids: tuple[int, ...] = ()
    categorical_limits: tuple[int, ...] = ()
    vals: tuple[int, ...] = ()

    def infer(self, x: Spec) -> Spec:
        limits = self.categorical_limits
        require(len(limits) == len(self.col_ids), "categorical_limits needs a value for each of col_ids")
        require(min(limits, default=1) > 0, "categorical_limits must be positive")
        require(sum(limits) == len(self.vals), f"vals needs {sum(limits)} values, got {len(self.vals)}")
        require(math.prod(limits) <= 2**63, "there are more combinations than int64 can number")
        return Spec((row_count("x", x),), INT64)

    def reference(self, x: Array) -> Array:
        x, y, step = flattened(x, 1), np.zeros(len(x), INT64), 1
        require_in_range("col_ids", np.array(self.col_ids), x.shape[1])
        x = np.trunc(wide(x) + np.copysign(0.5, x))
        for column, run in zip(self.col_ids, _runs(np.array(self.categorical_limits), len(self.vals))):
            y += step * last_positions(np.array(self.vals[run]), x[:, column], 0)
            step *= len(self.vals[run])
        return y

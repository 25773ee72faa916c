"""LayerNorm and GroupNorm, with their gradients: a pass that measures, and a generated one that writes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.arrays import sum_to
from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import reduced, with_epilogue, write_outputs
from recaffe.operators.cuda.launch import CUDA
from recaffe.operators.nn.normalization import GroupNorm, LayerNorm
from recaffe.operators.nn.standardizing import standardize_backward
from recaffe.operators.spec import Shape


class _Layout(NamedTuple):
    """The shapes in which to see x and its parameters, and the axes that are normalized."""

    shape: Shape
    parameters: Shape
    axes: Shape


def _layout(op: LayerNorm | GroupNorm, x: Buffer) -> _Layout:
    if isinstance(op, LayerNorm):
        return _Layout(x.shape, x.shape[op.axis :], tuple(range(op.axis % x.ndim, x.ndim)))
    batch, channels, space = op.split(x.spec)
    groups = op.group, channels // op.group
    if op.order == "NCHW":
        return _Layout((batch, *groups, *space), (*groups, *[1] * len(space)), tuple(range(2, x.ndim + 1)))
    return _Layout((batch, *space, *groups), groups, (*range(1, x.ndim - 1), x.ndim))


def _centre(x: Buffer, axes: Shape) -> Any:
    """The median of three values. Distances from it can be squared without a large mean cancelling."""
    a, b, c = (
        tensor(
            x[
                tuple(
                    slice(n * k // 4, n * k // 4 + 1) if axis in axes else slice(None)
                    for axis, n in enumerate(x.shape)
                )
            ]
        )
        for k in (1, 2, 3)
    )
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _standardize(op: LayerNorm | GroupNorm, ctx: LoweringContext, x: Buffer, axes: Shape) -> Sequence[Any]:
    """x with zero mean and unit variance, the mean, the rstd and the std, after one pass over x."""
    centre, count = _centre(x, axes), math.prod(x.shape[axis] for axis in axes)

    def statistics(total: Any, squares: Any) -> tuple[Any, ...]:
        drift = total / count
        mean, std = centre + drift, np.sqrt(abs(squares / count - drift * drift) + op.epsilon)
        return drift - (mean - centre), mean, 1 / std, std  # first, what rounding took from the mean

    distance = tensor(x) - centre
    residue, mean, rstd, std = reduced(ctx, [distance, distance * distance], axes, statistics)
    return (tensor(x) - mean - residue) * rstd, mean, rstd, std


@CUDA.kernel("LayerNorm", "GroupNorm", epilogue=True)
def norm(op: LayerNorm | GroupNorm, ctx: LoweringContext) -> Sequence[Buffer]:
    (x, *affine), (shape, parameters, axes) = ctx.inputs, _layout(op, ctx.inputs[0])
    y, mean, rstd, std = _standardize(op, ctx, x.reshaped(*shape), axes)
    if affine:
        y = y * tensor(affine[0].reshaped(*parameters)) + tensor(affine[1].reshaped(*parameters))
    return write_outputs(ctx, [with_epilogue(ctx, y), mean, std if isinstance(op, LayerNorm) else rstd])


@CUDA.kernel("LayerNormGradient", "GroupNormGradient")
def norm_gradient(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    given = op.named(ctx.inputs)
    shape, parameters, axes = _layout(op.forward, given["x"])
    unit, _, rstd, _ = _standardize(op.forward, ctx, given["x"].reshaped(*shape), axes)
    dy = tensor(given["dy"].reshaped(*shape))
    dunit = dy * tensor(given["scale"].reshaped(*parameters)) if "scale" in given else dy
    dx = standardize_backward(unit, rstd, dunit, axes)
    return write_outputs(ctx, [dx, sum_to(dy * unit, parameters), sum_to(dy, parameters)])

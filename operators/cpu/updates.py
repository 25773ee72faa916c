"""The optimizers' steps, each in one pass over its tensors.

A microkernel takes a length, a bit for each output that is wanted, its outputs, its tensors and a record of
its settings.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recaffe.operators.backend.buffer import ALIGNMENT, Buffer
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import apply, dense
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import Doubles, Floats, Ints, Vector, load, splat, sqrt, store
from recaffe.operators.cpu.launch import NUMBA, Pointer, filled, launch, split_range, task_count
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.math.moments import SumSqrElements
from recaffe.operators.spec import FLOAT32, INT64
from recaffe.operators.training.updates import Adagrad, Adam, RmsProp, WithMomentum


class _AdagradParams(NamedTuple):
    lr: Floats
    epsilon: float
    decay: float
    weight_decay: float


class _AdamParams(NamedTuple):
    lr: Floats
    iteration: Ints
    betas: Doubles
    epsilon: float


class _RmsPropParams(NamedTuple):
    lr: Floats
    gain: float
    momentum: float
    epsilon: float


class _MomentumParams(NamedTuple):
    lr: Floats
    momentum: float
    nesterov: bool


@inline
def _put(wanted: int, y: Floats, index: int, value: Vector, count: int) -> None:
    if wanted:
        store(y, index, value, count)


@Microkernel
def _axpby(n: int, y: Floats, a: Floats, b: Floats, a_weight: Floats, b_weight: Floats) -> None:
    u, v = splat(a_weight[0]), splat(b_weight[0])
    for i in range(0, n, LANES):
        store(y, i, load(a, i, n - i) * u + load(b, i, n - i) * v, n - i)


@Microkernel
def _momentum_sgd(
    n: int, wanted: int, steps: Floats, new_moment: Floats, new_param: Floats,
    grad: Floats, moment: Floats, param: Floats, params: _MomentumParams,
) -> None:  # fmt: skip
    lr, momentum, nesterov = params
    rate = splat(lr[0])
    for i in range(0, n, LANES):
        left = n - i
        old = load(moment, i, left)
        new = old * momentum + rate * load(grad, i, left)
        step = new * (1 + momentum) - old * momentum if nesterov else new
        _put(wanted & 1, steps, i, step, left)
        _put(wanted & 2, new_moment, i, new, left)
        _put(wanted & 4, new_param, i, load(param, i, left) - step, left)


@Microkernel
def _adagrad(
    n: int, wanted: int, new_param: Floats, new_moment: Floats, rates: Floats, updates: Floats,
    param: Floats, moment: Floats, grad: Floats, params: _AdagradParams,
) -> None:  # fmt: skip
    lr, epsilon, decay, weight_decay = params
    base = splat(lr[0])
    for i in range(0, n, LANES):
        left = n - i
        old = load(param, i, left)
        slope = load(grad, i, left) + old * weight_decay
        squares = load(moment, i, left) * decay + slope * slope
        rate = base / (sqrt(squares) + epsilon)
        _put(wanted & 1, new_param, i, old + rate * slope, left)
        _put(wanted & 2, new_moment, i, squares, left)
        _put(wanted & 4, rates, i, rate, left)
        _put(wanted & 8, updates, i, rate * slope, left)


@inline
def _power(base: float, exponent: int) -> float:
    """By repeated squaring, which needs no library."""
    result = 1.0
    while exponent:
        result, base, exponent = result * base if exponent & 1 else result, base * base, exponent >> 1
    return result


@Microkernel
def _adam(
    n: int, wanted: int, new_param: Floats, new_first: Floats, new_second: Floats, directions: Floats,
    param: Floats, first: Floats, second: Floats, grad: Floats, params: _AdamParams,
) -> bool:  # fmt: skip
    lr, count, betas, epsilon = params
    if count[0] < 0:
        return True
    beta1, beta2, rate = betas[0], betas[1], splat(lr[0])
    correction = math.sqrt(1 - beta2 * _power(beta2, count[0])) / (1 - beta1 * _power(beta1, count[0]))
    for i in range(0, n, LANES):
        left = n - i
        slope = load(grad, i, left)
        mean = load(first, i, left) * beta1 + slope * (1 - beta1)
        square = load(second, i, left) * beta2 + slope * slope * (1 - beta2)
        direction = mean * correction / (sqrt(square) + epsilon)
        _put(wanted & 1, new_param, i, load(param, i, left) + rate * direction, left)
        _put(wanted & 2, new_first, i, mean, left)
        _put(wanted & 4, new_second, i, square, left)
        _put(wanted & 8, directions, i, direction, left)
    return False


@Microkernel
def _rms_prop(
    n: int, wanted: int, steps: Floats, new_squares: Floats, new_moment: Floats,
    grad: Floats, squares: Floats, moment: Floats, params: _RmsPropParams,
) -> None:  # fmt: skip
    lr, gain, momentum, epsilon = params
    rate = splat(lr[0])
    for i in range(0, n, LANES):
        left = n - i
        slope, old = load(grad, i, left), load(squares, i, left)
        mean = old + (slope * slope - old) * gain
        step = load(moment, i, left) * momentum + rate * slope / sqrt(mean + epsilon)
        _put(wanted & 1, steps, i, step, left)
        _put(wanted & 2, new_squares, i, mean, left)
        _put(wanted & 4, new_moment, i, step, left)


def _shares(ctx: LoweringContext, tensors: int) -> tuple[Any, Any]:
    """Each task's start and length. No two of them write to one cache line."""
    size = ctx.outputs[0].size
    return split_range(size, task_count(ctx, 3 * tensors * size / LANES), ALIGNMENT // FLOAT32.itemsize)


def _update(
    ctx: LoweringContext, microkernel: Microkernel, outputs: int, params: object, **tensors: Buffer
) -> Sequence[Buffer]:
    """The results are dense, as a blob has to be, so an input in another layout is made dense too."""
    ys = [Buffer.new(ctx.outputs[0].shape) for _ in range(outputs)]
    wanted = [*ctx.wanted, *[False] * (outputs - len(ctx.wanted))]
    start, length = _shares(ctx, len(tensors) + sum(wanted))
    sources = {name: Pointer(dense(ctx, x), start) for name, x in tensors.items()}
    # An output that is not wanted is never written, so any address will do for it.
    targets = [Pointer(y, start) if is_wanted else sources["grad"] for y, is_wanted in zip(ys, wanted)]
    bits = sum(is_wanted << index for index, is_wanted in enumerate(wanted))
    launch(ctx, microkernel(length, bits, *targets, **sources, params=params))
    return ys


@NUMBA.kernel("WeightedSum")
def weighted_sum(op: Any, ctx: LoweringContext) -> Sequence[Buffer]:
    y, terms, weights = Buffer.new(ctx.outputs[0].shape), ctx.inputs[::2], ctx.inputs[1::2]
    if len(terms) == 1:
        apply(ctx, "Mul", y, terms[0], weights[0].reshaped())
        return [y]
    start, length = _shares(ctx, len(terms) + 1)
    total, first, *others = (Pointer(dense(ctx, x), start) for x in (y, *terms))
    calls = [_axpby(length, total, first, others[0], *weights[:2])]
    for x, weight in zip(others[1:], weights[2:]):
        calls.append(_axpby(length, total, total, x, filled(ctx, 1, 1), weight))
    launch(ctx, *calls)
    return [y]


@NUMBA.kernel("MomentumSGD", "MomentumSGDUpdate")
def momentum_sgd(op: WithMomentum, ctx: LoweringContext) -> Sequence[Buffer]:
    grad, moment, lr, *param = ctx.inputs
    params = _MomentumParams(lr=lr, momentum=op.momentum, nesterov=op.nesterov)
    return _update(
        ctx, _momentum_sgd, 3, params, grad=grad, moment=moment, param=param[0] if param else moment
    )


@NUMBA.kernel("Adagrad")
def adagrad(op: Adagrad, ctx: LoweringContext) -> Sequence[Buffer] | None:
    param, moment, grad, lr = ctx.inputs
    if moment.dtype != param.dtype:
        return None
    params = _AdagradParams(lr=lr, epsilon=op.epsilon, decay=op.decay, weight_decay=op.weight_decay)
    return _update(ctx, _adagrad, 4, params, param=param, moment=moment, grad=grad)


@NUMBA.kernel("Adam")
def adam(op: Adam, ctx: LoweringContext) -> Sequence[Buffer] | None:
    param, first, second, grad, lr, count = ctx.inputs
    if count.dtype != INT64:
        return None
    betas = ctx.compiler.table(np.array, (op.beta1, op.beta2), np.float64)  # 1 - beta needs more than float32
    params = _AdamParams(lr=lr, iteration=count, betas=betas, epsilon=op.epsilon)
    return _update(ctx, _adam, 4, params, param=param, first=first, second=second, grad=grad)


@NUMBA.kernel("RmsProp")
def rms_prop(op: RmsProp, ctx: LoweringContext) -> Sequence[Buffer]:
    grad, squares, moment, lr = ctx.inputs
    params = _RmsPropParams(lr=lr, gain=1 - op.decay, momentum=op.momentum, epsilon=op.epsilon)
    return _update(ctx, _rms_prop, 3, params, grad=grad, squares=squares, moment=moment)


@NUMBA.kernel("SumSqrElements")
def sum_of_squares(op: SumSqrElements, ctx: LoweringContext) -> Sequence[Buffer]:
    """Clipping takes one of these for each gradient."""
    (x,), y = ctx.inputs, Buffer.new(())
    norm = reduce_axes(ctx, "L2", x, range(x.ndim)).reshaped()
    apply(ctx, "Sqr", y, norm)
    if op.average:
        apply(ctx, "Div", y, y, filled(ctx, x.size, 1).reshaped())
    return [y]

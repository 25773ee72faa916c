"""The parts of an optimizer's step that are more than a formula."""

import math
from collections.abc import Sequence

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cpu.elementwise import evaluate
from recaffe.operators.cpu.formulas import write_outputs
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.vector import Doubles, Floats, Ints
from recaffe.operators.cpu.launch import NUMBA, launch
from recaffe.operators.cpu.reductions import reduce_axes
from recaffe.operators.math.moments import SumSqrElements
from recaffe.operators.spec import INT64
from recaffe.operators.training.updates import Adam


@inline
def _power(base: float, exponent: int) -> float:
    """By repeated squaring, which needs no library."""
    result = 1.0
    while exponent:
        result, base, exponent = result * base if exponent & 1 else result, base * base, exponent >> 1
    return result


@Microkernel
def _bias_correction(count: Ints, betas: Doubles, y: Floats) -> bool:
    if count[0] < 0:
        return True
    beta1, beta2 = betas[0], betas[1]
    y[0] = math.sqrt(1 - beta2 * _power(beta2, count[0])) / (1 - beta1 * _power(beta1, count[0]))
    return False


@NUMBA.kernel("Adam")
def adam(op: Adam, ctx: LoweringContext) -> Sequence[Buffer] | None:
    *floats, count = ctx.inputs
    if count.dtype != INT64:
        return None
    betas = ctx.compiler.table(np.array, (op.beta1, op.beta2), np.float64)  # 1 - beta needs more than float32
    correction = Buffer.new(())
    launch(ctx, _bias_correction(count, betas, correction))
    return write_outputs(ctx, op.step(*map(tensor, (*floats, correction))))


@NUMBA.kernel("SumSqrElements", prologue=True)
def sum_of_squares(op: SumSqrElements, ctx: LoweringContext) -> Sequence[Buffer]:
    """Clipping takes one of these for each gradient."""
    (x,) = ctx.inputs
    norm = tensor(reduce_axes(ctx, "L2", ctx.expression(x), range(x.ndim)).reshaped())
    return [evaluate(ctx, Buffer.new(()), norm * norm / x.size if op.average else norm * norm)]

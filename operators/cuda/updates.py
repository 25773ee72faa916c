"""The parts of an optimizer's step on a whole parameter that are more than a formula."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.backend.expression import tensor
from recaffe.operators.backend.kernel import LoweringContext
from recaffe.operators.cuda.elementwise import reduced, write_outputs
from recaffe.operators.cuda.launch import CUDA
from recaffe.operators.spec import FLOAT32, INT64
from recaffe.operators.training.rates import Lars
from recaffe.operators.training.updates import Adam, WithAdamMoments


def bias_correction(op: WithAdamMoments, count: Any) -> Any:
    """Through expm1, since float32 has too few digits of a beta that is near 1."""
    t = count.reshape(()).astype(FLOAT32) + 1
    first, second = (-np.expm1(t * (math.log(beta) if beta else -math.inf)) for beta in (op.beta1, op.beta2))
    return np.sqrt(second) / first


def is_bad_count(count: Any) -> Any:
    return count.reshape(()).astype(INT64) < 0


@CUDA.kernel("Adam")
def adam(op: Adam, ctx: LoweringContext) -> Sequence[Buffer] | None:
    if min(op.beta1, op.beta2) < 0:
        return None
    param, first, second, grad, lr, count = map(tensor, ctx.inputs)
    values = op.step(param, first, second, grad, lr, bias_correction(op, count))
    return write_outputs(ctx, values, [is_bad_count(count)])


@CUDA.kernel("Lars")
def lars(op: Lars, ctx: LoweringContext) -> Sequence[Buffer]:
    x, grad, decay, trust, most = (tensor(each).ravel() for each in ctx.inputs)

    def rate(of_x: Any, of_grad: Any) -> Any:
        found = np.where(of_x == 0, 1, trust / (np.sqrt(of_grad) / np.sqrt(of_x) + decay + op.offset))
        return np.maximum(np.minimum(found, most), op.lr_min)

    return write_outputs(ctx, reduced(ctx, [x * x, grad * grad], [0], rate))

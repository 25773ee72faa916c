import numpy as np
from helpers import net, normal, op

from samples import sample


def samples(n):
    body = net(op("Relu", "x1", "y0"))
    yield sample("If", np.array(True), normal(n, 3), then_net=body, differentiable=False)
    yield sample("While", np.array(False), normal(n, 3), loop_net=body, cond_net=body, differentiable=False)
    yield sample("CreateScope", differentiable=False)
    rows = np.arange(n) % 2 == 0
    yield sample("Conditional", rows, normal(n, 2, 3), normal(n, 2, 3, seed=1))
    yield sample("IsEmpty", normal(3, 2), differentiable=False)

from helpers import normal, positive

from samples import sample


def samples(n):
    x = positive(n, 4) / 4
    yield sample("WeightedSum", x, normal(1), normal(n, 4), normal(1, seed=1), differentiable=False)
    for nesterov in (0, 1):
        inputs = x, normal(n, 4), positive(1), normal(n, 4, seed=1)
        yield sample(
            "MomentumSGDUpdate", *inputs, outputs=3, momentum=0.9, nesterov=nesterov, differentiable=False
        )

import numpy as np
from helpers import normal, positive

from samples import sample


def samples(n):
    x, labels = positive(n, 4) / 4, np.int32([3, 0, 1])[:n]
    a, b = normal(n, 2, 3), normal(n, 2, 3, seed=1)
    yield sample("LabelCrossEntropy", x, labels)
    yield sample("CrossEntropy", x, positive(n, 4, seed=1) / 4)
    yield sample("MakeTwoClass", x)
    yield sample("AveragedLoss", x)
    yield sample("Accuracy", x, labels, top_k=2, differentiable=False)
    for variant in ({}, {"log_D_trick": 1}, {"unjoined_lr_loss": 1}):
        yield sample("SigmoidCrossEntropyWithLogits", a, abs(b) / 3, **variant)
    yield sample("WeightedSigmoidCrossEntropyWithLogits", a, abs(b) / 3, positive(n, 2, 3, seed=2))
    yield sample("MarginRankingCriterion", a, b, np.int32(np.sign(normal(n, 2, 3, seed=2))), margin=0.5)
    for kind in ("SquaredL2Distance", "L1Distance", "DotProduct", "CosineSimilarity"):
        yield sample(kind, a, b)
    # The generic tests differentiate the first output, and here the loss is the second.
    pixels = np.int32([[0, 1, -1], [1, 1, 0], [-1, 0, 0]])[:n]
    for kind, inputs in (("SoftmaxWithLoss", (x, labels)), ("SpatialSoftmaxWithLoss", (a, pixels))):
        yield sample(kind, *inputs, outputs=2, differentiable=False)
        yield sample(f"{kind}Gradient", *inputs, inputs[0], normal(), differentiable=False)

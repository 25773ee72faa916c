from helpers import normal, positive, spaced

from samples import sample


def samples(n):
    for kind in ("Relu", "Sigmoid", "Tanh", "Abs", "Exp", "Sqr", "Negative", "LeakyRelu"):
        yield sample(kind, spaced(n, 3, 7))
    for kind in ("Log", "Sqrt", "Rsqrt", "Reciprocal"):
        yield sample(kind, positive(n, 3, 7))
    for kind in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Erf", "Log1p", "Cube"):
        yield sample(kind, spaced(n, 7))
    for kind in ("Softplus", "Softsign", "Elu", "Selu", "HardSigmoid", "Swish", "Mish", "Gelu"):
        yield sample(kind, 3 * spaced(n, 7))
    for kind in ("Floor", "Ceil", "Sign", "NegateGradient"):
        yield sample(kind, 3 * spaced(n, 7), differentiable=False)
    yield sample("Cbrt", positive(n, 7))
    yield sample("Gelu", 3 * spaced(n, 7), fast_gelu=1)
    yield sample("Clip", spaced(n, 7), min=-0.5, max=0.25)
    yield sample("ReluN", spaced(n, 7), n=0.5)
    yield sample("ThresholdedRelu", spaced(n, 7), alpha=-0.25)
    yield sample("Logit", abs(spaced(n, 7)), eps=0.2)
    yield sample("ElementwiseLinear", normal(n, 2, 3), normal(6), normal(6, seed=1))
    yield sample("Pow", positive(n, 5), normal(n, 5))
    yield sample("Pow", positive(n, 3, 2), normal(3), broadcast=1, axis=1)
    yield sample("Pow", positive(n, 5), exponent=2.5)
    yield sample("Scale", normal(n, 5), scale=2.0, bias=0.5)
    yield sample("Scale", normal(n, 5), scale=2.0, bias=0.5, bias_after_scale=0)
    yield sample("PRelu", spaced(n, 3, 2, 2), normal(3))
    yield sample("PRelu", spaced(n, 2, 2, 3), normal(3), order="NHWC")
    yield sample("PRelu", spaced(n, 5), normal(1))
    for kind in ("Add", "Sub", "Mul", "Div"):
        yield sample(kind, normal(n, 3, 5), positive(n, 3, 5, seed=1))
        yield sample(kind, normal(n, 1, 5), positive(3, 1))
        yield sample(kind, normal(n, 3, 5), positive(3), broadcast=1, axis=1)
        yield sample(kind, normal(n, 3, 5), positive(1), broadcast=1)
    yield sample("Sum", *(normal(n, 19, seed=k) for k in range(3)))
    for kind in ("Max", "Min", "Mean"):
        yield sample(kind, *spaced(3, n, 5))
    yield sample("Cast", normal(n, 3), to=2, differentiable=False)
    yield sample("FloatToHalf", normal(n, 3), differentiable=False)
    yield sample("HalfToFloat", normal(n, 3).astype("f2"), differentiable=False)
    yield sample("Dropout", normal(n, 9), is_test=1)
    yield sample("Dropout", normal(n, 9), outputs=2, ratio=0.3)

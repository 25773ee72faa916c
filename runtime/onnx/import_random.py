"""Import rules for random operators. A `seed` makes runs repeat, but not with another runtime's values."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.spec import FLOAT32, DType
from recaffe.proto import DeviceOption
from recaffe.proto.tensors import data_type
from recaffe.runtime.onnx.files import numpy_type
from recaffe.runtime.onnx.reader import RULES, Known, Reader, ints, rule

_ARGUMENTS = dict(low="min", high="max", scale="std", mean="mean")


def _drawn(
    kind: str, g: Reader, like: Known | None, dtype: DType, seed: float | None, **settings: Any
) -> Known:
    y = g(kind, like, dtype=data_type(dtype), **settings)
    if seed is not None:
        g.set_device(y, DeviceOption(random_seed=int(np.float32(seed).view(np.uint32))))
    return y


def _random(
    kind: str, g: Reader, like: Known | None = None, *, shape: Sequence[int] | None = None, dtype: int = 0,
    seed: float | None = None, **settings: float,
) -> Known:  # fmt: skip
    element = like.element if like and not dtype else numpy_type(dtype)
    arguments = {_ARGUMENTS[name]: value for name, value in settings.items()}
    return _drawn(kind, g, like, element, seed, shape=shape, **arguments)


for _name, _kind in (("RandomUniform", "UniformFill"), ("RandomNormal", "GaussianFill")):
    RULES[_name] = RULES[f"{_name}Like"] = functools.partial(_random, _kind)


@rule("Bernoulli")
def _bernoulli(g: Reader, x: Known, *, dtype: int = 0, seed: float | None = None) -> Known:
    """x is the chance of a 1. ONNX's own definition makes it the chance of a 0, against its text."""
    hits = g("LT", _drawn("UniformFill", g, x, FLOAT32, seed), g.cast(x, FLOAT32))
    return g.cast(hits, numpy_type(dtype) if dtype else x.element)


@rule("Multinomial")
def _multinomial(g: Reader, x: Known, *, dtype: int, sample_size: int, seed: float | None = None) -> Known:
    """A draw is the number of running totals that a uniform value reaches."""
    totals = g("OnnxCumulative", g("Softmax", g.cast(x, FLOAT32), axis=1), ints(1))
    whole = g("Gather", totals, ints([-1]), axis=1, wrap_indices=True)  # which rounding leaves near 1
    draws = g(
        "Mul",
        _drawn("UniformFill", g, whole, FLOAT32, seed, extra_shape=[sample_size]),
        g("ExpandDims", whole, dims=[2]),
    )
    reached = g("LE", g("ExpandDims", totals, dims=[2]), draws)
    return g("ReduceSum", g.cast(reached, numpy_type(dtype)), axes=[1], keepdims=False)

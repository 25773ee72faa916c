"""Sample inputs for every operator, by batch size, a family to a module. The generic tests use them all."""

import importlib
import pkgutil
from typing import NamedTuple

import numpy as np
from helpers import net, op

from caffe2.python import core
from recaffe.operators import Operator
from recaffe.operators.gradient import Gradient
from recaffe.runtime.graph.parsing import parse_operator


class Sample(NamedTuple):
    definition: object
    feeds: dict
    differentiable: bool
    graded: str  # the output that is differentiated


def sample(kind, *inputs, outputs=1, differentiable=True, graded="y0", **arguments):
    feeds = {f"x{k}": x for k, x in enumerate(inputs)}
    return Sample(
        op(kind, list(feeds), [f"y{k}" for k in range(outputs)], **arguments), feeds, differentiable, graded
    )


def last(x):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


def samples(batch):
    families = (
        importlib.import_module(f"samples.{module.name}") for module in pkgutil.iter_modules(__path__)
    )
    return [each for family in families for each in family.samples(batch)]


def with_gradients(sample):
    """The operator, its gradient operators, and those of the gradients where it has them."""
    built = core.Net(net(sample.definition))
    if sample.differentiable:
        # y itself would make a normalization's gradient vanish, and its square a cube root's second one.
        (built.Cube if sample.definition.type == "Cbrt" else built.Sqr)(sample.graded, "dy")
        grads = built.AddGradientOperators({sample.graded: "dy"})
        if has_second_gradient(built.Proto().op[2:], sample):
            firsts = [grads[name] for name in sample.feeds if name in grads]
            firsts = [grad.values if isinstance(grad, core.GradientSlice) else grad for grad in firsts]
            built.AddGradientOperators(dict(zip(firsts, firsts)))
    built.Proto().name = "net"
    return built.Proto()


def has_second_gradient(gradient_ops, sample):
    parsed = [parse_operator(definition) for definition in gradient_ops]
    training = sample.definition.type == "SpatialBN" and len(sample.definition.output) > 1
    # An operator is differentiable through its own rule, or through one of these and an XGradient.
    inherited = (Operator.gradient, Gradient.gradient)
    derived = all(op.gradient_type or type(op).gradient not in inherited for op in parsed)
    return derived and not training

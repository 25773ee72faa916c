"""Finding a Gelu that an exporter spelled out, in whatever order it multiplied the parts."""

import math

import numpy as np
from numpy.polynomial import polynomial

from recaffe.operators import Array, Spec
from recaffe.operators.math.activations import Gelu
from recaffe.operators.spec import FLOAT32
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.passes.decomposition import GraphEmitter
from recaffe.runtime.graph.passes.recognition import scalar_constant

_DEPTH = 6
_ROOT = math.sqrt(2 / math.pi)
# Gelu is x / 2 * (1 + f(p(x))), for each of these functions and its polynomial.
_INNER = {"Erf": [0, math.sqrt(0.5)], "Tanh": [0, _ROOT, 0, 0.044715 * _ROOT]}


def _factors(graph: Graph, node: Node, depth: int) -> tuple[float, list[Value]] | None:
    """A product's constant, and its other factors. One that is read elsewhere too is not taken apart."""
    name = node.op.type_name
    if not depth or name not in ("Mul", "Div", "Scale") or node.op.arguments().get("bias"):
        return None
    constant, factors = getattr(node.op, "scale", 1.0), list[Value]()
    for k, value in enumerate(node.inputs):
        number, divides = scalar_constant(graph, value, node.outputs[0]), name == "Div" and k == 1
        if divides and not number:
            return None
        inner = _factors(graph, value.producer, depth - 1) if value.sole_reader and value.producer else None
        own, others = (inner or (1.0, [value])) if number is None else (1 / number if divides else number, [])
        constant, factors = constant * own, factors + others
    return constant, factors


def _polynomial(graph: Graph, value: Value, x: Value, depth: int = _DEPTH) -> Array | None:
    """Its coefficients, if `value` is a polynomial in x."""
    if value is x or (number := scalar_constant(graph, value, x)) is not None:
        return np.array([0, 1.0] if value is x else [number])
    node = value.producer
    if not depth or node is None or node.op.type_name not in ("Add", "Mul", "Div", "Scale", "Pow"):
        return None
    terms = [each for v in node.inputs if (each := _polynomial(graph, v, x, depth - 1)) is not None]
    if len(terms) < len(node.inputs):
        return None
    match node.op.type_name, terms:
        case "Add", [a, b]:
            return polynomial.polyadd(a, b)
        case "Mul", [a, b]:
            return polynomial.polymul(a, b)
        case "Div", [a, b] if len(b) == 1 and b[0]:
            return np.asarray(a / b)
        case "Scale", [a]:
            return polynomial.polyadd(a * node.op.scale, [node.op.shift])  # type: ignore[attr-defined]
        case "Pow", [a] if (exponent := node.op.arguments().get("exponent")) in (2, 3):
            return polynomial.polypow(a, int(exponent))
    return None


def _is(coefficients: Array | None, expected: list[float]) -> bool:
    """To within the rounding of constants to float32."""
    fits = coefficients is not None and len(coefficients) == len(expected)
    return fits and bool(np.allclose(np.asarray(coefficients), expected, rtol=3e-7, atol=0))


def recognize_gelu(graph: Graph, node: Node) -> bool:
    constant, factors = _factors(graph, node, _DEPTH) or (0, [])
    if constant != 0.5 or len(factors) != 2 or not node.runs_with(node):
        return False
    for x, gate in (factors, factors[::-1]):
        for curve in (value.producer for value in (gate.producer.inputs if gate.producer else ())):
            if (
                curve
                and curve.op.type_name in _INNER
                and _is(_polynomial(graph, gate, curve.outputs[0], 1), [1, 1])
                and _is(_polynomial(graph, curve.inputs[0], x), _INNER[curve.op.type_name])
                and x.spec
                and x.spec == node.outputs[0].spec == Spec(x.spec.shape, FLOAT32)
            ):
                g = GraphEmitter(graph, node)
                g.replace(g.emit(Gelu(fast_gelu=curve.op.type_name == "Tanh"), x))
                return True
    return False

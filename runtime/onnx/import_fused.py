"""Definitions of the fused operators that ONNX Runtime's optimizer writes into a model."""

import functools

from onnx import FunctionProto, NodeProto

from recaffe.operators import require
from recaffe.runtime.onnx.functions import DEFINITIONS, Body, definition

_WITH_RMS_NORM = 23  # the first opset that has it


def _gelu(approximate: str, node: NodeProto) -> FunctionProto:
    f = Body(node, 2)
    return f.giving(f("Gelu", f.plus(*f.inputs), approximate=approximate))


_GELUS = dict(Gelu="none", BiasGelu="none", FastGelu="tanh")
DEFINITIONS |= {f"com.microsoft.{kind}": functools.partial(_gelu, form) for kind, form in _GELUS.items()}


@definition("com.microsoft.QuickGelu")
def _quick_gelu(node: NodeProto) -> FunctionProto:
    f = Body(node, 1)
    (x,) = f.inputs
    return f.giving(f("Mul", x, f("Sigmoid", f.times(x, f.attributes.get("alpha", 1.702)))))


@definition("com.microsoft.FusedMatMul")
def _fused_product(node: NodeProto) -> FunctionProto:
    f = Body(node, 2)

    def operand(x: str, side: str) -> str:
        x = f("Einsum", x, equation="i...j->...ij") if f.attributes.get(f"transBatch{side}") else x
        return f("Einsum", x, equation="...ij->...ji") if f.attributes.get(f"trans{side}") else x

    return f.giving(f.times(f("MatMul", *map(operand, f.inputs, "AB")), f.attributes.get("alpha", 1)))


@definition("SimplifiedLayerNormalization")
def _rms_norm(node: NodeProto) -> FunctionProto:
    f = Body(node, 2, _WITH_RMS_NORM)
    return f.giving(f("RMSNormalization", *f.inputs, **f.attributes))


def _normalized_sum(kind: str, f: Body, node: NodeProto) -> FunctionProto:
    """The fourth output is the sum."""
    require(not any(node.output[1:3]), "its statistics, which are for training, are not translated")
    x, skip, *weights, bias = f.inputs
    total = f("Add", f.plus(x, bias), skip)
    return f.giving(f(kind, total, *weights, epsilon=f.attributes.get("epsilon", 1e-12)), "", "", total)


@definition("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(node: NodeProto) -> FunctionProto:
    return _normalized_sum("LayerNormalization", Body(node, 5), node)


@definition("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(node: NodeProto) -> FunctionProto:
    return _normalized_sum("RMSNormalization", Body(node, 4, _WITH_RMS_NORM), node)

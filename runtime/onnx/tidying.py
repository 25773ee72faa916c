"""Rewrites of the nodes that the rules wrote one operator at a time, into the forms that runtimes fuse."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from recaffe.runtime.graph.ir import Value
from recaffe.runtime.onnx.steps import Body, Step, stored
from recaffe.runtime.onnx.writer import constant

# A Transpose may as well come after these as before.
_IN_ANY_ORDER = "Add Clip Concat DequantizeLinear LeakyRelu Mul QuantizeLinear Relu Sigmoid Sub Tanh"
_MOVES = ("Transpose", "Flatten", "Reshape")
_SMALL = 256  # such a constant is best left in the subgraph that reads it
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm")

# The step that gives each value.
_Makers = dict[Value | None, Step]
# It gives the steps that take one's place. The last has the same outputs.
_Rewrite = Callable[[Step, _Makers], Iterator[Step]]


def tidied(main: Body) -> Body:
    for rewrite in (_fold_into_weights, _sink_transposes, _requantize, _fold_into_norm, _sharing()):
        main = _rewritten(main, rewrite, {})
    return main


def _rewritten(body: Body, rewrite: _Rewrite, makers: _Makers) -> Body:
    def source(x: Value | None) -> Value | None:
        return makers[x].inputs[0] if _kind(x, makers) == "Identity" else x

    steps = []
    for old in body.steps:
        bodies = {name: _rewritten(inner, rewrite, makers) for name, inner in old.bodies.items()}
        step = old._replace(inputs=list(map(source, old.inputs)), attributes=old.attributes | bodies)
        for new in rewrite(step, makers):
            makers |= dict.fromkeys(new.outputs, new)
            steps.append(new)
    return body._replace(steps=steps)


def _kind(value: Value | None, makers: _Makers) -> str:
    return makers[value].kind if value in makers else ""


def _is_scalar(x: Value | None) -> bool:
    return x is None or (x.constant is not None and not stored(x).ndim)


def _dequantizing(value: Value | None, makers: _Makers) -> Step | None:
    """The DequantizeLinear that gives a value, if that has one scale for the whole tensor."""
    is_plain = _kind(value, makers) == "DequantizeLinear" and all(map(_is_scalar, makers[value].inputs[1:]))
    return makers[value] if is_plain else None


def _fold_into_weights(step: Step, makers: _Makers) -> Iterator[Step]:
    """Quantized weights are stored in the order and the shape in which they are read."""
    source = _dequantizing(step.inputs[0], makers) if step.kind in _MOVES else None
    if step.kind == "Transpose" and _kind(step.inputs[0], makers) == "DequantizeLinear":
        source = None if makers[step.inputs[0]].attributes.get("block_size") else makers[step.inputs[0]]
    operands = [source.inputs[0], *step.inputs[1:]] if source else []
    arrays = [stored(x) for x in operands if x and x.constant is not None]
    if not source or len(arrays) < len(operands) or not all(np.all(shape) for shape in arrays[1:]):
        yield step
        return
    weights, name = arrays[0], source.inputs[0].name if source.inputs[0] else ""
    if step.kind == "Transpose":
        weights = weights.transpose(order := step.attributes["perm"])
        if (axis := source.attributes.get("axis")) is not None:
            source = source._replace(attributes={"axis": order.index(axis % len(order))})
    elif step.kind == "Flatten":
        axis = step.attributes["axis"]
        weights = weights.reshape([np.prod(part, dtype=int) for part in np.split(weights.shape, [axis])])
    else:
        weights = weights.reshape(arrays[1])
    yield source._replace(inputs=[constant(weights, name), *source.inputs[1:]], outputs=step.outputs)


def _sink_transposes(step: Step, makers: _Makers) -> Iterator[Step]:
    """An NHWC layer has a Transpose on each side. Moved past what lies between two layers, they cancel."""
    turned = {x: makers[x] for x in step.inputs if _kind(x, makers) == "Transpose"}
    orders = {tuple(each.attributes.get("perm") or ()) for each in turned.values()}
    order = orders.pop() if len(orders) == 1 else ()
    inputs = [turned[x].inputs[0] if x in turned else x for x in step.inputs]
    if order and step.kind == "Transpose":
        both = [order[axis] for axis in step.attributes["perm"]]
        kind, attributes = ("Identity", {}) if both == sorted(both) else ("Transpose", {"perm": both})
        yield Step(kind, inputs, step.outputs, attributes)
    elif (
        order
        and step.kind in _IN_ANY_ORDER.split()
        and all(x in turned or _is_scalar(x) for x in step.inputs)
    ):
        axis = {"axis": order[step.attributes["axis"]]} if step.kind == "Concat" else {}
        inner = Value("")  # not the blob, whose axes are in another order
        yield Step(step.kind, inputs, [inner], step.attributes | axis)
        yield Step("Transpose", [inner], step.outputs, {"perm": list(order)})
    else:
        yield step


def _requantize(step: Step, makers: _Makers) -> Iterator[Step]:
    """A product runs on integers only if it reads a DequantizeLinear, so one follows any reshaping."""
    x = moved = step.inputs[0] if step.kind in _PRODUCTS else None
    while _kind(x, makers) in _MOVES:
        x = makers[x].inputs[0]
    if x is not moved and (source := _dequantizing(x, makers)):
        integers, reals = Value(""), Value("")
        yield Step("QuantizeLinear", [moved, *source.inputs[1:]], [integers], {})
        yield Step("DequantizeLinear", [integers, *source.inputs[1:]], [reals], {})
        step = step._replace(inputs=[reals, *step.inputs[1:]])
    yield step


def _fold_into_norm(step: Step, makers: _Makers) -> Iterator[Step]:
    """A LayerNormalization that neither scales nor shifts takes over the Mul and the Add after it."""
    if step.kind in ("Mul", "Add") and _kind(step.inputs[0], makers) == "LayerNormalization":
        norm, weights = makers[step.inputs[0]], step.inputs[1]
        arrays = [stored(x) for x in (*norm.inputs[1:], weights) if x and x.constant is not None]
        is_plain = len(arrays) == len(norm.inputs) == 2 and len(norm.outputs) == 1
        if is_plain and arrays[0].shape == arrays[1].shape:
            if step.kind == "Add":
                step = norm._replace(inputs=[*norm.inputs, weights], outputs=step.outputs)
            elif (arrays[0] == 1).all():
                step = norm._replace(inputs=[norm.inputs[0], weights], outputs=step.outputs)
    yield step


def _sharing() -> _Rewrite:
    """Each layer that reads a shared weight has transposed or cast a copy. The file needs only one."""
    firsts: dict[Hashable, Value] = {}

    @functools.cache
    def first(x: Value | None) -> Value | None:
        if x is None or x.constant is None or (array := stored(x)).size <= _SMALL or array.dtype.hasobject:
            return x
        digest = hashlib.sha256(np.ascontiguousarray(array).data).digest()
        return firsts.setdefault((array.dtype, array.shape, digest), x)

    return lambda step, _: iter([step._replace(inputs=list(map(first, step.inputs)))])

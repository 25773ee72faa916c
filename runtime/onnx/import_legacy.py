"""The first opsets, and the experimental operators that ONNX has withdrawn."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, defs, helper, numpy_helper

from recaffe.operators import require
from recaffe.runtime.onnx.reader import Known, Reader, constant, rule

# The oldest that the rules read. Before it, onnx infers few shapes.
OLDEST_OPSET = 6
# They have no schema at that opset, so their rules state the defaults and the results' sizes.
WITHDRAWN = ("Affine", "Crop", "ImageScaler", "Split-1", "Tile-1")


def upgraded(node: NodeProto, opset: int) -> list[NodeProto]:
    """A node of opset 1 to 6, as opset 6 spells it."""
    if node.op_type in WITHDRAWN:
        return [node]
    kind, declared = node.op_type, defs.get_schema(node.op_type, opset).attributes
    given = {entry.name: entry for entry in node.attribute if entry.name != "consumed_inputs"}
    changes: dict[str, Any] = {}
    inputs, before = list(node.input), []
    if (kind == "Tile" and opset < OLDEST_OPSET) or (kind == "Split" and opset < 2 and len(inputs) > 1):
        kind += "-1"
    if "is_test" in declared and "is_test" not in given:
        changes["is_test"] = 1  # exporters left it out
    elif kind == "Cast" and "to" in given and given["to"].s:
        changes["to"] = TensorProto.DataType.Value(given["to"].s.decode().upper())
    elif kind == "Concat" and "axis" not in given and opset < 4:
        changes["axis"] = 1
    elif kind == "Pad" and "paddings" in given:
        changes["pads"] = list(given.pop("paddings").ints)
    elif kind.endswith("LpPool") and "p" in given and given["p"].f:
        require(given["p"].f % 1 == 0, f"p={given['p'].f} is not translated")
        changes["p"] = int(given["p"].f)
    elif kind == "Reshape" and "shape" in given:
        inputs.append(f"{''.join(node.output)}/new shape")
        shape = numpy_helper.from_array(np.array(given.pop("shape").ints, np.int64))
        before.append(helper.make_node("Constant", [], inputs[-1:], value=shape))
    given |= {name: helper.make_attribute(name, value) for name, value in changes.items()}
    return [*before, NodeProto(op_type=kind, input=inputs, output=node.output, attribute=given.values())]


def _like(y: Known, x: Known) -> Known:
    y.dtype, y.sizes = x.dtype, x.sizes
    return y


@rule("Tile-1")
def _first_tile(g: Reader, x: Known, tiles: Known, axis: Known) -> Known:
    """It repeats one axis, as Caffe2's does. Its settings are floats."""
    y = g("Tile", x, *(g("FlattenToVec", g.cast(setting, np.int64)) for setting in (tiles, axis)))
    y.dtype, y.sizes = x.dtype, x.sizes and (None,) * x.rank
    return y


@rule("Split-1")
def _first_split(g: Reader, x: Known, split: Known, *, axis: int = 0) -> list[Known]:
    parts = g.several("Split", len(g.outputs), x, g.cast(split, np.int64), axis=axis)
    for y in parts:
        y.dtype, y.sizes = x.dtype, x.sizes and (None,) * x.rank
    return parts


@rule("Affine")
def _affine(g: Reader, x: Known, *, alpha: float = 1.0, beta: float = 0.0) -> Known:
    return _like(g("Scale", x, scale=alpha, bias=beta), x)


@rule("ImageScaler")
def _image_scaler(g: Reader, x: Known, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Known:
    y = g.scaled(x, scale)
    return _like(g("Add", y, constant(bias, x.dtype or np.float32), broadcast=True, axis=1) if bias else y, x)


@rule("Crop")
def _crop(g: Reader, x: Known, *, border: Sequence[int], scale: Sequence[int] = ()) -> Known:
    """`scale` is the height and width to keep, in place of the borders at the right and the bottom."""
    require(
        len(border) == 4 and len(scale) in (0, 2), "it needs 4 values for border, and 2 or none for scale"
    )
    require(min([*border, *scale]) >= 0, "border and scale cannot be negative")
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-1 - bottom, -1 - right]
    y = _like(g("Slice", x, starts=[0, 0, top, left], ends=[-1, -1, *ends]), x)
    if x.sizes is not None:
        cuts = zip(x.sizes[2:], (top + bottom, left + right))
        kept = [n - cut if isinstance(n, int) else None for n, cut in cuts]
        y.sizes = (*x.sizes[:2], *(scale or kept))
    return y

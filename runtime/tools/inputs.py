"""What to feed a model, where the user gives only a part of that."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.operators.layout import Ordered
from recaffe.operators.quantized import UINT8
from recaffe.operators.spec import BOOL, FLOAT32, INT32, DType
from recaffe.operators.tensor.permutations import Permutation, Transpose
from recaffe.operators.tensor.shapes import View
from recaffe.proto import RecaffeError, WorkspaceError
from recaffe.runtime.graph.ir import Node, Value
from recaffe.runtime.loading import ModelFiles, TensorType
from recaffe.runtime.tools.inspection import Inspection
from recaffe.runtime.tools.signature import CAMERA_INPUT, taken_by_its_layer
from recaffe.runtime.tools.text import shape_text

_TYPE_OF_PORT = {"int": INT32, "bool": BOOL}
_USUAL_SIDES = (224, 227, 299, 256, 32, 28)
_CHANNELS = (1, 3, 4)


def seeded(specs: Mapping[str, Spec], indices: int = 1) -> dict[str, Array]:
    """Floats from 0 to 1, and any bytes. Other integers are often indices, so they are below `indices`."""
    rng = np.random.RandomState(0)
    limits = {
        name: 256 if x.dtype == UINT8 else 1 if x.dtype.kind == "f" else indices for name, x in specs.items()
    }
    arrays = {name: rng.random_sample(spec.shape) * limits[name] for name, spec in specs.items()}
    return {
        name: np.asarray(x if specs[name].dtype.kind == "f" else np.floor(x), specs[name].dtype)
        for name, x in arrays.items()
    }


def with_declared(model: ModelFiles, given: Mapping[str, Spec]) -> dict[str, Spec]:
    """`ModelFiles.completed` for a model that will run, with a warning if a size is still free."""
    specs, free = model.completed(given), model.free_sizes(given)
    if free:
        example = next(name for name in specs if name not in given and set(free) & {*model.sizes[name]})
        cure = (
            f"give the sizes that you use, as in --shape {example}={','.join(map(str, specs[example].shape))}"
        )
        warnings.warn(f"the model leaves {' and '.join(free)} free, so 1 is used; {cure}", stacklevel=2)
    return specs


def example_specs(inspection: Inspection, given: Mapping[str, Spec]) -> dict[str, Spec]:
    """For all the inputs: as given, as declared, as the init net's dummy, or as the first layer suggests."""
    specs = with_declared(inspection.model, given)
    missing = [x for x in inspection.graph.inputs if x.name in inspection.inputs and x.name not in specs]
    if not missing:
        return specs
    filled = inspection.filled
    guesses = [{x.name: taken_by_its_layer(x, filled, side) for x in missing} for side in _USUAL_SIDES]
    for guess in ({name: filled.get(name, spec) for name, spec in guesses[0].items()}, *guesses):
        found = {name: spec for name, spec in guess.items() if spec}
        with contextlib.suppress(RecaffeError):
            if len(found) == len(missing) and inspection.infer(specs | found, strict=True):
                shapes = ", ".join(f"{name!r} is {shape_text(x.shape)}" for name, x in found.items())
                warnings.warn(f"no shape is given or declared, so {shapes}", stacklevel=2)
                return specs | found
    name = next((name for name, spec in guesses[0].items() if not spec), missing[0].name)
    cure = f"as in --input {name}=FILE or --shape {name}=1,3,224,224"
    raise WorkspaceError(f"the shape of the input {name!r} is not known; give it a value or a shape, {cure}")


def element_type(inspection: Inspection, name: str) -> DType:
    """The type that the model declares for an input, or else that its readers ask for."""
    if declared := inspection.model.types.get(name, TensorType()).dtype:
        return declared
    for value, node in _readers(inspection, name):
        ports = node.op.signature.inputs
        kind = ports[min(node.inputs.index(value), len(ports) - 1)].kind if ports else None
        if kind in _TYPE_OF_PORT and not node.bodies:
            return UINT8 if node.op.type_name == CAMERA_INPUT else _TYPE_OF_PORT[kind]
    return FLOAT32


def _readers(inspection: Inspection, name: str) -> Iterator[tuple[Value, Node]]:
    """The nodes that read an input, as it is or through views."""
    waiting = [x for x in inspection.graph.inputs if x.name == name]
    for value in waiting:
        for node in value.uses:
            yield value, node
            waiting += node.outputs[:1] if isinstance(node.op, View) and node.inputs[0] is value else []


def image_type(inspection: Inspection, name: str) -> tuple[str, TensorType]:
    """The order in which an input takes an image, and whatever else is known of that input."""
    declared = inspection.model.types.get(name, TensorType())
    shape = declared.shape or ()
    if len(shape) == 4 and (shape[1] in _CHANNELS) != (shape[3] in _CHANNELS):
        return "NHWC" if shape[3] in _CHANNELS else "NCHW", declared
    value = next((x for x in inspection.graph.inputs if x.name == name), None)
    while value and (node := next((n for n in value.uses if n.op.type_name != "Shape"), None)):
        op = node.op
        if op.type_name == CAMERA_INPUT:
            return "NHWC", TensorType(UINT8, (None, None, None, 4))
        if isinstance(op, Permutation):
            moves_channels = (
                op.axes == (0, 3, 1, 2) if isinstance(op, Transpose) else op.type_name == "NHWC2NCHW"
            )
            return "NHWC" if moves_channels else "NCHW", declared
        if isinstance(op, Ordered):
            return op.order, declared
        value = next(iter(node.outputs), None)
    return "NCHW", declared


def declared_image_size(inspection: Inspection, name: str, order: str) -> tuple[int, int]:
    """The height and width that the model declares for an input, or that the init net's dummy has."""
    shape = inspection.model.types.get(name, TensorType()).shape
    if shape is None and name in inspection.filled:
        shape = inspection.filled[name].shape
    if shape and len(shape) == 4:
        height, width = shape[1:3] if order == "NHWC" else shape[2:]
        if height and width:
            return height, width
    raise WorkspaceError(f"the model declares no image size for {name!r}; give one, as in --size 224")

"""Write a model as ONNX, and check it in ONNX Runtime if that is installed.

examples:
  recaffe export init_net.pb predict_net.pb --shape data=1,3,227,227 --output model.onnx
  recaffe export init_net.pb predict_net.pb --input data=photo.npy --output model.onnx --json
  recaffe export init_net.pb predict_net.pb --shape 1,3,227,227 --dims 1,3,height,width --output model.onnx
"""

import argparse
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.proto import FormatError, NetDef, RecaffeError, WorkspaceError
from recaffe.proto.files import write_file
from recaffe.runtime.cases.comparison import relative_error
from recaffe.runtime.cli import common, feeds, models, outputs
from recaffe.runtime.graph.parsing import net_outputs
from recaffe.runtime.jobs.conversion import Converter
from recaffe.runtime.loading import ModelFiles, Sizes
from recaffe.runtime.predictor import by_name
from recaffe.runtime.tools.inputs import seeded
from recaffe.runtime.tools.inspection import Inspection
from recaffe.runtime.tools.text import shape_text
from recaffe.runtime.workspace import Workspace

_LARGEST_FILE = 2**31 - 1  # that protocol buffers can hold
_TOLERANCE, _BYTE_TOLERANCE = 1e-4, 0.01  # a pixel may be rounded the other way
_INEXACT = ("QuantizeLinear", "RandomNormalLike", "RandomUniformLike")

_Dims = dict[str, list[int | str]]


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument("--output", required=True, type=Path, metavar="FILE.onnx", help="where to write it")
    feeds.add_shapes(parser, "an input's shape and type")
    feeds.add_inputs(parser, "an example input, for its shape and the check")
    parser.add_argument(
        "--dims",
        action="append",
        default=[],
        type=_named_dims,
        metavar="NAME=batch,3,height,width",
        help="an input's shape with a word for each size to leave free; by default the batch size is free, "
        "as are a detector's image size and what an .onnx file leaves free",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="SHARE",
        help="how far an output may be off, as a share of its largest value; by default 1e-4, "
        "0.01 for bytes, and any amount for a quantized or random model",
    )
    parser.add_argument("--no-check", action="store_true", help="do not run it in ONNX Runtime")
    models.add_allow_files(parser)
    outputs.add_force(parser)
    common.add_json(parser)


def _named_dims(text: str) -> tuple[str, list[int | str]]:
    name, _, rest = text.rpartition("=")
    sizes = [size.strip() for size in rest.split(",")]
    if not all(size.isdecimal() or size.isidentifier() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected something like data=batch,3,height,width, got {text!r}")
    return name, [int(size) if size.isdecimal() else size for size in sizes]


def execute(options: argparse.Namespace) -> int:
    from recaffe.runtime.onnx import OPSET  # it needs an extra

    outputs.check_targets(options, [options.output], feeds.input_files(options))
    inspection = Inspection(source := models.read_model(options))
    models.refuse_files(source, options)
    given = feeds.given_specs(inspection, options.shape, feeds.read_inputs(options, inspection))
    inputs = _inputs(inspection, given)
    inputs |= unfed_image_infos(inspection, inputs)
    model, workspace = write_onnx(options.output, source, inputs, by_name(inspection.inputs, options.dims))
    ends = {side: _declared(getattr(model.graph, side)) for side in ("input", "output")}

    errors: dict[str, float] = {}
    note = "" if options.no_check else "Not checked; for that, pip install onnxruntime."
    if not options.no_check and importlib.util.find_spec("onnxruntime"):
        errors, note = _check(options.output, inspection, workspace, given, inputs, ends["output"])
    tolerance = _default_tolerance(model.graph) if options.tolerance is None else options.tolerance
    if errors and options.tolerance is None and tolerance == np.inf:
        note += "\nRuntimes round to 8 bits and draw at random differently, so only --tolerance limits that."
    if options.json:
        shown = {name: error if np.isfinite(error) else None for name, error in errors.items()}
        summary = {"file": str(options.output), "opset": OPSET, "nodes": len(model.graph.node)}
        common.print_json(
            summary | {"inputs": ends["input"], "outputs": ends["output"], "errors": shown or None}
        )
    else:
        rows = [(side, name, shape_text(shape)) for side in ends for name, shape in ends[side].items()]
        title = f"Wrote {options.output}: {len(model.graph.node)} nodes, opset {OPSET}"
        common.print_table(title, ["role", "name", "shape"], rows)
        print(note, end="\n" * bool(note))
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        raise RecaffeError(f"ONNX Runtime's {', '.join(wrong)} is off by more than {tolerance:g}")
    return 0


def write_onnx(
    path: Path, source: ModelFiles, inputs: Mapping[str, Spec], dims: _Dims | None = None
) -> tuple[Any, Workspace]:
    """Gives the ModelProto, and a workspace with its weights."""
    from recaffe.runtime.onnx import workspace_to_onnx

    workspace = Workspace(device="cpu")
    workspace.run_net_once(source.init or NetDef())
    model = workspace_to_onnx(
        workspace, source.predict, inputs, _free_dims(source, inputs) | (dims or {}) or None
    )
    for output in model.graph.output:
        _complete(output.type.tensor_type, source.sizes.get(output.name))
    if model.ByteSize() > _LARGEST_FILE:
        raise FormatError("the weights are more than the 2 GB that one ONNX file holds")
    write_file(path, model.SerializeToString())
    return model, workspace


def unfed_image_infos(inspection: Inspection, inputs: Mapping[str, Spec]) -> dict[str, Spec]:
    """A detector's `im_info` is an input, even where the init net has a stand-in for it."""
    from recaffe.runtime.onnx.exporting import image_infos

    names = (name for name in image_infos(inspection.graph) if name not in inputs)
    return {name: inspection.filled[name] for name in names if name in inspection.filled}


def _complete(tensor: Any, declared: Sizes | None) -> None:
    """Give an output the rank that the model's file declares, if that could not be worked out."""
    if declared is not None and not tensor.HasField("shape"):
        tensor.shape.SetInParent()
        for _ in declared:
            tensor.shape.dim.add()


def _free_dims(source: ModelFiles, inputs: Mapping[str, Spec]) -> _Dims:
    """What the model's file leaves free stays so."""
    declared = {name: source.sizes.get(name, ()) for name in inputs}
    return {
        name: [size if isinstance(size, str) else n for size, n in zip(sizes, inputs[name].shape)]
        for name, sizes in declared.items()
        if len(sizes) == inputs[name].ndim and any(isinstance(size, str) for size in sizes)
    }


def _inputs(inspection: Inspection, given: Mapping[str, Spec]) -> dict[str, Spec]:
    if not (specs := inspection.model.completed(given)):
        name = "".join(inspection.inputs[:1])
        raise WorkspaceError(f"give the shape of each input, as in --shape {name}=1,3,224,224")
    arrays = {name: spec.data for name, spec in specs.items() if spec.data is not None}
    return specs | {name: Spec.of(array) for name, array in Converter(inspection.model)(arrays).items()}


def _declared(ends: Any) -> _Dims:
    shapes = ((end.name, end.type.tensor_type.shape.dim) for end in ends)
    return {
        name: [d.dim_value if d.HasField("dim_value") else d.dim_param or "?" for d in shape]
        for name, shape in shapes
    }


def _default_tolerance(graph: Any) -> float:
    from onnx import TensorProto

    if _is_inexact(graph):
        return np.inf
    gives_bytes = all(output.type.tensor_type.elem_type == TensorProto.UINT8 for output in graph.output)
    return _BYTE_TOLERANCE if gives_bytes else _TOLERANCE


def _is_inexact(graph: Any) -> bool:
    """Whether two runtimes that are both right may give different results."""
    return any(
        node.op_type.endswith(_INEXACT) or any(_is_inexact(attribute.g) for attribute in node.attribute)
        for node in graph.node
    )


def _example(inspection: Inspection, inputs: Mapping[str, Spec]) -> dict[str, Array]:
    """The given values, and made-up ones for the rest. A detector is told the size of its image."""
    from recaffe.runtime.onnx.exporting import image_axes, image_infos

    made_up = seeded({name: spec for name, spec in inputs.items() if spec.data is None})
    image = next((spec.shape for spec in inputs.values() if spec.ndim == 4), None)
    for name in image_infos(inspection.graph):
        if image and name in made_up:
            made_up[name][:] = (*(image[axis] for axis in image_axes(image)), 1)
    return {name: made_up[name] if spec.data is None else spec.data for name, spec in inputs.items()}


def _check(
    path: Path, inspection: Inspection, workspace: Workspace, given: Mapping[str, Spec],
    inputs: Mapping[str, Spec], shapes: _Dims,
) -> tuple[dict[str, float], str]:  # fmt: skip
    """How far each of ONNX Runtime's outputs is from recaffe's, and that in words."""
    net, fed = inspection.model.predict, _example(inspection, inputs)
    for name, array in fed.items():
        workspace.feed_blob(name, array)
    try:
        workspace.run_net_once(net)
    except RecaffeError:
        if not (free := " and ".join(inspection.model.free_sizes(given))):
            raise
        return {}, f"Not checked, as it does not run with 1 for {free}; give --shape or --input."
    names = net.external_output or [value.name for value in net_outputs(net, inspection.graph)]
    expected = {name: workspace.fetch_blob(name) for name in names}
    found = zip(expected.items(), _in_onnx_runtime(path, fed), shapes.values())
    errors = {name: _error(got, want, shape[:1] == ["?"]) for (name, want), got, shape in found}
    note = f"ONNX Runtime differs from recaffe by {max(errors.values()):.1g} of the largest value."
    if empty := [name for name, want in expected.items() if not want.size]:
        note += f"\nThis input leaves {', '.join(map(repr, empty))} empty; another --input could check more."
    return errors, note


def _in_onnx_runtime(path: Path, fed: Mapping[str, Array]) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3  # errors only
    try:
        return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"]).run(None, fed)
    except Exception as error:  # its errors share no base class
        raise RecaffeError(f"wrote {path}, but ONNX Runtime cannot run it: {error}") from None


def _error(got: Array, want: Array, has_chosen_rows: bool) -> float:
    """Rows that were chosen by their scores may come in another order, where two scores all but tie."""
    if got.shape != want.shape:
        return np.inf
    want = want.view(got.dtype) if want.dtype.names else want  # a quantized output is its integers
    error = relative_error(got, want)
    return min(error, relative_error(np.sort(got, 0), np.sort(want, 0))) if has_chosen_rows else error

"""Write a model as ONNX, and check it in ONNX Runtime if that is installed.

examples:
  recaffe export init_net.pb predict_net.pb --shape data=1,3,227,227 --output model.onnx
  recaffe export init_net.pb predict_net.pb --input data=photo.npy --output model.onnx --json
"""

import argparse
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recaffe.operators import Spec
from recaffe.proto import FormatError, NetDef, RecaffeError, WorkspaceError
from recaffe.proto.files import write_file
from recaffe.runtime.cases.comparison import relative_error
from recaffe.runtime.cli import common, feeds, models, outputs
from recaffe.runtime.graph.parsing import Parser, net_outputs
from recaffe.runtime.jobs.conversion import Converter
from recaffe.runtime.loading import ModelFiles
from recaffe.runtime.tools.inspection import Inspection
from recaffe.runtime.tools.text import shape_text
from recaffe.runtime.workspace import Workspace

_LARGEST_FILE = 2**31 - 1  # that protocol buffers can hold


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument("--output", required=True, type=Path, metavar="FILE.onnx", help="where to write it")
    feeds.add_shapes(parser, "an input's shape and type; its first dimension is left free")
    feeds.add_inputs(parser, "an example input, for its shape and the check")
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-4,
        metavar="SHARE",
        help="how far an output may be off, as a share of its largest value; by default 1e-4",
    )
    parser.add_argument("--no-check", action="store_true", help="do not run it in ONNX Runtime")
    models.add_allow_files(parser)
    outputs.add_force(parser)
    common.add_json(parser)


def execute(options: argparse.Namespace) -> int:
    from recaffe.runtime.onnx import OPSET, workspace_to_onnx  # it needs an extra

    outputs.check_targets(options, [options.output], feeds.input_files(options))
    source, workspace = models.read_model(options), Workspace(device="cpu")
    models.refuse_files(source, options)
    workspace.run_net_once(source.init or NetDef())
    net, inputs = source.predict, _inputs(options, source)
    model = workspace_to_onnx(workspace, net, inputs)
    if model.ByteSize() > _LARGEST_FILE:
        raise FormatError("the weights are more than the 2 GB that one ONNX file holds")
    write_file(options.output, model.SerializeToString())

    checking = not options.no_check and importlib.util.find_spec("onnxruntime")
    errors = _compare(options.output, net, workspace, inputs) if checking else {}
    ends = {side: _declared(getattr(model.graph, side)) for side in ("input", "output")}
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
        if errors:
            print(f"ONNX Runtime differs from recaffe by {max(errors.values()):.1g} of the largest value.")
        elif not options.no_check:
            print("Not checked; for that, pip install onnxruntime.")
    if wrong := [name for name, error in errors.items() if not error <= options.tolerance]:
        raise RecaffeError(f"ONNX Runtime's {', '.join(wrong)} is off by more than {options.tolerance:g}")
    return 0


def _inputs(options: argparse.Namespace, source: ModelFiles) -> dict[str, Spec]:
    inspection = Inspection(source)
    specs = source.completed(
        feeds.given_specs(inspection, options.shape, feeds.read_inputs(options, inspection))
    )
    if not specs:
        name = "".join(inspection.inputs[:1])
        raise WorkspaceError(f"give the shape of each input, as in --shape {name}=1,3,224,224")
    arrays = {name: spec.data for name, spec in specs.items() if spec.data is not None}
    return specs | {name: Spec.of(array) for name, array in Converter(source)(arrays).items()}


def _declared(ends: Any) -> dict[str, list[Any]]:
    shapes = ((end.name, end.type.tensor_type.shape.dim) for end in ends)
    return {
        name: [d.dim_value if d.HasField("dim_value") else d.dim_param or "?" for d in shape]
        for name, shape in shapes
    }


def _compare(path: Path, net: NetDef, workspace: Workspace, inputs: Mapping[str, Spec]) -> dict[str, float]:
    """How far each of ONNX Runtime's outputs is from recaffe's."""
    import onnxruntime

    fed = {name: feeds.made_up(spec) if spec.data is None else spec.data for name, spec in inputs.items()}
    for name, array in fed.items():
        workspace.feed_blob(name, array)
    workspace.run_net_once(net)
    try:
        theirs = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, fed)
    except Exception as error:  # its errors share no base class
        raise RecaffeError(f"wrote {path}, but ONNX Runtime cannot run it: {error}") from None
    graph = Parser(editing=True).parse(net)
    names = net.external_output or [value.name for value in net_outputs(net, graph)]
    expected = {name: workspace.fetch_blob(name) for name in names}
    return {
        name: relative_error(got, want) if got.shape == want.shape else np.inf
        for (name, want), got in zip(expected.items(), theirs)
    }

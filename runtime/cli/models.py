"""The options that name a model, and loading it."""

import argparse
import warnings
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from recaffe.operators import Array, Spec
from recaffe.proto import NetDef, OperatorError, WorkspaceError, load_net
from recaffe.proto.errors import suggestion
from recaffe.runtime import loading
from recaffe.runtime.cli.common import add_encoding, add_threads_and_json, use_threads
from recaffe.runtime.cli.feeds import add_inputs, given_specs, read_inputs
from recaffe.runtime.file_access import require_no_files
from recaffe.runtime.jobs.conversion import Converter
from recaffe.runtime.loading import ModelFiles, TensorType, is_onnx
from recaffe.runtime.model import Model
from recaffe.runtime.predictor import Predictor
from recaffe.runtime.tools.inputs import seeded, with_declared
from recaffe.runtime.tools.inspection import Inspection


def input_specs(model: ModelFiles, shapes: Sequence[tuple[str, TensorType]]) -> dict[str, Spec]:
    """The declared inputs, changed by those of --shape."""
    return model.completed(given_specs(Inspection(model), shapes))


def add_model(parser: argparse.ArgumentParser, optional: bool = False, alone: bool = False) -> None:
    """With `alone`, a predict net will do without its init net."""
    nargs: Any = "?" if optional else None
    what = f"the init net, a Caffe 1 .prototxt or an .onnx file{', or a predict net alone' * alone}"
    parser.add_argument("init", metavar="INIT", nargs=nargs, help=what)
    parser.add_argument("predict", metavar="PREDICT", nargs="?", help="the predict net, or the .caffemodel")
    add_encoding(parser)
    parser.set_defaults(alone=alone)


def read_model(options: argparse.Namespace, partial: bool = False) -> ModelFiles:
    if is_onnx(options.init) and options.predict:
        options.parser.error(f"an .onnx file is a whole model, so {options.predict} is one too many")
    if is_onnx(options.init):
        return loading.read_model(options.init, partial=partial)
    if options.predict:
        return loading.read_model(options.init, options.predict, options.encoding, partial)
    if not options.alone:
        options.parser.error(
            "a model is two files, INIT and PREDICT (or .prototxt and .caffemodel), or one .onnx file"
        )
    return ModelFiles(None, load_net(options.init, options.encoding))


def add_running(parser: argparse.ArgumentParser) -> None:
    add_inputs(parser)
    parser.add_argument("--device", metavar="cpu|cuda[:ID]", help="run there, whatever the nets' options say")
    add_allow_files(parser)
    add_threads_and_json(parser)


def add_allow_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-files", action="store_true", help="let the model read and write files")


def refuse_files(model: ModelFiles, options: argparse.Namespace) -> None:
    for net in () if options.allow_files else (model.init or NetDef(), model.predict):
        require_no_files(net, "if you trust this model, pass --allow-files")


def load_predictor(model: ModelFiles, options: argparse.Namespace) -> Predictor:
    use_threads(options)
    refuse_files(model, options)
    return Predictor(
        model.init or NetDef(), model.predict, device=options.device, allow_files=options.allow_files
    )


def load_with_inputs(options: argparse.Namespace) -> tuple[Predictor, dict[str, Array]]:
    """With the inputs that --input gives, and made-up ones for --shape or for those that it declares."""
    inspection = Inspection(model := read_model(options))
    specs = with_declared(model, given_specs(inspection, options.shape, read_inputs(options, inspection)))
    arrays = {name: spec.data for name, spec in specs.items() if spec.data is not None}
    made_up = seeded({name: spec for name, spec in specs.items() if name not in arrays})
    return load_predictor(model, options), Converter(model)(made_up | arrays) if arrays else made_up


def fetched(inspection: Inspection, patterns: Sequence[str]) -> list[str]:
    """The blobs of --fetch. A pattern is tried on those that are written, then on layers, then on weights."""
    graph, names = inspection.graph, []
    filled = [name for op in (inspection.model.init or NetDef()).op for name in op.output]
    layers = [
        (node.origin.name, y.name) for node in graph.nodes if node.origin.name for y in node.outputs[:1]
    ]
    read = [value.name for value in graph.inputs]
    known = {*graph.written, *read, *filled}
    for pattern in patterns:
        sides = zip(graph.written, graph.written), layers, zip(read, read)
        matching = ([blob for name, blob in side if fnmatchcase(name, pattern)] for side in sides)
        if not (found := [pattern] if pattern in known else next(filter(None, matching), None)):
            raise WorkspaceError(f"no blob or layer matches {pattern!r}{suggestion(pattern, known)}")
        names += found
    return names


def load_model(inspection: Inspection, options: argparse.Namespace) -> Model:
    use_threads(options)
    refuse_files(inspection.model, options)
    outputs = [*inspection.outputs, *fetched(inspection, options.fetch)] if options.fetch else None
    return Model(inspection.model, outputs=outputs, device=options.device, allow_files=options.allow_files)


def warn_not_finite(names: Sequence[str], source: str = "") -> None:
    listed = ", ".join(map(repr, names[:4])) + ", ..." * (len(names) > 4)
    cure = "`recaffe compare` with the same model and input finds the layer where that starts"
    warnings.warn(f"NaN or infinity in {listed}{f' for {source}' * bool(source)}; {cure}", stacklevel=1)


def run_once(predictor: Predictor, inputs: Mapping[str, Array], hint: str) -> None:
    """`hint` is the option that gives an input, with {} for its name."""
    for name in () if inputs else predictor.inputs:
        if not predictor.workspace.has_blob(name):
            raise WorkspaceError(f"blob {name!r} has no value; give it one, as in {hint.format(name)}")
    try:
        predictor.run(inputs)
    except OperatorError as error:
        if inputs or not predictor.inputs:
            raise
        cure = f"give it a value, as in {hint.format(predictor.inputs[0])}"
        raise OperatorError(f"{error}; the input is only the init net's dummy, so {cure}") from None

"""The options that name a model, and loading it."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from recaffe.operators import Array, Spec
from recaffe.proto import NetDef, WorkspaceError, load_net
from recaffe.runtime import loading
from recaffe.runtime.cli.common import add_encoding, add_threads_and_json, use_threads
from recaffe.runtime.cli.feeds import add_inputs, made_up, read_inputs
from recaffe.runtime.file_access import require_no_files
from recaffe.runtime.jobs.conversion import Converter
from recaffe.runtime.loading import ModelFiles, is_onnx
from recaffe.runtime.model import Model
from recaffe.runtime.predictor import Predictor, by_name
from recaffe.runtime.tools.inspection import summarize


def input_specs(model: ModelFiles, given: Sequence[tuple[str, Spec]]) -> dict[str, Spec]:
    """The declared inputs, changed by those that are given. These may have no name."""
    names = () if all(name for name, _ in given) else summarize(model.predict, model.init).inputs
    return model.declared | by_name(names, given)


def add_model(parser: argparse.ArgumentParser, optional: bool = False, alone: bool = False) -> None:
    """With `alone`, a predict net will do without its init net."""
    nargs: Any = "?" if optional else None
    what = f"the init net, a Caffe 1 .prototxt or an .onnx file{', or a predict net alone' * alone}"
    parser.add_argument("init", metavar="INIT", nargs=nargs, help=what)
    parser.add_argument("predict", metavar="PREDICT", nargs="?", help="the predict net, or the .caffemodel")
    add_encoding(parser)
    parser.set_defaults(alone=alone)


def read_model(options: argparse.Namespace) -> ModelFiles:
    if is_onnx(options.init) and options.predict:
        options.parser.error(f"an .onnx file is a whole model, so {options.predict} is one too many")
    if is_onnx(options.init):
        return loading.read_model(options.init)
    if options.predict:
        return loading.read_model(options.init, options.predict, options.encoding)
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
    model, given = read_model(options), read_inputs(options)
    shapes = options.shape if given else input_specs(model, options.shape).items()
    predictor = load_predictor(model, options)
    inputs = by_name(predictor.inputs, [*((name, made_up(spec)) for name, spec in shapes), *given])
    return predictor, Converter(model)(inputs) if given else inputs


def load_model(files: ModelFiles, options: argparse.Namespace, more_outputs: Sequence[str]) -> Model:
    use_threads(options)
    refuse_files(files, options)
    outputs = [*summarize(files.predict, files.init).outputs, *more_outputs] if more_outputs else None
    return Model(files, outputs=outputs, device=options.device, allow_files=options.allow_files)


def run_once(predictor: Predictor, inputs: Mapping[str, Array], hint: str) -> None:
    """`hint` is the option that gives an input, with {} for its name."""
    for name in () if inputs else predictor.inputs:
        if not predictor.workspace.has_blob(name):
            raise WorkspaceError(f"blob {name!r} has no value; give it one, as in {hint.format(name)}")
    predictor.run(inputs)

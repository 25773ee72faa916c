"""The options that name a model, and loading it."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recaffe.operators import Array, Spec
from recaffe.proto import NetDef, WorkspaceError, load_net
from recaffe.runtime.cli.common import add_threads_and_json, use_threads
from recaffe.runtime.cli.feeds import add_inputs
from recaffe.runtime.file_access import require_no_files
from recaffe.runtime.predictor import Predictor, by_name, load_pair
from recaffe.runtime.tools.inspection import summarize


@dataclass(frozen=True)
class Model:
    init: NetDef | None
    predict: NetDef
    declared: dict[str, Spec] = field(default_factory=dict)  # the inputs that an ONNX file describes

    def specs(self, given: Sequence[tuple[str, Spec]]) -> dict[str, Spec]:
        """The declared inputs, changed by those that are given. These may have no name."""
        names = () if all(name for name, _ in given) else summarize(self.predict, self.init).inputs
        return self.declared | by_name(names, given)


def add_model(parser: argparse.ArgumentParser, optional: bool = False, alone: bool = False) -> None:
    """With `alone`, a predict net will do without its init net."""
    nargs: Any = "?" if optional else None
    what = f"the init net, binary or text; or an .onnx file{', or a predict net alone' * alone}"
    parser.add_argument("init", metavar="INIT", nargs=nargs, help=what)
    parser.add_argument("predict", metavar="PREDICT", nargs="?", help="the predict net")
    parser.set_defaults(alone=alone)


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


def read_model(options: argparse.Namespace) -> Model:
    if is_onnx(options.init):
        if options.predict:
            options.parser.error(f"an .onnx file is a whole model, so {options.predict} is one too many")
        from recaffe.runtime.onnx import declared_inputs, from_onnx  # it needs an extra

        return Model(*from_onnx(options.init), declared_inputs(options.init))
    if options.predict:
        return Model(*load_pair(options.init, options.predict))
    if not options.alone:
        options.parser.error("a model is two files, INIT and PREDICT, or one .onnx file")
    return Model(None, load_net(options.init))


def add_running(parser: argparse.ArgumentParser) -> None:
    add_inputs(parser)
    parser.add_argument("--device", metavar="cpu|cuda[:ID]", help="run there, whatever the nets' options say")
    add_allow_files(parser)
    add_threads_and_json(parser)


def add_allow_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-files", action="store_true", help="let the model read and write files")


def refuse_files(model: Model, options: argparse.Namespace) -> None:
    for net in () if options.allow_files else (model.init or NetDef(), model.predict):
        require_no_files(net, "if you trust this model, pass --allow-files")


def load_predictor(model: Model, options: argparse.Namespace) -> Predictor:
    use_threads(options)
    refuse_files(model, options)
    return Predictor(
        model.init or NetDef(), model.predict, device=options.device, allow_files=options.allow_files
    )


def run_once(predictor: Predictor, inputs: Mapping[str, Array], hint: str) -> None:
    """`hint` is the option that gives an input, with {} for its name."""
    for name in () if inputs else predictor.inputs:
        if not predictor.workspace.has_blob(name):
            raise WorkspaceError(f"blob {name!r} has no value; give it one, as in {hint.format(name)}")
    predictor.run(inputs)

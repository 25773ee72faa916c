"""The options that name a model and its inputs, and reading those."""

import argparse
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.proto import FormatError, NetDef, load_net
from recaffe.proto.files import FilePath, read_file
from recaffe.runtime.cli.common import add_threads_and_json, use_threads
from recaffe.runtime.file_access import require_no_files
from recaffe.runtime.jobs.inputs import ImageSettings, decode
from recaffe.runtime.predictor import Predictor


@dataclass(frozen=True)
class Model:
    init: NetDef | None
    predict: NetDef
    declared: dict[str, Spec] = field(default_factory=dict)  # the inputs that an ONNX file describes

    def specs(self, given: Sequence[tuple[str, Spec]]) -> dict[str, Spec]:
        return dict(given) if any(not name for name, _ in given) else self.declared | dict(given)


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
        return Model(load_net(options.init), load_net(options.predict))
    if not options.alone:
        options.parser.error("a model is two files, INIT and PREDICT, or one .onnx file")
    return Model(None, load_net(options.init))


def refuse_overwriting(options: argparse.Namespace, targets: Iterable[FilePath | None]) -> None:
    sources = [path for path in (options.init, options.predict) if path and os.path.exists(path)]
    for target in targets:
        if target and os.path.exists(target) and any(os.path.samefile(target, path) for path in sources):
            raise FormatError(f"writing {target} would replace the model itself; choose another name")


def add_shapes(parser: argparse.ArgumentParser, purpose: str) -> None:
    metavar = "NAME=1,3,224,224[:TYPE]"
    parser.add_argument(
        "--shape", action="append", default=[], type=_named_spec, metavar=metavar, help=purpose
    )


def _named_spec(text: str) -> tuple[str, Spec]:
    name, _, rest = text.rpartition("=")
    sizes, _, dtype = rest.partition(":")
    try:
        shape = tuple(int(size) for size in sizes.replace("x", ",").split(",") if size.strip())
        spec = Spec(shape, np.dtype(dtype or "float32"))
        if (
            min(shape, default=0) >= 0
            and spec.dtype.kind in "fiub"
            and math.prod(filter(None, shape)) < 2**48
        ):
            return name, spec
    except (ValueError, TypeError):
        pass
    raise argparse.ArgumentTypeError(f"expected something like data=1,3,224,224 or ids=8:int64, got {text!r}")


def made_up(spec: Spec) -> Array:
    """Integers are often indices, and 0 is the only one that is sure to be valid."""
    values = np.random.RandomState(0).random_sample(spec.shape) * (spec.dtype.kind == "f")
    return np.asarray(values, spec.dtype)


def add_inputs(parser: argparse.ArgumentParser, purpose: str = "an input") -> None:
    what = f"{purpose}: .npy, .npz or an image; NAME= may be left out"
    parser.add_argument("--input", action="append", default=[], metavar="NAME=FILE", help=what)
    images = parser.add_argument_group("images", "An image is fed as float32 NCHW: (pixel - mean) * scale.")
    images.add_argument(
        "--size", type=_size, metavar="H[xW]", help="scale it to cover this, and keep the centre"
    )
    for name, default in (("mean", 0), ("scale", 1)):
        what = f"one value, or one for each channel as it is fed (default {default})"
        images.add_argument(f"--{name}", type=_numbers, default=(default,), metavar="A[,B,C]", help=what)
    order = images.add_mutually_exclusive_group()
    order.add_argument(
        "--bgr", dest="channels", action="store_const", const="BGR", help="blue first, not red"
    )
    order.add_argument("--grey", dest="channels", action="store_const", const="L", help="one channel")


def _size(text: str) -> tuple[int, int]:
    sides = text.replace(",", "x").split("x")
    if len(sides) > 2 or not all(side.isdecimal() and 0 < int(side) <= 2**14 for side in sides):
        raise argparse.ArgumentTypeError(f"expected something like 224 or 320x480, got {text!r}")
    return int(sides[0]), int(sides[-1])


def _numbers(text: str) -> tuple[float, ...]:
    try:
        fractions = (part.partition("/") for part in text.split(","))
        return tuple(float(top) / float(bottom or 1) for top, _, bottom in fractions)
    except (ValueError, ZeroDivisionError):
        raise argparse.ArgumentTypeError(
            f"expected something like 104,117,123 or 1/255, got {text!r}"
        ) from None


def image_settings(options: argparse.Namespace) -> ImageSettings:
    return ImageSettings(options.size, options.mean, options.scale, options.channels or "RGB")


def split_input(text: str) -> tuple[str, str]:
    """The name, if there is one, and the path, which may itself hold an equals sign."""
    name, equals, path = text.partition("=")
    return (name, path) if equals and not os.path.exists(text) else ("", text)


def read_inputs(options: argparse.Namespace) -> list[tuple[str, Array]]:
    inputs = []
    for name, path in map(split_input, options.input):
        arrays = decode(path, read_file(path), image_settings(options))
        inputs += [(name, arrays[0][1])] if name and len(arrays) == 1 else arrays
    return inputs


def add_running(parser: argparse.ArgumentParser) -> None:
    add_inputs(parser)
    parser.add_argument("--device", metavar="cpu|cuda[:ID]", help="run there, whatever the nets' options say")
    add_allow_files(parser)
    add_threads_and_json(parser)


def add_allow_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-files", action="store_true", help="let the model read and write files")


def refuse_files(model: Model, options: argparse.Namespace) -> None:
    for net in () if options.allow_files else (model.init or NetDef(), model.predict):
        require_no_files(net, "pass --allow-files")


def load_predictor(model: Model, options: argparse.Namespace) -> Predictor:
    use_threads(options)
    refuse_files(model, options)
    return Predictor(
        model.init or NetDef(), model.predict, device=options.device, allow_files=options.allow_files
    )

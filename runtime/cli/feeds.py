"""The options that say what a model is fed: shapes, files and image settings."""

import argparse
import contextlib
import math
import os

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.proto import FormatError
from recaffe.proto.files import read_file
from recaffe.runtime.jobs.inputs import ImageSettings, decode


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
    what = "one value, or one for each channel as it is fed"
    mean_help = f"{what}; or a mean image, as .binaryproto or .npy (default 0)"
    images.add_argument("--mean", type=_mean, default=(0,), metavar="A[,B,C]|FILE", help=mean_help)
    images.add_argument("--scale", type=_numbers, default=(1,), metavar="A[,B,C]", help=f"{what} (default 1)")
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
    with contextlib.suppress(ValueError, ZeroDivisionError):
        fractions = (part.partition("/") for part in text.split(","))
        numbers = tuple(float(top) / float(bottom or 1) for top, _, bottom in fractions)
        if all(map(math.isfinite, numbers)):
            return numbers
    raise argparse.ArgumentTypeError(f"expected something like 104,117,123 or 1/255, got {text!r}")


def _mean(text: str) -> tuple[float, ...] | Array:
    if not text.lower().endswith((".binaryproto", ".npy")):
        return _numbers(text)
    try:
        mean = decode(text, read_file(text), ImageSettings())[0][1]
    except FormatError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    mean = mean[0] if mean.ndim == 4 and len(mean) == 1 else mean
    if mean.ndim not in (1, 3) or mean.dtype.kind not in "fiu" or not np.isfinite(mean).all():
        fault = (
            f"{text} should hold finite numbers as (channels, height, width), got {mean.dtype} {mean.shape}"
        )
        raise argparse.ArgumentTypeError(fault)
    return mean.astype(np.float32)


def image_settings(options: argparse.Namespace) -> ImageSettings:
    return ImageSettings(options.size, options.mean, options.scale, options.channels or "RGB")


def split_input(text: str) -> tuple[str, str]:
    """The name, if there is one, and the path, which may itself hold an equals sign."""
    name, equals, path = text.partition("=")
    return (name, path) if equals and not os.path.exists(text) else ("", text)


def input_files(options: argparse.Namespace) -> list[str]:
    return [split_input(text)[1] for text in options.input]


def read_inputs(options: argparse.Namespace) -> list[tuple[str, Array]]:
    return [
        named
        for name, path in map(split_input, options.input)
        for named in decode(path, read_file(path), image_settings(options), name)
    ]

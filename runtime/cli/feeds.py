"""The options that say what a model is fed: shapes, files and image settings."""

import argparse
import contextlib
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.operators.quantized import UINT8
from recaffe.proto import FormatError
from recaffe.proto.files import read_file
from recaffe.runtime.jobs.inputs import ImageSettings, decode, is_image
from recaffe.runtime.loading import TensorType
from recaffe.runtime.predictor import by_name
from recaffe.runtime.tools.inputs import declared_image_size, element_type, image_type, seeded
from recaffe.runtime.tools.inspection import Inspection
from recaffe.runtime.tools.signature import CAMERA_INPUT


def add_shapes(parser: argparse.ArgumentParser, purpose: str) -> None:
    metavar = "NAME=1,3,224,224[:TYPE]"
    parser.add_argument(
        "--shape", action="append", default=[], type=_named_shape, metavar=metavar, help=purpose
    )


def _named_shape(text: str) -> tuple[str, TensorType]:
    name, _, rest = text.rpartition("=")
    sizes, _, element = rest.partition(":")
    with contextlib.suppress(ValueError, TypeError):
        shape = tuple(int(size) for size in sizes.replace("x", ",").split(",") if size.strip())
        dtype = np.dtype(element) if element else None
        is_numeric = dtype is None or dtype.kind in "fiub"
        if is_numeric and min(shape, default=0) >= 0 and math.prod(filter(None, shape)) < 2**48:
            return name, TensorType(dtype, shape)
    raise argparse.ArgumentTypeError(f"expected something like data=1,3,224,224 or ids=8:int64, got {text!r}")


def given_specs(
    inspection: Inspection, shapes: Sequence[tuple[str, Any]], arrays: Sequence[tuple[str, Array]] = ()
) -> dict[str, Spec]:
    """Of --shape and --input, by name. A shape with no type has the one that the model wants."""
    given = by_name(inspection.inputs, [*shapes, *((name, Spec.of(x)) for name, x in arrays)])
    inspection.check_inputs(list(given))
    return {
        name: x if isinstance(x, Spec) else Spec(x.shape, x.dtype or element_type(inspection, name))
        for name, x in given.items()
    }


def made_up(spec: Spec) -> Array:
    return seeded({"": spec})[""]


def add_inputs(parser: argparse.ArgumentParser, purpose: str = "an input") -> None:
    what = f"{purpose}: .npy, .npz or an image; NAME= may be left out"
    parser.add_argument("--input", action="append", default=[], metavar="NAME=FILE", help=what)
    about = "An image is fed as (pixel - mean) * scale. It is float32 NCHW, unless the model shows otherwise."
    images = parser.add_argument_group("images", about)
    what = "scale it to cover this, or the size that the model declares, and keep the centre"
    images.add_argument("--size", type=_size, metavar="H[xW]|model", help=what)
    what = "one value, or one for each channel as it is fed"
    mean_help = f"{what}; or a mean image, as .binaryproto or .npy (default 0)"
    images.add_argument("--mean", type=_mean, default=(0,), metavar="A[,B,C]|FILE", help=mean_help)
    images.add_argument("--scale", type=_numbers, default=(1,), metavar="A[,B,C]", help=f"{what} (default 1)")
    order = images.add_mutually_exclusive_group()
    order.add_argument(
        "--bgr", dest="channels", action="store_const", const="BGR", help="blue first, not red"
    )
    order.add_argument("--grey", dest="channels", action="store_const", const="L", help="one channel")
    images.add_argument("--alpha", action="store_true", help="keep the alpha channel, as the last")
    images.add_argument("--nhwc", action="store_true", help="channels last")
    images.add_argument("--uint8", action="store_true", help="bytes, with no mean or scale")


def _size(text: str) -> tuple[int, int] | str:
    if text == "model":
        return text
    sides = text.replace(",", "x").split("x")
    if len(sides) > 2 or not all(side.isdecimal() and 0 < int(side) <= 2**14 for side in sides):
        raise argparse.ArgumentTypeError(f"expected something like 224, 320x480 or model, got {text!r}")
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


def image_settings(options: argparse.Namespace, inspection: Inspection, name: str) -> ImageSettings:
    """For the input of this name. The options have their way, and the model settles what they leave."""
    order, (dtype, shape) = image_type(inspection, name)
    order, is_bytes = "NHWC" if options.nhwc else order, options.uint8 or dtype == UINT8
    is_camera = any(op.type == CAMERA_INPUT and name in op.input for op in inspection.model.predict.op)
    channels = options.channels or ("BGR" if is_camera else "RGB")
    has_alpha = options.alpha or (is_bytes and order == "NHWC" and (shape or ())[3:] == (4,))
    size = declared_image_size(inspection, name, order) if options.size == "model" else options.size
    dtype_name = "uint8" if is_bytes else "float32"
    return ImageSettings(size, options.mean, options.scale, channels + "A" * has_alpha, order, dtype_name)


def split_input(text: str) -> tuple[str, str]:
    """The name, if there is one, and the path, which may itself hold an equals sign."""
    name, equals, path = text.partition("=")
    return (name, path) if equals and not os.path.exists(text) else ("", text)


def input_files(options: argparse.Namespace) -> list[str]:
    return [split_input(text)[1] for text in options.input]


def read_inputs(options: argparse.Namespace, inspection: Inspection) -> list[tuple[str, Array]]:
    """Those without a name are left so, for whatever else is fed to take its place among them."""
    sources, arrays = list(map(split_input, options.input)), list[tuple[str, Array]]()
    for name, path in sources:
        data, settings = read_file(path), ImageSettings()
        if is_image(path, data):
            taken = [*arrays, *(source for source in sources if source[0])]
            settings = image_settings(options, inspection, name or next_input(inspection, taken))
        arrays += decode(path, data, settings, name)
    return arrays


def next_input(inspection: Inspection, fed: Sequence[tuple[str, Any]]) -> str:
    """The input that one more array without a name would feed."""
    taken = by_name(inspection.inputs, fed)
    return next((name for name in inspection.inputs if name not in taken), "")

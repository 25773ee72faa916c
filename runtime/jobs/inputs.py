"""Finding input files, and turning them into arrays."""

import glob
import io
import os
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from recaffe.operators import Array
from recaffe.proto import FormatError
from recaffe.proto.errors import optional_module
from recaffe.proto.sniffing import bad_download

# A file with such a name is tried whatever it holds, so that a damaged one is reported.
IMAGE_SUFFIXES: tuple[str, ...] = (
    ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm",
    ".jfif", ".avif",
)  # fmt: skip
_ARRAY_SUFFIXES = (".npy", ".npz")
_NPY = b"\x93NUMPY"
# Pillow runs Ghostscript on the first, and recognizes the rest but cannot decode them.
_NOT_IMAGES = ("EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF")
_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _UNSIGNED = 258, 339, (1,)  # of TIFF
_IMAGE_CHOICES = {
    "channels": ("RGB", "BGR", "L", "RGBA", "BGRA", "LA"),
    "order": ("NCHW", "NHWC"),
    "dtype": ("float32", "uint8"),
}


@dataclass(frozen=True)
class ImageSettings:
    """How an image becomes a batch of one: float32 (pixel - mean) * scale, or with "uint8" its own bytes.

    It is scaled to cover `size`, a height and a width, and its centre is kept. `mean` and `scale` have one
    value, or one for each channel as it is fed; `mean` may also be a (channels, height, width) image.
    `channels` is "RGB", "BGR" or "L" for grey, and may end in "A" for alpha. `order` is "NCHW" or "NHWC".
    """

    size: tuple[int, int] | None = None
    mean: tuple[float, ...] | Array = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    channels: str = "RGB"
    order: str = "NCHW"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        for name, choices in _IMAGE_CHOICES.items():
            if getattr(self, name) not in choices:
                raise FormatError(
                    f"{name} should be one of {', '.join(choices)}, got {getattr(self, name)!r}"
                )
        for name, values in (("mean", self.mean), ("scale", self.scale)):
            if len(values) not in (1, len(self.channels)):
                raise FormatError(f"{name} needs 1 or {len(self.channels)} values, got {len(values)}")
        if self.dtype == "uint8" and (np.any(self.mean) or set(self.scale) != {1}):
            raise FormatError("the image is fed as uint8, which takes no mean or scale")


def find_files(sources: Iterable[str]) -> list[str]:
    """The files named, those that match a pattern, and the arrays and images anywhere in a folder."""
    found = []
    for source in sources:
        matches = [source] if os.path.lexists(source) else sorted(glob.glob(source, recursive=True))
        files = [file for path in matches for file in (_in_folder(path) if os.path.isdir(path) else [path])]
        if not files:
            raise FormatError(f"found no .npy, .npz or image files at {source}")
        found += files
    return list({os.path.abspath(path): path for path in found}.values())


def _in_folder(folder: str) -> list[str]:
    found, passed = list[str](), list[str]()
    for path in sorted(Path(folder).rglob("*")):
        if not os.path.isdir(path) or path.is_symlink() or not os.access(path, os.R_OK | os.X_OK):
            hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            (passed if hidden or not _is_input(path) else found).append(str(path))
    if passed:
        count = f"{len(passed)} of {len(found) + len(passed)} files in {folder}"
        warnings.warn(
            f"passed over {count}, as hidden or neither arrays nor images; the first is {passed[0]}",
            stacklevel=1,
        )
    return found


def _is_input(path: Path) -> bool:
    if path.suffix.lower() in (*_ARRAY_SUFFIXES, *IMAGE_SUFFIXES):
        return not os.path.isdir(path)
    if os.path.isfile(path):  # a pipe would never open
        with suppress(Exception), path.open("rb") as file:  # Pillow raises many kinds, and may be missing
            return file.read(len(_NPY)) == _NPY or bool(_open_image(file))
    return False


def is_image(path: str, data: bytes) -> bool:
    """Whether `decode` will take it for one."""
    return not (data.startswith((_NPY, b"PK")) or path.lower().endswith((*_ARRAY_SUFFIXES, ".binaryproto")))


def decode(path: str, data: bytes, images: ImageSettings, name: str = "") -> list[tuple[str, Array]]:
    """The arrays in a file, with their names if it has any. A lone array takes `name`, if that is given."""
    if not data:
        raise FormatError(f"{path} is empty (0 bytes)")
    is_numpy = data.startswith((_NPY, b"PK"))
    if not is_numpy and (known := bad_download(data)):
        raise FormatError(f"{path} {known}")
    if path.lower().endswith(".binaryproto"):
        from recaffe.proto.caffe1_files import parse_binaryproto  # few runs need that schema

        return [(name, parse_binaryproto(data, path))]
    if is_image(path, data):
        return [(name, _image(path, data, images))]
    try:
        arrays = _arrays(data)
    except Exception as error:  # NumPy's header parser raises many kinds
        fault = f"{path} is not a whole .npy or .npz file of numbers"
        raise FormatError(f"{fault}: {error!s:.200}" if is_numpy else fault) from None
    if not arrays:
        raise FormatError(f"{path} holds no arrays")
    return [(name, arrays[0][1])] if name and len(arrays) == 1 else arrays


def _arrays(data: bytes) -> list[tuple[str, Array]]:
    file = io.BytesIO(data)
    if data.startswith(b"PK"):
        members = np.load(file, allow_pickle=False).items()
        return [("" if re.fullmatch(r"arr_\d+", key) else key, array.view()) for key, array in members]
    array = np.lib.format.read_array(file, allow_pickle=False)
    if file.tell() < len(data):  # NumPy would pass over the rest, and give shifted values
        raise ValueError(
            "it is longer than its header says; were its line ends converted, as if it were text?"
        )
    return [("", array)]


def _open_image(file: BinaryIO) -> Any:
    pillow = optional_module("PIL.Image", "images")
    pillow.init()
    return pillow.open(file, formats=[name for name in pillow.ID if name not in _NOT_IMAGES])


def _image(path: str, data: bytes, settings: ImageSettings) -> Array:
    pillow, operations = (optional_module(f"PIL.{part}", "images") for part in ("Image", "ImageOps"))
    try:
        image = _open_image(io.BytesIO(data))
        image.load()
        with suppress(Exception):  # bad EXIF does not spoil the pixels
            operations.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":  # Pillow would clip these at 255
            image = pillow.fromarray(_deep_pixels(image))
        else:
            image = image.convert(settings.channels.replace("BGR", "RGB"))
    except pillow.UnidentifiedImageError:
        raise FormatError(
            f"{path} is not a whole .npy or .npz file, nor a whole image of a kind that Pillow reads"
        ) from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise FormatError(f"{path} is not a whole image: {str(error) or type(error).__name__}") from None
    if settings.size:
        image = operations.fit(image, settings.size[::-1], pillow.Resampling.BILINEAR)
    pixels = _as_channels(np.atleast_3d(np.asarray(image, np.float32)), settings.channels)
    values: Array = (pixels - _mean_for(path, pixels, settings)) * np.array(settings.scale, "f4")
    if settings.dtype == "uint8" and not np.all((values >= 0) & (values <= 255) & (values % 1 == 0)):
        raise FormatError(f"{path} has pixels that do not fit in uint8")
    values = values.astype(settings.dtype, copy=False)
    return (values.transpose(2, 0, 1) if settings.order == "NCHW" else values)[None]


def _as_channels(pixels: Array, channels: str) -> Array:
    """From Pillow's own order, or from one deep channel, which is opaque."""
    if pixels.shape[2] == 1:
        return np.dstack([np.full_like(pixels, 255) if channel == "A" else pixels for channel in channels])
    return pixels[..., list(map(channels.replace("BGR", "RGB").index, channels))]


def _mean_for(path: str, pixels: Array, settings: ImageSettings) -> Array:
    mean, (height, width) = np.asarray(settings.mean, np.float32), pixels.shape[:2]
    if mean.ndim < 3:
        return mean
    top, left = (mean.shape[1] - height) // 2, (mean.shape[2] - width) // 2
    if min(top, left) < 0:
        sizes = f"{height}x{width}, which is larger than the mean image's {mean.shape[1]}x{mean.shape[2]}"
        raise FormatError(f"{path} is fed as {sizes}; give a --size, or a mean for each channel")
    return mean[:, top : top + height, left : left + width].transpose(1, 2, 0)


def _deep_pixels(image: Any) -> Array:
    """Unsigned 12 and 16 bits are brought to 8. Other types have no set range, so they keep their values."""
    pixels, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return np.asarray(pixels >> (tags.get(_BITS_PER_SAMPLE, (16,))[0] - 8), np.uint8)
    if image.mode == "I" and tags and tags.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:
        pixels = pixels.view(np.uint32)  # Pillow holds them as signed
    return pixels.astype(np.float32)

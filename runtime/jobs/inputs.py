"""Finding input files, and turning them into arrays."""

import glob
import io
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recaffe.operators import Array
from recaffe.proto import FormatError
from recaffe.proto.errors import optional_module
from recaffe.proto.files import FilePath, decode_text, read_file
from recaffe.proto.sniffing import bad_download

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


@dataclass(frozen=True)
class ImageSettings:
    """An image becomes float32 (1, channels, height, width), with the values (pixel - mean) * scale."""

    size: tuple[int, int] | None = None  # it is scaled to cover this height and width, and its centre is kept
    mean: tuple[float, ...] = (0.0,)  # one value, or one for each channel as it is fed
    scale: tuple[float, ...] = (1.0,)
    channels: str = "RGB"  # or "BGR", or "L" for grey

    def __post_init__(self) -> None:
        for name, values in (("mean", self.mean), ("scale", self.scale)):
            if len(values) not in (1, len(self.channels)):
                raise FormatError(f"{name} needs 1 or {len(self.channels)} values, got {len(values)}")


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


def _in_folder(folder: str) -> Iterator[str]:
    for path in sorted(Path(folder).rglob("*")):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() in (".npy", ".npz", *IMAGE_SUFFIXES) and not hidden and not path.is_dir():
            yield str(path)


def decode(path: str, data: bytes, images: ImageSettings, name: str = "") -> list[tuple[str, Array]]:
    """The arrays in a file, with their names if it has any. A lone array takes `name`, if that is given."""
    if not data:
        raise FormatError(f"{path} is empty (0 bytes)")
    is_numpy = data.startswith((b"\x93NUMPY", b"PK"))
    if not is_numpy and (known := bad_download(data)):
        raise FormatError(f"{path} {known}")
    if not is_numpy and path.lower().endswith(IMAGE_SUFFIXES):
        return [(name, _image(path, data, images))]
    try:
        arrays = _arrays(data)
    except Exception as error:  # NumPy's header parser raises many kinds
        fault = f"{path} is not a whole .npy or .npz file of numbers, nor an image"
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


def _image(path: str, data: bytes, settings: ImageSettings) -> Array:
    pillow, operations = (optional_module(f"PIL.{part}", "images") for part in ("Image", "ImageOps"))
    try:
        image = operations.exif_transpose(pillow.open(io.BytesIO(data), formats=_FORMATS))
        image = _eight_bit(image, pillow).convert("L" if settings.channels == "L" else "RGB")
    except Exception as error:  # so do Pillow's decoders
        cause = "its format is unknown" if isinstance(error, pillow.UnidentifiedImageError) else error
        raise FormatError(f"{path} is not a whole image: {cause}") from None
    if settings.size:
        image = operations.fit(image, settings.size[::-1], pillow.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image, np.float32))[..., :: -1 if settings.channels == "BGR" else 1]
    values: Array = (pixels - np.array(settings.mean, "f4")) * np.array(settings.scale, "f4")
    return values.transpose(2, 0, 1)[None]


def _eight_bit(image: Any, pillow: Any) -> Any:
    """Pillow would clip 16-bit pixels at 255."""
    return pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if image.mode[0] == "I" else image


def read_labels(path: FilePath) -> list[str]:
    """One label on each line, in the order of the classes."""
    data = read_file(path)
    try:
        text = decode_text(data)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # as Windows programs save it
    if fault := bad_download(data):
        raise FormatError(f"{path} {fault}")
    if not text.strip() or "\0" in text:
        raise FormatError(f"{path} has no labels; it should be text, with a label on each line")
    return [line.strip() for line in io.StringIO(text.rstrip(), newline=None)]

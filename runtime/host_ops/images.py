"""Reading, decoding and augmenting batches of images."""

import io
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from recaffe.operators import Array, operator, require
from recaffe.operators.checks import require_bytes, require_positive
from recaffe.proto import FormatError, TensorProto, from_tensor_proto
from recaffe.proto.caffe2_pb2 import TensorProtos
from recaffe.proto.databases import Record
from recaffe.proto.errors import optional_module
from recaffe.proto.files import parse_binary
from recaffe.proto.tensors import in_shape, stored_values
from recaffe.runtime.graph.host import HostCall
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.host_ops.readers import OpensDatabase, ReadsBatches, naming, stacked

_SINGLE, _SPARSE, _DENSE, _WEIGHTED_SPARSE, _SINGLE_WEIGHTED, _EMBEDDING = range(6)  # label types
# All three are for blue, green and red: luma, and the principal components of ImageNet's colours.
_LUMA = np.array([0.114, 0.587, 0.299], np.float32)
_EIGENVECTORS = np.array([[-0.5836, -0.6948, 0.4203], [-0.5808, -0.0045, -0.8140], [-0.5675, 0.7192, 0.4009]])
_EIGENVALUES = 255 * np.array([0.2175, 0.0188, 0.0045])


def _pillow() -> Any:
    return optional_module("PIL.Image", "images")


def _decoded(data: bytes, color: bool) -> Array:
    pillow, upright = _pillow(), optional_module("PIL.ImageOps", "images").exif_transpose
    try:
        image = upright(pillow.open(io.BytesIO(data)))
        if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = image.convert("RGB").tobytes("raw", "BGR") if color else image.convert("L").tobytes()
        return np.frombuffer(pixels, np.uint8).reshape(image.height, image.width, -1)
    except Exception as error:  # each of Pillow's formats has errors of its own
        cause = "its format is unknown" if isinstance(error, pillow.UnidentifiedImageError) else error
        raise FormatError(f"cannot decode its image: {cause}") from None


def _resized(pixels: Array, height: int, width: int) -> Array:
    if pixels.shape[:2] == (height, width):
        return pixels
    if height * width > _pillow().MAX_IMAGE_PIXELS:
        raise FormatError(f"its image of shape {pixels.shape} would be resized to {height} x {width}")
    method = (
        _pillow().Resampling.BOX if height * width < pixels[..., 0].size else _pillow().Resampling.BILINEAR
    )
    image = _pillow().fromarray(np.ascontiguousarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0]))
    return np.atleast_3d(np.asarray(image.resize((width, height), method)))


@operator("reader:any? -> images labels more?*")
class ImageInput(ReadsBatches, OpensDatabase):
    """A batch of NHWC images in BGR order, or NCHW with `use_gpu_transform`, and their labels.

    A record is a TensorProtos of an image (encoded, or HWC bytes), a label and any further outputs, or with
    `use_caffe_datum` a Datum. Its shorter side is resized to `scale`, or up to `minsize`. A square of `crop`
    is cut from the middle with `is_test`, and otherwise at random. Then comes (x - mean) / std.
    """

    color: bool = True
    scale: int = -1
    minsize: int = -1
    random_scale: tuple[int, ...] = ()
    scale_jitter_type: Literal[0, 1] = 0
    warp: bool = False
    crop: int = -1
    mirror: bool = False
    is_test: bool = False
    color_jitter: bool = False
    img_saturation: float = 0.4
    img_brightness: float = 0.4
    img_contrast: float = 0.4
    color_lighting: bool = False
    color_lighting_std: float = 0.1
    mean: float = 0.0
    std: float = 1.0
    mean_per_channel: tuple[float, ...] = ()
    std_per_channel: tuple[float, ...] = ()
    bounding_ymin: int = -1
    bounding_xmin: int = -1
    bounding_height: int = -1
    bounding_width: int = -1
    label_type: Literal[0, 1, 2, 3, 4, 5] = 0
    num_labels: int = 0
    output_sizes: tuple[int, ...] = ()
    output_type: int | str = TensorProto.FLOAT
    use_caffe_datum: bool = False
    use_gpu_transform: bool = False
    decode_threads: int = 4

    def __post_init__(self) -> None:
        ReadsBatches.__post_init__(self)
        OpensDatabase.__post_init__(self)
        for name in ("batch_size", "crop", "decode_threads"):
            require_positive(name, getattr(self, name))
        require((self.scale > 0) != (self.minsize > 0), "needs either `scale` or `minsize`")
        require(min(self._sides) >= self.crop, f"cannot crop {self.crop} from a side of {min(self._sides)}")
        require(
            len(self._sides) == 2 and self._sides[0] <= self._sides[1], "random_scale should be [least, most]"
        )
        for name in ("mean_per_channel", "std_per_channel"):
            require(
                len(getattr(self, name)) in (0, 1, self._channels), f"{name} needs {self._channels} values"
            )
        require(all(self.std_per_channel or [self.std]), "std cannot be 0")
        require(self.label_type in (_SINGLE, _SINGLE_WEIGHTED) or self.num_labels > 0, "needs `num_labels`")
        require(self._dtype, f"output_type should be float or float16, got {self.output_type!r}")

    @property
    def random(self) -> bool:
        return True

    @property
    def _channels(self) -> int:
        return 3 if self.color else 1

    @property
    def _sides(self) -> tuple[int, ...]:
        """The range of the shorter side."""
        return (
            self.random_scale
            if max(self.random_scale, default=0) > 0
            else (max(self.scale, self.minsize),) * 2
        )

    @property
    def _dtype(self) -> str | None:
        return {"1": "f4", "float": "f4", "12": "f2", "float16": "f2"}.get(str(self.output_type).lower())

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        if call.inputs:
            return super().perform(call)
        if "reader" not in call.state:
            call.state["reader"] = self.open()
        return self.read(call.state["reader"], call)

    def decode(
        self, path: str, names: Sequence[str], records: Sequence[Record], seed: int
    ) -> Sequence[Array]:
        def row(number: int) -> list[Array]:
            with naming(records[number], path):
                pixels, others = self._parsed(records[number][1], len(names) - 2)
                return [self._augmented(pixels, np.random.default_rng([seed, number])), *others]

        require_bytes(8 * len(records) * self._channels * self.crop**2, "a batch of images")
        with ThreadPoolExecutor(self.decode_threads) as threads:
            return stacked(path, names, records, list(threads.map(row, range(len(records)))))

    def _parsed(self, value: bytes, more: int) -> tuple[Array, list[Array]]:
        """HWC pixels, and the other outputs."""
        box = [self.bounding_ymin, self.bounding_xmin, self.bounding_height, self.bounding_width]
        if self.use_caffe_datum:
            pixels, protos = self._from_datum(value)
        else:
            image, *protos = list(parse_binary(TensorProtos, value, "it").protos) or [TensorProto()]
            pixels = self._from_tensor(image)
        labels = 2 if self.label_type in (_WEIGHTED_SPARSE, _SINGLE_WEIGHTED) else 1
        if len(protos) < labels + more:
            raise FormatError(f"its image is followed by {len(protos)} tensors, not {labels + more}")
        values = list(map(stored_values, protos))
        box = values[labels + more].tolist() if len(values) > labels + more else box
        if len(box) != 4 or not all(isinstance(side, int) for side in box):
            raise FormatError("its last tensor should be a box of four integers: top, left, height, width")
        top, left, height, width = box
        if min(top, left) >= 0 and 0 < height <= len(pixels) - top and 0 < width <= pixels.shape[1] - left:
            pixels = pixels[top : top + height, left : left + width]
        return pixels, [self._label(*values[:labels]), *values[labels : labels + more]]

    def _from_datum(self, value: bytes) -> tuple[Array, list[TensorProto]]:
        from recaffe.proto.caffe1_pb2 import Datum  # few need Caffe 1's large schema

        try:
            datum = parse_binary(Datum, value, "it")
        except FormatError:
            raise FormatError(
                "it is not a whole Datum; if it is a TensorProtos, drop use_caffe_datum"
            ) from None
        label = TensorProto(data_type=TensorProto.INT32, int32_data=[datum.label])
        if datum.encoded:
            return _decoded(datum.data, self.color), [label]
        shape = datum.channels, datum.height, datum.width
        return self._raw(in_shape(np.frombuffer(datum.data, np.uint8), shape, "image").transpose(1, 2, 0)), [
            label
        ]

    def _from_tensor(self, image: TensorProto) -> Array:
        if image.data_type == TensorProto.STRING and len(image.string_data) == 1:
            return _decoded(image.string_data[0], self.color)
        if image.data_type in (TensorProto.BYTE, TensorProto.UINT8) and len(image.dims) in (2, 3):
            return self._raw(np.atleast_3d(from_tensor_proto(image)))
        raise FormatError(
            "it should start with one encoded string or with HWC bytes; is it a Datum (use_caffe_datum)?"
        )

    def _raw(self, pixels: Array) -> Array:
        if not pixels.size or pixels.shape[2] not in (1, 3):
            raise FormatError(f"its image should have 1 or 3 channels, and has the HWC shape {pixels.shape}")
        if pixels.shape[2] == self._channels:
            return pixels
        return pixels.repeat(3, 2) if self.color else np.rint(pixels @ _LUMA).astype(np.uint8)[:, :, None]

    def _label(self, label: Array, weights: Array | None = None) -> Array:
        sizes = {_SINGLE: 1, _SINGLE_WEIGHTED: 1, _DENSE: self.num_labels, _EMBEDDING: self.num_labels}
        size = sizes.get(self.label_type, label.size)
        if (
            label.dtype.kind not in "fiu"
            or label.size != size
            or (weights is not None and weights.size != size)
        ):
            raise FormatError(f"its label should be {size} numbers, and is {label.size} of {label.dtype}")
        dtype = np.float32 if label.dtype.kind == "f" or weights is not None else np.int32
        if self.label_type in (_SINGLE, _SINGLE_WEIGHTED):
            return np.array(label[0] if weights is None else [label[0], weights[0]], dtype)
        if self.label_type in (_DENSE, _EMBEDDING):
            return label.astype(dtype)
        if not ((label >= 0) & (label < self.num_labels)).all():
            raise FormatError(f"its labels should be from 0 to {self.num_labels - 1}")
        dense = np.zeros(self.num_labels, dtype)
        dense[label.astype(int)] = 1 if weights is None else weights
        return dense

    def _augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        pixels, crop = self._scaled(pixels, rng), self.crop
        top, left = (
            (n - crop) // 2 if self.is_test else rng.integers(n - crop + 1) for n in pixels.shape[:2]
        )
        x = pixels[top : top + crop, left : left + crop]
        if self.mirror and not self.is_test and rng.random() < 0.5:
            x = x.take(np.arange(crop)[::-1], 1)
        x = x.astype(np.float32, order="C")
        if self.color and not self.is_test:
            x = self._recoloured(x, rng)
        # A row at a time, as NumPy is slow over an axis of three.
        mean, std = (
            np.resize(np.array(each or [one], np.float32), x[0].size)
            for each, one in ((self.mean_per_channel, self.mean), (self.std_per_channel, self.std))
        )
        x = ((x.reshape(crop, -1) - mean) / std).reshape(x.shape).astype(self._dtype, copy=False)
        return np.asarray(x.transpose(2, 0, 1) if self.use_gpu_transform else x)

    def _scaled(self, pixels: Array, rng: np.random.Generator) -> Array:
        height, width = pixels.shape[:2]
        # Inception's jitter: a random 8 to 100% of the area, of nearly square shape.
        for _ in range(10 * (self.scale_jitter_type and not self.is_test)):
            area, aspect = rng.uniform(0.08, 1) * height * width, rng.uniform(3 / 4, 4 / 3)
            rows, columns = int(math.sqrt(area / aspect)), int(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
                return _resized(pixels[top : top + rows, left : left + columns], self.crop, self.crop)
        side, shorter = int(rng.integers(self._sides[0], self._sides[1] + 1)), min(height, width)
        if self.minsize > 0 and shorter >= side:
            return pixels
        return _resized(
            pixels, *((side, side) if self.warp else (height * side // shorter, width * side // shorter))
        )

    def _recoloured(self, x: Array, rng: np.random.Generator) -> Array:
        """Saturation, brightness and contrast each blend the image with something greyer, in random order."""
        for kind in rng.permutation(3) if self.color_jitter else ():
            spread = (self.img_saturation, self.img_brightness, self.img_contrast)[kind]
            alpha, luma = 1 + float(rng.uniform(-spread, spread)), (x @ _LUMA)[:, :, None]
            x = alpha * x + (1 - alpha) * (luma, 0, luma.mean())[kind]
        if self.color_lighting:
            x = x + (_EIGENVECTORS @ (_EIGENVALUES * rng.normal(0, self.color_lighting_std, 3))).astype(
                x.dtype
            )
        return x

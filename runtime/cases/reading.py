"""Reading case files. docs/cases.md has the format."""

import json
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from recaffe.operators import OPERATORS, Array, Spec
from recaffe.operators.layout import CAFFE_POOLING
from recaffe.operators.signature import Port, Signature
from recaffe.proto import FormatError, OperatorDef, make_argument
from recaffe.proto.errors import suggestion
from recaffe.proto.files import FilePath, read_json
from recaffe.runtime.cases.arithmetic import evaluate

PRESETS = ("smoke", "stress")
METRIC_UNITS = {"gflops": "GFLOP/s", "bandwidth": "GB/s", "gbps": "GB/s"}

_MOST_VALUES = 1 << 30
_LARGEST_SETTING = 1e30
_TYPES = [
    "float16",
    "float32",
    "float64",
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]
_ONNX_TYPES = {"InstanceNormalization": "InstanceNorm", "LayerNormalization": "LayerNorm"}
_ONNX_ATTRIBUTES = {"kernel_shape": "kernels"}
_ONNX_ROI = {"output_height", "output_width", "coordinate_transformation_mode"}
_REQUIRED: Any = object()


class Tensor(NamedTuple):
    spec: Spec
    make: Callable[[], Array] | None  # large inputs are made only when their case runs


class Metric(NamedTuple):
    name: str
    unit: str
    work: float  # nominal operations or bytes in one run


@dataclass(frozen=True)
class Case:
    """One operator with its inputs, and what its outputs should be."""

    name: str
    preset: str
    operator: OperatorDef
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    tolerance: float | None
    primary: bool
    metrics: list[Metric]


class _Entry:
    """A JSON object that knows where it is, so that a fault can name the case and the key."""

    def __init__(self, data: Any, place: str, path: str = "") -> None:
        self.place, self.path = place, path
        if not isinstance(data, dict):
            self.fail("", f"should be an object, got {json.dumps(data):.40}")
        self.data: dict[str, Any] = data

    def fail(self, key: str, fault: str) -> NoReturn:
        where = f"{self.path}.{key}".strip(".")
        raise FormatError(f"{self.place}: {f'key {where!r}' if where else 'it'} {fault}")

    def get(self, key: str, kind: Any, noun: str, default: Any = _REQUIRED) -> Any:
        if key not in self.data:
            return default if default is not _REQUIRED else self.fail(key, "is missing")
        value = self.data[key]
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            self.fail(key, f"should be {noun}, got {json.dumps(value):.40}")
        return value

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.get(key, int | float, "a number", default)
        if value is not None and not abs(value) <= _LARGEST_SETTING:
            self.fail(key, f"should be finite and at most {_LARGEST_SETTING:g}, got {value!s:.40}")
        return value

    def choice(self, key: str, options: Collection[str], default: Any = _REQUIRED) -> Any:
        value = self.get(key, str, "a string", default)
        return (
            value
            if value in options
            else self.fail(key, f"should be one of {', '.join(options)}, got {value!r}")
        )

    def child(self, key: str, default: Any = _REQUIRED) -> "_Entry":
        return _Entry(self.get(key, dict, "an object", default), self.place, f"{self.path}.{key}")

    def allow(self, *keys: str) -> None:
        """Other keys are free for notes, but one that looks like a slip for a missing key is refused."""
        for key in self.data:
            if key not in keys and (hint := suggestion(key, set(keys) - set(self.data))):
                self.fail(key, f"is unknown{hint}")


def read_cases(path: FilePath, encoding: str | None = None) -> list[Case]:
    """The cases of a JSON file. A fault in it is a `FormatError` that names the case and the key."""
    top, cases = _Entry(read_json(path, encoding), str(path)), []
    for index, item in enumerate(top.get("cases", list, "a list")):
        name = _Entry(item, f"{path}, case #{index}").get("name", str, "a string")
        entry = _Entry(item, f"{path}, case {name!r}")
        cases.append(
            _case(
                entry, name, entry.get("op", str, "a string", top.get("op", str, "a string", Path(path).stem))
            )
        )
    return cases


def _case(entry: _Entry, name: str, kind: str) -> Case:
    entry.allow("name", "op", "preset", "attrs", "inputs", "outputs", "bench", "tolerance", "source")
    sides = entry.child("inputs"), entry.child("outputs")
    inputs, outputs = (
        {key: _tensor(side.child(key), side is sides[0]) for key in side.data} for side in sides
    )
    if not outputs:
        entry.fail("outputs", "should list at least one output")
    bench = entry.child("bench", {})
    items = enumerate(bench.get("metrics", list, "a list", []))
    return Case(
        name,
        entry.choice("preset", PRESETS, "smoke"),
        _operator(entry, kind, list(inputs), list(outputs)),
        inputs,
        outputs,
        entry.number("tolerance", None),
        bench.get("primary", bool, "true or false", False),
        [_metric(_Entry(item, entry.place, f"bench.metrics[{index}]")) for index, item in items],
    )


def _operator(entry: _Entry, spelling: str, inputs: list[str], outputs: list[str]) -> OperatorDef:
    attributes = entry.child("attrs", {})
    names = {name: _ONNX_TYPES.get(name, name) for name in (*OPERATORS, *_ONNX_TYPES)}
    loose = {name.lower(): kind for name, kind in reversed(names.items())}
    kind = names.get(spelling) or loose.get(spelling.replace("_", "").replace("-", "").lower())
    if kind is None:
        hint = suggestion(spelling, names)
        entry.fail("op", f"(by default the file's name) is {spelling!r}, which is no operator{hint}")
    caffe2_names = not {"pooled_h", "pooled_w", "aligned"}.isdisjoint(attributes.data)
    if kind == "RoIAlign" and (
        not _ONNX_ROI.isdisjoint(attributes.data) or (len(inputs) == 3 and not caffe2_names)
    ):
        kind = "RoiAlign"
    ports = Signature.parse(OPERATORS[kind].ports)
    definition = OperatorDef(
        type=kind, input=_in_order(inputs, ports.inputs), output=_in_order(outputs, ports.outputs)
    )
    for key, value in attributes.data.items():
        name, value = (
            ("legacy_pad", CAFFE_POOLING if value else 0)
            if key == "ceil_mode"
            else (_ONNX_ATTRIBUTES.get(key, key), value)
        )
        try:
            definition.arg.append(make_argument(name, None if isinstance(value, dict) else value))
        except ValueError:
            attributes.fail(
                key, f"should be a number, a string or a list of either, got {json.dumps(value):.40}"
            )
    return definition


def _in_order(names: list[str], ports: Sequence[Port]) -> list[str]:
    """In the operator's order if they have its ports' names, and otherwise as listed."""
    order = [port.name for port in ports]
    return (
        sorted(names, key=lambda name: order.index(name.lower()))
        if all(n.lower() in order for n in names)
        else names
    )


def _tensor(entry: _Entry, is_input: bool) -> Tensor:
    entry.allow("dtype", "shape", "data", "dist", "seed", "scale")
    shape = entry.get("shape", list, "a list of sizes")
    if (
        not all(type(size) in (int, float) and size >= 0 and size % 1 == 0 for size in shape)
        or len(shape) > 32
    ):
        entry.fail("shape", f"should be a list of sizes, got {json.dumps(shape):.40}")
    shape = list(map(int, shape))  # some writers of JSON spell 2 as 2.0
    if math.prod(filter(None, shape)) > _MOST_VALUES:
        entry.fail("shape", f"has more than {_MOST_VALUES} values")
    spec = Spec(tuple(shape), np.dtype(entry.choice("dtype", _TYPES, "float32")))
    if "data" in entry.data:
        values = _listed(entry.child("data"), spec)
    elif not is_input and entry.get("dist", str, "a string", "empty") == "empty":
        return Tensor(spec, None)
    else:
        values = (
            _drawn(entry, spec.size) if "dist" in entry.data else entry.fail("data", "(or 'dist') is missing")
        )

    def make() -> Array:
        with np.errstate(all="ignore"):  # a drawn value may overflow
            return values().astype(spec.dtype).reshape(spec.shape)

    return Tensor(spec, make)


def _listed(data: _Entry, spec: Spec) -> Callable[[], Array]:
    kind, size = data.choice("kind", ("constant", "values", "cycle", "fillFloat32")), spec.size
    if kind == "fillFloat32":
        sin_step, cos_step = float(data.number("sinStep")), float(data.number("cosStep"))
        return lambda: np.sin(np.arange(size) * sin_step) + np.cos(np.arange(size) * cos_step)
    key = "value" if kind == "constant" else "values"
    given = (
        [data.get(key, int | float, "a number")]
        if kind == "constant"
        else data.get(key, list, "a list of numbers")
    )
    try:
        values = np.array(given).ravel()
    except ValueError:
        data.fail(key, "has rows of different lengths")
    if not _fit(values, spec):
        data.fail(key, f"should hold numbers that fit {spec.dtype}")
    if values.size != size and (kind == "values" or not values.size):
        data.fail(key, f"has {values.size} values, but the shape holds {size}")
    return lambda: np.tile(values, -(-size // max(values.size, 1)))[:size]


def _fit(values: Array, spec: Spec) -> bool:
    if values.dtype.kind not in "fiub":
        return False
    with np.errstate(all="ignore"):
        cast = values.astype(spec.dtype)
    return bool((np.isinf(cast) == np.isinf(values) if spec.dtype.kind == "f" else cast == values).all())


def _drawn(entry: _Entry, size: int) -> Callable[[], Array]:
    kind, seed = entry.choice("dist", ("normal", "uniform")), entry.get("seed", int, "a whole number", 0)
    scale = float(entry.number("scale", 1))
    if not 0 <= seed < 2**32:
        entry.fail("seed", f"should be from 0 to 2**32 - 1, got {seed}")

    def draw() -> Array:
        rng = np.random.RandomState(seed)
        return scale * (rng.standard_normal(size) if kind == "normal" else rng.uniform(-1, 1, size))

    return draw


def _metric(entry: _Entry) -> Metric:
    kind, text = entry.choice("type", METRIC_UNITS), entry.get("value", str | int | float, "an expression")
    try:
        return Metric(entry.get("name", str, "a string", kind), METRIC_UNITS[kind], evaluate(str(text)))
    except ValueError as error:
        entry.fail("value", f"cannot be worked out: {error}")

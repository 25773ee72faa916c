"""Reading a saved report, and saying what has changed since."""

import dataclasses
import json
from collections import Counter
from numbers import Real
from typing import Any, NamedTuple

from recaffe.proto import FormatError
from recaffe.proto.files import FilePath, read_json
from recaffe.runtime.benchmark import FORMAT_VERSION, BenchmarkReport, Layer, Timing

# The fields that older reports lack.
_ADDED = {"within": "", "processor": "", "version": "", "p95_ms": 0.0, "p99_ms": 0.0}


class Change(NamedTuple):
    """A layer in two reports. It is None in one that lacks it."""

    name: str
    type: str
    old: Layer | None
    new: Layer | None

    @property
    def ms(self) -> float:
        """How much longer it takes now."""
        return (self.new.ms.median if self.new else 0.0) - (self.old.ms.median if self.old else 0.0)

    @property
    def stands_out(self) -> bool:
        """Whether it runs differently, or its time moved by more than both spreads together."""
        if not (self.old and self.new) or self.old.kernel != self.new.kernel:
            return True
        return abs(self.ms) > self.old.ms.spread + self.new.ms.spread


def read_report(path: FilePath, encoding: str | None = None) -> BenchmarkReport:
    """The report that `to_json` gave. Of a list of them, the first."""
    data = read_json(path, encoding)
    try:
        data = data[0] if isinstance(data, list) else data
        if _number(data, "format") > FORMAT_VERSION:
            raise FormatError(f"{path} has format {data['format']}, which needs a newer recaffe")
        layers = [_restored(Layer, row) for row in data["layers"]]
        inner = [_restored(Layer, row) for row in data.get("inner", ())]
        shapes = {name: tuple(map(int, shape)) for name, shape in data.get("input_shapes", {}).items()}
        parts = {"layers": layers, "inner": inner, "input_shapes": shapes}
        report: BenchmarkReport = _restored(BenchmarkReport, data | parts)
        return report
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"{path} is not a report from `recaffe bench --json`: {cause}") from None


def _restored(kind: Any, data: dict[str, Any]) -> Any:
    """Derived figures are passed over. Text, counts and times are checked, as they will be shown."""
    fields = {field.name: (_ADDED | data)[field.name] for field in dataclasses.fields(kind)}
    for field in dataclasses.fields(kind):
        if field.type in (int, float):
            fields[field.name] = field.type(_number(fields, field.name))
        elif field.type is str and not isinstance(fields[field.name], str):
            raise ValueError(f"its {field.name!r} is {json.dumps(fields[field.name]):.40}")
    return kind(**fields | {"ms": Timing(**{key: float(_number(data["ms"], key)) for key in data["ms"]})})


def _number(data: dict[str, Any], key: str) -> Any:
    if not isinstance(data[key], Real):
        raise ValueError(f"its {key!r} is {json.dumps(data[key]):.40}, not a number")
    return data[key]


def compare(old: BenchmarkReport, new: BenchmarkReport) -> list[Change]:
    """Every layer, largest change first. Layers match by name and type, so they may have moved."""
    before, after = _by_identity(old), _by_identity(new)
    changes = (Change(key[0], key[1], before.get(key), after.get(key)) for key in after | before)
    return sorted(changes, key=lambda change: -abs(change.ms))


def _by_identity(report: BenchmarkReport) -> dict[tuple[str, str, int], Layer]:
    seen, layers = Counter[tuple[str, str]](), {}
    for layer in report.rows:
        seen[layer.name, layer.type] += 1
        layers[layer.name, layer.type, seen[layer.name, layer.type]] = layer
    return layers

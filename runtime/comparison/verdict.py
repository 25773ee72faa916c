"""Judging each layer, and saying in words where two runs part and why."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from recaffe.operators import Array
from recaffe.operators.arrays import count_not_finite
from recaffe.operators.quantized import quantization_of, quantize
from recaffe.proto import RecaffeError
from recaffe.runtime.comparison.errors import COARSE_TOLERANCE, TOLERANCE, error_of, is_coarse
from recaffe.runtime.comparison.matching import Pairs, twin_of
from recaffe.runtime.comparison.traces import Layer, Trace, Write
from recaffe.runtime.tools.text import shape_text

_LISTED = 4


@dataclass(frozen=True)
class LayerComparison:
    """One operator, and the output of it that is furthest off.

    `error` is None if the other side has no such value, and infinite if their shapes differ or only one is
    finite somewhere. `result` is "agrees", "differs", "not compared", or "inherits" for a layer that only
    magnifies rounding in its inputs. `not_finite` counts its NaNs and infinities.
    """

    label: str
    name: str
    type: str
    blob: str
    shape: tuple[int, ...]
    error: float | None
    tolerance: float
    result: str
    not_finite: int


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. It `agrees` if no layer is the `first_difference` and the outputs are finite.

    `findings` are the sentences that `recaffe compare` prints. `weights` has the error of each that differs.
    """

    against: str
    agrees: bool
    first_difference: LayerComparison | None
    first_not_finite: LayerComparison | None
    findings: list[str]
    weights: dict[str, float]
    layers: list[LayerComparison]

    def to_json(self) -> dict[str, Any]:
        """Its fields, as `recaffe compare --json` prints them. An infinite error is null."""

        def plain(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
            return {key: None if value == math.inf else value for key, value in items}

        return {"format": 1, **asdict(self, dict_factory=plain), "weights": plain(self.weights.items())}


class Judge:
    """With no `tolerance`, each layer has the one for its precision, and magnified rounding is no fault."""

    def __init__(self, trace: Trace, pairs: Pairs, against: str, tolerance: float | None) -> None:
        self._trace, self._pairs, self._against = trace, pairs, against
        self._errors = {x: error_of(x.array, y.array) for x, y in pairs.items()}
        self._layers = [layer for layer in trace.layers if layer.outputs]
        self._limits, limit = dict[Layer, float](), TOLERANCE
        for layer in self._layers:
            values = (z for y in layer.outputs.values() for z in (y, pairs.get(y, y)))
            limit = COARSE_TOLERANCE if any(is_coarse(z.array) for z in values) else limit
            self._limits[layer] = limit if tolerance is None else tolerance
        least = TOLERANCE if tolerance is None else min(tolerance, TOLERANCE)
        self._changed = {x: e for x in trace.sources.values() if (e := self._errors.get(x, 0)) > least}
        self._is_strict = tolerance is not None or bool(self._changed)
        self._inherits = functools.cache(self._only_inherits)

    def comparison(self) -> Comparison:
        if not any(y.layer for y in self._pairs):
            raise RecaffeError(f"the model and {self._against} have no layer's output in common")
        beyond = [layer for layer in self._layers if any(map(self._is_off, layer.outputs.values()))]
        first = next((layer for layer in beyond if self._is_strict or not self._inherits(layer)), None)
        excused = beyond[: beyond.index(first)] if first else beyond
        if not first and any(map(self._is_off, self._trace.outputs)):
            first = beyond[0]
        rows = {layer: self._row(layer, layer in excused) for layer in self._layers}
        faulty = next((layer for layer, row in rows.items() if row.not_finite), None)
        return Comparison(
            against=self._against,
            agrees=not first and not any(count_not_finite(y.array) for y in self._trace.outputs),
            first_difference=rows[first] if first else None,
            first_not_finite=rows[faulty] if faulty else None,
            findings=[
                *(self._difference(first) if first else self._agreement(list(rows.values()))),
                *(self._not_finite(faulty) if faulty else ()),
            ],
            weights={x.name: error for x, error in self._changed.items() if x.is_weight},
            layers=list(rows.values()),
        )

    def _is_off(self, y: Write) -> bool:
        return y.layer is not None and self._errors.get(y, 0) > self._limits[y.layer]

    def _worst(self, layer: Layer) -> Write:
        return max(layer.outputs.values(), key=lambda y: self._errors.get(y, -1))

    def _row(self, layer: Layer, is_excused: bool) -> LayerComparison:
        y, origin = self._worst(layer), layer.origin
        if y not in self._errors:
            result = "not compared"
        else:
            result = "inherits" if is_excused else "differs" if self._is_off(y) else "agrees"
        count = sum(count_not_finite(each.array) for each in layer.outputs.values())
        figures = y.array.shape, self._errors.get(y), self._limits[layer]
        return LayerComparison(origin.label, origin.layer, origin.type, y.name, *figures, result, count)

    def _follows(self, layer: Layer, pairs: Pairs) -> bool | None:
        """Whether the reference gives one side's outputs from its inputs. None if that cannot be tried."""
        if not layer.is_pure or any(x.layer and x not in pairs for x in layer.inputs):
            return None
        try:
            outputs = layer.op(*(_like(x.array, pairs.get(x, x).array) for x in layer.inputs))
        except RecaffeError:
            return False
        errors = (error_of(outputs[k], pairs[y].array) for k, y in layer.outputs.items() if y in pairs)
        return max(errors) <= self._limits[layer]

    def _is_right_here(self, layer: Layer) -> bool | None:
        return self._follows(layer, {x: x for x in (*layer.inputs, *layer.outputs.values())})

    def _only_inherits(self, layer: Layer) -> bool:
        return bool(self._follows(layer, self._pairs) and self._is_right_here(layer))

    def _agreement(self, rows: Sequence[LayerComparison]) -> Iterator[str]:
        agreeing = [row for row in rows if row.result == "agrees"]
        line = f"{len(agreeing)} of {len(rows)} layers agree with {self._against}"
        if not any(y.array.size for y in self._pairs if y.layer):
            yield f"{line}, but they are all empty."
        else:
            worst = max(agreeing, key=lambda row: row.error or 0)
            yield line + (
                f"; the largest error is {worst.error:.2g}, at {worst.name}." if worst.error else "."
            )
        if inheriting := [row.name for row in rows if row.result == "inherits"]:
            yield f"These only magnify rounding, and are right for their inputs: {_listed(inheriting)}."
        if self._changed:
            yield f"These differ, but by too little to show: {_listed([x.name for x in self._changed])}."
        yield from self._left_out()

    def _left_out(self) -> Iterator[str]:
        if count := sum(self._pairs.keys().isdisjoint(layer.outputs.values()) for layer in self._layers):
            yield f"Layers for which {self._against} has no value: {count}."
        if outputs := [y.name for y in self._trace.outputs if y.layer and y not in self._pairs]:
            yield f"Outputs that were not compared: {_listed(outputs)}."

    def _difference(self, layer: Layer) -> Iterator[str]:
        y = self._worst(layer)
        blob = f"its output {y.name!r}" if y.name != layer.origin.layer else "it"
        start = f"The first layer to differ from {self._against} is {layer}"
        yield f"{start}: {blob} {self._extent(y, self._limits[layer])}."
        yield f"{self._cause(layer)}."
        if changed := [x.name for x in self._changed if x not in layer.inputs]:
            yield f"Other inputs and weights that differ: {_listed(changed)}."
        outputs = [y for y in self._trace.outputs if y.layer and y in self._pairs]
        off = [f"{y.name} {self._extent(y)}" for y in outputs if self._is_off(y)]
        if outputs:
            yield f"Of the outputs, {_listed(off)}." if off else "The outputs agree all the same."
        yield from self._left_out()

    def _extent(self, x: Write, limit: float | None = None) -> str:
        ours, theirs = x.array, self._pairs[x].array
        if ours.shape != theirs.shape:
            return f"has shape {shape_text(ours.shape)} against {shape_text(theirs.shape)}"
        if self._errors[x] == math.inf:
            sides = {(True, False): "only here", (False, True): "only on the other side"}
            where = sides.get(
                (bool(count_not_finite(ours)), bool(count_not_finite(theirs))), "in other places"
            )
            return f"has NaN or infinity {where}"
        return f"is off by {self._errors[x]:.2g}" + ("" if limit is None else f", beyond {limit:g}")

    def _cause(self, layer: Layer) -> str:
        if changed := [x for x in dict.fromkeys(layer.inputs) if x in self._changed]:
            return "Its " + ", and its ".join(f"{_role(x)} {x.name!r} {self._extent(x)}" for x in changed)
        if layer.op.random:
            return "It draws random numbers, which the two sides need not share"
        if self._is_right_here(layer) is False:
            return "Its kernel, or one that it is fused with, departs from the reference on the same inputs"
        if self._inherits(layer):
            return (
                "Both sides are right for their own inputs, so it only magnifies a small difference in those"
            )
        other = self._pairs[self._worst(layer)].layer
        if other and not twin_of(layer, self._pairs):
            return f"The other side has {other} in its place"
        if other and (arguments := _changed_arguments(layer, other)):
            return f"Its arguments differ: {_listed(arguments)}"
        if layer.op.chooses and not other and not self._unseen_before(layer):
            return (
                "Its inputs agree, but it ranks or picks values, and the other side may break ties otherwise"
            )
        if unseen := self._unseen_before(layer):
            return (
                f"It may start in a layer before it that was not compared: {_listed(list(map(str, unseen)))}"
            )
        return "Its inputs agree, so the other side computes it in another way or with other weights"

    def _unseen_before(self, layer: Layer) -> list[Layer]:
        """Back to the values that were compared, nearest first."""
        found = [layer]
        for each in found:
            found += {
                x.layer: 0 for x in each.inputs if x.layer and x not in self._pairs and x.layer not in found
            }
        return found[1:]

    def _not_finite(self, first: Layer) -> Iterator[str]:
        """A mask of infinities is often meant, so a NaN that comes later is traced as well."""
        kinds = {"a NaN": np.isnan, "an infinity": np.isinf}
        gives_nan = next(
            (layer for layer in self._layers if _holding(layer.outputs.values(), np.isnan)), None
        )
        for layer in dict.fromkeys([first, gives_nan or first]):
            had = [
                f"its {_role(x)} {x.name!r} had {kind} already"
                for kind, test in kinds.items()
                for x in _holding(layer.inputs, test)
            ]
            kind = "a NaN" if layer is gives_nan else "an infinity"
            cause = ", and ".join(had) or "its inputs and weights are finite"
            yield f"The first layer to give {kind} is {layer}: {cause}."
        reached = [y.name for y in self._trace.outputs if count_not_finite(y.array)]
        yield f"Outputs that are not finite: {_listed(reached)}." if reached else "The outputs are finite."


def _like(ours: Array, theirs: Array) -> Array:
    """The other side's value in the type that our operator takes."""
    if theirs.dtype == ours.dtype or quantization_of(theirs.dtype):
        return theirs
    if not (found := quantization_of(ours.dtype)):
        return theirs.astype(ours.dtype)
    return (
        quantize(theirs, ours.dtype)
        if theirs.dtype.kind == "f"
        else theirs.astype(found.storage).view(ours.dtype)
    )


def _changed_arguments(layer: Layer, other: Layer) -> list[str]:
    ours, theirs = vars(layer.op), vars(other.op)
    changed = (name for name in ours if not np.array_equal(ours[name], theirs[name]))
    return [f"{name} is {ours[name]!s:.40} against {theirs[name]!s:.40}" for name in changed]


def _holding(values: Iterable[Write], test: Any) -> list[Write]:
    return [x for x in dict.fromkeys(values) if x.array.dtype.kind == "f" and test(x.array).any()]


def _role(x: Write) -> str:
    return "weight" if x.is_weight else "input"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)

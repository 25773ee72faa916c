"""Gradients of operators and of nets, as OperatorDefs named the way Caffe2 names them."""

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recaffe.operators import OPERATORS, Backward, Emitter, Operator, require
from recaffe.operators.base import GradientSlice
from recaffe.operators.gradient import Gradient
from recaffe.operators.tensor.gathering import SparseToDense
from recaffe.operators.tensor.shapes import Copy
from recaffe.proto import OperatorDef, OperatorError, RecaffeError, make_argument
from recaffe.runtime.graph.parsing import parse_operator
from recaffe.runtime.graph.writing import definition_of, operator_def

# A blob's name, or the two of a sparse gradient.
Grad = str | GradientSlice
# From an operator and its outputs' gradients, the gradient operators and its inputs' gradients.
GradientRule = Callable[[OperatorDef, Sequence[Grad | None]], tuple[list[OperatorDef], list[Grad | None]]]

_CONTROL_FLOW = ("If", "While")
# A sparse gradient stays sparse on its way back through these. Any other operator makes it dense.
_DEVICE_COPIES = ("CopyCPUToGPU", "CopyGPUToCPU")


class _Definitions(Emitter):
    """Collects OperatorDefs that run where `forward` does."""

    def __init__(self, forward: OperatorDef) -> None:
        self.forward, self.definitions = forward, list[OperatorDef]()
        self._names = (f"_{forward.output[0]}_grad_part_{number}" for number in itertools.count())

    def emit(self, op: Operator, *inputs: str, outputs: int = 1) -> Sequence[str]:
        definition = definition_of(op, inputs, list(itertools.islice(self._names, outputs)), self.forward)
        definition.name, definition.is_gradient_op = "", True
        if isinstance(op, Gradient) and op.forward_type is OPERATORS[self.forward.type]:
            # It keeps the forward operator's spelling, and the arguments that only Caffe2 reads.
            alias, given = f"{self.forward.type}Gradient", {argument.name for argument in self.forward.arg}
            definition.type = alias if alias in OPERATORS else definition.type
            added = [make_argument(*item) for item in op.arguments().items() if item[0] not in given]
            del definition.arg[:]
            definition.arg.extend([*self.forward.arg, *added])
        self.definitions.append(definition)
        return list(definition.output)


def operator_gradient(
    forward: OperatorDef, output_grads: Sequence[Grad | None]
) -> tuple[list[OperatorDef], list[Grad | None]]:
    """The `GradientRule` of the built-in operators."""
    require(forward.type not in _CONTROL_FLOW, "gradients do not pass through control flow")
    emitter, grads = _Definitions(forward), list[Grad | None]()
    if forward.type in _DEVICE_COPIES and isinstance(output_grads[0], GradientSlice):
        grads.append(map_gradient(lambda part: emitter(Copy(), part), output_grads[0]))
    else:
        dense = [
            emitter(SparseToDense(), *grad, y) if isinstance(grad, GradientSlice) else grad
            for y, grad in zip(forward.output, output_grads)
        ]
        grads += parse_operator(forward).gradient(
            Backward(emitter, list(forward.input), list(forward.output), dense)
        )
    grads += [None] * (len(forward.input) - len(grads))
    made = {name for definition in emitter.definitions for name in definition.output}
    names = {
        part: f"{name}_grad{suffix}"
        for name, grad in zip(forward.input, grads)
        for part, suffix in zip(_parts(grad), ["_indices", "_values"] if isinstance(grad, tuple) else [""])
        if part in made
    }
    for definition in emitter.definitions:
        _rename(definition, names)
    return emitter.definitions, [map_gradient(lambda part: names.get(part, part), grad) for grad in grads]


def map_gradient(function: Callable[[Any], Any], grad: Any) -> Any:
    """Apply a function to a dense gradient, or to both parts of a sparse one. None stays None."""
    if isinstance(grad, GradientSlice):
        return GradientSlice(*map(function, grad))
    return None if grad is None else function(grad)


def _parts(grad: Any) -> list[Any]:
    return list(grad) if isinstance(grad, GradientSlice) else [] if grad is None else [grad]


def _written(op: OperatorDef) -> list[str]:
    """Its outputs, then whatever else its bodies write, which a net need not declare."""
    bodies = [argument.n for argument in op.arg if op.type in _CONTROL_FLOW]
    inner = dict.fromkeys(name for body in bodies for each in body.op for name in _written(each))
    return [*op.output, *(name for name in inner if name not in op.output)]


def _rename(definition: OperatorDef, names: Mapping[str, str]) -> None:
    definition.input[:] = [names.get(name, name) for name in definition.input]
    definition.output[:] = [names.get(name, name) for name in definition.output]


@dataclass(eq=False)
class _Slot:
    """One value, forward or backward. Names are settled last, when it is known how long each is needed."""

    name: str
    overwritten_at: int | None = None  # the forward operator that replaces it
    last_use: float = -1


_Term = _Slot | GradientSlice


@dataclass
class BackwardPass:
    operators: list[OperatorDef] = field(default_factory=list)
    gradients: dict[str, Grad] = field(default_factory=dict)  # by blob name
    # Copies to insert before the forward operator at each index, which overwrites what a gradient reads.
    saves: list[tuple[int, OperatorDef]] = field(default_factory=list)


class _Spares:
    """The numbers that tell apart values of one name. The lowest that is no longer needed goes first."""

    def __init__(self) -> None:
        self._held: list[tuple[float, int]] = []
        self._free: list[int] = []
        self._new = itertools.count()

    def free_at(self, index: int) -> Iterator[int]:
        while self._held and self._held[0][0] <= index:
            heapq.heappush(self._free, heapq.heappop(self._held)[1])
        while True:
            yield heapq.heappop(self._free) if self._free else next(self._new)

    def hold(self, number: int, until: float) -> None:
        heapq.heappush(self._held, (until, number))


class _Differentiator:
    def __init__(self, operators: Sequence[OperatorDef], rule: GradientRule) -> None:
        self._operators, self._rule = operators, rule
        self._latest: dict[str, _Slot] = {}
        self._is_second_order = False
        self._forward: list[tuple[list[_Slot], list[_Slot]]] = []
        self._backward: list[tuple[OperatorDef, list[_Slot], list[_Slot]]] = []
        self._terms: dict[_Slot, list[_Term]] = defaultdict(list)
        self._writers: dict[_Slot, OperatorDef] = {}
        for index, op in enumerate(operators):
            inputs, outputs = [self._read(name) for name in op.input], list(map(_Slot, _written(op)))
            for slot in outputs:
                if slot.name in self._latest:
                    self._latest[slot.name].overwritten_at = index
                self._latest[slot.name] = slot
            self._forward.append((inputs, outputs))
            self._writers |= dict.fromkeys(outputs, op)

    def run(self, seeds: Mapping[str, Grad | None]) -> BackwardPass:
        for name, grad in seeds.items():
            if name not in self._latest:
                raise OperatorError(
                    f"cannot differentiate {name!r}: the net neither reads nor writes that blob"
                )
            self._terms[self._latest[name]].append(
                self._ones(self._latest[name]) if grad is None else map_gradient(self._read, grad)
            )
        for op, (inputs, outputs) in reversed(list(zip(self._operators, self._forward))):
            grads = [self._total(slot) for slot in outputs]
            if any(grads):
                self._is_second_order |= op.is_gradient_op
                self._differentiate(op, inputs, outputs, grads)
        # Of a blob that is written more than once, the earliest value that has a gradient gives it.
        order = {
            slot: -k
            for k, (inputs, outputs) in reversed(list(enumerate(self._forward)))
            for slot in (*outputs, *inputs)
        }
        slots = sorted(self._terms, key=lambda slot: (order[slot], slot.overwritten_at is not None))
        return self._write({slot.name: total for slot in slots if (total := self._total(slot))})

    def _read(self, name: str) -> _Slot:
        return self._latest.setdefault(name, _Slot(name))

    def _add(self, definition: OperatorDef, inputs: list[_Slot], outputs: list[_Slot]) -> None:
        for slot in inputs:
            slot.last_use = len(self._backward)
        self._backward.append((definition, inputs, outputs))
        self._writers |= dict.fromkeys(outputs, definition)

    def _helper(
        self, kind: str, inputs: list[_Slot], names: list[str], near: _Slot, **arguments: Any
    ) -> _Slot:
        """Add an operator that runs where `near` was written, and give its first output."""
        definition, outputs = operator_def(kind, [], [], **arguments), list(map(_Slot, names))
        definition.name, writer = "", self._writers.get(near)
        if writer is not None and writer.HasField("device_option"):
            definition.device_option.CopyFrom(writer.device_option)
        self._add(definition, inputs, outputs)
        return outputs[0]

    def _ones(self, y: _Slot) -> _Slot:
        return self._helper("ConstantFill", [y], [f"{y.name}_autogen_grad"], y, value=1.0, dtype_from_input=1)

    def _total(self, slot: _Slot) -> _Term | None:
        """The sum of a value's gradients, which is sparse only if they all are."""
        terms, name = self._terms.get(slot, []), f"{slot.name}_grad"
        if len(terms) > 1:
            dense = [term for term in terms if isinstance(term, _Slot)]
            sparse = self._joined([term for term in terms if isinstance(term, GradientSlice)], name)
            if dense and sparse:
                dense.append(self._helper("SparseToDense", [*sparse, slot], [name], sparse.values))
            terms[:] = [sparse if sparse and not dense else self._helper("Sum", dense, [name], dense[0])]
        return terms[0] if terms else None

    def _joined(self, slices: list[GradientSlice], name: str) -> GradientSlice | None:
        if len(slices) < 2:
            return slices[0] if slices else None

        def concat(parts: Sequence[_Slot], stem: str) -> _Slot:
            return self._helper("Concat", list(parts), [stem, f"{stem}_split"], slices[0].values, axis=0)

        indices, values = zip(*slices)
        return GradientSlice(
            concat(indices, f"{name}_indices_concat"), concat(values, f"{name}_values_concat")
        )

    def _differentiate(
        self, op: OperatorDef, inputs: list[_Slot], outputs: list[_Slot], grads: list[_Term | None]
    ) -> None:
        """The rule sees a different name for every value, so in-place operators need no care from it."""
        slots: dict[str, _Slot] = {}

        def token(slot: _Slot) -> str:
            slots[name := f"<{len(slots)}>"] = slot
            return name

        renamed = OperatorDef()
        renamed.CopyFrom(op)
        renamed.input[:], renamed.output[:] = list(map(token, inputs)), list(map(token, outputs))
        try:
            definitions, input_grads = self._rule(renamed, [map_gradient(token, grad) for grad in grads])
        except RecaffeError as error:
            raise OperatorError(
                f"cannot differentiate {op.type} ({', '.join(op.input)} -> {', '.join(op.output)}): {error}"
            ) from None
        spelling = {name: slot.name for name, slot in slots.items()}
        for definition in definitions:
            read = [slots.get(name) or self._read(name) for name in definition.input]
            slots |= {name: _Slot(_respelled(name, spelling)) for name in definition.output}
            self._add(definition, read, [slots[name] for name in definition.output])
        for slot, grad in zip(inputs, input_grads):
            if grad is not None:
                self._terms[slot].append(map_gradient(lambda part: slots[str(part)], grad))

    def _write(self, totals: dict[str, _Term]) -> BackwardPass:
        result, holders = BackwardPass(), dict[str, _Slot]()
        finals = [slot for total in totals.values() for slot in _parts(total)]
        for slot in finals:
            slot.last_use = float("inf")
        # As in Caffe2, an earlier pass's gradients are overwritten, unless this pass differentiates them.
        reserved = {
            name
            for name, old in self._latest.items()
            if self._is_second_order or old.last_use >= 0 or old in self._terms or not name.endswith("_grad")
        }

        spares: dict[str, _Spares] = defaultdict(_Spares)

        def settle(slot: _Slot, index: int, others: str) -> None:
            stem, spare = slot.name, spares[others + slot.name]
            numbers = spare.free_at(index)
            while slot.name in reserved or (slot.name in holders and holders[slot.name].last_use > index):
                slot.name = others.format(stem, number := next(numbers))
                spare.hold(number, max(slot.last_use, index + 0.5))
            slot.last_use, holders[slot.name] = max(slot.last_use, index + 0.5), slot

        for slot in [*(slot for _, inputs, _ in self._backward for slot in inputs), *finals]:
            if slot.overwritten_at is not None:
                copy, position = OperatorDef(type="Copy", input=[slot.name]), slot.overwritten_at
                if self._operators[position].HasField("device_option"):
                    copy.device_option.CopyFrom(self._operators[position].device_option)
                slot.overwritten_at, slot.last_use = None, float("inf")
                settle(slot, -2, "_{}_saved_{}")
                copy.output.append(slot.name)
                result.saves.append((position, copy))
        for index, (definition, inputs, outputs) in enumerate(self._backward):
            for slot in outputs:
                settle(slot, index, "_{}_autosplit_{}")
            definition.input[:], definition.output[:] = [s.name for s in inputs], [s.name for s in outputs]
            result.operators.append(definition)
        result.gradients = {
            name: map_gradient(lambda slot: slot.name, total) for name, total in totals.items()
        }
        return result


def _respelled(name: str, spelling: Mapping[str, str]) -> str:
    return re.sub(r"<\d+>", lambda token: spelling.get(token[0], token[0]), name)


def backward_pass(
    operators: Sequence[OperatorDef], seeds: Mapping[str, Grad | None], rule: GradientRule = operator_gradient
) -> BackwardPass:
    """Differentiate a list of operators. `seeds` gives each final blob's gradient, or None for ones."""
    return _Differentiator(operators, rule).run(seeds)

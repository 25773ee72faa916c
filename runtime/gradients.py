"""Gradients of operators and of nets, as OperatorDefs named the way Caffe2 names them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from recaffe.operators import OPERATORS, Backward, Emitter, Operator
from recaffe.operators.gradient import Gradient
from recaffe.proto import OperatorDef, OperatorError, RecaffeError, make_argument
from recaffe.runtime.parsing import parse_operator
from recaffe.runtime.writing import definition_of

# From an operator and its outputs' gradients, the gradient operators and its inputs' gradients.
GradientRule = Callable[[OperatorDef, Sequence[str | None]], tuple[list[OperatorDef], list[str | None]]]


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
    forward: OperatorDef, output_grads: Sequence[str | None]
) -> tuple[list[OperatorDef], list[str | None]]:
    """The `GradientRule` of the built-in operators."""
    emitter = _Definitions(forward)
    op = parse_operator(forward)
    grads = list(op.gradient(Backward(emitter, list(forward.input), list(forward.output), output_grads)))
    made = {name for definition in emitter.definitions for name in definition.output}
    names = {grad: f"{name}_grad" for name, grad in zip(forward.input, grads) if grad in made}
    for definition in emitter.definitions:
        _rename(definition, names)
    return emitter.definitions, [names.get(grad, grad) for grad in grads] + [None] * (
        len(forward.input) - len(grads)
    )


def _rename(definition: OperatorDef, names: Mapping[str, str]) -> None:
    definition.input[:] = [names.get(name, name) for name in definition.input]
    definition.output[:] = [names.get(name, name) for name in definition.output]


@dataclass(eq=False)
class _Slot:
    """One value, forward or backward. Names are settled last, when it is known how long each is needed."""

    name: str
    overwritten_at: int | None = None  # the forward operator that replaces it
    last_use: float = -1


@dataclass
class BackwardPass:
    operators: list[OperatorDef] = field(default_factory=list)
    gradients: dict[str, str] = field(default_factory=dict)  # by blob name
    # Copies to insert before the forward operator at each index, which overwrites what a gradient reads.
    saves: list[tuple[int, OperatorDef]] = field(default_factory=list)


class _Differentiator:
    def __init__(self, operators: Sequence[OperatorDef], rule: GradientRule) -> None:
        self._operators, self._rule = operators, rule
        self._latest: dict[str, _Slot] = {}
        self._is_second_order = False
        self._forward: list[tuple[list[_Slot], list[_Slot]]] = []
        self._backward: list[tuple[OperatorDef, list[_Slot], list[_Slot]]] = []
        self._terms: dict[_Slot, list[_Slot]] = defaultdict(list)
        self._writers: dict[_Slot, OperatorDef] = {}
        for index, op in enumerate(operators):
            inputs, outputs = [self._read(name) for name in op.input], [_Slot(name) for name in op.output]
            for slot in outputs:
                if slot.name in self._latest:
                    self._latest[slot.name].overwritten_at = index
                self._latest[slot.name] = slot
            self._forward.append((inputs, outputs))
            self._writers |= dict.fromkeys(outputs, op)

    def run(self, seeds: Mapping[str, str | None]) -> BackwardPass:
        for name, grad in seeds.items():
            if name not in self._latest:
                raise OperatorError(
                    f"cannot differentiate {name!r}: the net neither reads nor writes that blob"
                )
            self._terms[self._latest[name]].append(
                self._ones(self._latest[name]) if grad is None else self._read(grad)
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

    def _helper(self, kind: str, inputs: list[_Slot], name: str) -> tuple[OperatorDef, _Slot]:
        definition, output, writer = (
            OperatorDef(type=kind, name=""),
            _Slot(name),
            self._writers.get(inputs[0]),
        )
        if writer is not None and writer.HasField("device_option"):
            definition.device_option.CopyFrom(writer.device_option)
        self._add(definition, inputs, [output])
        return definition, output

    def _ones(self, y: _Slot) -> _Slot:
        definition, ones = self._helper("ConstantFill", [y], f"{y.name}_autogen_grad")
        definition.arg.extend([make_argument("value", 1.0), make_argument("dtype_from_input", 1)])
        return ones

    def _total(self, slot: _Slot) -> _Slot | None:
        terms = self._terms.get(slot, [])
        if len(terms) > 1:
            terms[:] = [self._helper("Sum", list(terms), f"{slot.name}_grad")[1]]
        return terms[0] if terms else None

    def _differentiate(
        self, op: OperatorDef, inputs: list[_Slot], outputs: list[_Slot], grads: list[_Slot | None]
    ) -> None:
        """The rule sees a different name for every value, so in-place operators need no care from it."""
        slots = {f"<{k}>": slot for k, slot in enumerate([*inputs, *outputs, *grads]) if slot}
        tokens = [f"<{k}>" for k in range(len(inputs) + len(outputs) + len(grads))]
        renamed = OperatorDef()
        renamed.CopyFrom(op)
        renamed.input[:], renamed.output[:] = tokens[: len(inputs)], tokens[len(inputs) : -len(grads)]
        try:
            definitions, input_grads = self._rule(
                renamed, [t if g else None for t, g in zip(tokens[-len(grads) :], grads)]
            )
        except RecaffeError as error:
            raise OperatorError(
                f"cannot differentiate {op.type} ({', '.join(op.input)} -> {', '.join(op.output)}): {error}"
            ) from None
        spelling = {token: slot.name for token, slot in slots.items()}
        for definition in definitions:
            read = [slots.get(name) or self._read(name) for name in definition.input]
            slots |= {name: _Slot(_respelled(name, spelling)) for name in definition.output}
            self._add(definition, read, [slots[name] for name in definition.output])
        for slot, grad in zip(inputs, input_grads):
            if grad is not None:
                self._terms[slot].append(slots[str(grad)])

    def _write(self, totals: dict[str, _Slot]) -> BackwardPass:
        result, holders = BackwardPass(), dict[str, _Slot]()
        for slot in totals.values():
            slot.last_use = float("inf")
        # As in Caffe2, an earlier pass's gradients are overwritten, unless this pass differentiates them.
        reserved = {
            name
            for name, old in self._latest.items()
            if self._is_second_order or old.last_use >= 0 or old in self._terms or not name.endswith("_grad")
        }

        def settle(slot: _Slot, index: int, others: str) -> None:
            candidates = itertools.chain(
                [slot.name], (others.format(slot.name, k) for k in itertools.count())
            )
            slot.name = next(
                n
                for n in candidates
                if n not in reserved and (n not in holders or holders[n].last_use <= index)
            )
            slot.last_use, holders[slot.name] = max(slot.last_use, index + 0.5), slot

        for index, (definition, inputs, outputs) in enumerate(self._backward):
            for slot in inputs:
                if slot.overwritten_at is not None:
                    copy, position = OperatorDef(type="Copy", input=[slot.name]), slot.overwritten_at
                    if self._operators[position].HasField("device_option"):
                        copy.device_option.CopyFrom(self._operators[position].device_option)
                    slot.overwritten_at, slot.last_use = None, float("inf")
                    settle(slot, -2, "_{}_saved_{}")
                    copy.output.append(slot.name)
                    result.saves.append((position, copy))
            for slot in outputs:
                settle(slot, index, "_{}_autosplit_{}")
            definition.input[:], definition.output[:] = [s.name for s in inputs], [s.name for s in outputs]
            result.operators.append(definition)
        result.gradients = {name: slot.name for name, slot in totals.items()}
        return result


def _respelled(name: str, spelling: Mapping[str, str]) -> str:
    return re.sub(r"<\d+>", lambda token: spelling.get(token[0], token[0]), name)


def backward_pass(
    operators: Sequence[OperatorDef], seeds: Mapping[str, str | None], rule: GradientRule = operator_gradient
) -> BackwardPass:
    """Differentiate a list of operators. `seeds` gives each final blob's gradient, or None for ones."""
    return _Differentiator(operators, rule).run(seeds)

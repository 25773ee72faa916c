"""Gradients of operators and of nets. They are taken on the graph, and then given Caffe2's names."""

import heapq
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from recaffe.operators import OPERATORS, Backward, Emitter, Operator, require
from recaffe.operators.base import GradientSlice
from recaffe.operators.gradient import Gradient
from recaffe.operators.tensor.gathering import SparseToDense
from recaffe.operators.tensor.shapes import Copy
from recaffe.proto import NetDef, OperatorDef, OperatorError, RecaffeError, make_argument
from recaffe.runtime.graph.building import Nested
from recaffe.runtime.graph.control_gradients import control_gradient
from recaffe.runtime.graph.host import ControlFlow
from recaffe.runtime.graph.ir import Node, Value
from recaffe.runtime.graph.parsing import Parser, parse_operator
from recaffe.runtime.graph.writing import definition_of, operator_def

# A blob's name, or the two of a sparse gradient.
Grad = str | GradientSlice
# From an operator and its outputs' gradients, the gradient operators and its inputs' gradients.
GradientRule = Callable[[OperatorDef, Sequence[Grad | None]], tuple[list[OperatorDef], list[Grad | None]]]

# In a device option's extra_info, the first marks a Sum of gradients. The second keeps one off that device.
SUM_TAG, SUM_ANYWHERE_TAG = "is_auto_gen_sum_ops", "only_keep_is_auto_gen_sum_ops_tag"
# A sparse gradient stays sparse on its way back through these. Any other operator makes it dense.
_DEVICE_COPIES = ("CopyCPUToGPU", "CopyGPUToCPU")


class _Definitions(Emitter):
    """Collects OperatorDefs that run where `forward` does."""

    def __init__(self, forward: OperatorDef) -> None:
        self.forward, self.definitions = forward, list[OperatorDef]()
        self._names = (
            f"_{[*forward.output, *forward.input][0]}_grad_part_{number}" for number in itertools.count()
        )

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
    op = parse_operator(forward)
    require(not isinstance(op, ControlFlow), "its gradient changes it, so use Net.AddGradientOperators")
    emitter, grads = _Definitions(forward), list[Grad | None]()
    if forward.type in _DEVICE_COPIES and isinstance(output_grads[0], GradientSlice):
        grads.append(map_gradient(lambda part: emitter(Copy(), part), output_grads[0]))
    else:
        dense = [
            emitter(SparseToDense(), *grad, y) if isinstance(grad, GradientSlice) else grad
            for y, grad in zip(forward.output, output_grads)
        ]
        grads += op.gradient(Backward(emitter, list(forward.input), list(forward.output), dense))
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


def _rename(definition: OperatorDef, names: Mapping[str, str]) -> None:
    definition.input[:] = [names.get(name, name) for name in definition.input]
    definition.output[:] = [names.get(name, name) for name in definition.output]


_Term = Value | GradientSlice
_Step = tuple[OperatorDef, list[Value], list[Value]]


@dataclass
class BackwardPass:
    operators: list[OperatorDef] = field(default_factory=list)
    gradients: dict[str, Grad] = field(default_factory=dict)  # by blob name
    input_gradients: dict[str, Grad] = field(default_factory=dict)  # of blobs as they were before the net ran
    # What to insert before the forward operator at each index: copies of what it overwrites, and scopes.
    saves: list[tuple[int, OperatorDef]] = field(default_factory=list)
    replaced: dict[int, OperatorDef] = field(default_factory=dict)  # control flow, which now keeps its steps

    def forward(self, operators: Sequence[OperatorDef]) -> list[OperatorDef]:
        """The operators that were differentiated, as they have to be for their gradients."""
        before = defaultdict(list)
        for index, save in self.saves:
            before[index].append(save)
        return [each for k, op in enumerate(operators) for each in (*before[k], self.replaced.get(k, op))]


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
        self._graph, self._rule = Parser(editing=True, only_flow=True).parse(NetDef(op=operators)), rule
        self._latest = {value.name: value for value in self._graph.inputs}
        self._overwritten_at: dict[Value, int] = {}
        for node in self._graph.nodes:
            for value in node.outputs:
                if value.name in self._latest:
                    self._overwritten_at[self._latest[value.name]] = node.origin.index
                self._latest[value.name] = value
        self._result, self._is_second_order = BackwardPass(), False
        self._backward: list[_Step] = []
        self._terms: dict[Value, list[_Term]] = defaultdict(list)
        self._writers = {y: _definition(node) for node in self._graph.nodes for y in node.outputs}
        self._last_use: dict[Value, float] = defaultdict(lambda: -1)

    def run(self, seeds: Mapping[str, Grad | None]) -> BackwardPass:
        for name, grad in seeds.items():
            if name not in self._latest:
                raise OperatorError(
                    f"cannot differentiate {name!r}: the net neither reads nor writes that blob"
                )
            self._terms[self._latest[name]].append(
                self._ones(self._latest[name]) if grad is None else map_gradient(self._read, grad)
            )
        for node in reversed(self._graph.nodes):
            grads = [self._total(value) for value in node.outputs]
            if any(grads) or node.origin.type == "ZeroGradient":
                self._is_second_order |= _definition(node).is_gradient_op
                self._differentiate(node, grads)
        # Of a blob that is written more than once, the earliest value that has a gradient gives it.
        order = {
            value: -node.origin.index
            for node in reversed(self._graph.nodes)
            for value in (*node.outputs, *node.inputs)
        }
        values = sorted(self._terms, key=lambda value: (order[value], value in self._overwritten_at))
        totals = {value: total for value in values if (total := self._total(value))}
        inputs = {value.name: totals[value] for value in self._graph.inputs if value in totals}
        return self._write({x.name: total for x, total in totals.items() if not self._is_stopped(x)}, inputs)

    def _is_stopped(self, value: Value) -> bool:
        """Whether it comes of a StopGradient in place, after which a blob is to have no gradient."""
        node = value.producer
        return node is not None and node.origin.type == "StopGradient" and node.inputs[0].name == value.name

    def _read(self, name: str) -> Value:
        return self._latest.setdefault(name, Value(name))

    def _add(self, definition: OperatorDef, inputs: list[Value], outputs: list[Value]) -> None:
        self._last_use |= dict.fromkeys(inputs, len(self._backward))
        self._backward.append((definition, inputs, outputs))
        self._writers |= dict.fromkeys(outputs, definition)

    def _helper(
        self, kind: str, inputs: list[Value], names: list[str], near: Value, **arguments: Any
    ) -> Value:
        """Add an operator that runs where `near` was written, and give its first output."""
        definition, outputs = operator_def(kind, [], [], **arguments), list(map(Value, names))
        definition.name = ""
        self._add(_placed_like(definition, self._writers.get(near)), inputs, outputs)
        return outputs[0]

    def _ones(self, y: Value) -> Value:
        return self._helper("ConstantFill", [y], [f"{y.name}_autogen_grad"], y, value=1.0, dtype_from_input=1)

    def _total(self, value: Value) -> _Term | None:
        """The sum of a value's gradients, which is sparse only if they all are."""
        terms, name = self._terms.get(value, []), f"{value.name}_grad"
        if len(terms) > 1:
            dense = [term for term in terms if isinstance(term, Value)]
            sparse = self._joined([term for term in terms if isinstance(term, GradientSlice)], name)
            if dense and sparse:
                dense.append(self._helper("SparseToDense", [*sparse, value], [name], sparse.values))
            terms[:] = [sparse if sparse and not dense else self._sum(dense, name)]
        return terms[0] if terms else None

    def _sum(self, terms: list[Value], name: str) -> Value:
        total = self._helper("Sum", terms, [name], terms[0])
        device = self._writers[total].device_option
        if any(SUM_ANYWHERE_TAG in entry for entry in device.extra_info):
            device.Clear()
        device.extra_info[:] = dict.fromkeys([*device.extra_info, f"{SUM_TAG}:1"])
        return total

    def _joined(self, slices: list[GradientSlice], name: str) -> GradientSlice | None:
        if len(slices) < 2:
            return slices[0] if slices else None

        def concat(parts: Sequence[Value], stem: str) -> Value:
            return self._helper("Concat", list(parts), [stem, f"{stem}_split"], slices[0].values, axis=0)

        indices, values = zip(*slices)
        return GradientSlice(
            concat(indices, f"{name}_indices_concat"), concat(values, f"{name}_values_concat")
        )

    def _differentiate(self, node: Node, grads: list[_Term | None]) -> None:
        """The rule sees a different name for every value, so in-place operators need no care from it."""
        values: dict[str, Value] = {}

        def token(value: Value) -> str:
            values[name := f"<{len(values)}>"] = value
            return name

        inputs, outputs = list(map(token, node.inputs)), list(map(token, node.outputs))
        rule = self._through_bodies if isinstance(node.op, ControlFlow) else self._by_rule
        try:
            definitions, input_grads = rule(node, inputs, outputs, [map_gradient(token, g) for g in grads])
        except RecaffeError as error:
            blobs = f"{', '.join(node.origin.inputs)} -> {', '.join(node.origin.outputs)}"
            raise OperatorError(f"cannot differentiate {node.origin.type} ({blobs}): {error}") from None
        spelling = {name: value.name for name, value in values.items()}
        for definition in definitions:
            read = [values.get(name) or self._read(name) for name in definition.input]
            values |= {name: Value(_respelled(name, spelling)) for name in definition.output}
            self._add(definition, read, [values[name] for name in definition.output])
        for value, grad in zip(node.inputs, input_grads):
            if grad is not None:
                self._terms[value].append(map_gradient(lambda part: values[str(part)], grad))

    def _by_rule(
        self, node: Node, inputs: list[str], outputs: list[str], grads: list[Grad | None]
    ) -> tuple[list[OperatorDef], list[Grad | None]]:
        renamed, kind = OperatorDef(), OPERATORS.get(node.origin.type)
        renamed.CopyFrom(_definition(node))
        renamed.input[:], renamed.output[:] = inputs, outputs
        if kind and issubclass(kind, Nested) and "input_names" in vars(parse_operator(renamed)):
            renamed.arg.append(make_argument("input_names", node.origin.inputs))  # which its step nets use
        return self._rule(renamed, grads)

    def _through_bodies(
        self, node: Node, inputs: list[str], outputs: list[str], grads: list[Grad | None]
    ) -> tuple[list[OperatorDef], list[Grad | None]]:
        def new_scope() -> str:
            names = (f"_{node.outputs[0].name}_scope_{number}" for number in itertools.count())
            return self._read(next(name for name in names if name not in self._latest)).name

        before, after = (
            {v.name: t for v, t in zip(*pair)} for pair in ((node.inputs, inputs), (node.outputs, outputs))
        )
        emitter = _Definitions(OperatorDef(type="Copy", input=[f"{outputs[0]}_dense"]))
        dense = {
            value.name: emitter(SparseToDense(), *grad, y) if isinstance(grad, GradientSlice) else grad
            for value, y, grad in zip(node.outputs, outputs, grads)
            if grad is not None
        }
        found = control_gradient(
            node, before, after, dense, new_scope, partial(backward_pass, rule=self._rule)
        )
        self._result.saves += [(node.origin.index, creation) for creation in found.before]
        self._result.replaced[node.origin.index] = found.forward
        definitions = [_placed_like(each, found.forward) for each in (*emitter.definitions, *found.operators)]
        for definition in definitions:
            definition.is_gradient_op = True
        return definitions, [found.gradients.pop(value.name, None) for value in node.inputs]

    def _write(self, totals: dict[str, _Term], inputs: dict[str, _Term]) -> BackwardPass:
        """Names are settled last, when it is known how long each value is needed."""
        result, holders, last_use = self._result, dict[str, Value](), self._last_use
        finals = [value for total in (*totals.values(), *inputs.values()) for value in _parts(total)]
        last_use |= dict.fromkeys(finals, math.inf)
        # As in Caffe2, an earlier pass's gradients are overwritten, unless this pass differentiates them.
        reserved = {
            name
            for name, old in self._latest.items()
            if self._is_second_order or last_use[old] >= 0 or old in self._terms or not name.endswith("_grad")
        }

        spares: dict[str, _Spares] = defaultdict(_Spares)

        def settle(value: Value, index: int, others: str) -> None:
            stem, spare, until = value.name, spares[others + value.name], max(last_use[value], index + 0.5)
            numbers = spare.free_at(index)
            while value.name in reserved or (value.name in holders and last_use[holders[value.name]] > index):
                value.name = others.format(stem, number := next(numbers))
                spare.hold(number, until)
            last_use[value], holders[value.name] = until, value

        for value in [*(value for _, reads, _ in self._backward for value in reads), *finals]:
            if (position := self._overwritten_at.pop(value, None)) is not None:
                copy, last_use[value] = OperatorDef(type="Copy", input=[value.name]), math.inf
                settle(value, -2, "_{}_saved_{}")
                copy.output.append(value.name)
                result.saves.append((position, _placed_like(copy, _definition(self._graph.nodes[position]))))
        for index, (definition, reads, writes) in enumerate(self._backward):
            for value in writes:
                settle(value, index, "_{}_autosplit_{}")
            definition.input[:], definition.output[:] = [x.name for x in reads], [y.name for y in writes]
            result.operators.append(definition)
        result.gradients, result.input_gradients = (
            {name: map_gradient(lambda value: value.name, total) for name, total in side.items()}
            for side in (totals, inputs)
        )
        return result


def _definition(node: Node) -> OperatorDef:
    assert node.origin.definition is not None
    return node.origin.definition


def _placed_like(definition: OperatorDef, other: OperatorDef | None) -> OperatorDef:
    if other is not None and other.HasField("device_option"):
        definition.device_option.CopyFrom(other.device_option)
    return definition


def _respelled(name: str, spelling: Mapping[str, str]) -> str:
    return re.sub(r"<\d+>", lambda token: spelling.get(token[0], token[0]), name)


def backward_pass(
    operators: Sequence[OperatorDef], seeds: Mapping[str, Grad | None], rule: GradientRule = operator_gradient
) -> BackwardPass:
    """Differentiate a list of operators. `seeds` gives each final blob's gradient, or None for ones."""
    return _Differentiator(operators, rule).run(seeds)

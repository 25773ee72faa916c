"""Gradients of If, While and Do.

Each run of a body pushes what its gradient will read on a scope, which is a stack. The gradient is the same
kind of operator, whose bodies pop those and update one running gradient for each blob.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from recaffe.operators import require
from recaffe.operators.base import GradientSlice
from recaffe.proto import NetDef, OperatorDef
from recaffe.runtime.graph.host import ControlFlow
from recaffe.runtime.graph.ir import Node
from recaffe.runtime.graph.parsing import read_first
from recaffe.runtime.graph.writing import operator_def

if TYPE_CHECKING:
    from recaffe.runtime.graph.autodiff import BackwardPass

Differentiate = Callable[[Sequence[OperatorDef], Mapping[str, str]], "BackwardPass"]


def _running(name: str) -> str:
    return f"{name}/gradient"


def _do(
    net: NetDef, reads: Mapping[str, str], writes: Mapping[str, str], scope: str, **arguments: Any
) -> OperatorDef:
    """`reads` and `writes` give the enclosing net's names for some of the net's."""
    inputs, outputs, bound = list(reads.values()), list(writes.values()), {**reads, **writes}
    places = [[*inputs, *outputs].index(name) for name in bound.values()]
    arguments |= {"net": net, "inner_blobs": list(bound), "outer_blobs_idx": places}
    return operator_def("Do", [*inputs, scope], [*outputs, scope], **arguments)


def _same(names: Iterable[str]) -> dict[str, str]:
    return {name: name for name in names}


class _Body:
    """One body's operators. A body that is only a Do is that one's."""

    def __init__(self, node: Node, key: str, new_scope: Callable[[], str]) -> None:
        inner = node.bodies[key].nodes
        if node.bodies[key].bindings is None and len(inner) == 1 and inner[0].op.type_name == "Do":
            node, key = inner[0], "net"
        op, self._graph = node.op, node.bodies[key]
        assert isinstance(op, ControlFlow)
        require(op.scope_effect != "pop", "control flow has no second gradient")
        require(op.scope_effect != "reuse", "a Do with reuse_workspace has no gradient")
        self._net, self.has_scope = op.nets()[key], op.scope_effect == "push"
        self._saved, self.scope = op.saved_blobs, node.origin.outputs[-1] if self.has_scope else new_scope()
        self.reads = self._graph.shared(value.name for value in self._graph.inputs)
        self.writes = self._graph.shared(self._graph.written)

    def backward(self, graded: Collection[str], differentiate: Differentiate) -> "BackwardPass":
        seeds = {own: _running(name) for own, name in self.writes.items() if name in graded}
        return differentiate(self._net.op, seeds)

    def reached(self, graded: Collection[str], differentiate: Differentiate) -> list[str]:
        found = self.backward(graded, differentiate).input_gradients
        return [name for own, name in self.reads.items() if own in found]

    def both_ways(
        self, graded: Collection[str], existing: Collection[str], differentiate: Differentiate
    ) -> tuple[OperatorDef, OperatorDef]:
        """The Do that runs it and pushes, and the Do that pops. `existing` blobs have values before it."""
        result, looked_at = self.backward(graded, differentiate), dict[str, str]()

        def before(own: str) -> str:
            return looked_at.setdefault(own, f"{own}/before")

        operators, updated = list(result.operators), list[str]()
        for own, name in {**self.reads, **self.writes}.items():
            grad, new = result.input_gradients.get(own), f"{_running(name)}/new"
            if name not in graded or (grad is None and own not in self.writes):
                continue
            if isinstance(grad, GradientSlice):
                operators.append(operator_def("SparseToDense", [*grad, before(own)], [grad := new]))
            if grad is None:
                like = before(own) if own in self.reads or name in existing else _running(name)
                operators.append(operator_def("ZerosLike", [like], [new]))
            else:
                operators.append(
                    operator_def("Sum", [grad, *[_running(name)] * (own not in self.writes)], [new])
                )
            updated.append(_running(name))
        operators += [operator_def("Copy", [f"{name}/new"], [name]) for name in updated]
        running = _same(map(_running, graded))
        saved = [name for name in dict.fromkeys(read_first(operators)) if name not in running]
        forward = self._with([*(operator_def("Copy", [k], [v]) for k, v in looked_at.items())])
        forward.op.extend(result.forward(self._net.op))
        reads = self._graph.shared([*self.reads, *looked_at])
        pushed = list(dict.fromkeys([*self._saved, *saved]))
        backward = self._with(operators, "_grad")
        return (
            _do(forward, reads, self.writes, self.scope, scope_action="push", saved_fwd_blobs=pushed),
            _do(backward, running, _same(updated), self.scope, scope_action="pop", saved_fwd_blobs=saved),
        )

    def _with(self, operators: Sequence[OperatorDef], suffix: str = "") -> NetDef:
        device = self._net.device_option if self._net.HasField("device_option") else None
        return NetDef(name=self._net.name + suffix, op=operators, device_option=device)


class ControlGradient(NamedTuple):
    before: list[OperatorDef]  # to insert before the forward operator
    forward: OperatorDef  # to put in its place
    operators: list[OperatorDef]
    gradients: dict[str, str]  # of the blobs as the operator finds them


def control_gradient(
    node: Node,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    grads: Mapping[str, str],
    new_scope: Callable[[], str],
    differentiate: Differentiate,
) -> ControlGradient:
    """`inputs`, `outputs` and `grads` name a blob before it, after it, and its gradient."""
    bodies, graded = {key: _Body(node, key, new_scope) for key in node.bodies}, dict.fromkeys(grads)
    while True:  # a loop hands gradients from step to step
        reached = dict.fromkeys(
            name for body in bodies.values() for name in body.reached(graded, differentiate)
        )
        is_done = graded.keys() >= reached.keys()
        graded |= reached
        if is_done:
            break
    existing = {value.name for value in node.inputs if value.producer}
    if node.op.type_name == "If":
        existing.update(name for body in bodies.values() for name in body.reads.values())
    bodies = {
        k: body for k, body in bodies.items() if k == "loop_net" or graded.keys() & body.writes.values()
    }
    pairs = {key: body.both_ways(graded, existing, differentiate) for key, body in bodies.items()}
    scopes = [body.scope for body in bodies.values() if not body.has_scope]
    forward = _rewritten(node, {key: pair[0] for key, pair in pairs.items()}, scopes)

    # The enclosing pass renames the operators' blobs, so those within go by names of their own, inside a Do.
    sources = {
        _running(name): ("Copy", grads[name])
        if name in grads
        else ("ZerosLike", outputs.get(name) or inputs[name])
        for name in graded
    }
    sources |= {body.scope: ("Copy", body.scope) for body in bodies.values()}
    sources |= {"condition": ("Copy", inputs[node.inputs[0].name])} if node.op.type_name == "If" else {}
    stem = f"_{next(iter(outputs.values()))}_grad_part"
    parts = {f"{name}/given": f"{stem}_{k}" for k, name in enumerate(sources)}
    operators = [operator_def(kind, [x], [y]) for (kind, x), y in zip(sources.values(), parts.values())]
    inner = [operator_def("Copy", [f"{name}/given"], [name]) for name in sources]
    inner.append(_reversed(node, {key: pair[1] for key, pair in pairs.items()}))
    gradients = {name: f"{inputs[name]}_grad" for name in graded if name in inputs}
    results = {_running(name): grad for name, grad in gradients.items()}
    operators.append(operator_def("CreateScope", [], [f"{stem}_scope"]))
    operators.append(_do(NetDef(name=f"{node.op.type_name}_grad", op=inner), parts, results, f"{stem}_scope"))
    creations = [operator_def("CreateScope", [], [scope]) for scope in scopes]
    return ControlGradient(creations, forward, operators, gradients)


def _rewritten(node: Node, bodies: Mapping[str, OperatorDef], scopes: Sequence[str]) -> OperatorDef:
    forward = OperatorDef()
    assert node.origin.definition is not None
    forward.CopyFrom(node.origin.definition)
    if node.op.type_name == "Do":
        for field in ("input", "output", "arg"):
            forward.ClearField(field)
        forward.MergeFrom(bodies["net"])
        return forward
    forward.input.extend(scopes)
    forward.output.extend(scopes)
    for argument in forward.arg:
        if argument.name in bodies:
            argument.n.CopyFrom(NetDef(name=argument.n.name, op=[bodies[argument.name]]))
    return forward


def _reversed(node: Node, bodies: Mapping[str, OperatorDef]) -> OperatorDef:
    if node.op.type_name == "Do":
        return bodies["net"]
    nets = {key: NetDef(name=f"{node.bodies[key].name}_grad", op=[body]) for key, body in bodies.items()}
    if node.op.type_name == "If":
        return operator_def("If", ["condition"], [], **{"then_net": NetDef(), **nets})
    test = nets.setdefault("cond_net", NetDef(name="steps_left"))
    test.op.append(operator_def("HasScope", [bodies["loop_net"].input[-1]], ["condition"]))
    return operator_def("While", ["condition"], [], **nets)

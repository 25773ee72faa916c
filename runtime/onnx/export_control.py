"""Export rules for operators that run sub-nets. Any loop becomes a Loop."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from recaffe.operators import require
from recaffe.operators.spec import INT32, INT64
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.scan import Hosted, Role, Scan
from recaffe.runtime.onnx.probes import Axis
from recaffe.runtime.onnx.steps import stored
from recaffe.runtime.onnx.translator import FLOW_RULES, Translator, flow_rule, prepare
from recaffe.runtime.onnx.writer import LoopStep, Writer, rule

_Blobs = dict[str, Value]


def _blobs(t: Translator, node: Node) -> _Blobs:
    """The blobs that have a value when the node runs."""
    given = (x for x in node.inputs if x.producer or x.element_type is not None)
    return {**t.scope, **{x.name: x for x in given}}


def _run(t: Translator, body: Graph | None, blobs: _Blobs, wanted: Collection[str]) -> _Blobs:
    """Translate a sub-net in place. Gives the enclosing net's blobs, with new values for those wanted."""
    if body is None:
        return blobs
    shared = body.shared([*(x.name for x in body.inputs), *body.written])
    results = {
        name: body.written[own] for own, name in shared.items() if name in wanted and own in body.written
    }
    prepare(body, list(results.values()))
    scope = blobs if body.bindings is None else {own: blobs[n] for own, n in shared.items() if n in blobs}
    for x in body.inputs:
        if x.name in scope:
            t.alias(x, scope[x.name])
        else:
            is_read = any(not node.bodies for node in x.uses)
            require(not is_read, f"its net {body.name!r} reads {x.name!r}, which has no value")
    outer, t.scope = t.scope, scope
    t.add_all(body)
    t.scope = outer
    return blobs | results


def _wanted(node: Node) -> _Blobs:
    return {y.name: y for y in node.outputs if y.is_needed}


def _truth(g: Writer, condition: Value) -> Value:
    """Caffe2's has one value in any shape."""
    return condition if g.sizes.get(condition) == () else g.reshaped(condition, ())


def _common(t: Translator, values: Sequence[Value]) -> list[Axis | None] | None:
    """The sizes on which the values agree, or None if their ranks differ."""
    shapes = list(map(t.probes.axes, values))
    known = [shape for shape in shapes if shape is not None and len(shape) == len(shapes[0] or ())]
    return [n[0] if len(set(n)) == 1 else None for n in zip(*known)] if len(known) == len(shapes) else None


@flow_rule("Do")
def _do(t: Translator, node: Node) -> None:
    op: Any = node.op
    require(not op.scope_effect, "it keeps blobs for a gradient")
    after = _run(t, node.bodies["net"], _blobs(t, node), _wanted(node))
    for name, y in _wanted(node).items():
        if name in after:
            t.alias(y, after[name])


@flow_rule("If")
def _if(t: Translator, node: Node) -> None:
    g, condition, wanted, sides = t.g, node.inputs[0], _wanted(node), []

    def branch(role: str) -> list[Value]:
        after = _run(t, node.bodies.get(role), _blobs(t, node), wanted)
        for name in wanted:
            require(name in after, f"{name!r} has no value after its {role}")
        sides.append([after[name] for name in wanted])
        return sides[-1]

    if condition.constant is not None:
        for y, value in zip(wanted.values(), branch("then_net" if stored(condition).item() else "else_net")):
            t.alias(y, value)
        return
    branches = {
        "then_branch": g.subgraph([], lambda: branch("then_net")),
        "else_branch": g.subgraph([], lambda: branch("else_net")),
    }
    results = g.several("If", len(wanted), _truth(g, condition), **branches)
    for y, result, *values in zip(wanted.values(), results, *sides):
        types = list(dict.fromkeys(x.element_type for x in values if x.element_type is not None))
        require(len(types) < 2, f"its branches give {y.name!r} different types")
        t.probes.assume(y, next(iter(types), None), _common(t, values))
        ranks = [x.spec.ndim if x.spec else t.highest_ranks.get(x) for x in values]
        if None not in ranks:
            t.highest_ranks[y] = max(rank or 0 for rank in ranks)
        g.bind(y, result)


def _loop(
    t: Translator, count: Value | None, condition: Value | None, initial: Sequence[Value], step: LoopStep
) -> list[Value]:
    """The last states, and the stacks. A size of a state that a step changes is unknown in all of them."""
    g, shapes = t.g, [_common(t, [x]) for x in initial]
    results: list[Any] = []

    def recorded(number: Value, states: list[Value]) -> Sequence[Value | None]:
        results[:] = step(number, states)
        return results

    while True:
        states = [Value(x.name) for x in initial]
        for state, x, shape in zip(states, initial, shapes):
            t.probes.assume(state, x.element_type, shape)
        body = g.loop_body(states, recorded)
        agreed = [_common(t, pair) for pair in zip(states, results[1:])]
        kept = [new and [a and b for a, b in zip(old or (), new)] for old, new in zip(shapes, agreed)]
        if kept == shapes or t.obstacles:
            break
        shapes = kept
    outputs = g.several("Loop", len(results) - 1, count, condition, *initial, body=body)
    for y, x, shape in zip(outputs, initial, shapes):
        t.probes.assume(y, x.element_type, shape)
    for y, row in zip(outputs[len(states) :], results[1 + len(states) :]):
        axes = t.probes.axes(row)
        t.probes.assume(y, row.element_type, None if axes is None else [None, *axes])
    return outputs


@flow_rule("While")
def _while(t: Translator, node: Node) -> None:
    g, test, body, flag = t.g, node.bodies.get("cond_net"), node.bodies["loop_net"], node.inputs[0].name
    reads = {x.name for each in (test, body) if each for x in each.inputs}
    wanted = {flag, *reads, *_wanted(node)}
    blobs = _run(t, test, _blobs(t, node), wanted)
    names = [y.name for y in node.outputs if y.name in wanted and y.name in blobs]
    for name in (flag, *_wanted(node)):
        require(name in blobs, f"{name!r} needs a value before the loop")
    blobs = {name: _copied(t, x) for name, x in blobs.items()}  # as cond_net is translated again
    condition, initial = _truth(g, blobs[flag]), [blobs[name] for name in names]

    def step(number: Value, states: list[Value]) -> list[Value | None]:
        after = _run(t, test, _run(t, body, blobs | dict(zip(names, states)), wanted), wanted)
        return [_truth(g, after[flag]), *(after[name] for name in names)]

    for name, last in zip(names, _loop(t, None, condition, initial, step)):
        if name in _wanted(node):
            t.alias(_wanted(node)[name], last)


def _copied(t: Translator, x: Value) -> Value:
    t.alias(copy := Value(x.name), x)
    return copy


@flow_rule("Hosted")
def _hosted(t: Translator, node: Node) -> None:
    """Control flow within a loop knows its blobs by the names that they had in the net."""
    assert isinstance(node.op, Hosted)
    inner = node.op.node
    if inner.op.type_name not in FLOW_RULES:
        t.obstacles.add(inner.origin.type, inner.origin.name)
        return
    inputs = [Value(x.name) for x in inner.inputs]
    outputs = [
        Value(own.name, uses=y.uses, is_result=y.is_result) for own, y in zip(inner.outputs, node.outputs)
    ]
    for own, x in zip(inputs, node.inputs):
        t.alias(own, x)
    FLOW_RULES[inner.op.type_name](t, replace(inner, inputs=inputs, outputs=outputs))
    for y, own in zip(node.outputs, outputs):
        t.alias(y, own)


@flow_rule("Scan")
def _scan(t: Translator, node: Node) -> None:
    g, op = t.g, node.op
    assert isinstance(op, Scan)
    sources, states = dict(zip(op.body.inputs, node.inputs)), op.inputs_of(Role.STATE)
    wanted = {y: written for y, written in zip(node.outputs, op.writes) if y.is_needed}
    stacked = [value for role, value in wanted.values() if role is Role.STACK]
    count = None if op.condition else g.length(node.inputs[0])
    prepare(op.body, [*(op.following[state] for state in states), *stacked])

    def step(number: Value, carried: list[Value]) -> list[Value | None]:
        row = g("Sub", g("Sub", count, 1), number) if op.reverse else number
        own = dict(zip(states, carried)) | {x: _row(t, sources[x], row) for x in op.inputs_of(Role.SLICE)}
        for x, source in (sources | own).items():
            t.alias(x, source)
        t.add_all(op.body)
        return [
            op.condition and _truth(g, op.following[op.condition]),
            *map(op.following.get, states),
            *stacked,
        ]

    condition = op.condition and _truth(g, sources[op.condition])
    outputs = _loop(t, count, condition, [sources[state] for state in states], step)
    lasts, stacks = dict(zip(states, outputs)), dict(zip(stacked, outputs[len(states) :]))
    steps = next(iter(t.probes.axes(node.inputs[0]) or ()), None) if count else None
    for y, (role, value) in wanted.items():
        if role is Role.LAST:
            require(
                value in lasts, f"a Loop gives only its states from the last step, and not {value.name!r}"
            )
            t.alias(y, lasts[value])
        else:
            stack, axes = stacks[value], t.probes.axes(stacks[value])
            t.probes.assume(y, stack.element_type, axes and [steps, *axes[1:]])
            g.bind(y, g.backwards(stack) if op.reverse else stack)


def _row(t: Translator, x: Value, index: Value) -> Value:
    row, axes = t.g("Gather", x, index), t.probes.axes(x)
    t.probes.assume(row, x.element_type, axes and axes[1:])
    return row


@rule("Timesteps", "Trips")
def _step_numbers(g: Writer, op: Any, x: Value) -> Value:
    if op.type_name == "Trips":
        return g("Unsqueeze", g("Range", 0, g.reshaped(g.cast(x, INT64), ()), 1), [1])
    return g("Unsqueeze", g.cast(g("Range", 0, g.length(x), 1), INT32), [1])


@rule("MergeDim", "EndToEnd")
def _merge_first_axes(g: Writer, op: Any, x: Value) -> Value:
    return g.reshaped_to(x, g("ReduceProd", g("Shape", x, end=2)), g("Shape", x, start=2))


@rule("InitialState")
def _initial_state(g: Writer, op: Any, state: Value, x: Value) -> Value:
    return g("Expand", state, g("Concat", [op.rows], g("Shape", x, start=1, end=2), [1], axis=0))


@rule("Windows")
def _windows(g: Writer, op: Any, x: Value, steps: Value) -> Value:
    return g("Gather", x, g("Add", g.cast(steps, INT64), list(range(op.offset, op.offset + op.size))))


@rule("CheckedLengths")
def _unchecked(g: Writer, op: Any, lengths: Value, steps: Value) -> Value:
    return lengths

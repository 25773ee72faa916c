"""Import rules for If, Loop and Scan."""

from collections.abc import Callable, Sequence

import numpy as np

from recaffe.operators import require
from recaffe.operators.spec import INT64, canonical_axis
from recaffe.runtime.host_ops.control import If
from recaffe.runtime.host_ops.loops import ONNXWhile
from recaffe.runtime.onnx.reader import Known, Reader, Subgraph, constant, ints, rule

# From a body's reader, the step's number and the carried values: the condition, those, and others to stack.
Step = Callable[[Reader, Known, Sequence[Known]], Sequence[Known]]


def _agree(target: Known, *values: Known) -> None:
    """Say of `target` what is true of all the values."""
    target.dtype, target.has_certain_rank = values[0].dtype, False
    if all(x.sizes is not None and x.rank == values[0].rank for x in values):
        target.sizes = tuple(
            n[0] if len(set(n)) == 1 else None for n in zip(*(x.sizes or () for x in values))
        )


@rule("If")
def _if(g: Reader, condition: Known, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Known]:
    if condition.array is not None:
        return (then_branch if condition.array.item() else else_branch)(g, [])
    names = [g.new_name() for _ in g.outputs]
    readers = [g.inner("then"), g.inner("else")]
    results = [branch(reader, []) for branch, reader in zip((then_branch, else_branch), readers)]
    require(len(results[0]) == len(results[1]) == len(names), "its branches should give all its outputs")
    then_net, else_net = (reader.as_net(values, names) for reader, values in zip(readers, results))
    captured = dict.fromkeys(x for reader in readers for x in reader.captured)
    outputs = g.add(If(then_net=then_net, else_net=else_net), [condition, *captured], len(names))
    for output, name, *values in zip(outputs, names, *results):
        output.name, output.is_bound = name, True
        _agree(output, *values)
    return outputs


def _loop(
    g: Reader, count: Known | None, condition: Known | None, carried: Sequence[Known], step: Step
) -> list[Known]:
    body = g.inner("body")
    own = [Known(body.new_name(), has_certain_rank=False) for _ in range(2 + len(carried))]
    body.graph.inputs += own
    for inner, outer in zip(own[2:], carried):
        inner.dtype, inner.sizes = outer.dtype, outer.sizes and (None,) * outer.rank
    number = body("Squeeze", own[0], dims=[0])
    number.dtype, number.sizes = INT64, ()
    goes_on, *results = step(body, number, own[2:])
    rows = [body("ExpandDims", value, dims=[0]) for value in results[len(carried) :]]
    has_cond = condition is not None and not condition.values() == goes_on.values() == [True]
    net = body.as_net([goes_on, *results[: len(carried)], *rows])
    net.external_input[:] = [value.name for value in (*own, *body.captured)]
    op = ONNXWhile(
        body=net, has_trip_count=count is not None, has_cond=has_cond, shared_inputs=len(body.captured)
    )
    outputs = g.add(
        op, [count or ints(0), condition or constant(True), *carried, *body.captured], len(results)
    )
    for k, (output, result) in enumerate(zip(outputs, results)):
        _agree(output, result, *carried[k : k + 1])
        if k >= len(carried) and result.sizes is not None:
            output.sizes = (None, *result.sizes)
    return outputs


@rule("Loop")
def _while(
    g: Reader, count: Known | None = None, condition: Known | None = None, *carried: Known, body: Subgraph
) -> list[Known]:
    return _loop(
        g, count, condition, carried, lambda inner, t, states: body(inner, [t, constant(True), *states])
    )


def _row(inner: Reader, owner: Reader, x: Known, index: Known, axis: int) -> Known:
    row = inner("Gather", inner.capture(x, owner), index, axis=axis)
    row.dtype = x.dtype
    row.sizes = x.sizes and tuple(n for k, n in enumerate(x.sizes) if k != canonical_axis(axis, x.rank))
    return row


@rule("Scan")
def _scan(
    g: Reader, *inputs: Known, body: Subgraph, num_scan_inputs: int, scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (), scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (), directions: Sequence[int] = (),
) -> list[Known]:  # fmt: skip
    axes, zeros = scan_input_axes or [0] * num_scan_inputs, [0] * num_scan_inputs

    def scanned(outer: Reader, given: Sequence[Known]) -> list[Known]:
        states, sequences = given[:-num_scan_inputs], given[-num_scan_inputs:]
        count = outer.size(sequences[0], axes[0])

        def step(inner: Reader, t: Known, carried: Sequence[Known]) -> Sequence[Known]:
            back = inner("Sub", inner.capture(outer("Sub", count, ints(1)), outer), t)
            ways = zip(sequences, axes, scan_input_directions or directions or zeros, strict=True)
            rows = [_row(inner, outer, x, back if reverse else t, axis) for x, axis, reverse in ways]
            return [constant(True), *body(inner, [*carried, *rows])]

        return _loop(outer, count, None, states, step)

    if g.opset < 9:  # everything has a batch axis first
        lengths, *batched = inputs
        require(lengths is None, "sequence_lens is not translated")

        def each(inner: Reader, sample: Known, _: Sequence[Known]) -> Sequence[Known]:
            return [constant(True), *scanned(inner, [_row(inner, g, x, sample, 0) for x in batched])]

        return _loop(g, g.size(batched[0], 0), None, [], each)
    outputs, first = scanned(g, inputs), len(inputs) - num_scan_inputs
    for k, y in enumerate(outputs[first:]):
        if any(scan_output_directions[k : k + 1]):
            y = backwards(g, y)
        if any(scan_output_axes[k : k + 1]):
            order = list(range(1, y.rank))
            order.insert(canonical_axis(scan_output_axes[k], y.rank), 0)
            sizes, dtype, y = y.sizes or (), y.dtype, g("Transpose", y, axes=order)
            y.sizes, y.dtype = tuple(sizes[axis] for axis in order), dtype
        outputs[first + k] = y
    return outputs


def backwards(g: Reader, x: Known) -> Known:
    """With its first axis reversed."""
    y = g("OnnxSlice", x, ints([-1]), ints([np.iinfo(np.int64).min]), ints([0]), ints([-1]))
    y.dtype, y.sizes = x.dtype, x.sizes
    return y

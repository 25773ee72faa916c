"""Comparing the CPU kernels with the reference, and making sure that it was they that ran."""

import contextlib
from unittest import mock

from helpers import assert_close, net, run, workspace_on

from recaffe.operators import Operator
from recaffe.runtime.cases.comparison import output_error
from recaffe.runtime.parsing import parse_operator


@contextlib.contextmanager
def references_run():
    """Gives a list that gets the type of each operator whose reference runs, for whatever reason."""
    types, compute = [], Operator.compute

    def watched(op, *arguments):
        types.append(op.type_name)
        return compute(op, *arguments)

    with mock.patch.object(Operator, "compute", watched):
        yield types


@contextlib.contextmanager
def kernels_only():
    """Fails if a kernel is missing, turns down its inputs, or declines its data as it runs."""
    with references_run() as types:
        yield
    assert not types, f"the reference ran for {types}"


def tuned(kind, *inputs, **arguments):
    """`run`, by a kernel."""
    with kernels_only():
        return run(kind, *inputs, engine="NUMBA", **arguments)


def agree(kind, *inputs, tolerance=1e-5, outputs=1, **arguments):
    got, want = (way(kind, *inputs, outputs=outputs, **arguments) for way in (tuned, run))
    for pair in zip(got, want) if outputs > 1 else [(got, want)]:
        assert_close(*pair, tolerance, kind)


def assert_matches_the_reference(definition, feeds, blobs, tolerance=2e-5):
    """Check the blobs of an operator and its gradients, and give the reference's.

    The gradients start from the output that is being checked, as one that cancels is all rounding.
    """
    (first, *rest), workspace = definition.op, workspace_on("REFERENCE", **feeds)
    workspace.run_net_once(net(first))
    expected = {name: workspace.blob(name).read().array for name in first.output}
    floats = [name for name, want in expected.items() if want.dtype.kind == "f"]
    for name in floats:
        assert blobs[name].shape == expected[name].shape, name
        inputs, index = [feeds[x] for x in first.input], list(first.output).index(name)
        error = output_error(parse_operator(first), inputs, index, blobs[name], expected[name], tolerance)
        assert error <= tolerance, f"{name}: off by {error:.2g}"
        workspace.feed_blob(name, blobs[name])
    workspace.run_net_once(net(*rest))
    expected |= {name: workspace.blob(name).read().array for op in rest for name in op.output}
    for name in expected.keys() - floats:
        assert_close(blobs[name], expected[name], tolerance, name)
    return expected

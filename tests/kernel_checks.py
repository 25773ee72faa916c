"""Comparing the CPU kernels with the reference, and making sure that it was they that ran."""

import contextlib
from unittest import mock

from helpers import ENGINES, assert_close, kernels, net, normal, op, run, workspace_on

from caffe2.python import core
from recaffe.operators import Operator
from recaffe.runtime.cases.comparison import output_error
from recaffe.runtime.graph.parsing import parse_operator

# Lowering leaves these to NumPy, around a kernel whose indices or results are not float32.
_HELPERS = ("Cast", "Copy")


@contextlib.contextmanager
def references_run():
    """Gives a list that gets the type of each operator whose reference runs, for whatever reason."""
    types, compute = [], Operator.compute

    def watched(self, *arguments):
        if self.type_name not in _HELPERS:
            types.append(self.type_name)
        return compute(self, *arguments)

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


def nets_agree(*operators, tolerance=1e-5, varying=(), **feeds):
    """Check the last operator's first output, and give the tuned kernels' names.

    The feeds in `varying` are overwritten at the end, so that they cannot be taken for weights.
    """
    plain, fast = (workspace_on(engine, **feeds) for engine in ENGINES)
    y = operators[-1].output[0]
    definition = net(*operators, *(op("Copy", [name], [name]) for name in varying), outputs=[y, *varying])
    plain.run_net_once(definition)
    with kernels_only():
        fast.create_net(definition).run()
    assert_close(fast.fetch_blob(y), plain.fetch_blob(y), tolerance)
    return [kernel.removeprefix("NUMBA ") for kernel in kernels(fast)[: len(operators)]]


def gradients_agree(kind, *inputs, outputs="y", declines=False, **arguments):
    """Run an operator and its gradient on both engines, and give the tuned kernels' names.

    `declines` says that a kernel is to hand this data back to the reference.
    """
    feeds = {f"x{k}": x for k, x in enumerate(inputs)}
    built = core.Net(net(op(kind, list(feeds), outputs, **arguments)))
    grads = built.AddGradientOperators({"y": "dy"})
    results = [*outputs.split(), *(str(grads[name]) for name in feeds if name in grads)]
    shape = run(kind, *inputs, outputs=1, **arguments).shape
    plain, fast = both = [workspace_on(engine, dy=normal(*shape, seed=7), **feeds) for engine in ENGINES]
    by_reference, by_kernels = (each.create_net(net(*built.Proto().op, outputs=results)) for each in both)
    by_reference.run()
    with references_run() as types:
        by_kernels.run()
    assert bool(types) == declines, f"the reference ran for {types}"
    for name in results:
        assert_close(fast.fetch_blob(name), plain.fetch_blob(name), 3e-5, name)
    assert all(kernel.startswith("NUMBA") for kernel in kernels(fast))
    return kernels(fast)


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
    expected |= {name: workspace.blob(name).read().array for each in rest for name in each.output}
    for name in expected.keys() - floats:
        assert_close(blobs[name], expected[name], tolerance, name)
    return expected

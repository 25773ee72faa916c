"""Checking gradients against finite differences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from caffe2.python import core
from caffe2.python._handles import as_message
from caffe2.python.device_checker import run_isolated
from recaffe.operators import Array
from recaffe.operators.spec import wide
from recaffe.proto import DeviceOption, NetDef, OperatorDef
from recaffe.runtime import optimize
from recaffe.runtime.graph.writing import operator_def

__all__ = [
    "GradientChecker",
    "NetGradientChecker",
    "check_decomposition",
    "check_gradients",
    "check_second_gradients",
    "getGradientForOp",
    "gradients_of",
]

Feeds = Mapping[str, Array]


def getGradientForOp(op: OperatorDef) -> tuple[list[OperatorDef], list[Any]]:
    """The gradient operators and the inputs' gradients, when each output's is `<output>_grad`."""
    return core.GradientRegistry.GetGradientForOp(op, [f"{name}_grad" for name in op.output])


def estimate_gradient(loss: Callable[[Array], float], x: Array, step: float) -> Array:
    """Central differences, a value at a time."""
    estimate = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        above, below = x.copy(), x.copy()
        above[index], below[index] = x[index] + step, x[index] - step
        estimate[index] = (loss(above) - loss(below)) / (float(above[index]) - float(below[index]))
    return estimate


def _evaluator(
    operators: Sequence[OperatorDef], feeds: Feeds, outputs: Sequence[str], device: DeviceOption | None
) -> Callable[[str, Array], list[Array]]:
    """A function that gives the outputs when one input is replaced."""
    scratch, net = run_isolated([], {}), NetDef(name="checked", op=operators, device_option=device)

    def evaluate(changed: str, x: Array) -> list[Array]:
        for name, value in {**feeds, changed: x}.items():
            scratch.feed_blob(name, value)
        scratch.run_net_once(net)
        return [wide(scratch.fetch_blob(name)) for name in outputs]

    return evaluate


class GradientChecker:
    """The loss is half the sum of the squares of the chosen outputs, as it is in Caffe2's checker."""

    def __init__(
        self,
        stepsize: float,
        threshold: float,
        device_option: DeviceOption | None = None,
        workspace_name: str = "gradient_check",
        input_device_options: Any = None,
    ) -> None:
        self._stepsize, self._threshold, self._device = stepsize, threshold, device_option

    def CheckSimple(
        self,
        op: OperatorDef,
        inputs: Sequence[Any],
        input_to_check: int,
        outputs_with_grads: Sequence[int],
        grad_ops: Sequence[OperatorDef] | None = None,
        input_device_options: Any = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> tuple[bool, Array, Array]:
        """Whether the gradient of one input is right, that gradient, and its estimate."""
        feeds, name = dict(zip(op.input, map(np.asarray, inputs))), op.input[input_to_check]
        outputs = [op.output[index] for index in outputs_with_grads]
        forward = run_isolated([op], feeds, self._device)
        seeds = {y: forward.fetch_blob(y) for y in outputs}
        if grad_ops is None:
            grad = gradients_of([op], feeds, seeds, self._device)[name]
        else:
            given = {**feeds, **{f"{y}_grad": seed for y, seed in seeds.items()}}
            grad = run_isolated([op, *grad_ops], given, self._device).fetch_blob(f"{name}_grad")
        evaluate = _evaluator([op], feeds, outputs, self._device)
        estimate = estimate_gradient(
            lambda x: sum((y * y).sum() / 2 for y in evaluate(name, x)), feeds[name], self._stepsize
        )
        return (
            grad.shape == estimate.shape and np.allclose(grad, estimate, self._threshold, self._threshold),
            grad,
            estimate,
        )


class NetGradientChecker:
    """Checks a whole net, where `GradientChecker` checks one operator."""

    @staticmethod
    def Check(
        net: Any,
        outputs_with_grad: Sequence[Any],
        input_values: Feeds,
        input_to_check: Any,
        step_size: float = 0.0001,
        threshold: float = 0.05,
        print_net: bool = True,
    ) -> None:
        """Raise AssertionError unless the gradient of one input of a whole net is right."""
        feeds, outputs = {str(name): x for name, x in input_values.items()}, list(map(str, outputs_with_grad))
        check_gradients(as_message(net).op, feeds, outputs, [str(input_to_check)], step_size, threshold)


def _backward(
    operators: Sequence[OperatorDef], outputs: Sequence[str], suffix: str
) -> tuple[list[OperatorDef], dict[str, str], list[str]]:
    """The operators with their backward pass, whose seeds are `<output><suffix>`, the gradients' names,
    and the blobs whose gradients were sparse and have been made dense.
    """
    net = core.Net(NetDef(name="differentiated", op=operators))
    grads = net.AddGradientOperators({y: y + suffix for y in outputs})
    tables = [name for name, grad in grads.items() if isinstance(grad, core.GradientSlice)]
    for name in tables:
        grads[name] = net.SparseToDense([*grads[name], name], net.NextBlob(f"{name}_dense{suffix}"))
    return (
        list(net.Proto().op),
        {str(name): str(grad) for name, grad in grads.items()},
        list(map(str, tables)),
    )


def gradients_of(
    operators: Sequence[OperatorDef], feeds: Feeds, seeds: Feeds, device: DeviceOption | None = None
) -> dict[str, Array]:
    """The gradient of each input that has one, given those of some outputs."""
    both, grads, tables = _backward(operators, list(seeds), "_seed")
    scratch = run_isolated(both, {**feeds, **{f"{y}_seed": seed for y, seed in seeds.items()}}, device)
    found = {name: scratch.fetch_blob(grads[name]) for name in feeds if name in grads}
    # The rows of a float16 table are read as float32, and so their gradients come in that type.
    halves = [name for name in found if name in tables and feeds[name].dtype == np.float16]
    return found | {name: found[name].astype(np.float16) for name in halves}


def _random_like(
    operators: Sequence[OperatorDef], feeds: Feeds, outputs: Sequence[str], seed: int
) -> dict[str, Array]:
    forward, rng = run_isolated(operators, feeds), np.random.RandomState(seed)
    arrays = {name: forward.fetch_blob(name) for name in outputs}
    return {name: np.asarray(rng.uniform(-1, 1, y.shape), y.dtype) for name, y in arrays.items()}


def check_gradients(
    operators: Sequence[OperatorDef],
    feeds: Feeds,
    outputs: Sequence[str],
    inputs: Sequence[str] | None = None,
    step: float = 1e-5,
    tolerance: float = 1e-3,
) -> list[str]:
    """Raise AssertionError unless the gradients of `inputs` are right; by default, of all that have one.

    Output gradients are random. The gradient operators run in the inputs' own type, and the differences
    in float64, along a few random directions. It gives the names of the inputs checked.
    """
    seeds = _random_like(operators, feeds, outputs, 0)
    grads, rng = gradients_of(operators, feeds, seeds), np.random.RandomState(1)
    exact = {name: wide(x) for name, x in feeds.items()}
    evaluate = _evaluator(operators, exact, outputs, None)
    for name in grads if inputs is None else inputs:
        assert name in grads, f"{name} has no gradient"
        grad, x = grads[name], feeds[name]
        assert (grad.shape, grad.dtype) == (x.shape, x.dtype), (
            f"the gradient of {name} is {grad.dtype} {grad.shape}"
        )
        for direction in rng.choice([-1.0, 1.0], (8, *x.shape)):
            above, below = (
                evaluate(name, np.asarray(exact[name] + sign * step * direction)) for sign in (1, -1)
            )
            estimate = sum((seed * (a - b)).sum() for seed, a, b in zip(seeds.values(), above, below)) / (
                2 * step
            )
            claimed, allowed = (wide(grad) * direction).sum(), tolerance * (1 + np.linalg.norm(wide(grad)))
            assert abs(claimed - estimate) <= allowed, (
                f"along a direction, {name} has gradient {claimed}, not {estimate}"
            )
    return list(grads if inputs is None else inputs)


def check_second_gradients(
    operators: Sequence[OperatorDef],
    feeds: Feeds,
    outputs: Sequence[str],
    step: float = 1e-5,
    tolerance: float = 1e-3,
) -> list[str]:
    """`check_gradients` for the backward pass, as a function of the inputs and the outputs' gradients."""
    both, grads, _ = _backward(operators, outputs, "_first")
    seeds = {f"{y}_first": seed for y, seed in _random_like(operators, feeds, outputs, 2).items()}
    firsts = {f"{name}_gradient": grads[name] for name in feeds if name in grads}
    # A gradient may be a seed itself, which is no operator's output.
    copies = [operator_def("Copy", [grad], [name]) for name, grad in firsts.items()]
    return check_gradients([*both, *copies], {**feeds, **seeds}, list(firsts), None, step, tolerance)


def check_decomposition(
    op: OperatorDef, inputs: Sequence[Array], tolerance: float = 1e-5, gradient_tolerance: float | None = None
) -> None:
    """Raise AssertionError unless the decomposed operator gives the same outputs and gradients.

    Tolerances are absolute, or relative to the largest value where that is above 1.
    """
    feeds = dict(zip(op.input, inputs))
    parts = optimize(NetDef(op=[op], external_output=op.output), ["decompose"], inputs=feeds).op
    assert op.type not in [part.type for part in parts], (
        f"{op.type} has no decomposition with these arguments"
    )
    seeds = _random_like([op], feeds, op.output[:1], 0)

    def compare(got: Feeds, want: Feeds, label: str, allowed: float) -> None:
        for name, y in want.items():
            assert (got[name].shape, got[name].dtype) == (y.shape, y.dtype), (
                f"{label} {name} has another shape or type"
            )
            scale = max(1.0, float(np.abs(y).max(initial=0)))
            np.testing.assert_allclose(got[name], y, rtol=0, atol=allowed * scale, err_msg=f"{label} {name}")

    split, whole = (
        {y: run.fetch_blob(y) for y in op.output}
        for run in (run_isolated(ops, feeds) for ops in (parts, [op]))
    )
    compare(split, whole, "output", tolerance)
    compare(
        gradients_of(parts, feeds, seeds),
        gradients_of([op], feeds, seeds),
        "the gradient of",
        gradient_tolerance or tolerance,
    )

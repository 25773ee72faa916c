"""Strategies and checks for testing operators with hypothesis."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from caffe2.proto import caffe2_pb2
from caffe2.python import core, device_checker, gradient_checker, test_util, workspace
from recaffe.operators import Array, Spec
from recaffe.proto import DeviceOption, NetDef, OperatorDef
from recaffe.runtime.inference import infer_shapes

try:
    import hypothesis
    from hypothesis import strategies as st
    from hypothesis.extra import numpy as numpy_strategies
except ImportError:
    raise ImportError("the operator test kit needs hypothesis: install recaffe[testing]") from None

__all__ = [
    "HypothesisTestCase",
    "arrays",
    "cpu_do",
    "cuda_do",
    "device_options",
    "dims",
    "elements_of_type",
    "expanded_device_options",
    "floats",
    "gcs",
    "gcs_cpu_only",
    "gcs_cuda_only",
    "gcs_gpu_only",
    "gcs_no_hip",
    "gpu_do",
    "hip_do",
    "lengths",
    "runOpBenchmark",
    "runOpOnInput",
    "settings",
    "temp_workspace",
    "tensor",
    "tensor1d",
    "tensors",
    "tensors1d",
]

# A first use compiles kernels, so there is no deadline. Tests that say nothing else are seeded and quick.
hypothesis.settings.register_profile(
    "recaffe", max_examples=20, derandomize=True, deadline=None, database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)  # fmt: skip
hypothesis.settings.load_profile("recaffe")

cpu_do = DeviceOption()
cuda_do = gpu_do = DeviceOption(device_type=caffe2_pb2.CUDA)
hip_do = DeviceOption(device_type=caffe2_pb2.HIP)
_gpus = [
    DeviceOption(device_type=caffe2_pb2.CUDA, device_id=index) for index in range(workspace.NumGpuDevices())
]
device_options, expanded_device_options = [cpu_do, *_gpus[:1]], [cpu_do, *_gpus]


def _on(devices: list[DeviceOption]) -> dict[str, Any]:
    """For `@given(**gcs)`: `gc` is a device for gradient checks, and `dc` all of them for device checks."""
    return {"gc": st.sampled_from(devices), "dc": st.just(devices)}


gcs = gcs_no_hip = _on(device_options)
gcs_cpu_only = _on([cpu_do])
gcs_gpu_only = gcs_cuda_only = _on([gpu_do])


def settings(*args: Any, **kwargs: Any) -> Any:
    """`hypothesis.settings`, which also takes an option that has since gone."""
    kwargs.pop("min_satisfying_examples", None)  # which hypothesis no longer has
    return hypothesis.settings(*args, **kwargs)


def floats(*args: Any, **kwargs: Any) -> Any:
    """Floats that float32 holds exactly. The bounds are rounded to such."""
    bounds = dict(zip(("min_value", "max_value"), args)) | kwargs
    width = bounds.setdefault("width", 32)
    for key in ("min_value", "max_value"):
        if bounds.get(key) is not None:
            bounds[key] = float(np.dtype(f"float{width}").type(bounds[key]))
    return st.floats(**bounds)


def dims(min_value: int = 1, max_value: int = 5) -> Any:
    """A strategy for the size of one axis."""
    return st.integers(min_value, max_value)


def elements_of_type(dtype: Any = np.float32, filter_: Callable[[Any], bool] | None = None) -> Any:
    """Floats from -1 to 1, booleans, or integers from 0."""
    kind = np.dtype(dtype)
    if kind.kind == "f":
        elements = floats(-1.0, 1.0, width=8 * kind.itemsize)
    else:
        elements = st.booleans() if kind.kind == "b" else st.integers(0, np.iinfo(kind).max)
    return elements if filter_ is None else elements.filter(filter_)


def arrays(dims: Sequence[int], dtype: Any = np.float32, elements: Any = None, unique: bool = False) -> Any:
    elements = elements_of_type(dtype) if elements is None else elements
    return numpy_strategies.arrays(dtype, tuple(dims), elements=elements, unique=unique)


def _shapes(min_dim: int, max_dim: int, **sizes: int) -> Any:
    return st.lists(dims(**sizes), min_size=min_dim, max_size=max_dim)


def tensor(
    min_dim: int = 1,
    max_dim: int = 4,
    dtype: Any = np.float32,
    elements: Any = None,
    unique: bool = False,
    **kwargs: int,
) -> Any:
    """`min_value` and `max_value` bound each dimension."""
    return _shapes(min_dim, max_dim, **kwargs).flatmap(lambda shape: arrays(shape, dtype, elements, unique))


def tensor1d(min_len: int = 1, max_len: int = 64, dtype: Any = np.float32, elements: Any = None) -> Any:
    return tensor(1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def tensors(
    n: int, min_dim: int = 1, max_dim: int = 4, dtype: Any = np.float32, elements: Any = None, **kwargs: int
) -> Any:
    """A list of n tensors of one shape."""
    return _shapes(min_dim, max_dim, **kwargs).flatmap(
        lambda shape: st.lists(arrays(shape, dtype, elements), min_size=n, max_size=n)
    )


def tensors1d(
    n: int, min_len: int = 1, max_len: int = 64, dtype: Any = np.float32, elements: Any = None
) -> Any:
    return tensors(n, 1, 1, dtype, elements, min_value=min_len, max_value=max_len)


def lengths(
    size: int, min_segments: int | None = None, max_segments: int | None = None, **kwargs: Any
) -> Any:
    """int32 lengths that add up to `size`."""
    fewest, most = (
        max((min_segments or 0) - 1, 0),
        max((size if max_segments is None else max_segments) - 1, 0),
    )
    cuts = st.lists(st.integers(0, size), min_size=fewest, max_size=max(most, fewest))
    return cuts.map(lambda inner: np.diff([0, *sorted(inner), size]).astype(np.int32))


@contextlib.contextmanager
def temp_workspace(name: str | bytes = b"temp_ws") -> Iterator[None]:
    """Work in another workspace, which is emptied afterwards."""
    with workspace.WorkspaceGuard(workspace.StringifyBlobName(name)):
        try:
            yield
        finally:
            workspace.ResetWorkspace()


def _feeds(op: OperatorDef, inputs: Sequence[Any]) -> dict[str, Any]:
    assert len(inputs) >= len(op.input), f"{op.type} has {len(op.input)} inputs, but {len(inputs)} were given"
    return dict(zip(op.input, inputs))


def runOpOnInput(
    device_option: DeviceOption, op: OperatorDef, inputs: Sequence[Any], input_device_options: Any = None
) -> list[Any]:
    """An operator's outputs, computed in a workspace of its own."""
    scratch = device_checker.run_isolated([op], _feeds(op, inputs), device_option)
    return [scratch.fetch_blob(name) for name in op.output]


def runOpBenchmark(
    device_option: DeviceOption,
    op: OperatorDef,
    inputs: Sequence[Any],
    input_device_options: Any = None,
    iterations: int = 10,
) -> list[float]:
    """Milliseconds for each run, as `workspace.BenchmarkNet` lists them."""
    scratch = device_checker.run_isolated([], _feeds(op, inputs), device_option)
    scratch.create_net(NetDef(name="benchmark", op=[op], device_option=device_option))
    return scratch.benchmark_net("benchmark", 1, iterations, True)


class HypothesisTestCase(test_util.TestCase):
    """Checks of one operator.

    `input_device_options` is accepted for old tests; inputs are moved as needed.
    """

    def assertDeviceChecks(
        self,
        device_options: Sequence[DeviceOption],
        op: OperatorDef,
        inputs: Sequence[Any],
        outputs_to_check: Sequence[int],
        input_device_options: Any = None,
        threshold: float = 0.01,
    ) -> None:
        """The tuned kernels on each device agree with the reference."""
        checker = device_checker.DeviceChecker(threshold, device_options)
        self.assertTrue(
            checker.CheckSimple(op, inputs, outputs_to_check), f"the devices disagree on {op.type}"
        )

    def assertGradientChecks(
        self,
        device_option: DeviceOption,
        op: OperatorDef,
        inputs: Sequence[Any],
        outputs_to_check: int,
        outputs_with_grads: Sequence[int],
        grad_ops: Sequence[OperatorDef] | None = None,
        threshold: float = 0.005,
        stepsize: float = 0.05,
        input_device_options: Any = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> None:
        """The gradient matches finite differences.

        Despite its name, `outputs_to_check` is an input's index.
        """
        checker = gradient_checker.GradientChecker(stepsize, threshold, device_option)
        right, grad, estimate = checker.CheckSimple(
            op, inputs, outputs_to_check, outputs_with_grads, grad_ops
        )
        self.assertTrue(
            right, f"the gradient of {op.input[outputs_to_check]} is\n{grad}\nbut is estimated at\n{estimate}"
        )

    def assertSecondGradientChecks(
        self,
        op: OperatorDef,
        inputs: Sequence[Array],
        outputs_with_grads: Sequence[int] = (0,),
        threshold: float = 1e-3,
        stepsize: float = 1e-5,
    ) -> None:
        """The gradients of the gradient operators match finite differences."""
        outputs = [op.output[index] for index in outputs_with_grads]
        gradient_checker.check_second_gradients([op], _feeds(op, inputs), outputs, stepsize, threshold)

    def assertDecompositionChecks(
        self,
        op: OperatorDef,
        inputs: Sequence[Array],
        threshold: float = 1e-5,
        gradient_threshold: float | None = None,
    ) -> None:
        """The operator's decomposition gives the same outputs and gradients."""
        gradient_checker.check_decomposition(op, inputs, threshold, gradient_threshold)

    def assertReferenceChecks(
        self,
        device_option: DeviceOption,
        op: OperatorDef,
        inputs: Sequence[Any],
        reference: Callable[..., Any],
        input_device_options: Any = None,
        threshold: float = 1e-4,
        output_to_grad: str | None = None,
        grad_reference: Callable[..., Any] | None = None,
        atol: float | None = None,
        outputs_to_check: Sequence[int] | None = None,
        ensure_outputs_are_inferred: bool = False,
    ) -> list[Any]:
        """The outputs equal `reference(*inputs)` and have the inferred shapes. It gives those outputs.

        `grad_reference(gradient, outputs, inputs)` gives the inputs' gradients for that of `output_to_grad`.
        """
        feeds, outputs, expected = (
            _feeds(op, inputs),
            runOpOnInput(device_option, op, inputs),
            reference(*inputs),
        )
        self.assertIsInstance(expected, list | tuple, "the reference should give a list or tuple of outputs")
        if outputs_to_check is None:
            self.assertEqual(len(expected), len(op.output), "the reference gives another number of outputs")
        chosen = range(len(expected)) if outputs_to_check is None else outputs_to_check
        inferred = infer_shapes(
            [NetDef(op=[op])], {n: Spec.of(x) for n, x in feeds.items() if isinstance(x, np.ndarray)}
        )
        for index, want in zip(chosen, expected):
            name, got = op.output[index], outputs[index]
            _assert_close(got, want, threshold, threshold if atol is None else atol, f"output {name}")
            if name in inferred or ensure_outputs_are_inferred:
                self.assertEqual(inferred.get(name), Spec.of(got), f"the shape rule is wrong about {name}")
        if grad_reference is not None:
            assert output_to_grad is not None, "grad_reference needs output_to_grad"
            seed = outputs[list(op.output).index(output_to_grad)]
            grads = gradient_checker.gradients_of([op], feeds, {output_to_grad: seed}, device_option)
            for name, want in zip(op.input, grad_reference(seed, expected, inputs)):
                self.assertEqual(name in grads, want is not None, f"only one side has a gradient for {name}")
                if want is not None:
                    _assert_close(grads[name], want, threshold, threshold, f"the gradient of {name}")
        return [outputs[index] for index in chosen]

    def assertValidationChecks(
        self,
        device_option: DeviceOption,
        op: OperatorDef,
        inputs: Sequence[Any],
        validator: Callable[..., Any],
        input_device_options: Any = None,
        as_kwargs: bool = True,
        init_net: core.Net | None = None,
    ) -> None:
        """Call `validator` with the inputs and outputs: by blob name, or as two lists."""
        operators = [*(init_net.Proto().op if init_net else ()), op]
        scratch = device_checker.run_isolated(operators, dict(zip(op.input, inputs)), device_option)
        outputs = [scratch.fetch_blob(name) for name in op.output]
        if as_kwargs:
            validator(**dict(zip([*op.input, *op.output], [*inputs, *outputs])))
        else:
            validator(inputs=inputs, outputs=outputs)

    def assertRunOpRaises(
        self,
        device_option: DeviceOption,
        op: OperatorDef,
        inputs: Sequence[Any],
        input_device_options: Any = None,
        exception: Any = (Exception,),
        regexp: str | None = None,
    ) -> None:
        with self.assertRaisesRegex(exception, regexp or ".*"):
            runOpOnInput(device_option, op, inputs)


def _assert_close(got: Any, want: Any, rtol: float, atol: float, label: str) -> None:
    if np.asarray(got).dtype.kind in "SO":
        np.testing.assert_array_equal(got, want, err_msg=label)
    else:
        np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, err_msg=label)

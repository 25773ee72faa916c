"""Optimizers: each adds the operators that update a model's parameters from their gradients.

The blobs that they create have Caffe2's names, because checkpoints depend on those.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from caffe2.python import core, scope, workspace
from caffe2.python._optimizer_base import (
    AuxOptimizerParams,
    Optimizer,
    add_once,
    reset_optimizer_instance_count,
)
from caffe2.python.core import BlobReference, GradientSlice, Net
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.parameter_info import ParameterInfo
from recaffe.proto import DeviceOption, RecaffeError, TensorProto

__all__ = [
    "AdagradOptimizer",
    "AdamOptimizer",
    "AuxOptimizerParams",
    "Optimizer",
    "RmsPropOptimizer",
    "SgdOptimizer",
    "WeightDecayBuilder",
    "add_weight_decay",
    "build_adagrad",
    "build_adam",
    "build_rms_prop",
    "build_sgd",
    "get_lr_injection",
    "reset_optimizer_instance_count",
    "set_lr_injection",
]

Kind = TypeVar("Kind", bound=Optimizer)

_LEARNING_RATE_INJECTION = "lr_injection"


def _constant(init_net: Net, stem: str, value: float) -> BlobReference:
    device = scope.CurrentDeviceScope() or DeviceOption()
    name = f"{stem}_{device.device_type}_{device.device_id}{device.node_name}"
    blob: BlobReference = init_net.ConstantFill([], name, shape=[1], value=float(value))
    return blob


def _require_dense(param_info: ParameterInfo, what: str) -> None:
    if isinstance(param_info.grad, GradientSlice):
        raise RecaffeError(f"{what} needs dense gradients, but that of {param_info.name!r} is sparse")


def _require_sparse(param_info: ParameterInfo, what: str) -> None:
    if not isinstance(param_info.grad, GradientSlice):
        raise RecaffeError(f"{what} needs sparse gradients, but that of {param_info.name!r} is dense")


class _Descent(Optimizer):
    """An optimizer with a learning rate that follows a policy. A rate of 0 adds no operators."""

    def __init__(self, alpha: float, policy: str, aggregator: str | None = None, **schedule: Any) -> None:
        if alpha < 0:
            raise RecaffeError(f"the learning rate should not be negative, got {alpha}")
        super().__init__(**schedule)
        self.alpha, self.policy, self.sparse_dedup_aggregator = alpha, policy, aggregator

    def __call__(self, net: Net, param_init_net: Net, param: Any, grad: Any = None) -> None:
        if self.alpha:
            super().__call__(net, param_init_net, param, grad)

    def scale_learning_rate(self, scale: float) -> None:
        self.alpha *= scale

    def _rate(self, net: Net, init_net: Net, sign: int) -> tuple[BlobReference, BlobReference]:
        """`sign` is -1 for an operator that adds its step, and 1 for one that subtracts it."""
        return self.build_lr(net, init_net, sign * self.alpha, policy=self.policy, **self.init_kwargs)


class SgdOptimizer(_Descent):
    """Gradient descent, with momentum if that is above 0."""

    def __init__(
        self,
        base_learning_rate: float = 0.01,
        policy: str = "fixed",
        momentum: float = 0.0,
        nesterov: bool = True,
        sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_learning_rate, policy, sparse_dedup_aggregator, **kwargs)
        self.momentum, self.nesterov = momentum, nesterov

    @property
    def base_learning_rate(self) -> float:
        return self.alpha

    @base_learning_rate.setter
    def base_learning_rate(self, value: float) -> None:
        self.alpha = value

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, grad = param_info.blob, param_info.grad
        lr, _ = self._rate(net, param_init_net, 1 if self.momentum > 0 else -1)
        one = self._share(_constant(param_init_net, "ONE", 1))
        rows: list[Any] = []
        if isinstance(grad, GradientSlice):
            *rows, grad = self.dedup(net, self.sparse_dedup_aggregator, grad)
        if self.momentum > 0:
            moment = self._state(param_init_net, param, "momentum")
            (net.SparseMomentumSGDUpdate if rows else net.MomentumSGDUpdate)(
                [grad, moment, lr, param, *rows],
                [grad, moment, param],
                momentum=self.momentum,
                nesterov=self.nesterov,
            )
        else:
            (net.ScatterWeightedSum if rows else net.WeightedSum)([param, one, *rows, grad, lr], param)


class WeightDecayBuilder(Optimizer):
    """Adds `weight_decay` times the parameter to its gradient, for another optimizer to apply."""

    def __init__(self, weight_decay: float) -> None:
        super().__init__()
        self.weight_decay = weight_decay

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        _require_dense(param_info, "weight decay")
        one, decay = _constant(param_init_net, "ONE", 1), _constant(param_init_net, "wd", self.weight_decay)
        net.WeightedSum([param_info.grad, one, param_info.blob, decay], param_info.grad)


class AdagradOptimizer(_Descent):
    """Adagrad. `weight_decay` leaves out vectors, such as biases. `rowWise` keeps one sum for each row."""

    def __init__(
        self,
        alpha: float = 0.01,
        epsilon: float = 1e-4,
        decay: float = 1,
        weight_decay: float = 0.0,
        policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        *,
        output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, sparse_dedup_aggregator, **kwargs)
        self.epsilon, self.decay, self.weight_decay = epsilon, decay, weight_decay
        self.rowWise, self.engine = rowWise, engine
        self._reports = ["effective_lr"] if output_effective_lr else []
        if output_effective_lr_and_update:
            self._reports = ["effective_lr", "update"]

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, grad = param_info.blob, param_info.grad
        if self.rowWise:
            _require_sparse(param_info, "rowWise")
        if self.decay != 1:
            _require_dense(param_info, "decay")
        lr, _ = self._rate(net, param_init_net, -1)
        sums = self._state(param_init_net, param, "avg_" * self.rowWise + "squared_sum", self.rowWise)
        arguments: dict[str, Any] = {"epsilon": self.epsilon, "engine": self.engine or None}
        if self.weight_decay > 0:
            shapes, _ = workspace.InferShapesAndTypes([param_init_net])
            if len(shapes.get(str(param), ())) != 1:
                arguments["weight_decay"] = float(self.weight_decay)
        if isinstance(grad, GradientSlice):
            update = net.RowWiseSparseAdagrad if self.rowWise else net.SparseAdagrad
            grad = self.dedup(net, self.sparse_dedup_aggregator, grad)
            update([param, sums, *grad, lr], [param, sums], **arguments)
        else:
            reports = [param + f"_{name}" for name in self._reports]
            net.Adagrad(
                [param, sums, grad, lr], [param, sums, *reports], decay=float(self.decay), **arguments
            )


class AdamOptimizer(_Descent):
    """Adam. `rowWise`, `enableRAdam` and `use_smart_decay` choose among its forms for sparse gradients."""

    def __init__(
        self,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: str = "fixed",
        *,
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        enableRAdam: bool = False,
        use_smart_decay: bool = False,
        **kwargs: Any,
    ) -> None:
        if rowWise and use_smart_decay:
            raise RecaffeError("rowWise and use_smart_decay do not work together")
        super().__init__(alpha, policy, sparse_dedup_aggregator, **kwargs)
        self.beta1, self.beta2, self.epsilon, self.engine = beta1, beta2, epsilon, engine
        self.rowWise, self.enableRAdam, self.use_smart_decay = rowWise, enableRAdam, use_smart_decay

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, grad = param_info.blob, param_info.grad
        if self.rowWise:
            _require_sparse(param_info, "rowWise")
        lr, count = self._rate(net, param_init_net, -1)
        state = [
            param,
            self._state(param_init_net, param, "first_moment"),
            self._state(param_init_net, param, "avg_" * self.rowWise + "second_moment", self.rowWise),
        ]
        arguments = {"beta1": float(self.beta1), "beta2": float(self.beta2), "epsilon": float(self.epsilon)}
        if not isinstance(grad, GradientSlice):
            update = net.Adam
        elif self.use_smart_decay:
            update = net.SmartDecaySparseAdam
            state.append(
                self._state(param_init_net, param, "last_seen", True, value=0, dtype=TensorProto.INT64)
            )
        elif self.rowWise:
            update = net.RowWiseSparseAdam
        else:
            update, arguments["enableRAdam"] = net.SparseAdam, self.enableRAdam
        grads = (
            self.dedup(net, self.sparse_dedup_aggregator, grad) if isinstance(grad, GradientSlice) else [grad]
        )
        update([*state, *grads, lr, self._share(count)], state, **arguments)


class RmsPropOptimizer(_Descent):
    """RMSProp, for dense gradients."""

    def __init__(
        self,
        alpha: float = 0.01,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-5,
        policy: str = "fixed",
        engine: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, policy, **kwargs)
        self.decay, self.momentum, self.epsilon, self.engine = decay, momentum, epsilon, engine

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        _require_dense(param_info, "RMSProp")
        param, one = param_info.blob, _constant(param_init_net, "ONE", 1)
        lr, _ = self._rate(net, param_init_net, 1)
        step = param_init_net.ConstantFill([param], param + "_grad_o", value=0.0)
        squares, moment = (self._state(param_init_net, param, name) for name in ("mean_squares", "momentum"))
        arguments = {name: float(getattr(self, name)) for name in ("decay", "momentum", "epsilon")}
        net.RmsProp([param_info.grad, squares, moment, one], [step, squares, moment], **arguments)
        net.MomentumSGDUpdate([step, moment, lr, param], [step, moment, param])


def get_lr_injection() -> Any:
    return workspace.FetchBlob(_LEARNING_RATE_INJECTION)


def set_lr_injection(lr_injection_value: float) -> None:
    """Set the factor on the learning rate of a model that was built with `allow_lr_injection`."""
    workspace.FeedBlob(_LEARNING_RATE_INJECTION, np.array([lr_injection_value], np.float32))


def _devices(model: ModelHelper) -> dict[str, DeviceOption]:
    """Where each blob is initialized or, failing that, first read."""
    read = {name: op.device_option for op in reversed(model.net.Proto().op) for name in op.input}
    return read | {name: op.device_option for op in model.param_init_net.Proto().op for name in op.output}


def _clipping_factor(
    model: ModelHelper, params: Sequence[ParameterInfo], devices: Sequence[DeviceOption], limit: float
) -> BlobReference:
    """limit / max(limit, the norm of all the gradients together)."""
    net, squares = model.net, []
    with core.NameScope("norm_clipped_grad_update"):
        for index, (param, device) in enumerate(zip(params, devices)):
            values = param.grad.values if isinstance(param.grad, GradientSlice) else param.grad
            with core.DeviceScope(device):
                squares.append(net.EnsureCPUOutput(net.SumSqrElements(values, f"grad_{index}_squared_sum")))
        with core.DeviceScope(core.DeviceOption(core.caffe2_pb2.CPU)):
            norm = net.Pow(net.Sum(squares, "grad_squared_full_sum"), "global_norm", exponent=0.5)
            most = model.param_init_net.ConstantFill([], "clip_norm", shape=[], value=float(limit))
            factor: BlobReference = net.Div([most, net.Max([norm, most], "max_norm")], "norm_ratio")
    return factor


def _build(
    model: ModelHelper,
    optimizer: Kind,
    weights_only: bool = False,
    use_param_info_optim: bool = True,
    max_gradient_norm: float | None = None,
    allow_lr_injection: bool = False,
) -> Kind:
    """Add the update of every parameter that has a gradient, on that parameter's device."""
    model.Validate()
    params = [p for p in model.GetOptimizationParamInfo() if not weights_only or p.blob in model.weights]
    homes = _devices(model)
    devices = [homes.get(param.name, DeviceOption()) for param in params]
    factor = None
    if max_gradient_norm is not None and params:
        factor = _clipping_factor(model, params, devices, max_gradient_norm)
    if allow_lr_injection:
        injected = add_once(
            model.param_init_net, "ConstantFill", [], _LEARNING_RATE_INJECTION, shape=[1], value=1.0
        )
        factor = (
            injected if factor is None else model.net.Mul([factor, injected], "lr_multiplier", broadcast=1)
        )
    optimizer.add_lr_multiplier(factor)
    for param, device in zip(params, devices):
        with core.DeviceScope(device):
            chosen = param.optimizer if use_param_info_optim and param.optimizer else optimizer
            chosen(model.net, model.param_init_net, param)
    return optimizer


def add_weight_decay(model: ModelHelper, weight_decay: float) -> None:
    """Add L2 decay to the gradients of the weights, but not the biases. Call it before an optimizer."""
    _build(model, WeightDecayBuilder(weight_decay), weights_only=True, use_param_info_optim=False)


def _builder(name: str, kind: Callable[..., Kind]) -> Callable[..., Kind]:
    def build(
        model: ModelHelper,
        base_learning_rate: float,
        max_gradient_norm: float | None = None,
        allow_lr_injection: bool = False,
        **kwargs: Any,
    ) -> Kind:
        """Add an optimizer's updates to a model that has its gradients, and return the optimizer.

        When the norm of all gradients is above `max_gradient_norm`, the learning rate is cut in proportion.
        Other keywords go to the optimizer, which passes those it does not know to LearningRate.
        """
        made = kind(base_learning_rate, **kwargs)
        return _build(model, made, max_gradient_norm=max_gradient_norm, allow_lr_injection=allow_lr_injection)

    build.__name__ = build.__qualname__ = name
    return build


build_sgd = _builder("build_sgd", SgdOptimizer)
build_adagrad = _builder("build_adagrad", AdagradOptimizer)
build_adam = _builder("build_adam", AdamOptimizer)
build_rms_prop = _builder("build_rms_prop", RmsPropOptimizer)

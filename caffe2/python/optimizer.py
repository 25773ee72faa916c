"""Optimizers: each adds the operators that update a model's parameters from their gradients.

The blobs that they create have Caffe2's names, because checkpoints depend on those.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from caffe2.python import core, workspace
from caffe2.python._optimizer_adaptive import (
    AdadeltaOptimizer,
    AdagradOptimizer,
    AdamOptimizer,
    DecayAdagradOptimizer,
    FtrlOptimizer,
    GFtrlOptimizer,
    RmsPropOptimizer,
    StormOptimizer,
    WngradOptimizer,
    YellowFinOptimizer,
)
from caffe2.python._optimizer_base import (
    AuxOptimizerParams,
    Optimizer,
    add_once,
    instance_counts,
    reset_optimizer_instance_count,
)
from caffe2.python._optimizer_sgd import (
    FP16SgdOptimizer,
    MultiPrecisionSgdOptimizer,
    SgdOptimizer,
    WeightDecayBuilder,
)
from caffe2.python.core import BlobReference, GradientSlice
from caffe2.python.model_helper import ModelHelper
from caffe2.python.modeling.parameter_info import ParameterInfo
from recaffe.proto import DeviceOption, RecaffeError

__all__ = [
    "AdadeltaOptimizer",
    "AdagradOptimizer",
    "AdamOptimizer",
    "AuxOptimizerParams",
    "DecayAdagradOptimizer",
    "FP16SgdOptimizer",
    "FtrlOptimizer",
    "GFtrlOptimizer",
    "MultiPrecisionSgdOptimizer",
    "Optimizer",
    "RmsPropOptimizer",
    "SgdOptimizer",
    "StormOptimizer",
    "WeightDecayBuilder",
    "WngradOptimizer",
    "YellowFinOptimizer",
    "add_weight_decay",
    "build_adadelta",
    "build_adagrad",
    "build_adam",
    "build_decay_adagrad",
    "build_fp16_sgd",
    "build_ftrl",
    "build_gftrl",
    "build_multi_precision_sgd",
    "build_rms_prop",
    "build_sgd",
    "build_storm",
    "build_wngrad",
    "build_yellowfin",
    "get_lr_injection",
    "get_param_device",
    "reset_optimizer_instance_count",
    "set_lr_injection",
]

Kind = TypeVar("Kind", bound=Optimizer)

_optimizer_instance_count = instance_counts  # scripts clear it, private though it is
_LEARNING_RATE_INJECTION = "lr_injection"


def get_lr_injection() -> Any:
    return workspace.FetchBlob(_LEARNING_RATE_INJECTION)


def set_lr_injection(lr_injection_value: float) -> None:
    """Set the factor on the learning rate of a model that was built with `allow_lr_injection`."""
    workspace.FeedBlob(_LEARNING_RATE_INJECTION, np.array([lr_injection_value], np.float32))


def get_param_device(
    param_name: Any,
    grad: Any,
    param_to_device: Mapping[str, DeviceOption] | None = None,
    default_device: DeviceOption | None = None,
) -> DeviceOption:
    """The device of a parameter, or else that of its gradient, or else the default."""
    known, parts = param_to_device or {}, reversed(grad) if isinstance(grad, GradientSlice) else [grad]
    device = next((known[name] for name in map(str, [param_name, *parts]) if name in known), default_device)
    if device is None:
        raise RecaffeError(f"nothing says on which device {str(param_name)!r} is")
    return device


def _get_param_to_device(model: ModelHelper) -> dict[str, DeviceOption]:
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
    homes = _get_param_to_device(model)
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
        kwargs.pop("parameters", None)  # some of Caffe2's builders take it, and none reads it
        made = kind(base_learning_rate, **kwargs)
        return _build(model, made, max_gradient_norm=max_gradient_norm, allow_lr_injection=allow_lr_injection)

    build.__name__ = build.__qualname__ = name
    return build


build_sgd = _builder("build_sgd", SgdOptimizer)
build_adagrad = _builder("build_adagrad", AdagradOptimizer)
build_adam = _builder("build_adam", AdamOptimizer)
build_rms_prop = _builder("build_rms_prop", RmsPropOptimizer)
build_adadelta = _builder("build_adadelta", AdadeltaOptimizer)
build_decay_adagrad = _builder("build_decay_adagrad", DecayAdagradOptimizer)
build_storm = _builder("build_storm", StormOptimizer)
build_wngrad = _builder("build_wngrad", WngradOptimizer)
build_multi_precision_sgd = _builder("build_multi_precision_sgd", MultiPrecisionSgdOptimizer)
build_fp16_sgd = _builder("build_fp16_sgd", FP16SgdOptimizer)


def build_ftrl(model: ModelHelper, engine: str = "SIMD", **kwargs: Any) -> FtrlOptimizer:
    return _build(model, FtrlOptimizer(engine=engine, **kwargs))


def build_gftrl(model: ModelHelper, engine: str = "", **kwargs: Any) -> GFtrlOptimizer:
    return _build(model, GFtrlOptimizer(engine=engine, **kwargs))


def build_yellowfin(model: ModelHelper, base_learning_rate: float = 0.1, **kwargs: Any) -> YellowFinOptimizer:
    return _build(model, YellowFinOptimizer(base_learning_rate, **kwargs))

"""What all optimizers share: a learning rate, state, and the names of both."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from caffe2.python import core, scope, utils
from caffe2.python._references import references
from caffe2.python.core import BlobReference, GradientSlice, Net
from caffe2.python.modeling.parameter_info import ParameterInfo
from recaffe.proto import DeviceOption, RecaffeError

# These options need operators that no public build of Caffe2 has.
_UNSUPPORTED = ("pruning_options", "swa_options", "ema_options")
_LARGEST_FLOAT = 3.4028234663852886e38
instance_counts: Counter[str] = Counter()


class AuxOptimizerParams(NamedTuple):
    """An optimizer's state: blobs that belong to one parameter, and blobs that all of them use."""

    local: list[BlobReference]
    shared: list[BlobReference]


def reset_optimizer_instance_count() -> None:
    """Number optimizers from 0 again. The number is part of the name of each one's learning rate."""
    instance_counts.clear()


class Optimizer:
    """A subclass defines `_run`. Calling it adds the update of one parameter."""

    def __init__(self, **schedule: Any) -> None:
        """`schedule` holds the arguments of LearningRate."""
        for name in _UNSUPPORTED:
            if schedule.pop(name, None):
                raise RecaffeError(f"{type(self).__name__} does not support the option {name!r}")
        self.init_kwargs = schedule
        self._aux_params = AuxOptimizerParams([], [])
        self._lr_multiplier: Any = None
        self._instance_num = instance_counts[type(self).__name__]
        instance_counts[type(self).__name__] += 1

    def __call__(self, net: Net, param_init_net: Net, param: Any, grad: Any = None) -> None:
        """`param` is a ParameterInfo that has a gradient, or a blob to go with `grad`."""
        if grad is not None:
            param = ParameterInfo(None, BlobReference(param), grad=grad)
        if not isinstance(param, ParameterInfo) or param.grad is None:
            raise RecaffeError(f"the parameter {str(param)!r} has no gradient")
        self._run(net, param_init_net, param)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        raise NotImplementedError

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: copy.copy(value) for name, value in vars(self).items() if name != "_instance_num"}

    def get_auxiliary_parameters(self) -> AuxOptimizerParams:
        """What a checkpoint needs besides the model's parameters."""
        return self._aux_params

    def scale_learning_rate(self, scale: float) -> None:
        """Scale the rate of the updates that are added from now on."""
        raise NotImplementedError

    def add_lr_multiplier(self, lr_multiplier: Any) -> None:
        """Multiply the learning rate by this blob, in the updates that are added from now on."""
        self._lr_multiplier = lr_multiplier

    def get_cpu_blob_name(self, base_str: str, node_name: str = "") -> str:
        return f"{type(self).__name__}_{self._instance_num}_{base_str}{node_name}_cpu"

    def get_gpu_blob_name(self, base_str: str, gpu_id: int, node_name: str) -> str:
        return f"{self.get_cpu_blob_name(base_str, node_name).removesuffix('cpu')}gpu{gpu_id}"

    def make_unique_blob_name(self, base_str: str) -> str:
        """A name for this optimizer's own use on the current device."""
        device = scope.CurrentDeviceScope() or DeviceOption()
        if core.IsGPUDeviceType(device.device_type):
            return self.get_gpu_blob_name(base_str, device.device_id, device.node_name)
        return self.get_cpu_blob_name(base_str, device.node_name)

    def build_lr(
        self,
        net: Net,
        param_init_net: Net,
        base_learning_rate: float,
        learning_rate_blob: Any = None,
        policy: str = "fixed",
        iter_val: int = 0,
        **kwargs: Any,
    ) -> tuple[BlobReference, BlobReference]:
        """The learning rate and the iteration count. All parameters on a device share their operators."""
        count = utils.BuildUniqueMutexIter(param_init_net, net, iter_val=iter_val)
        name = learning_rate_blob or self.make_unique_blob_name("lr")
        lr = add_once(
            net, "LearningRate", [count], name, base_lr=float(base_learning_rate), policy=policy, **kwargs
        )
        if self._lr_multiplier is not None:
            factor = net.CopyFromCPUInput(self._lr_multiplier, self.make_unique_blob_name("lr_multiplier"))
            lr = net.Mul([lr, factor], self.make_unique_blob_name("scaled_lr"), broadcast=1)
        return lr, count

    def create_lars_inputs(
        self, param_init_net: Net, weight_decay: float, trust: float, lr_max: float
    ) -> tuple[BlobReference, ...]:
        """The three settings that Lars takes as blobs."""
        settings = {"weight_decay": weight_decay, "trust": trust, "lr_max": lr_max}
        return tuple(
            param_init_net.ConstantFill([], k, shape=[1], value=float(v)) for k, v in settings.items()
        )

    @staticmethod
    def dedup(net: Net, sparse_dedup_aggregator: str | None, grad: Any) -> Any:
        """A sparse gradient that names no row twice, if an aggregator ("sum" or "mean") is given."""
        if sparse_dedup_aggregator and isinstance(grad, GradientSlice):
            return net.DeduplicateGradientSlices(grad, sparse_dedup_aggregator)
        return grad

    def _state(
        self, init_net: Net, param: BlobReference, suffix: str, per_row: bool = False, **fill: Any
    ) -> BlobReference:
        """Zeros shaped like the parameter, or one for each of its rows."""
        state = BlobReference(f"{param}_{suffix}", init_net)
        source = init_net.Shape([param], state, axes=[0]) if per_row else param
        init_net.ConstantFill([source], state, **{"value": 0.0, "input_as_shape": per_row or None} | fill)
        self._aux_params.local.append(state)
        return state

    def _vector(
        self, init_net: Net, param: BlobReference, suffix: str, value: float, size: int = 1
    ) -> BlobReference:
        """State whose size does not follow the parameter's."""
        self._aux_params.local.append(
            init_net.ConstantFill([], BlobReference(f"{param}_{suffix}"), shape=[size], value=float(value))
        )
        return self._aux_params.local[-1]

    def _share(self, blob: BlobReference) -> BlobReference:
        if blob not in self._aux_params.shared:
            self._aux_params.shared.append(blob)
        return blob


class Descent(Optimizer):
    """An optimizer with a learning rate that follows a policy. A rate of 0 adds no operators.

    With `lars`, an offset, each dense parameter's rate is scaled by |w| / (|dw| + offset * |w|).
    """

    def __init__(
        self,
        alpha: float,
        policy: str,
        aggregator: str | None = None,
        lars: float | None = None,
        **schedule: Any,
    ) -> None:
        for what, value in (("the learning rate", alpha), ("lars", lars or 0)):
            if value < 0:
                raise RecaffeError(f"{what} should not be negative, got {value}")
        super().__init__(**schedule)
        self.alpha, self.policy, self.sparse_dedup_aggregator, self.lars = alpha, policy, aggregator, lars

    def __call__(self, net: Net, param_init_net: Net, param: Any, grad: Any = None) -> None:
        if self.alpha:
            super().__call__(net, param_init_net, param, grad)

    def scale_learning_rate(self, scale: float) -> None:
        self.alpha *= scale

    def _rate(
        self, net: Net, init_net: Net, sign: int, param: BlobReference, grad: Any
    ) -> tuple[BlobReference, BlobReference]:
        """`sign` is -1 for an operator that adds its step, and 1 for one that subtracts it."""
        lr, count = self.build_lr(net, init_net, sign * self.alpha, policy=self.policy, **self.init_kwargs)
        if self.lars is not None and not isinstance(grad, GradientSlice):
            inputs = [param, grad, *self.create_lars_inputs(init_net, 0, 1, _LARGEST_FLOAT)]
            name = self.make_unique_blob_name(f"{param}_lars")
            factor = net.Lars(inputs, name, offset=float(self.lars), lr_min=0.0)
            lr = net.Mul([lr, factor], self.make_unique_blob_name("local_scaled_lr"), broadcast=1)
        return lr, count

    def _gradient(self, net: Net, grad: Any) -> list[Any]:
        """The gradient as an update's inputs: one blob, or the rows and their values."""
        grad = self.dedup(net, self.sparse_dedup_aggregator, grad)
        return list(grad) if isinstance(grad, GradientSlice) else [grad]

    def _floats(self, *names: str) -> dict[str, Any]:
        """These attributes, as an operator's arguments."""
        return {name: float(getattr(self, name)) for name in names}


# The learning rate, under the other names that optimizers give it.
RATE = property(lambda self: self.alpha, lambda self, value: setattr(self, "alpha", value))


def is_sparse(param_info: ParameterInfo) -> bool:
    return isinstance(param_info.grad, GradientSlice)


def require_dense(param_info: ParameterInfo, what: str) -> None:
    if is_sparse(param_info):
        raise RecaffeError(f"{what} needs dense gradients, but that of {param_info.name!r} is sparse")


def require_sparse(param_info: ParameterInfo, what: str) -> None:
    if not is_sparse(param_info):
        raise RecaffeError(f"{what} needs sparse gradients, but that of {param_info.name!r} is dense")


def constant(init_net: Net, stem: str, value: float) -> BlobReference:
    """A blob of one value, named after the current device."""
    device = scope.CurrentDeviceScope() or DeviceOption()
    name = f"{stem}_{device.device_type}_{device.device_id}{device.node_name}"
    blob: BlobReference = init_net.ConstantFill([], name, shape=[1], value=float(value))
    return blob


def add_once(net: Net, op_type: str, inputs: Sequence[Any], name: Any, **arguments: Any) -> BlobReference:
    """The blob `name`, with an operator to write it unless the net has that blob already."""
    (blob,) = references(name, net)
    if not net.BlobIsDefined(blob):
        getattr(net, op_type)(inputs, blob, **arguments)
    return blob

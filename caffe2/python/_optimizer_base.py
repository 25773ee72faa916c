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

# Options of Caffe2's optimizers that are refused, with the values that turn them off.
_UNSUPPORTED = dict.fromkeys(["lars", "pruning_options", "swa_options", "ema_options", "weight_scale"]) | {
    "counter_halflife": -1,
    "use_lr_adaption": False,
}
_instances: Counter[str] = Counter()


class AuxOptimizerParams(NamedTuple):
    """An optimizer's state: blobs that belong to one parameter, and blobs that all of them use."""

    local: list[BlobReference]
    shared: list[BlobReference]


def reset_optimizer_instance_count() -> None:
    """Number optimizers from 0 again. The number is part of the name of each one's learning rate."""
    _instances.clear()


class Optimizer:
    """A subclass defines `_run`. Calling it adds the update of one parameter."""

    def __init__(self, **schedule: Any) -> None:
        """`schedule` holds the arguments of LearningRate."""
        for name, off in _UNSUPPORTED.items():
            if schedule.pop(name, off) != off:
                raise RecaffeError(f"{type(self).__name__} does not support the option {name!r}")
        self.init_kwargs = schedule
        self._aux_params = AuxOptimizerParams([], [])
        self._lr_multiplier: Any = None
        self._instance_num = _instances[type(self).__name__]
        _instances[type(self).__name__] += 1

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

    @staticmethod
    def dedup(net: Net, sparse_dedup_aggregator: str | None, grad: GradientSlice) -> GradientSlice:
        """A sparse gradient that names no row twice, if an aggregator ("sum" or "mean") is given."""
        return (
            net.DeduplicateGradientSlices(grad, sparse_dedup_aggregator) if sparse_dedup_aggregator else grad
        )

    def _state(
        self, init_net: Net, param: BlobReference, suffix: str, per_row: bool = False, **fill: Any
    ) -> BlobReference:
        """Zeros shaped like the parameter, or one for each of its rows."""
        state = BlobReference(f"{param}_{suffix}", init_net)
        source = init_net.Shape([param], state, axes=[0]) if per_row else param
        init_net.ConstantFill([source], state, **{"value": 0.0, "input_as_shape": per_row or None} | fill)
        self._aux_params.local.append(state)
        return state

    def _share(self, blob: BlobReference) -> BlobReference:
        if blob not in self._aux_params.shared:
            self._aux_params.shared.append(blob)
        return blob


def add_once(net: Net, op_type: str, inputs: Sequence[Any], name: Any, **arguments: Any) -> BlobReference:
    """The blob `name`, with an operator to write it unless the net has that blob already."""
    (blob,) = references(name, net)
    if not net.BlobIsDefined(blob):
        getattr(net, op_type)(inputs, blob, **arguments)
    return blob

"""Gradient descent, in one precision or two. Scripts reach it through `optimizer`."""

from typing import Any

from caffe2.python._optimizer_base import RATE, Descent, Optimizer, constant, require_dense
from caffe2.python.core import BlobReference, Net
from caffe2.python.modeling.parameter_info import ParameterInfo
from recaffe.proto import TensorProto


class SgdOptimizer(Descent):
    """Gradient descent, with momentum if that is above 0."""

    base_learning_rate = RATE

    def __init__(
        self, base_learning_rate: float = 0.01, policy: str = "fixed", momentum: float = 0.0,
        nesterov: bool = True, sparse_dedup_aggregator: str | None = None, lars: float | None = None,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(base_learning_rate, policy, sparse_dedup_aggregator, lars, **kwargs)
        self.momentum, self.nesterov = momentum, nesterov

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param = param_info.blob
        lr, _ = self._rate(net, param_init_net, 1 if self.momentum > 0 else -1, param, param_info.grad)
        one = self._share(constant(param_init_net, "ONE", 1))
        *rows, grad = self._gradient(net, param_info.grad)
        if self.momentum > 0:
            moment = self._state(param_init_net, param, "momentum")
            update = net.SparseMomentumSGDUpdate if rows else net.MomentumSGDUpdate
            self._step(update, grad, moment, lr, param, *rows)
        else:
            (net.ScatterWeightedSum if rows else net.WeightedSum)([param, one, *rows, grad, lr], param)

    def _step(
        self, update: Any, grad: Any, moment: Any, lr: Any, param: Any, *rows: Any, **more: Any
    ) -> None:
        arguments = {"momentum": float(self.momentum), "nesterov": self.nesterov, **more}
        update([grad, moment, lr, param, *rows], [grad, moment, param], **arguments)


class MultiPrecisionSgdOptimizer(SgdOptimizer):
    """SGD on the float32 copy of each float16 parameter that has one. The parameter is rounded from it."""

    def __init__(
        self, base_learning_rate: float = 0.1, momentum: float = 0.0, policy: str = "fixed",
        nesterov: bool = True, sparse_dedup_aggregator: str | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(base_learning_rate, policy, momentum, nesterov, sparse_dedup_aggregator, **kwargs)

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        exact = (param_info.blob_copy or {}).get(TensorProto.FLOAT)
        if exact is None:
            super()._run(net, param_init_net, param_info)
            return
        require_dense(param_info, "SGD in two precisions")
        grad = net.HalfToFloat(param_info.grad, BlobReference(f"{param_info.grad}_fp32"))
        # The float32 parameters share this rate, so its sign has to be the one that they need.
        lr, _ = self._rate(net, param_init_net, 1 if self.momentum > 0 else -1, exact, grad)
        if self.momentum > 0:
            moment = param_init_net.ConstantFill([exact], param_info.blob + "_momentum", value=0.0)
            self._aux_params.local.append(moment)
            self._step(net.MomentumSGDUpdate, grad, moment, lr, exact)
        else:
            net.WeightedSum([exact, self._share(constant(param_init_net, "ONE", 1)), grad, lr], exact)
        net.FloatToHalf(exact, param_info.blob)


class FP16SgdOptimizer(SgdOptimizer):
    """SGD with weight decay, in float16 for the parameters that are kept in both precisions."""

    def __init__(
        self, base_learning_rate: float = 0.1, momentum: float = 0.0, policy: str = "fixed",
        nesterov: bool = True, weight_decay: float = 0.0001, sparse_dedup_aggregator: str | None = None,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(base_learning_rate, policy, momentum, nesterov, sparse_dedup_aggregator, **kwargs)
        self.weight_decay = weight_decay

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        require_dense(param_info, "SGD in float16")
        copies, grad = param_info.blob_copy or {}, param_info.grad
        param, exact = (
            copies.get(kind, param_info.blob) for kind in (TensorProto.FLOAT16, TensorProto.FLOAT)
        )
        lr, _ = self._rate(net, param_init_net, 1, param, grad)
        wide = param_init_net.ConstantFill([exact], param + "_momentum_fp32", value=0.0)
        narrow = param_init_net.FloatToHalf(wide, param + "_momentum")
        update, moment = (net.FP16MomentumSGDUpdate, narrow) if copies else (net.FP32MomentumSGDUpdate, wide)
        self._aux_params.local.append(moment)
        self._step(update, grad, moment, lr, param, **self._floats("weight_decay"))


class WeightDecayBuilder(Optimizer):
    """Adds `weight_decay` times the parameter to its gradient, for another optimizer to apply."""

    def __init__(self, weight_decay: float) -> None:
        super().__init__()
        self.weight_decay = weight_decay

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        require_dense(param_info, "weight decay")
        one, decay = constant(param_init_net, "ONE", 1), constant(param_init_net, "wd", self.weight_decay)
        net.WeightedSum([param_info.grad, one, param_info.blob, decay], param_info.grad)

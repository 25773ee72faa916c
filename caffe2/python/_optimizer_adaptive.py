"""The optimizers that fit their steps to the gradients so far. Scripts reach them through `optimizer`."""

from typing import Any

from caffe2.python import utils, workspace
from caffe2.python._optimizer_base import RATE, Descent, constant, is_sparse, require_dense, require_sparse
from caffe2.python.core import BlobReference, Net
from caffe2.python.modeling.parameter_info import ParameterInfo
from recaffe.proto import RecaffeError, TensorProto


def _update(net: Net, op_type: str, param_info: ParameterInfo) -> Any:
    """The operator, or for a sparse gradient its sparse form."""
    return getattr(net, "Sparse" * is_sparse(param_info) + op_type)


def _reports(optimizer: Any, param_info: ParameterInfo) -> list[BlobReference]:
    """The further outputs that were asked for, which only a dense update has."""
    count = 2 if optimizer.output_effective_lr_and_update else int(optimizer.output_effective_lr)
    names = [] if is_sparse(param_info) else ["_effective_lr", "_update"][:count]
    return [param_info.blob + name for name in names]


class AdagradOptimizer(Descent):
    """Adagrad. `weight_decay` leaves out vectors, such as biases. `rowWise` keeps one sum for each row.

    With `counter_halflife`, it counts each row's updates, and `rowWise` decays rare rows the more.
    `weight_scale` has WeightScale's arguments as attributes, and `to_aux` to scale the sums too.
    """

    def __init__(
        self, alpha: float = 0.01, epsilon: float = 1e-4, decay: float = 1, weight_decay: float = 0.0,
        policy: str = "fixed", sparse_dedup_aggregator: str | None = None, rowWise: bool = False,
        engine: str = "", lars: float | None = None, output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False, *, weight_scale: Any = None, counter_halflife: int = -1,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(alpha, policy, sparse_dedup_aggregator, lars, **kwargs)
        self.epsilon, self.decay, self.weight_decay = epsilon, decay, weight_decay
        self.rowWise, self.engine = rowWise, engine
        self.output_effective_lr = output_effective_lr
        self.output_effective_lr_and_update = output_effective_lr_and_update
        self.weight_scale, self.counter_halflife = weight_scale, counter_halflife

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.rowWise:
            require_sparse(param_info, "rowWise")
        if self.decay != 1:
            require_dense(param_info, "decay")
        param = param_info.blob
        lr, count = self._rate(net, param_init_net, -1, param, param_info.grad)
        state = [
            param,
            self._state(param_init_net, param, "avg_" * self.rowWise + "squared_sum", self.rowWise),
        ]
        counters, grad = self._counters(param_init_net, param, count), self._gradient(net, param_info.grad)
        update, inputs = _update(net, "Adagrad", param_info), [*state, *grad, lr]
        arguments = self._arguments(param_init_net, param_info)
        if self.rowWise:
            update = net.RowWiseSparseAdagrad
            if counters:
                inputs.append(counters[1])
                arguments["counter_halflife"] = self.counter_halflife
        update(inputs, [*state, *_reports(self, param_info)], engine=self.engine or None, **arguments)
        if counters and is_sparse(param_info):
            net.RowWiseCounter([*counters, grad[0], count], counters, counter_halflife=self.counter_halflife)
        if how := self.weight_scale:
            schedule = {"stepsize": how.stepsize, "upper_bound_iter": how.upper_bound_iter}
            for blob in state if how.to_aux else [param]:
                net.WeightScale([blob, count], blob, scale=float(how.scale), **schedule)

    def _arguments(self, init_net: Net, param_info: ParameterInfo) -> dict[str, Any]:
        names = ["epsilon"] if is_sparse(param_info) else ["epsilon", "decay"]
        if (
            self.weight_decay > 0
            and len(workspace.InferShapesAndTypes([init_net])[0].get(param_info.name, ())) != 1
        ):
            names.append("weight_decay")
        return self._floats(*names)

    def _counters(self, init_net: Net, param: BlobReference, count: BlobReference) -> list[BlobReference]:
        """When each row was last updated, and how often."""
        if self.counter_halflife <= 0:
            return []
        self._share(count)
        uses = self._state(init_net, param, "update_counter", True, dtype=TensorProto.DOUBLE)
        return [
            self._state(init_net, param, "prev_update_iter", True, value=0, dtype=TensorProto.INT64),
            uses,
        ]


class WngradOptimizer(Descent):
    """WNGrad, which keeps one number for each parameter."""

    def __init__(
        self, alpha: float = 1.0, epsilon: float = 1e-9, policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None, engine: str = "", moment_init: float = 100.0,
        lars: float | None = None, output_effective_lr: bool = False,
        output_effective_lr_and_update: bool = False, **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(alpha, policy, sparse_dedup_aggregator, lars, **kwargs)
        self.epsilon, self.engine, self.moment_init = epsilon, engine, moment_init
        self.output_effective_lr = output_effective_lr
        self.output_effective_lr_and_update = output_effective_lr_and_update

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param = param_info.blob
        lr, _ = self._rate(net, param_init_net, -1, param, param_info.grad)
        state = [param, self._vector(param_init_net, param, "moment", self.moment_init)]
        inputs, outputs = (
            [*state, *self._gradient(net, param_info.grad), lr],
            state + _reports(self, param_info),
        )
        _update(net, "Wngrad", param_info)(
            inputs, outputs, engine=self.engine or None, **self._floats("epsilon")
        )


class StormOptimizer(Descent):
    """STORM: momentum that reduces the variance."""

    lr = RATE

    def __init__(
        self, lr: float = 0.1, momentum: float = 10.0, beta: float = 0.1, grad_sq_init: float = 0.01,
        policy: str = "fixed", sparse_dedup_aggregator: str | None = None, lars: float | None = None,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(lr, policy, sparse_dedup_aggregator, lars, **kwargs)
        self.momentum, self.beta, self.grad_sq_init = momentum, beta, grad_sq_init

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param = param_info.blob
        lr, _ = self._rate(net, param_init_net, -1, param, param_info.grad)
        moment = self._state(param_init_net, param, "moment")
        state = [param, moment, self._vector(param_init_net, param, "grad_sq_sum", self.grad_sq_init)]
        grad = reversed(self._gradient(net, param_info.grad))  # SparseStorm alone takes the values first
        _update(net, "Storm", param_info)([*state, *grad, lr], state, **self._floats("momentum", "beta"))


class AdadeltaOptimizer(Descent):
    """Adadelta."""

    def __init__(
        self, alpha: float = 0.01, epsilon: float = 1e-4, decay: float = 0.95, policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None, engine: str = "", **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(alpha, policy, sparse_dedup_aggregator, **kwargs)
        self.epsilon, self.decay, self.engine = epsilon, decay, engine

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, names = param_info.blob, ("squared_moment", "squared_moment_update")
        lr, _ = self._rate(net, param_init_net, -1, param, param_info.grad)
        state = [param, *(self._state(param_init_net, param, name) for name in names)]
        inputs, arguments = (
            [*state, *self._gradient(net, param_info.grad), lr],
            self._floats("epsilon", "decay"),
        )
        _update(net, "Adadelta", param_info)(inputs, state, engine=self.engine or None, **arguments)


class FtrlOptimizer(Descent):
    """Follow the regularized leader, with L1 and L2 terms. Its rate has no policy."""

    def __init__(
        self, alpha: float = 0.01, beta: float = 1e-4, lambda1: float = 0, lambda2: float = 0,
        sparse_dedup_aggregator: str | None = None, engine: str = "",
    ) -> None:  # fmt: skip
        super().__init__(alpha, "fixed", sparse_dedup_aggregator)
        self.beta, self.lambda1, self.lambda2, self.engine = beta, lambda1, lambda2, engine

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo, op_type: str = "Ftrl") -> None:
        param, arguments = param_info.blob, self._floats("alpha", "beta", "lambda1", "lambda2")
        state = [param, self._state(param_init_net, param, f"{op_type.lower()}_nz", extra_shape=[2])]
        inputs = [*state, *self._gradient(net, param_info.grad)]
        _update(net, op_type, param_info)(inputs, state, engine=self.engine or None, **arguments)


class GFtrlOptimizer(FtrlOptimizer):
    """FTRL with a group lasso, which zeroes whole columns. It is for dense gradients."""

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo, op_type: str = "GFtrl") -> None:
        require_dense(param_info, "group FTRL")
        super()._run(net, param_init_net, param_info, op_type)


class AdamOptimizer(Descent):
    """Adam. `rowWise`, `enableRAdam` and `use_smart_decay` choose among its forms for sparse gradients."""

    def __init__(
        self, alpha: float = 0.001, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8,
        policy: str = "fixed", use_lr_adaption: bool = False, lr_alpha: float = 0.01,
        normalized_lr_adaption: bool = True, sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False, engine: str = "", enableRAdam: bool = False, use_smart_decay: bool = False,
        **kwargs: Any,
    ) -> None:  # fmt: skip
        if use_smart_decay and (rowWise or use_lr_adaption):
            raise RecaffeError("use_smart_decay works with neither rowWise nor use_lr_adaption")
        super().__init__(alpha, policy, sparse_dedup_aggregator, **kwargs)
        self.beta1, self.beta2, self.epsilon, self.engine = beta1, beta2, epsilon, engine
        self.rowWise, self.enableRAdam, self.use_smart_decay = rowWise, enableRAdam, use_smart_decay
        self.use_lr_adaption, self.lr_alpha = use_lr_adaption, lr_alpha
        self.normalized_lr_adaption = normalized_lr_adaption

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        if self.rowWise:
            require_sparse(param_info, "rowWise")
        param, arguments = param_info.blob, self._floats("beta1", "beta2", "epsilon")
        lr, count = self._rate(net, param_init_net, -1, param, param_info.grad)
        state = [
            param,
            self._state(param_init_net, param, "first_moment"),
            self._state(param_init_net, param, "avg_" * self.rowWise + "second_moment", self.rowWise),
        ]
        if self.use_smart_decay:  # checkpoints have it for a dense parameter too
            seen = self._state(param_init_net, param, "last_seen", True, value=0, dtype=TensorProto.INT64)
        if not is_sparse(param_info):
            update = net.Adam
        elif self.use_smart_decay:
            update, state = net.SmartDecaySparseAdam, [*state, seen]
        elif self.rowWise:
            update = net.RowWiseSparseAdam
        else:
            update, arguments["enableRAdam"] = net.SparseAdam, self.enableRAdam
        grad = self._gradient(net, param_info.grad)
        direction = [param + "_effective_grad"] if self.use_lr_adaption else []
        update([*state, *grad, lr, self._share(count)], state + direction, **arguments)
        if direction:
            adaption = {"normalized_lr_adaption": self.normalized_lr_adaption, **self._floats("lr_alpha")}
            net.LearningRateAdaption([lr, grad[-1], *direction], lr, **adaption)


class DecayAdagradOptimizer(Descent):
    """Adagrad with momentum and decoupled weight decay. A sparse gradient gets plain Adagrad."""

    def __init__(
        self, alpha: float = 0.01, beta1: float = 0.0, beta2: float = 0.999, epsilon: float = 0.1,
        weight_decay: float = 0.0, ema_options: Any = None, bias_correction_first: bool = True,
        policy: str = "fixed", engine: str = "", **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(alpha, policy, ema_options=ema_options, **kwargs)
        self.beta1, self.beta2, self.epsilon, self.weight_decay = beta1, beta2, epsilon, weight_decay
        self.bias_correction_first, self.engine = bias_correction_first, engine

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        param, grad = param_info.blob, param_info.grad
        lr, count = self._rate(net, param_init_net, -1, param, grad)
        if is_sparse(param_info):
            state = [param, self._state(param_init_net, param, "squared_sum")]
            net.SparseAdagrad([*state, *grad, lr], state, **self._floats("epsilon"))
            return
        names = ("first_mo1ment", "second_moment")  # so spelled in Caffe2's checkpoints
        state = [param, *(self._state(param_init_net, param, name) for name in names)]
        arguments = self._floats("beta1", "beta2", "epsilon", "weight_decay")
        arguments["bias_correction_first"] = self.bias_correction_first
        net.DecayAdagrad([*state, grad, lr, self._share(count)], state, **arguments)


class YellowFinOptimizer(Descent):
    """Momentum SGD that tunes its own rate and momentum, from `alpha` and `mu`. It is for dense gradients."""

    def __init__(
        self, alpha: float = 0.1, mu: float = 0.0, beta: float = 0.999, curv_win_width: int = 20,
        zero_debias: bool = True, epsilon: float = 1e-6, policy: str = "fixed",
        sparse_dedup_aggregator: str | None = None, **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(alpha, policy, sparse_dedup_aggregator, **kwargs)
        self.mu, self.beta, self.epsilon = mu, beta, epsilon
        self.curv_win_width, self.zero_debias = curv_win_width, zero_debias

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        require_dense(param_info, "YellowFin")
        param, count = param_info.blob, self._share(utils.BuildUniqueMutexIter(param_init_net, net))
        state = [
            param,
            self._state(param_init_net, param, "moment"),
            self._vector(param_init_net, param, "lr_avg", self.alpha),
            self._vector(param_init_net, param, "mu_avg", self.mu),
            self._vector(param_init_net, param, "curv_win", 0, self.curv_win_width),
            self._state(param_init_net, param, "g_avg"),
            self._state(param_init_net, param, "g2_avg"),
            self._vector(param_init_net, param, "scalars_memory", 0, 5),
        ]
        arguments = {"curv_win_width": self.curv_win_width, "zero_debias": self.zero_debias}
        net.YellowFin([*state, param_info.grad, count], state, **arguments, **self._floats("beta", "epsilon"))


class RmsPropOptimizer(Descent):
    """RMSProp, for dense gradients."""

    def __init__(
        self, alpha: float = 0.01, decay: float = 0.9, momentum: float = 0.0, epsilon: float = 1e-5,
        policy: str = "fixed", engine: str = "", **kwargs: Any,
    ) -> None:  # fmt: skip
        super().__init__(alpha, policy, **kwargs)
        self.decay, self.momentum, self.epsilon, self.engine = decay, momentum, epsilon, engine

    def _run(self, net: Net, param_init_net: Net, param_info: ParameterInfo) -> None:
        require_dense(param_info, "RMSProp")
        param, one = param_info.blob, constant(param_init_net, "ONE", 1)
        lr, _ = self._rate(net, param_init_net, 1, param, param_info.grad)
        step = param_init_net.ConstantFill([param], param + "_grad_o", value=0.0)
        squares, moment = (self._state(param_init_net, param, name) for name in ("mean_squares", "momentum"))
        arguments = self._floats("decay", "momentum", "epsilon")
        net.RmsProp([param_info.grad, squares, moment, one], [step, squares, moment], **arguments)
        net.MomentumSGDUpdate([step, moment, lr, param], [step, moment, param])

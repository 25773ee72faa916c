"""Regularizers. Each adds a term for the loss, or corrects a parameter after its update, or both."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from caffe2.python import utils
from caffe2.python.core import BlobReference, GradientSlice, Net

__all__ = [
    "BoundedGradientProjection",
    "ConstantNorm",
    "ElasticNet",
    "ElasticNetL1NormTrimmed",
    "GroupL1Norm",
    "L0ApproxNorm",
    "L1Norm",
    "L1NormTrimmed",
    "L2Norm",
    "LogBarrier",
    "LpNorm",
    "MaxNorm",
    "RegularizationBy",
    "Regularizer",
    "SparseL1Norm",
    "SparseL2Norm",
    "SparseLpNorm",
]


class RegularizationBy:
    AFTER_OPTIMIZER = "after_optimizer"
    ON_LOSS = "on_loss"


class Regularizer:
    """A subclass defines either step, or both. `_run_on_loss` gives the blob to add to the loss."""

    kEpsilon = 1e-9  # how far inside an open bound a value is kept

    def __call__(
        self, net: Net, param_init_net: Net, param: Any, grad: Any = None, by: str | None = None
    ) -> Any:
        assert by in ("on_loss", "after_optimizer"), f"`by` should be a RegularizationBy, got {by!r}"
        return getattr(self, f"_run_{by}")(net, param_init_net, BlobReference(param, net), grad)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: Any, grad: Any = None) -> Any:
        return None

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: Any, grad: Any) -> None:
        return None

    def _ensure_clipped(
        self, net: Net, param: Any, grad: Any = None, min: float | None = None, max: float | None = None,
        open_range: bool = False, left_open: bool = False, right_open: bool = False,
    ) -> None:  # fmt: skip
        """Clip the parameter, or just the rows of a sparse gradient."""
        low = None if min is None else min + self.kEpsilon * (open_range or left_open)
        high = None if max is None else max - self.kEpsilon * (open_range or right_open)
        net.EnsureClipped(
            [param, *(grad if isinstance(grad, GradientSlice) else ())], param, min=low, max=high
        )


def _checked(name: str, value: Any, may_be_zero: bool = False) -> Any:
    assert value > 0 or (may_be_zero and value == 0), f"{name} cannot be {value}"
    return value


class _Weighted(Regularizer):
    """A term of the loss: `reg_lambda` times a measure of the parameter."""

    _suffix: str

    def __init__(self, reg_lambda: float) -> None:
        self.reg_lambda = _checked("reg_lambda", reg_lambda, may_be_zero=True)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: Any, grad: Any = None) -> Any:
        name = net.NextScopedBlob(f"{param}_{self._suffix}_regularization")
        return net.Scale(self._measure(net, param), name, scale=float(self.reg_lambda))

    def _measure(self, net: Net, param: Any) -> Any:
        raise NotImplementedError


class L1Norm(_Weighted):
    """The sum of magnitudes."""

    _suffix = "l1"

    def _measure(self, net: Net, param: Any) -> Any:
        return net.LpNorm(param, p=1)


class L2Norm(_Weighted):
    """The sum of squares."""

    _suffix = "l2"

    def _measure(self, net: Net, param: Any) -> Any:
        return net.LpNorm(param, p=2)


class L1NormTrimmed(_Weighted):
    """The sum of magnitudes, without the `k` largest of each row."""

    _suffix = "l1_trimmed"

    def __init__(self, reg_lambda: float, k: int) -> None:
        super().__init__(reg_lambda)
        self.k = _checked("k", k)

    def _measure(self, net: Net, param: Any) -> Any:
        sizes = net.Abs(param)
        return net.Sub([net.SumElements(sizes), net.SumElements(net.TopK(sizes, 3, k=self.k)[0])])


def _column_norms(net: Net, param: Any) -> Any:
    """For an FC's weights, how much each input feature is used."""
    return net.Pow(net.ReduceFrontSum(net.Sqr(param)), exponent=0.5)


class LpNorm(_Weighted):
    """The p-norm of the columns' lengths."""

    _suffix = "dense_feature"

    def __init__(self, reg_lambda: float, p_value: float = 0.5) -> None:
        super().__init__(reg_lambda)
        self.p_value = _checked("p_value", p_value)

    def _measure(self, net: Net, param: Any) -> Any:
        total = net.ReduceFrontSum(net.Pow(_column_norms(net, param), exponent=float(self.p_value)))
        return net.Pow(total, exponent=1 / self.p_value)


class L0ApproxNorm(_Weighted):
    """How many columns are in use, beyond `budget`. One that is shorter than `alpha` counts in proportion."""

    _suffix = "dense_feature"

    def __init__(self, reg_lambda: float, alpha: float = 0.01, budget: float = 0) -> None:
        super().__init__(reg_lambda)
        self.alpha, self.budget = (
            _checked("alpha", alpha),
            float(_checked("budget", budget, may_be_zero=True)),
        )

    def _measure(self, net: Net, param: Any) -> Any:
        used = net.ReduceFrontSum(net.Clip(_column_norms(net, param), max=float(self.alpha)))
        count = net.Scale(used, scale=1 / self.alpha)
        return net.Relu(net.Sub([count, net.Const([self.budget])])) if self.budget else count


class GroupL1Norm(_Weighted):
    """The group lasso. `groups` gives the number of columns in each, and its root is the group's weight."""

    _suffix = "group_l1"

    def __init__(self, reg_lambda: float, groups: Sequence[int], stabilizing_val: float = 0) -> None:
        super().__init__(reg_lambda)
        self.groups, self.stabilizing_val = list(groups), stabilizing_val

    def _measure(self, net: Net, param: Any) -> Any:
        squares = net.LengthsSum([net.ReduceFrontSum(net.Sqr(param)), net.Const(self.groups, dtype="int32")])
        lengths = net.Sqrt(net.Add([squares, net.Const(float(self.stabilizing_val))], broadcast=1))
        return net.LpNorm(net.Mul([lengths, net.Const(list(map(math.sqrt, self.groups)))]), p=1)


class ElasticNet(Regularizer):
    """L1Norm and L2Norm together."""

    _suffix = "elastic_net"

    def __init__(self, l1: float, l2: float) -> None:
        self.l1, self.l2 = l1, l2

    def _lasso(self) -> Regularizer:
        return L1Norm(self.l1)

    def _run_on_loss(self, net: Net, param_init_net: Net, param: Any, grad: Any = None) -> Any:
        terms = [part._run_on_loss(net, param_init_net, param) for part in (self._lasso(), L2Norm(self.l2))]
        return net.Add(terms, net.NextScopedBlob(f"{param}_{self._suffix}_regularization"))


class ElasticNetL1NormTrimmed(ElasticNet):
    """L1NormTrimmed and L2Norm together."""

    _suffix = "elastic_net_l1_trimmed"

    def __init__(self, l1: float, l2: float, k: int) -> None:
        super().__init__(l1, l2)
        self.k = k

    def _lasso(self) -> Regularizer:
        return L1NormTrimmed(self.l1, self.k)


def _with_rows(regularizer: Regularizer, param: Any, grad: Any) -> list[Any]:
    if not isinstance(grad, GradientSlice):
        raise NotImplementedError(
            f"{type(regularizer).__name__} needs a sparse gradient, and {param} has none"
        )
    return [param, grad.indices]


class MaxNorm(Regularizer):
    """Shortens each updated row of a table to at most `norm`. A float16 table needs `dtype="fp16"`."""

    def __init__(self, norm: float = 1.0, dtype: str | None = None) -> None:
        self.norm, self.dtype = _checked("norm", norm), dtype

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: Any, grad: Any) -> None:
        normalize = net.Float16SparseNormalize if self.dtype == "fp16" else net.SparseNormalize
        normalize(_with_rows(self, param, grad), param, use_max_norm=True, norm=float(self.norm))


class ConstantNorm(Regularizer):
    """Gives each updated row of a table the length `norm`."""

    def __init__(self, norm: float = 1.0) -> None:
        self.norm = _checked("norm", norm)

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: Any, grad: Any) -> None:
        net.SparseNormalize(_with_rows(self, param, grad), param, use_max_norm=False, norm=float(self.norm))


class SparseLpNorm(Regularizer):
    """Shrinks each updated row of a table: by `reg_lambda` if p is 1, and by that share if it is 2."""

    def __init__(self, p: float, reg_lambda: float) -> None:
        assert p in (1, 2), f"p should be 1 or 2, got {p}"
        self.p, self.reg_lambda = float(p), float(_checked("reg_lambda", reg_lambda))

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: Any, grad: Any) -> None:
        net.SparseLpRegularizer(_with_rows(self, param, grad), param, p=self.p, reg_lambda=self.reg_lambda)


class SparseL1Norm(SparseLpNorm):
    def __init__(self, reg_lambda: float) -> None:
        super().__init__(1, reg_lambda)


class SparseL2Norm(SparseLpNorm):
    def __init__(self, reg_lambda: float) -> None:
        super().__init__(2, reg_lambda)


class LogBarrier(Regularizer):
    """Keeps a parameter positive, with a term of -sum(log) whose weight follows a LearningRate policy."""

    def __init__(
        self,
        reg_lambda: float,
        discount_policy: str = "inv",
        discount_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.reg_lambda, self.discount_policy = _checked("reg_lambda", reg_lambda), discount_policy
        self.discount_options = discount_options or {"gamma": 1.0, "power": 1.0}

    def _run_on_loss(self, net: Net, param_init_net: Net, param: Any, grad: Any = None) -> Any:
        count = utils.BuildUniqueMutexIter(param_init_net, net)
        schedule = {
            "base_lr": -float(self.reg_lambda),
            "policy": self.discount_policy,
            **self.discount_options,
        }
        weight = net.LearningRate(count, net.NextScopedBlob(f"{param}_log_barrier_discount"), **schedule)
        total = net.SumElements(net.Log(net.Clip(param, min=self.kEpsilon)))
        return net.Mul([total, weight], net.NextScopedBlob(f"{param}_log_barrier"), broadcast=1)

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: Any, grad: Any) -> None:
        self._ensure_clipped(net, param, grad, min=0, open_range=True)


class BoundedGradientProjection(Regularizer):
    """Clips a parameter after each update. It stays `epsilon` inside a bound that is open."""

    def __init__(
        self, lb: float | None = None, ub: float | None = None, left_open: bool = False,
        right_open: bool = False, epsilon: float | None = None,
    ) -> None:  # fmt: skip
        self.lb, self.ub, self.left_open, self.right_open = lb, ub, left_open, right_open
        self.kEpsilon = _checked("epsilon", self.kEpsilon if epsilon is None else float(epsilon))
        margin = self.kEpsilon * (left_open + right_open)
        assert lb is None or ub is None or lb + margin <= ub, f"no value lies between {lb} and {ub}"

    def _run_after_optimizer(self, net: Net, param_init_net: Net, param: Any, grad: Any) -> None:
        self._ensure_clipped(net, param, grad, self.lb, self.ub, False, self.left_open, self.right_open)

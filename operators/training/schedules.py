"""Counting iterations, and the learning rate that follows from the count."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from recaffe.operators.base import NoGradient, Operator
from recaffe.operators.checks import require_one_value
from recaffe.operators.registry import operator
from recaffe.operators.spec import FLOAT32, Array, Spec, require
from recaffe.proto.errors import suggestion


def iteration(count: Array) -> int:
    """The value of an iteration counter."""
    value = int(count.item())
    require(value >= 0, f"the iteration count should not be negative, got {value}")
    return value


@operator("count:int -> next")
class Iter(Operator):
    """Add one to an iteration counter."""

    def infer(self, count: Spec) -> Spec:
        require_one_value(count=count)
        return count.like()

    def reference(self, count: Array) -> Array:
        require(iteration(count) < np.iinfo(count.dtype).max, "the iteration count would overflow")
        return np.asarray(count + 1)


# What a mutex blob holds. It is saved as a blob of this type, which Caffe2 needs to resume a checkpoint.
MUTEX = "std::unique_ptr<std::mutex>"


@operator("-> mutex")
class CreateMutex(Operator):
    """A placeholder for the operators that take a mutex."""

    def infer(self) -> Spec:
        return Spec((), np.dtype(object))

    def reference(self) -> Array:
        return np.array(MUTEX.encode(), object)


@operator("count:int -> lr")
class LearningRate(NoGradient):
    """base_lr times a factor that `policy` works out from the iteration count.

    The policy "composite" runs others in turn, for `sub_policy_num_iters` iterations each. They take their
    arguments, and an `lr_scale`, with the prefixes `sub_policy_0_`, `sub_policy_1_` and so on.
    """

    base_lr: float | None = None
    policy: str = ""
    stepsize: int = 0
    gamma: float = 0.0
    power: float = 0.0
    max_iter: int = -1
    active_first: bool = True
    active_period: int = -1
    inactive_period: int = -1
    num_iter: int = 0
    num_iter_1: int = 0
    num_iter_2: int = 0
    multiplier: float = 0.5
    multiplier_1: float | None = None  # 1 for "gate", and 0 for "slope"
    multiplier_2: float | None = None
    start_multiplier: float = 0.0
    end_multiplier: float = 0.0
    m1: float = 0.5
    m2: float = 0.5
    m3: float = 0.5
    n1: int = 0
    n2: int = 0
    min_lr: float = 0.1
    max_lr: float | None = None  # 0.005 for "cyclical", and 0.5 for "cosine"
    decay: float = 1.0
    period: int = 50
    t_mult: float = 1.0
    lr_shrink: float = 0.99
    start_warmup_multiplier: float = 0.1
    constant_warmup_num_iter: int = 10_000_000
    linear_warmup_num_iter: int = 10_000_000
    cyclical_max_lr: float = 0.05
    cyclical_step_size: int = 1_000_000
    cyclical_decay: float = 1.0
    cosine_min_lr: float = 0.1
    cosine_max_lr: float = 0.5
    cosine_period: int = 50
    cosine_t_mult: float = 1.0
    cosine_lr_shrink: float = 0.99
    lr_scale: float = 1.0
    sub_policy_num_iters: tuple[int, ...] = ()
    sub_policies: tuple["LearningRate", ...] = ()

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 1) -> Self:
        own, parts = dict(arguments), []
        for index in range(np.size(own.get("sub_policy_num_iters", ()))):
            prefix = f"sub_policy_{index}_"
            part = {name.removeprefix(prefix): own.pop(name) for name in arguments if name.startswith(prefix)}
            require("policy" in part, f"needs the argument {prefix}policy")
            parts.append(super().from_arguments(part | {"base_lr": own.get("base_lr", 0.0)}))
        return super().from_arguments(own | {"sub_policies": parts})

    def arguments(self) -> dict[str, Any]:
        own = {name: value for name, value in super().arguments().items() if name != "sub_policies"}
        for index, part in enumerate(self.sub_policies):
            own |= {f"sub_policy_{index}_{k}": v for k, v in part.arguments().items() if k != "base_lr"}
        return own

    def __post_init__(self) -> None:
        require(self.base_lr is not None, "needs the argument base_lr")
        require(
            self.policy in _POLICIES, f"has no policy {self.policy!r}{suggestion(self.policy, _POLICIES)}"
        )
        for name in _POLICIES[self.policy].positive.split():
            value = getattr(self, name)
            require(value > 0, f"the policy {self.policy!r} needs a positive {name}, got {value}")
        if self.policy == "composite":
            lengths = self.sub_policy_num_iters
            require(min(lengths, default=0) > 0, f"sub_policy_num_iters should be positive, got {lengths}")

    def infer(self, count: Spec) -> Spec:
        require_one_value(count=count)
        return Spec((), FLOAT32)

    def reference(self, count: Array) -> Array:
        return np.asarray((self.base_lr or 0.0) * self.factor(iteration(count)))

    def factor(self, n: int) -> float:
        return _POLICIES[self.policy].factor(self, n)


def _power(base: float, exponent: float) -> float:
    """Infinity or NaN where Python's `**` would raise or give a complex number."""
    return float(np.float64(base) ** exponent)


def _or(value: float | None, default: float) -> float:
    return default if value is None else value


def _alter(op: LearningRate, n: int) -> float:
    periods = op.active_period, op.inactive_period
    require(min(periods) >= 0 < sum(periods), "the policy 'alter' needs active_period and inactive_period")
    phase = n % sum(periods)
    return float(phase < op.active_period if op.active_first else phase >= op.inactive_period)


def _inverse(op: LearningRate, n: int) -> float:
    return _power(1 + op.gamma * n, -op.power)


def _ramp(start: float, length: int, n: int) -> float:
    return start + (1 - start) * n / length if n < length else 1.0


def _hill(op: LearningRate, n: int) -> float:
    if n < op.num_iter:
        return _ramp(op.start_multiplier, op.num_iter, n)
    return max(op.end_multiplier, _inverse(op, n - op.num_iter))


def _slope(op: LearningRate, n: int) -> float:
    require(op.num_iter_2 > op.num_iter_1, "the policy 'slope' needs num_iter_2 to be above num_iter_1")
    first, last = _or(op.multiplier_1, 0), _or(op.multiplier_2, 0)
    progress = (n - op.num_iter_1) / (op.num_iter_2 - op.num_iter_1)
    return first if progress < 0 else max(last, first + (last - first) * progress)


def _composite(op: LearningRate, n: int) -> float:
    finished = sum(end < n for end in itertools.accumulate(op.sub_policy_num_iters[:-1]))
    part = op.sub_policies[finished]
    return part.lr_scale * part.factor(n)


def _triangles(op: LearningRate, peak: float, half: int, decay: float, n: int) -> float:
    """From base_lr to `peak` and back, over and over."""
    cycle, phase = divmod(n, 2 * half)
    height = abs(float(np.divide(peak, op.base_lr or 0.0))) - 1
    return 1 + height * (1 - abs(phase / half - 1)) * _power(decay, cycle)


def _cosine(low: float, high: float, period: int, stretch: float, shrink: float, n: int) -> float:
    """From `high` down to `low`, over and over. Each fall is longer by `stretch`, and lower by `shrink`."""
    if stretch == 1:
        cycle, progress = divmod(n / period, 1)
    else:
        cycle = np.floor(np.log(1 + n / period * (stretch - 1)) / np.log(stretch))
        length = np.float64(stretch) ** cycle
        progress = (n / period - (length - 1) / (stretch - 1)) / length
    return _power(shrink, cycle) * (low + (high - low) * (1 + float(np.cos(math.pi * progress))) / 2)


Factor = Callable[[LearningRate, int], float]


def _after_warmup(then: Factor) -> Factor:
    """A constant stretch, a ramp up to 1, and `then` with its count starting there."""

    def factor(op: LearningRate, n: int) -> float:
        n -= op.constant_warmup_num_iter
        if n < op.linear_warmup_num_iter:
            return _ramp(op.start_warmup_multiplier, max(op.linear_warmup_num_iter, 1), max(n, 0))
        return then(op, n - op.linear_warmup_num_iter)

    return factor


class _Policy(NamedTuple):
    factor: Factor
    positive: str = ""  # the arguments that have to be above 0


_POLICIES = {
    "fixed": _Policy(lambda op, n: 1.0),
    "step": _Policy(lambda op, n: _power(op.gamma, n // op.stepsize), "stepsize"),
    "exp": _Policy(lambda op, n: _power(op.gamma, n)),
    "inv": _Policy(_inverse),
    "poly": _Policy(lambda op, n: _power(1 - n / op.max_iter, op.power), "max_iter"),
    "alter": _Policy(_alter),
    "gate": _Policy(lambda op, n: _or(op.multiplier_1 if n < op.num_iter else op.multiplier_2, 1)),
    "linearWarmup": _Policy(lambda op, n: _ramp(op.start_multiplier, op.num_iter, n)),
    "constantWarmup": _Policy(lambda op, n: op.multiplier if n < op.num_iter else 1.0),
    "pieceWarmup": _Policy(lambda op, n: op.m1 if n < op.n1 else op.m2 if n < op.n2 else op.m3),
    "hill": _Policy(_hill),
    "slope": _Policy(_slope),
    "composite": _Policy(_composite),
    "cyclical": _Policy(
        lambda op, n: _triangles(op, _or(op.max_lr, 0.005), op.stepsize, op.decay, n), "stepsize"
    ),
    "cosine": _Policy(
        lambda op, n: _cosine(op.min_lr, _or(op.max_lr, 0.5), op.period, op.t_mult, op.lr_shrink, n),
        "period t_mult",
    ),
    "constantThenLinearWarmup": _Policy(_after_warmup(lambda op, n: 1.0)),
    "compositeCyclical": _Policy(
        _after_warmup(
            lambda op, n: _triangles(op, op.cyclical_max_lr, op.cyclical_step_size, op.cyclical_decay, n)
        ),
        "cyclical_step_size",
    ),
    "compositeCosine": _Policy(
        _after_warmup(
            lambda op, n: _cosine(
                op.cosine_min_lr, op.cosine_max_lr, op.cosine_period, op.cosine_t_mult, op.cosine_lr_shrink, n
            )
        ),
        "cosine_period cosine_t_mult",
    ),
}

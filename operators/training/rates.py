"""Working out a learning rate from the gradients themselves."""

import numpy as np

from recaffe.operators.base import NoGradient, Operator
from recaffe.operators.checks import require_one_value, require_positive, require_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require, require_shape, wide
from recaffe.operators.training.schedules import iteration
from recaffe.operators.training.updates import MomentumSGD

_LEAST_NORM = 1e-6


def _norm(x: Array) -> Array:
    return np.asarray(np.linalg.norm(wide(x).ravel()))


@operator("x grad decay:float trust:float most:float -> lr")
class Lars(Operator):
    """A layer's own factor on the learning rate: trust / (|grad| / |x| + decay + offset), or 1 if x is 0.

    It is kept between `lr_min` and `most`.
    """

    offset: float = 0.5
    lr_min: float = 0.02

    def infer(self, x: Spec, grad: Spec, decay: Spec, trust: Spec, most: Spec) -> Spec:
        require(self.offset >= 0 and self.lr_min >= 0, "offset and lr_min cannot be negative")
        require_size(x.size, grad=grad)
        require_one_value(decay=decay, trust=trust, most=most)
        return x.like([1])

    def reference(self, x: Array, grad: Array, decay: Array, trust: Array, most: Array) -> Array:
        rate = trust.item() / (_norm(grad) / _norm(x) + decay.item() + self.offset) if x.any() else 1
        return np.asarray(np.maximum(np.minimum(rate, most), self.lr_min))


@operator("lr grad last -> new_lr")
class LearningRateAdaption(NoGradient):
    """lr * (1 - lr_alpha * cosine(grad, last)), or unnormalized lr - lr_alpha * dot(grad, last)."""

    lr_alpha: float = 0.01
    normalized_lr_adaption: bool = True

    def infer(self, lr: Spec, grad: Spec, last: Spec) -> Spec:
        require_one_value(lr=lr)
        require_size(grad.size, last=last)
        return lr.like()

    def reference(self, lr: Array, grad: Array, last: Array) -> Array:
        agreement = np.vdot(wide(grad), wide(last))
        if self.normalized_lr_adaption:
            agreement *= lr.item() / np.maximum([_norm(grad), _norm(last)], _LEAST_NORM).prod()
        return np.asarray(lr - self.lr_alpha * agreement)


@operator(
    "param moment lr mu curvatures mean squares averages grad count:int"
    " -> new_param new_moment new_lr new_mu new_curvatures new_mean new_squares new_averages"
)
class YellowFin(Operator):
    """A step of momentum SGD, which then tunes its own `lr` and momentum `mu` (Zhang and Mitliagkas, 2017).

    `curvatures` holds the logs of the last squared norms of the gradient. The five `averages` are of its
    norm, its squared norm, the least and the greatest curvature, and the distance to the optimum.
    """

    beta: float = 0.999
    curv_win_width: int = 20
    epsilon: float = 1e-6
    nesterov: bool = False
    zero_debias: bool = True

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        param, moment, lr, mu, curvatures, mean, squares, averages, grad, count = inputs
        for name, spec in {"moment": moment, "mean": mean, "squares": squares, "grad": grad}.items():
            require_shape(name, spec, param.shape)
        require_positive("curv_win_width", self.curv_win_width)
        require_one_value(lr=lr, mu=mu, count=count)
        require_shape("curvatures", curvatures, (self.curv_win_width,))
        require_shape("averages", averages, (5,))
        return tuple(spec.like() for spec in inputs[:8])

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        param, moment, lr, mu, curvatures, mean, squares, averages, grad = map(wide, inputs[:-1])
        t = iteration(inputs[-1])
        require(t >= 1, f"count should be at least 1, got {t}; count the step before taking it")
        step, moment = MomentumSGD(momentum=mu.item(), nesterov=self.nesterov).descend(grad, moment, lr)
        energy, curvatures = np.maximum(np.vdot(grad, grad), self.epsilon), curvatures.copy()
        curvatures[(t - 1) % self.curv_win_width] = np.log(energy)
        latest = [np.sqrt(energy), energy, curvatures[:t].min(), curvatures[:t].max()]
        four = self._average(averages[:4], np.array(latest))
        averages = np.append(four, self._average(averages[4], four[0] / four[1]))
        mean, squares = self._average(mean, grad), self._average(squares, grad * grad)
        if t > 1:
            warmth = 1 - np.power(self.beta, t) if self.zero_debias else 1
            best_lr, best_mu = self._tuned(averages / warmth, mean / warmth)
            lr, mu = self._average(lr, best_lr), self._average(mu, best_mu)
        return param - step, moment, lr, mu, curvatures, mean, squares, averages

    def _average(self, old: Array, latest: Array) -> Array:
        return self.beta * old + (1 - self.beta) * latest

    def _tuned(self, averages: Array, mean: Array) -> tuple[Array, Array]:
        """The rate and momentum that are best for a noisy quadratic. That takes the root of a cubic."""
        least, most = np.maximum(np.exp(averages[2:4]), self.epsilon)
        variance = np.maximum(averages[1] - np.vdot(mean, mean), self.epsilon)
        p = (averages[4] * least) ** 2 / (2 * variance)
        w = np.cbrt(-(np.sqrt(p * p + 4 / 27 * p**3) + p) / 2)
        spread = np.sqrt(most / least)
        mu = np.maximum((w - p / (3 * w) + 1) ** 2, ((spread - 1) / (spread + 1)) ** 2)
        return (1 - np.sqrt(mu)) ** 2 / least, mu

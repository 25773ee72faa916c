"""Losses for learning to rank, which compare every two scores of a session."""

from collections.abc import Iterator, Sequence

import numpy as np

from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import require_per_row, require_size, row_count, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require_shape, wide
from recaffe.operators.tensor.lengths import checked_total, ids_of, starts_of

_PAIRS_AT_ONCE = 1 << 18
_LEAST_IDEAL_GAIN = 1e-5


def _sessions(lengths: Array | None, size: int) -> list[slice]:
    if lengths is None:
        return [slice(0, size)]
    checked_total(lengths, size)
    return [slice(start, start + length) for start, length in zip(starts_of(lengths), lengths)]


def _blocks(size: int) -> Iterator[tuple[slice, None]]:
    """Some rows of a session's square of pairs at a time, so that memory does not grow with the square."""
    step = max(_PAIRS_AT_ONCE // max(size, 1), 1)
    return ((slice(start, start + step), None) for start in range(0, size, step))


def _logistic(margin: Array) -> tuple[Array, Array]:
    """log(1 + exp(-margin)), and its slope."""
    return np.logaddexp(0, -margin), -np.exp(-np.logaddexp(0, margin))


def _pair_flops(scores: Spec, losses: Spec) -> int:
    return scores.size * scores.size // (losses.size or 1)


@operator("x labels:float lengths:int? -> y", gradient="x labels:float dy lengths:int? -> dx")
class PairWiseLoss(Operator):
    """For each session, the mean logistic loss over its pairs whose labels differ.

    Without `lengths`, the whole batch is one session.
    """

    def infer(self, x: Spec, labels: Spec, lengths: Spec | None = None) -> Spec:
        require_per_row(row_count("x", x), x=x, labels=labels)
        return x.like([vector_size("lengths", lengths) if lengths else 1])

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return _pair_flops(inputs[0], outputs[0])

    def reference(self, x: Array, labels: Array, lengths: Array | None = None) -> Array:
        return np.array(
            [_mean_over_pairs(x.flat[each], labels.flat[each])[0] for each in _sessions(lengths, x.size)]
        )

    def backward(self, x: Array, labels: Array, dy: Array, lengths: Array | None = None) -> Array:
        sessions = zip(_sessions(lengths, x.size), dy)
        return np.concatenate(
            [_mean_over_pairs(x.flat[each], labels.flat[each])[1] * grad for each, grad in sessions]
        )


def _mean_over_pairs(x: Array, labels: Array) -> tuple[float, Array]:
    """One session's loss and gradient. Each pair is met twice, once from each side."""
    x, labels = wide(x), wide(labels)
    total, pairs, dx = 0.0, 0, np.zeros(x.size)
    for rows in _blocks(x.size):
        gap = labels[rows] - labels
        sign = np.where(np.abs(gap) < np.finfo(np.float32).eps, 0, np.sign(gap))
        loss, slope = _logistic(sign * (x[rows] - x))
        total, pairs = total + (loss * np.abs(sign)).sum(), pairs + int(np.count_nonzero(sign))
        dx[rows[0]] = 2 * (sign * slope).sum(1)
    return total / max(pairs, 1), dx / max(pairs, 1)


@operator("x relevance:float lengths:int -> y slopes")
class LambdaRankNdcg(Operator):
    """LambdaRank (Burges, 2010): each pair's logistic loss, times what swapping it would do to the DCG.

    `slopes` is the gradient of each session's loss, counting each pair once. `use_ndcg_as_loss` reports the
    DCG that is missed instead, and only then can `use_exp_gain` be off, for gains that are not 2**relevance.
    """

    chooses = True

    use_ndcg_as_loss: bool = False
    use_idcg_normalization: bool = True
    use_exp_gain: bool = True

    def infer(self, x: Spec, relevance: Spec, lengths: Spec) -> tuple[Spec, Spec]:
        require_size(x.size, relevance=relevance)
        return x.like([vector_size("lengths", lengths)]), x.like([x.size])

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return _pair_flops(inputs[0], outputs[0])

    def reference(self, x: Array, relevance: Array, lengths: Array) -> tuple[Array, Array]:
        x, relevance = wide(x).ravel(), wide(relevance).ravel()
        losses, slopes = zip(
            *(self._session(x[each], relevance[each]) for each in _sessions(lengths, x.size))
        )
        return np.array(losses), np.concatenate(slopes)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [g(LambdaRankNdcgGradient(**self.arguments()), g.inputs[0], g.inputs[2], g.outputs[1], g.dy)]

    def _session(self, x: Array, relevance: Array) -> tuple[float, Array]:
        gain = 2**relevance if self.use_exp_gain or not self.use_ndcg_as_loss else relevance
        by_rank = 1 / np.log2(np.arange(x.size) + 2)
        discount = by_rank[np.argsort(np.argsort(-x, kind="stable"))]
        ideal, total, dx = np.sort(gain)[::-1] @ by_rank, 0.0, np.zeros(x.size)
        for rows in _blocks(x.size):
            weight = np.abs((discount[rows] - discount) * (gain[rows] - gain))
            sign = np.sign(relevance[rows] - relevance)
            loss, slope = _logistic(sign * (x[rows] - x))
            total, dx[rows[0]] = total + (weight * loss).sum(), (weight * sign * slope).sum(1)
        scale = max(ideal, _LEAST_IDEAL_GAIN) if self.use_idcg_normalization else 1
        return (ideal - gain @ discount if self.use_ndcg_as_loss else total) / scale, dx / scale


@operator("x lengths:int slopes dy -> dx")
class LambdaRankNdcgGradient(Operator):
    """LambdaRankNdcg's slopes, each times the gradient of its session's loss."""

    use_ndcg_as_loss: bool = False
    use_idcg_normalization: bool = True
    use_exp_gain: bool = True

    def infer(self, x: Spec, lengths: Spec, slopes: Spec, dy: Spec) -> Spec:
        require_size(x.size, slopes=slopes)
        require_shape("dy", dy, (vector_size("lengths", lengths),))
        return x.like()

    def reference(self, x: Array, lengths: Array, slopes: Array, dy: Array) -> Array:
        checked_total(lengths, x.size)
        return np.asarray(slopes.ravel() * dy[ids_of(lengths)])

"""Totals and metrics that build up over a net's runs."""

from collections.abc import Mapping

import numpy as np

from recaffe.operators import Spec, operator, require
from recaffe.operators.checks import matrix_shape, require_memory, require_positive
from recaffe.operators.spec import INT64, require_shape
from recaffe.runtime.graph.host import HostCall, HostOperator, SharedOperator
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor


def _checked(op: HostOperator, call: HostCall) -> tuple[Spec, ...]:
    specs = op.output_specs([tensor.spec for tensor in call.inputs])
    require_memory(specs)
    return specs


@operator("x:float -> total")
class Accumulate(HostOperator):
    """x + gamma * what the output blob held before, if that has x's shape."""

    gamma: float = 1.0

    @property
    def sees_workspace(self) -> bool:
        return True

    def infer(self, x: Spec) -> Spec:
        return x.like()

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        (spec,), blob = _checked(self, call), call.store.find(call.origin.outputs[0])
        old = blob.read() if blob else UNWRITTEN
        with np.errstate(all="ignore"):
            return call.results(call.inputs[0].array + (self.gamma * old.array if old.spec == spec else 0))


@operator("x:float -> counts totals")
class AccumulateHistogram(SharedOperator):
    """Counts in equal buckets, and beyond each end, for this run and for all so far."""

    lower_bound: float = 0.0
    upper_bound: float = 1.0
    num_buckets: int = 1

    def infer(self, x: Spec) -> tuple[Spec, Spec]:
        require_positive("num_buckets", self.num_buckets)
        return (Spec((self.num_buckets + 2,), INT64),) * 2

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        (spec, _), x = _checked(self, call), call.inputs[0].array.ravel()
        with np.errstate(all="ignore"):
            low, high = np.float32(self.lower_bound), np.float32(self.upper_bound)
            inside = np.fmin(np.floor((x - low) / ((high - low) / self.num_buckets)) + 1, self.num_buckets)
            buckets = np.select([x < low, x < high], [0, inside], self.num_buckets + 1).astype(INT64)
        counts = np.bincount(buckets, minlength=spec.size)
        call.state["totals"] = counts + call.state.get("totals", 0)
        return call.results(counts, call.state["totals"])


@operator("scores:float labels:int -> precisions")
class APMeter(SharedOperator):
    """Each class's average precision over the last `buffer_size` rows. A label is 0 for a negative."""

    buffer_size: int = 1000

    def infer(self, scores: Spec, labels: Spec) -> Spec:
        require_positive("buffer_size", self.buffer_size)
        require_shape("labels", labels, matrix_shape("scores", scores))
        return Spec(scores.shape[1:])

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        (spec,), latest = _checked(self, call), call.arrays
        earlier = call.state.get("rows", [x[:0] for x in latest])
        classes = earlier[0].shape[1]
        require(spec.size == classes, f"there are {spec.size} classes, but earlier runs had {classes}")
        scores, labels = call.state["rows"] = [
            np.vstack(x)[-self.buffer_size :] for x in zip(earlier, latest)
        ]
        hits = np.take_along_axis(labels != 0, np.argsort(-scores, 0, kind="stable"), 0)
        precisions = hits.cumsum(0) / np.arange(1, len(hits) + 1)[:, None]
        return call.results(((precisions * hits).sum(0) / np.maximum(hits.sum(0), 1)).astype(spec.dtype))

"""Watching the histograms of blobs."""

from collections.abc import Iterable
from typing import Any

from caffe2.python.core import BlobReference, Net
from caffe2.python.modeling.net_modifier import Monitor
from recaffe.proto import TensorProto

__all__ = ["ComputeHistogramForBlobs"]


class ComputeHistogramForBlobs(Monitor):
    """The share of values in each bucket, with one more beyond each bound. `accumulate` counts all runs."""

    def __init__(
        self, blobs: Iterable[Any], logging_frequency: int, num_buckets: int = 30, lower_bound: float = 0.0,
        upper_bound: float = 1.0, accumulate: bool = False,
    ) -> None:  # fmt: skip
        assert num_buckets > 0, f"num_buckets cannot be {num_buckets}"
        suffix = f"_{'acc' if accumulate else 'curr'}_normalized_hist"
        super().__init__(blobs, logging_frequency, suffix, ("float32", (num_buckets + 2,)))
        self._accumulate = accumulate
        self._buckets = dict(
            num_buckets=num_buckets, lower_bound=float(lower_bound), upper_bound=float(upper_bound)
        )

    def _measure(self, net: Net, blob: BlobReference, result: BlobReference) -> None:
        counts = [net.NextScopedBlob(f"{blob}_{which}_hist") for which in ("curr", "acc")]
        net.AccumulateHistogram(net.Cast(blob, to=TensorProto.FLOAT), counts, **self._buckets)
        net.NormalizeL1(net.Cast(counts[bool(self._accumulate)], to=TensorProto.FLOAT), result)

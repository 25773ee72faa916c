"""Watching the statistics of blobs."""

from collections.abc import Iterable
from typing import Any

from caffe2.python.core import BlobReference, Net
from caffe2.python.modeling.net_modifier import Monitor
from recaffe.proto import TensorProto

__all__ = ["ComputeStatisticsForBlobs"]


class ComputeStatisticsForBlobs(Monitor):
    """Each blob's minimum, maximum, mean and standard deviation."""

    def __init__(self, blobs: Iterable[Any], logging_frequency: int) -> None:
        super().__init__(blobs, logging_frequency, "_summary", (float, (1,)))

    def _measure(self, net: Net, blob: BlobReference, result: BlobReference) -> None:
        net.Summarize(net.Cast(blob, to=TensorProto.FLOAT), result, to_file=0)

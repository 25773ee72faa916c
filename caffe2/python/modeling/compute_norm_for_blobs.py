"""Watching the norms of blobs."""

from collections.abc import Iterable
from typing import Any

from caffe2.python.core import BlobReference, Net
from caffe2.python.modeling.net_modifier import Monitor
from recaffe.proto import TensorProto

__all__ = ["ComputeNormForBlobs"]


class ComputeNormForBlobs(Monitor):
    """The sum, or the mean, of |x| ** p: over each blob, or over one row of it. No root is taken."""

    def __init__(
        self, blobs: Iterable[Any], logging_frequency: int, p: int = 2, compute_averaged_norm: bool = False,
        row_index: int | None = None,
    ) -> None:  # fmt: skip
        assert (row_index or 0) >= 0, f"row_index cannot be {row_index}"
        super().__init__(
            blobs, logging_frequency, "_averaged" * compute_averaged_norm + f"_l{p}_norm", (float, (1,))
        )
        self._arguments, self.row_index = {"p": p, "average": compute_averaged_norm}, row_index

    def _name(self, blob: BlobReference) -> str:
        return super()._name(blob if self.row_index is None else blob + f"_row_{self.row_index}")

    def _measure(self, net: Net, blob: BlobReference, result: BlobReference) -> None:
        if self.row_index is not None:
            blob = net.Slice(blob, starts=[self.row_index, 0], ends=[self.row_index + 1, -1])
        net.LpNorm(net.Cast(blob, to=TensorProto.FLOAT), result, **self._arguments)
        net.StopGradient(result, net.NextScopedBlob(f"{result}_stop_gradient"))

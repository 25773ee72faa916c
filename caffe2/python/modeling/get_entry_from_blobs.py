"""Watching single entries of matrices."""

from collections.abc import Iterable
from typing import Any

from caffe2.python.core import BlobReference, Net
from caffe2.python.modeling.net_modifier import Monitor

__all__ = ["GetEntryFromBlobs"]


class GetEntryFromBlobs(Monitor):
    """The entry in row `i1` and column `i2`, or the whole row if `i2` is -1."""

    def __init__(self, blobs: Iterable[Any], logging_frequency: int, i1: int = 0, i2: int = 0) -> None:
        if i1 < 0 or i2 < -1:
            raise ValueError(f"there is no entry ({i1}, {i2})")
        super().__init__(blobs, logging_frequency, f"_{i1}_{'all' if i2 == -1 else i2}", float)
        self._bounds = {"starts": [i1, max(i2, 0)], "ends": [i1 + 1, i2 + 1 or -1]}

    def _measure(self, net: Net, blob: BlobReference, result: BlobReference) -> None:
        net.Slice(blob, result, **self._bounds)

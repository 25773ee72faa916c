"""Sharing memory between blobs. Every plan does that by itself, so these give the net back unchanged."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from caffe2.python import workspace
from caffe2.python._handles import as_message
from caffe2.python._nets import Net
from recaffe.proto import NetDef

__all__ = [
    "Optimization",
    "blob_nbytes",
    "collect_blob_sizes",
    "optimize_inference_fast",
    "optimize_inference_for_dag",
    "optimize_interference",
    "release_blobs_when_used",
    "share_grad_blobs",
]


class Optimization(NamedTuple):
    """What `optimize_interference` gives. No blob is reassigned."""

    net: NetDef
    assignments: list[Any]
    blob_assignments: dict[str, str]


def _unchanged(net: Net | NetDef) -> NetDef:
    return NetDef.FromString(as_message(net).SerializeToString())


def share_grad_blobs(
    net: Net,
    losses: Iterable[Any],
    param_grads: Iterable[Any],
    namescope: str,
    dont_share_blobs: Iterable[Any] | None = None,
    share_activations: bool = False,
    blob_shapes: Mapping[str, Sequence[int]] | None = None,
) -> NetDef:
    return _unchanged(net)


def optimize_inference_for_dag(net: Net, input_blobs: Iterable[Any], namescope: str = "") -> NetDef:
    return _unchanged(net)


def optimize_inference_fast(net: NetDef, static_blobs: Iterable[Any]) -> NetDef:
    return _unchanged(net)


def optimize_interference(net: NetDef, static_blobs: Iterable[Any], *_: Any, **__: Any) -> Optimization:
    return Optimization(_unchanged(net), [], {})


def release_blobs_when_used(
    netproto: NetDef, dont_free_blobs: Iterable[Any], selector_fun: Any = None
) -> NetDef:
    return _unchanged(netproto)


def blob_nbytes(blob: Any) -> int:
    """The size of a blob in the current workspace."""
    return np.asarray(workspace.FetchBlob(blob)).nbytes


def collect_blob_sizes(net: NetDef) -> dict[str, int]:
    """The bytes in each blob of a net that has run."""
    return {name: blob_nbytes(name) for op in net.op for name in (*op.input, *op.output)}

"""Exporting a model as an init net, which holds the weights, and a predict net."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from caffe2.python._handles import Int8Tensor, as_message
from caffe2.python.predictor._parameters import with_running_statistics
from recaffe.proto import NetDef, OperatorDef, WorkspaceError
from recaffe.proto.tensors import plain_array
from recaffe.runtime.graph.parsing import Parser
from recaffe.runtime.graph.writing import exact_fills, operator_def

__all__ = ["Export", "add_tensor"]


def add_tensor(net: NetDef, name: Any, blob: Any) -> None:
    """Add operators that fill a blob with the exact values of an array, a string or an Int8Tensor."""
    if isinstance(blob, Int8Tensor):
        net.op.append(_quantized_fill(str(name), blob))
    else:
        array = np.asarray(blob, object if isinstance(blob, str | bytes) else None)
        net.op.extend(exact_fills(str(name), plain_array(array)))


def _quantized_fill(name: str, blob: Int8Tensor) -> OperatorDef:
    is_bytes = blob.data.dtype == np.uint8
    return operator_def(
        "Int8GivenTensorFill" if is_bytes else "Int8GivenIntTensorFill",
        [],
        [name],
        shape=blob.data.shape,
        values=blob.data.tobytes() if is_bytes else blob.data,
        Y_scale=blob.scale,
        Y_zero_point=blob.zero_point,
    )


def Export(workspace: Any, net: Any, params: Iterable[Any]) -> tuple[NetDef, NetDef]:
    """The init net and predict net for `net`, with the values that `params` have in `workspace`.

    Batch norm's running statistics are included whether they are listed or not. Any other blob that the net
    reads is an input, and the outputs are the blobs that nothing reads, then any others that were declared.
    """
    init_net, predict_net = NetDef(), NetDef()
    predict_net.CopyFrom(as_message(net))
    graph = Parser(editing=True).parse(predict_net)
    weights = with_running_statistics(graph, params)
    inputs = [value.name for value in graph.inputs if value.name not in weights]
    for name in weights:
        add_tensor(init_net, name, _fetch(workspace, name))
    for name in inputs:  # Caffe2 cannot create a net whose inputs do not exist
        add_tensor(init_net, name, np.zeros((1, 1), np.float32))
    unread = [name for name, value in graph.written.items() if not value.uses and name not in weights]
    predict_net.external_input[:] = dict.fromkeys([*inputs, *weights])
    predict_net.external_output[:] = dict.fromkeys([*unread, *predict_net.external_output])
    return init_net, predict_net


def _fetch(workspace: Any, name: str) -> Any:
    try:
        blob = workspace.FetchBlob(name)
    except TypeError:
        return workspace.FetchInt8Blob(name)
    # As in Caffe2, fetching a reader or an unwritten blob gives a description of it.
    if isinstance(blob, bytes) and blob.startswith(f"{name}, a ".encode()):
        raise WorkspaceError(f"cannot export blob {name!r}, which holds no tensor; run the init net first")
    return blob

"""Caffe2's rewrites of a net, in place. Compiling does the like, so they matter only for saved nets."""

from collections.abc import Callable, Iterator
from typing import Any

from caffe2.python import core, workspace
from recaffe.operators.nn.convolution import Conv
from recaffe.proto import NetDef, OperatorDef, make_argument
from recaffe.runtime.graph.ir import Node
from recaffe.runtime.graph.parsing import Parser, read_first
from recaffe.runtime.graph.writing import exact_fills
from recaffe.runtime.optimization import optimize, optimize_model

__all__ = ["Transformer", "fuseConvBN", "fuseNNPACKConvRelu", "optimizeForMKLDNN"]


def _convolutions(net: NetDef) -> Iterator[tuple[OperatorDef, Node, Conv]]:
    """Those that NNPACK can run: in NCHW, with a bias and no stride."""
    graph = Parser(editing=True).parse(net)
    for output in net.external_output:
        if output in graph.written:
            graph.written[output].is_result = True
    for node in graph.nodes:
        op = node.op
        if not isinstance(op, Conv) or node.origin.type != "Conv" or len(node.inputs) < 3:
            continue
        if op.order == "NCHW" and {op.stride, op.stride_h, op.stride_w, *op.strides} <= {None, 1}:
            yield net.op[node.origin.index], node, op


def _add_nnpack(net: core.Net) -> None:
    for definition, _, _ in _convolutions(net.Proto()):
        definition.engine = "NNPACK"
        if all(argument.name != "convolution_transform_strategy" for argument in definition.arg):
            definition.arg.append(make_argument("convolution_transform_strategy", "PRECOMPUTE"))


def fuseNNPACKConvRelu(net: core.Net) -> None:
    """Give an NNPACK Conv the Relu that follows it, as its `activation`."""
    operators, fused = net.Proto().op, []
    for definition, node, op in _convolutions(net.Proto()):
        relu = (reader := node.outputs[0].sole_reader) and reader.origin
        if not relu or (relu.type, relu.index, definition.engine) != (
            "Relu",
            node.origin.index + 1,
            "NNPACK",
        ):
            continue
        if op.kernel != 1 and set(op.kernels) != {1} and relu.outputs[0] not in definition.input:
            definition.output[0] = relu.outputs[0]
            definition.arg.append(make_argument("activation", "Relu"))
            fused.append(relu.index)
    for index in reversed(fused):
        del operators[index]


def fuseConvBN(net: core.Net) -> None:
    """Fold batch norms into the layers before them. The new weights join the old in the current workspace."""
    definition = net.Proto()
    parameters = {name for op in definition.op if op.type in ("Conv", "SpatialBN") for name in op.input[1:]}
    weights = [name for name in read_first(definition.op) if name in parameters and workspace.HasBlob(name)]
    init = NetDef(op=(op for name in weights for op in exact_fills(name, workspace.FetchBlob(name))))
    fed = [name for name in read_first(definition.op) if name not in weights]
    result = optimize_model(init, definition, ["fold_affine"], keep=fed)
    workspace.RunNetOnce(result.init_net)
    definition.CopyFrom(result.predict_net)


def optimizeForMKLDNN(net: core.Net, training_mode: bool = False) -> None:
    """The part of it that means anything without MKL-DNN: batch norms are folded, unless for training."""
    if not training_mode:
        fuseConvBN(net)


def _remove_dead_code(net: core.Net) -> None:
    net.Proto().CopyFrom(optimize(net.Proto(), ["remove_dead_ops"]))


_TRANSFORMS: dict[str, Callable[[core.Net], None]] = {
    "AddNNPACK": _add_nnpack,
    "DeadCodeElim": _remove_dead_code,
    "FuseConvBN": fuseConvBN,
    "FuseNNPACKConvRelu": fuseNNPACKConvRelu,
}


class Transformer:
    """Each transform is a method: `Transformer().FuseConvBN(net)`."""

    @classmethod
    def runTransform(cls, transform_name: str, net: core.Net) -> None:
        getattr(cls(), transform_name)(net)

    def __getattr__(self, transform_name: str) -> Any:
        if transform_name not in _TRANSFORMS:
            raise AttributeError(f"there is no transform {transform_name!r}, only {', '.join(_TRANSFORMS)}")
        return _TRANSFORMS[transform_name]

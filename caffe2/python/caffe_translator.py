"""Translates a Caffe 1 model to Caffe2. It does not need Caffe: `caffe_pb2` here is the schema.

python -m caffe2.python.caffe_translator deploy.prototxt weights.caffemodel
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from recaffe.operators import Array
from recaffe.proto import (
    NetDef,
    OperatorDef,
    RecaffeError,
    TensorProto,
    from_tensor_proto,
    make_argument,
    save_net,
    to_tensor_proto,
)
from recaffe.proto import caffe1_pb2 as caffe_pb2
from recaffe.proto.caffe1_files import parse_prototxt, parse_weights, weights_by_layer
from recaffe.proto.caffe2_pb2 import TensorProtos
from recaffe.proto.files import read_file
from recaffe.runtime.caffe1.layer import Layer, Translation
from recaffe.runtime.caffe1.rules import RULES, Rule
from recaffe.runtime.caffe1.translation import add_layer, nets_of, translate
from recaffe.runtime.graph.writing import exact_fills, operator_def

__all__ = [
    "AddArgument",
    "BaseTranslate",
    "ConvertTensorProtosToInitNet",
    "TranslateModel",
    "TranslatorRegistry",
    "caffe_pb2",
]

Translator = Callable[..., tuple[Any, Sequence[TensorProto]]]
_ANY_COUNT = range(2**31)


def _tensors(result: Translation) -> list[TensorProto]:
    return [to_tensor_proto(array, name) for name, array in result.weights.items()]


class TranslatorRegistry:
    """The rules for layers, to which a script may add its own."""

    registry_: ClassVar[dict[str, Rule]] = dict(RULES)

    @classmethod
    def Register(cls, op_name: str) -> Callable[[Translator], Translator]:
        """Decorates `f(layer, pretrained_blobs, is_test)`, which gives operators and TensorProtos."""

        def register(function: Translator) -> Translator:
            def apply(layer: Layer) -> None:
                operators, tensors = function(layer.message, list(layer.blobs), layer.net.is_test)
                layer.operators += [operators] if isinstance(operators, OperatorDef) else operators or []
                for tensor in tensors:
                    layer.net.add_weight(tensor.name, from_tensor_proto(tensor))
                for top in () if layer.bottoms or layer.operators else layer.tops:
                    layer.net.add_input(top, None)

            cls.registry_[op_name] = Rule(apply, _ANY_COUNT, _ANY_COUNT, has_weights=True)
            return function

        return register

    @classmethod
    def TranslateLayer(
        cls, layer: Any, pretrained_blobs: Sequence[Array], is_test: bool, **kwargs: Any
    ) -> tuple[list[OperatorDef], list[TensorProto]]:
        """One layer alone, whose bottoms are taken to be NCHW images."""
        if layer.type not in cls.registry_:
            raise KeyError(f"layer {layer.name!r} has the type {layer.type!r}, which has no translator")
        result = Translation("net", {*layer.bottom, *layer.top}, is_test)
        for name in layer.bottom:
            result.add_input(name, None)
        add_layer(result, cls.registry_[layer.type], layer, pretrained_blobs)
        return result.operators, _tensors(result)

    @classmethod
    def TranslateModel(
        cls, caffe_net: Any, pretrained_net: Any, is_test: bool = False, net_state: Any = None,
        remove_legacy_pad: bool = False, input_dims: Sequence[int] | None = None,
    ) -> tuple[NetDef, TensorProtos]:  # fmt: skip
        """The net and its weights, from two NetParameters. The caller declares its inputs and outputs.

        `remove_legacy_pad` writes out the pools' padding for `input_dims`, or else the declared shape.
        """
        result = translate(
            caffe_net, weights_by_layer(pretrained_net), is_test=is_test, state=net_state,
            rules=cls.registry_, input_shape=input_dims, fixed_sizes=remove_legacy_pad,
        )  # fmt: skip
        return NetDef(name=caffe_net.name, op=result.operators), TensorProtos(protos=_tensors(result))


TranslateModel = TranslatorRegistry.TranslateModel


def ConvertTensorProtosToInitNet(net_params: TensorProtos, input_name: str) -> NetDef:
    """A net that fills the weights, and gives the input a dummy value."""
    fills = [op for tensor in net_params.protos for op in exact_fills(tensor.name, from_tensor_proto(tensor))]
    return NetDef(op=[*fills, operator_def("ConstantFill", [], [input_name], shape=[1])])


def BaseTranslate(layer: Any, caffe2_type: str) -> OperatorDef:
    """An operator from the layer's bottoms to its tops."""
    return OperatorDef(type=caffe2_type, input=layer.bottom, output=layer.top)


def AddArgument(op: OperatorDef, key: str, value: Any) -> None:
    op.arg.append(make_argument(key, value))


def _main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Translate a Caffe 1 model to an init net and a predict net."
    )
    parser.add_argument("prototxt")
    parser.add_argument("caffemodel")
    parser.add_argument("--init_net", default="init_net.pb")
    parser.add_argument("--predict_net", default="predict_net.pb")
    parser.add_argument("--remove_legacy_pad", action="store_true", help="write out the pools' padding")
    parser.add_argument("--input_dims", nargs="+", type=int, help="the input's shape, for that")
    options = parser.parse_args(argv)
    net = parse_prototxt(read_file(options.prototxt), options.prototxt, types=RULES)
    weights = parse_weights(read_file(options.caffemodel), options.caffemodel)
    result = translate(net, weights, input_shape=options.input_dims, fixed_sizes=options.remove_legacy_pad)
    init, predict = nets_of(result)
    # Caffe2 cannot create a net whose inputs do not exist.
    init.op.extend(operator_def("ConstantFill", [], [name], shape=[1]) for name in result.inputs)
    save_net(init, options.init_net)
    save_net(predict, options.predict_net)


if __name__ == "__main__":
    try:
        _main()
    except RecaffeError as error:
        sys.exit(f"error: {error}")

"""From a Caffe 1 net and its weights to operators and arrays."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from recaffe.operators import Array, require
from recaffe.proto import FormatError, NetDef, OperatorError, RecaffeError
from recaffe.proto.caffe1_files import blob_array, unknown_layer
from recaffe.proto.errors import suggestion
from recaffe.runtime.caffe1.layer import Layer, Translation
from recaffe.runtime.caffe1.rules import RULES, Rule
from recaffe.runtime.graph.writing import fill_for


def translate(
    net: Any,
    weights: Mapping[str, Sequence[Any]],
    *,
    is_test: bool = True,
    state: Any = None,
    rules: Mapping[str, Rule] = RULES,
    input_shape: Sequence[int] | None = None,
    fixed_sizes: bool = False,
) -> Translation:
    """`weights` holds each layer's BlobProtos. `state` chooses the layers, in place of the net's own."""
    if net.layer and net.layers:
        raise FormatError("the net mixes `layer` with the older `layers`, so their order is lost")
    state = state or net.state
    messages = [each for each in net.layer or net.layers if _is_included(each, state)]
    for message in messages:
        if (kind := _type_of(message, rules)) not in rules:
            raise FormatError(unknown_layer(message.name, kind, rules))
    names = {*net.input, *(name for each in messages for name in (*each.top, *each.bottom))}
    result = Translation(net.name or "net", names, is_test, fixed_sizes)
    for name, shape in zip(net.input, _input_shapes(net)):
        result.add_input(name, shape)
    ends: dict[str, None] = {}  # the blobs that nothing has read since they were written
    for message in messages:
        if input_shape and result.inputs and not result.operators:
            result.add_input(next(iter(result.inputs)), input_shape)
        kind = _type_of(message, rules)
        try:
            written = add_layer(result, rules[kind], message, _arrays(result, message, rules[kind], weights))
        except RecaffeError as error:
            raise FormatError(f"layer {message.name!r} ({kind}): {error}") from None
        for name in message.bottom:
            ends.pop(name, None)
        ends |= dict.fromkeys(written)
    result.outputs = list(ends)
    return result


def lacking_types(net: Any) -> dict[str, int]:
    """How many layers there are of each type that has no rule."""
    kinds = (_type_of(each, RULES) for each in net.layer or net.layers if _is_included(each, net.state))
    return Counter(kind for kind in kinds if kind not in RULES)


def add_layer(result: Translation, rule: Rule, message: Any, blobs: Sequence[Array]) -> list[str]:
    """Gives the tops that it computes."""
    layer = Layer(result, message, blobs)
    for what, given, allowed in (("bottoms", layer.bottoms, rule.bottoms), ("tops", layer.tops, rule.tops)):
        require(len(given) in allowed, f"it cannot have {len(given)} {what}")
    for name in layer.bottoms:
        if name not in result.ranks:
            raise OperatorError(
                f"no input or earlier layer gives its bottom {name!r}{suggestion(name, result.ranks)}"
            )
    if (last := rule.function(layer)) is not None:
        layer.finish(last)
    for op in layer.operators:
        op.name = op.name or message.name  # so that a run's errors and timings name the layer
    tops = (layer.tops or [layer.y] * bool(layer.operators)) if layer.bottoms or layer.operators else []
    result.ranks |= dict.fromkeys(tops, layer.rank)
    result.extend(layer.operators)
    return tops


def nets_of(result: Translation) -> tuple[NetDef, NetDef]:
    """The init net and the predict net."""
    init = NetDef(name=f"{result.name}_init", op=(fill_for(*item) for item in result.weights.items()))
    inputs = [*result.inputs, *result.weights]
    return init, NetDef(
        name=result.name, op=result.operators, external_input=inputs, external_output=result.outputs
    )


def _arrays(
    result: Translation, message: Any, rule: Rule, weights: Mapping[str, Sequence[Any]]
) -> list[Array]:
    """As in Caffe, a layer that the weights lack may have blobs of its own, or share an earlier layer's."""
    if not rule.has_weights:
        return []
    if blobs := weights.get(message.name) or message.blobs:
        return list(map(blob_array, blobs))
    keys = [getattr(spec, "name", spec) for spec in message.param]
    return [result.weights[result.shared[key]] for key in keys if key and key in result.shared]


def _type_of(message: Any, rules: Mapping[str, Rule]) -> str:
    """The older form numbers its types, and spells them as in INNER_PRODUCT."""
    if isinstance(message.type, str):
        return message.type
    old = message.LayerType.Name(message.type)
    plain = old.replace("SOFTMAX_LOSS", "SOFTMAX_WITH_LOSS").replace("_", "")
    return str(next((kind for kind in rules if kind.upper() == plain), old))


def _input_shapes(net: Any) -> list[Any]:
    shapes: list[Any] = [list(shape.dim) for shape in getattr(net, "input_shape", ())]
    shapes += [net.input_dim[start : start + 4] for start in range(0, len(net.input_dim), 4)]
    if len(net.input_dim) % 4 or len(shapes) not in (0, len(net.input)):
        raise FormatError(
            f"each of the net's {len(net.input)} inputs needs an input_shape, or four input_dim"
        )
    return shapes or [None] * len(net.input)


def _is_included(message: Any, state: Any) -> bool:
    def meets(rule: Any) -> bool:
        return (
            (not rule.HasField("phase") or rule.phase == state.phase)
            and (not rule.HasField("min_level") or state.level >= rule.min_level)
            and (not rule.HasField("max_level") or state.level <= rule.max_level)
            and set(rule.stage) <= set(state.stage)
            and set(rule.not_stage).isdisjoint(state.stage)
        )

    return any(map(meets, message.include)) if message.include else not any(map(meets, message.exclude))

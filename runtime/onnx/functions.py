"""Operators that are defined by other operators: ONNX's own functions, a model's, and some of ours."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs, helper

from recaffe.runtime.onnx.rules import registering

STANDARD = ("", "ai.onnx")

# For operators that ONNX gives no definition, by `kind_of`: a function that writes one for a node.
DEFINITIONS: dict[str, Callable[[NodeProto], FunctionProto]] = {}
definition = registering(DEFINITIONS)


class Body:
    """A definition under construction. An input that the node leaves out has no name."""

    def __init__(self, node: NodeProto, count: int = 0, opset: int = 21) -> None:
        """The operator has up to `count` inputs, or else as many as the node."""
        names = [f"input_{k}" for k in range(count or len(node.input))]
        self.inputs = [name if any(node.input[k : k + 1]) else "" for k, name in enumerate(names)]
        self.attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        self.function = FunctionProto(input=names, opset_import=[helper.make_opsetid("", opset)])

    def __call__(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def several(self, kind: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [f"{kind}_{len(self.function.node)}_{k}" for k in range(count)]
        self.function.node.append(helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def plus(self, x: str, optional: str) -> str:
        return self("Add", x, optional) if optional else x

    def times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self("Mul", x, self("CastLike", self("Constant", value_float=factor), x))

    def giving(self, *outputs: str) -> FunctionProto:
        self.function.output.extend(outputs)
        return self.function


def kind_of(node: NodeProto) -> str:
    return node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"


def is_defined(kind: str) -> bool:
    if kind in DEFINITIONS or not defs.has(kind):
        return kind in DEFINITIONS
    return _has_body(defs.get_schema(kind))


def _has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def standard_function(node: NodeProto, opset: int, types: Callable[[], Sequence[TypeProto]]) -> FunctionProto:
    """The definition of an operator that `is_defined`. Some depend on the `types` of the node's inputs."""
    if (kind := kind_of(node)) in DEFINITIONS:
        return DEFINITIONS[kind](node)
    schema: Any = defs.get_schema(kind, opset)
    if not _has_body(schema):
        schema = defs.get_schema(kind)  # it was defined only later
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if schema.has_function:
        body = schema.get_function_with_opset_version(version)
    else:
        given = [each.SerializeToString() for each in types()]
        body = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), given
        )
    function = FunctionProto.FromString(body)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def body_for(function: FunctionProto, call: NodeProto) -> Sequence[NodeProto]:
    """Its nodes, with the call's attributes filled in, and without the inputs that the call leaves out."""
    body = FunctionProto(node=function.node).node
    attributes = {entry.name: entry for entry in (*function.attribute_proto, *call.attribute)}
    _bind(
        body, attributes, set(function.input) - {own for own, name in zip(function.input, call.input) if name}
    )
    return body


def _bind(nodes: Iterable[NodeProto], attributes: Mapping[str, AttributeProto], absent: set[str]) -> None:
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for entry in list(node.attribute):
            if not entry.ref_attr_name:
                _bind(entry.g.node, attributes, absent)
            elif entry.ref_attr_name in attributes:
                name = entry.name
                entry.CopyFrom(attributes[entry.ref_attr_name])
                entry.name = name
            else:
                node.attribute.remove(entry)

"""`workspace.C.OpSchema`: what an operator takes and gives, read from its definition."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from recaffe.operators import OPERATORS, Operator
from recaffe.operators.arguments import argument_types, describe_type
from recaffe.operators.signature import Port, Signature

_UNLIMITED = 2**31 - 1


class Argument(NamedTuple):
    name: str
    description: str
    required: bool = False


class OpSchema:
    inf = _UNLIMITED

    def __init__(self, kind: type[Operator]) -> None:
        signature = Signature.parse(kind.ports)
        self.doc = inspect.getdoc(kind)
        declared: Any = kind.arguments_from()
        self.args = [Argument(name, describe_type(hint)) for name, hint in argument_types(declared).items()]
        self.input_desc, self.min_input, self.max_input = _describe(signature.inputs)
        self.output_desc, self.min_output, self.max_output = _describe(signature.outputs)

    @staticmethod
    def get(name: str) -> "OpSchema | None":
        return OpSchema(OPERATORS[name]) if name in OPERATORS else None


def _describe(ports: Sequence[Port]) -> tuple[list[tuple[str, str]], int, int]:
    most = _UNLIMITED if any("*" in port.count for port in ports) else len(ports)
    return (
        [(port.name, port.kind or "") for port in ports],
        sum("?" not in port.count for port in ports),
        most,
    )

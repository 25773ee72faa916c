"""Refusing a model that would read or write files."""

from recaffe.operators import OPERATORS
from recaffe.proto import NetDef, NetSource, OperatorError, load_net
from recaffe.proto.arguments import sub_nets
from recaffe.runtime.graph.host import HostOperator
from recaffe.runtime.graph.ir import Origin
from recaffe.runtime.graph.parsing import parse_operator


def require_no_files(net: NetSource, cure: str = "if you trust this model, pass allow_files=True") -> None:
    """Raise if an operator of the net, or of any sub-net, touches files. `cure` ends the message."""
    waiting: list[NetDef] = [load_net(net)]
    while waiting:
        current = waiting.pop()
        for index, op in enumerate(current.op):
            for argument in op.arg:
                waiting += sub_nets(argument)
            if op.type in OPERATORS and issubclass(OPERATORS[op.type], HostOperator):
                origin = Origin(
                    current.name, index, op.type, op.name, (*op.input,), (*op.output,), op.device_option
                )
                with origin.error_context():
                    operator = parse_operator(op)
                    if isinstance(operator, HostOperator) and operator.touches_files:
                        raise OperatorError(f"it reads or writes files; {cure}")

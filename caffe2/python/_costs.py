"""An operator's cost as Caffe2 counted it. Scripts reach it through `workspace.GetOperatorCost`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from recaffe.operators import Operator, Spec

# The operations for each output value, from the inputs, where Caffe2's convention is not `Operator.flops`.
_PER_VALUE: dict[str, Callable[[Sequence[Spec]], int]] = {
    "Adagrad": lambda inputs: 10,
    "BatchOneHot": lambda inputs: 0,
    "DotProduct": lambda inputs: 2 * inputs[0].size // max(inputs[0].shape[0], 1),
    "LeakyRelu": lambda inputs: 2,
    "Relu": lambda inputs: 0,
    "SpatialBN": lambda inputs: 4,
    "SparseAdagrad": lambda inputs: 7,
    "Sum": lambda inputs: len(inputs) - 1,
    "WeightedSum": lambda inputs: len(inputs) - 1,
}


class Cost(NamedTuple):
    """What `GetOperatorCost` gives."""

    flops: int
    bytes_written: int
    bytes_read: int


def cost_of(op: Operator, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Cost:
    """Of a table, only the rows that are named count."""
    from recaffe.runtime.tools.inspection import only_moves  # `core` does not need the tools

    named = [x.size for port, x in zip(op.signature.inputs, inputs) if port.name == "indices"]
    reads, writes, updated = list(inputs), list(outputs), getattr(op, "tables", ())
    for order, position in enumerate(k for k in updated or [0] * op.looks_up if named and k < len(inputs)):
        shape = list(inputs[position].shape)
        shape[getattr(op, "axis", 0)] = named[0]
        reads[position] = inputs[position].like(shape)
        if updated and order < len(writes):
            writes[order] = reads[position]
    if op.type_name in _PER_VALUE:
        flops = _PER_VALUE[op.type_name](reads) * writes[0].size
    else:
        flops = 0 if only_moves(op) else op.flops(reads, writes)
        flops += writes[0].size if op.type_name in ("FC", "FCTransposed") else 0  # the bias
    return Cost(flops, sum(y.nbytes for y in writes), sum(x.nbytes for x in reads))

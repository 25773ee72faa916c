"""Sparse updates that change a GPU's tables in place, so that their cost follows the rows."""

import weakref
from collections.abc import Sequence

from recaffe.operators import Operator, require
from recaffe.operators.sparse.in_place import InPlace, SavedRows
from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.runtime.compile.pipeline import Settings
from recaffe.runtime.execute.cache import Program
from recaffe.runtime.execute.frame import Arena
from recaffe.runtime.execute.session import Session
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.placement import REFERENCE
from recaffe.runtime.graph.tables import DeviceTable
from recaffe.runtime.graph.tensor import DeviceTensor, Tensor


class _Call:
    """One operator as a compiled function of tensors."""

    def __init__(self, op: Operator, counts: tuple[int, int], like: Node, settings: Settings) -> None:
        inputs, outputs = ([Value(f"{side}{k}") for k in range(n)] for side, n in zip("xy", counts))
        node, numbers = Graph("").add(op, inputs, outputs, like.origin), range(sum(counts))
        program = Program(like.origin.net, [node], dict(zip(inputs + outputs, numbers)), outputs, settings)
        program.let_vary(numbers)
        self._session, self._blanks = Session(program, Arena(), None), [None] * len(outputs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._session.run(values := [*inputs, *self._blanks])
        return values[len(inputs) :]  # type: ignore[return-value]


class GpuUpdate:
    """It saves the rows first, so that the old tensors keep their values however the update ends."""

    def __init__(self, node: Node, settings: Settings) -> None:
        assert isinstance(node.op, RowUpdate) and node.origin.gpu
        self._node, self._op, self._gpu = node, node.op, node.origin.gpu
        count = 1 + len(node.op.indexed_tables)
        self._save = _Call(SavedRows(), (count, count), node, settings)
        self._update = _Call(InPlace(update=node.op), (len(node.inputs), 1), node, settings)

    def takes(self, inputs: Sequence[Tensor]) -> bool:
        from recaffe.operators.cuda.row_updates import (
            can_update,  # a CPU's net does not import the GPU's kernels
        )

        return self._node.origin.engine != REFERENCE and can_update(self._op, [x.spec for x in inputs])

    def __call__(self, inputs: Sequence[Tensor], owner: object) -> list[Tensor]:
        op, tensors = self._op, list(inputs)
        with self._node.origin.error_context():
            count, named = len(op.output_specs([x.spec for x in inputs])), len(self._node.outputs)
            require(named <= count, f"has {named} outputs but gives {count}")
            tables = {k: self._owned(inputs, k, owner) for k in op.indexed_tables}
        indices = inputs[[port.name for port in op.signature.inputs].index("indices")]
        if not indices.spec.size:
            return [tables.get(k, inputs[k]) for k in op.tables]
        rows, *saved = self._save([indices, *tables.values()])
        with self._node.origin.error_context():
            for (k, table), values in zip(tables.items(), saved):
                tensors[k] = table.successor(rows.storage, values.storage)
        (grad,) = self._update(tensors)
        return [tensors[k] if k in tables else grad for k in op.tables]

    def _owned(self, inputs: Sequence[Tensor], k: int, owner: object) -> DeviceTable:
        """The table itself if it may be changed in place, and otherwise a copy."""
        table, gpu = inputs[k], self._gpu
        if (
            isinstance(table, DeviceTable)
            and table.owner() is owner
            and table.gpu is gpu
            and inputs.count(table) == 1
        ):
            return table
        array = gpu.copy(table.storage) if isinstance(table, DeviceTensor) else gpu.upload(table.array)
        return DeviceTable(array, weakref.ref(owner))

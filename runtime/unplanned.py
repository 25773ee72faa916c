"""Running one node with no plan: it checks its inputs each time, and takes no time to prepare."""

import sys
from collections.abc import Sequence

import numpy as np

from recaffe.operators import Spec, require
from recaffe.operators.room import require_room
from recaffe.operators.row_updates import RowUpdate
from recaffe.operators.spec import FLOAT16
from recaffe.runtime.blob import Tensor
from recaffe.runtime.graph import Node
from recaffe.runtime.placement import NUMBA, REFERENCE
from recaffe.runtime.steps import owned
from recaffe.runtime.tables import Table

_KERNELS = "recaffe.operators.cpu.launch"  # imported only once a plan has been compiled


def needs_no_plan(node: Node) -> bool:
    """Whether it runs on the CPU, and no slower without a plan than in one."""
    from recaffe.operators.cpu import launch

    kind = type(node.op)
    return not node.origin.gpu and (kind in launch.UNPLANNED or kind not in launch.NUMBA.kernels)


def run_unplanned(node: Node, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], str]:
    """Its outputs, and the name of the kernel that made them."""
    op, arrays = node.op, [tensor.array for tensor in inputs]
    with node.origin.blamed():
        specs = op.output_specs([Spec.of(array) for array in arrays])
        require(len(node.outputs) <= len(specs), f"has {len(node.outputs)} outputs but gives {len(specs)}")
        if isinstance(op, RowUpdate) and specs[0].size and all(x.dtype != FLOAT16 for x in arrays):
            return _update_rows(op, list(inputs)), REFERENCE
        require_room(specs)
        tuned = _KERNELS in sys.modules and node.origin.engine != REFERENCE
        kernel = sys.modules[_KERNELS].UNPLANNED.get(type(op)) if tuned else None
        if kernel and (outputs := kernel(op, arrays, specs)):
            return [Tensor(y) for y in outputs], f"{NUMBA} unplanned"
        return [Tensor(owned(y, arrays)) for y in op.compute(arrays, specs, node.origin.rng)], REFERENCE


def _update_rows(op: RowUpdate, tensors: list[Tensor]) -> list[Tensor]:
    names = [port.name for port in op.signature.inputs]
    indices = tensors[names.index("indices")].array
    for k in op.tables:
        # An update may overwrite its gradient too, whose rows are not those at the indices.
        table = tensors[k]
        tensors[k] = (
            table.successor(indices)
            if isinstance(table, Table) and names[k] != "grad"
            else Table(table.array.copy())
        )
    with np.errstate(all="ignore"):
        op.update(*(tensor.array for tensor in tensors))
    return [tensors[k] for k in op.tables]

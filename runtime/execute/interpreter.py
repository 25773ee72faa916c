"""Running one node with no plan: it checks its inputs each time, and takes no time to prepare."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators import Spec, require
from recaffe.operators.checks import require_memory
from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.operators.spec import FLOAT16
from recaffe.runtime.compile.steps import owned
from recaffe.runtime.graph.ir import Node
from recaffe.runtime.graph.placement import NUMBA, REFERENCE
from recaffe.runtime.graph.tables import Table
from recaffe.runtime.graph.tensor import Tensor


def needs_no_plan(node: Node) -> bool:
    """Whether it runs on the CPU, and no slower without a plan than in one."""
    kind = type(node.op)
    return not node.origin.gpu and (kind in _kernels().UNPLANNED or kind not in _kernels().NUMBA.kernels)


@functools.cache
def _kernels() -> Any:
    from recaffe.operators.cpu import launch  # numba takes a while to import

    return launch


def run_unplanned(
    node: Node, inputs: Sequence[Tensor], owner: object, tuned: bool
) -> tuple[Sequence[Tensor], str]:
    """Its outputs, and the name of the kernel that made them. It changes only `owner`'s tables in place."""
    op, arrays = node.op, [tensor.array for tensor in inputs]
    with node.origin.error_context():
        specs = op.output_specs([Spec.of(array) for array in arrays])
        require(len(node.outputs) <= len(specs), f"has {len(node.outputs)} outputs but gives {len(specs)}")
        if isinstance(op, RowUpdate) and specs[0].size and all(x.dtype != FLOAT16 for x in arrays):
            return _update_rows(op, list(inputs), owner), REFERENCE
        require_memory(specs)
        kernel = _kernels().UNPLANNED.get(type(op)) if tuned and node.origin.engine != REFERENCE else None
        if kernel and (outputs := kernel(op, arrays, specs)):
            return [Tensor(y) for y in outputs], f"{NUMBA} unplanned"
        return [Tensor(owned(y, arrays)) for y in op.compute(arrays, specs, node.origin.rng)], REFERENCE


def _update_rows(op: RowUpdate, tensors: list[Tensor], owner: object) -> list[Tensor]:
    names = [port.name for port in op.signature.inputs]
    indices = tensors[names.index("indices")].array
    for k in op.tables:
        # An update may overwrite its gradient too, whose rows are not those at the indices.
        table = tensors[k]
        if isinstance(table, Table) and table.owner() is owner and names[k] != "grad":
            tensors[k] = table.successor(indices)
        else:
            tensors[k] = Table(table.array.copy(), weakref.ref(owner))
    with np.errstate(all="ignore"):
        op.update(*(tensor.array for tensor in tensors))
    return [tensors[k] for k in op.tables]

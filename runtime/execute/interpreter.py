"""Running operators in Python, by their references."""

import weakref
from collections.abc import Sequence

import numpy as np

from recaffe.operators import Array, Spec, require
from recaffe.operators.checks import require_memory
from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.operators.spec import FLOAT16
from recaffe.runtime.compile.steps import Computation, Step, Work
from recaffe.runtime.graph.ir import Node
from recaffe.runtime.graph.tables import Table
from recaffe.runtime.graph.tensor import Tensor


def by_reference(work: Work, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of a step, whose inputs are already checked."""
    known = dict(zip(work.reads, inputs))
    for op, origin, reads, writes, _, specs, _ in work.computations:
        try:
            outputs = op.compute([known[x] for x in reads], specs, origin.rng)
        except Exception as cause:
            origin.fail(cause)
        known.update(zip(writes, outputs))
    return _owned([known[y] for y in work.writes], inputs)


def interpret(node: Node, inputs: Sequence[Tensor], owner: object) -> Sequence[Tensor]:
    """The outputs of a node between two partitions. It changes only `owner`'s tables in place."""
    op, arrays = node.op, [tensor.array for tensor in inputs]
    with node.origin.error_context():
        specs = op.output_specs([Spec.of(array) for array in arrays])
        require(len(node.outputs) <= len(specs), f"has {len(node.outputs)} outputs but gives {len(specs)}")
        if isinstance(op, RowUpdate) and specs[0].size and _keeps_types(op, arrays, specs):
            return _update_rows(op, list(inputs), owner)
        require_memory(specs)
        return list(map(Tensor, _owned(op.compute(arrays, specs, node.origin.rng), arrays)))


def as_step(node: Node, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Step:
    """What an observer is told of a node that is in no executable."""
    reads, writes = range(len(inputs)), range(-len(outputs), 0)
    computation = Computation(node.op, node.origin, reads, writes, inputs, outputs)
    return Step(Work([computation], node.origin, reads, writes, [False] * len(inputs)), [], [])


def _owned(outputs: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
    """Contiguous, and sharing no memory with the inputs."""
    theirs = set(map(_allocation, inputs))
    return [y.copy() if _allocation(y) in theirs or not y.flags.c_contiguous else y for y in outputs]


def _allocation(array: Array) -> int:
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return id(array)


def _keeps_types(op: RowUpdate, inputs: Sequence[Array], outputs: Sequence[Spec]) -> bool:
    """Whether no input has to be converted, so that the tables can be updated in place."""
    same = all(inputs[k].dtype == y.dtype for k, y in zip(op.tables, outputs))
    return same and all(x.dtype != FLOAT16 for x in inputs[op.looks_up :])


def _update_rows(op: RowUpdate, tensors: list[Tensor], owner: object) -> list[Tensor]:
    names = [port.name for port in op.signature.inputs]
    indices = dict(zip(names, tensors)).get("indices")
    for k in op.tables:
        table = tensors[k]
        by_rows = k in op.indexed_tables and table.spec.ndim
        if indices is not None and by_rows and isinstance(table, Table) and table.owner() is owner:
            tensors[k] = table.successor(indices.array)
        else:
            tensors[k] = Table(table.array.copy(), weakref.ref(owner))
    with np.errstate(all="ignore"):
        op.update(*(tensor.array for tensor in tensors))
    return [tensors[k] for k in op.tables]

"""The operators that read and write their blobs in one step, such as AtomicIter and sparse updates."""

from collections.abc import Callable, Iterable, Mapping

from recaffe.operators.sparse.row_updates import RowUpdate
from recaffe.runtime.blob import ATOMIC, Journal, store_all
from recaffe.runtime.graph.host import ControlFlow, HostOperator
from recaffe.runtime.graph.ir import Node
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.store import BlobStore


def atomically(perform: Callable[[], Mapping[str, Tensor]], store: BlobStore, journal: Journal) -> None:
    with ATOMIC:
        written = perform()
        blobs, tensors = list(map(store.create, written)), list(written.values())
        for blob, new in zip(blobs, tensors):
            if blob not in journal:
                old, last = journal.atomic.get(blob, (None, None))
                journal.atomic[blob] = old if blob.content is last else blob.content, new
        store_all(blobs, tensors)


def runs_alone(node: Node) -> bool:
    """Whether it is in no segment. A sparse update must see the rows that other threads have changed."""
    if isinstance(op := node.op, RowUpdate):
        return node.inputs[op.tables[0]].name == node.outputs[0].name
    return isinstance(op, HostOperator | ControlFlow)


def early_ones_first(nodes: Iterable[Node]) -> list[Node]:
    """Every optimizer counts between the gradients and the updates, which should stay in one segment."""
    ordered: list[Node] = []
    start, read, written = 0, set[str](), set[str]()
    for node in nodes:
        reads, writes = {x.name for x in node.inputs}, {y.name for y in node.outputs}
        if not runs_alone(node):
            ordered.append(node)
            read |= reads
            written |= writes
        elif getattr(node.op, "runs_early", False) and not (written & (reads | writes) or read & writes):
            ordered.insert(start, node)
            start += 1
        else:
            ordered.append(node)
            start, read, written = len(ordered), set(), set()
    return ordered

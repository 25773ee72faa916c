"""Choosing the kernel of each node. A node without one runs its reference."""

from recaffe.operators.backend.kernel import Engine, KernelDef
from recaffe.runtime.graph.ir import Graph, Node, specs
from recaffe.runtime.graph.placement import NUMBA, REFERENCE

# What calling one operator from Python costs, in the units of `Operator.flops`.
_CALL_WORK = 2_000


class Selector:
    """CPU operators with no engine of their own are compiled if all together have `least_work` to do."""

    def __init__(self, graph: Graph, least_work: float) -> None:
        free = [node for node in graph.nodes if node.inputs and node.origin.engine is None]
        flops = (node.op.flops(specs(node.inputs), specs(node.outputs)) for node in free)
        repays = _CALL_WORK * len(free) >= least_work or _CALL_WORK * len(free) + sum(flops) >= least_work
        self._tuned = (NUMBA, None) if repays else (NUMBA,)
        self.threads, self.cache_bytes = 1, 0
        self.cpu: Engine | None = None
        self.gpu: Engine | None = None
        # The back ends are imported only when they are needed, as LLVM takes a while.
        if any(node.origin.engine in self._tuned for node in graph.nodes):
            from recaffe.operators import cpu

            self.cpu, self.threads, self.cache_bytes = (
                cpu.NUMBA,
                cpu.thread_count(),
                cpu.target.SHARED_CACHE_BYTES,
            )
        if any(node.origin.gpu and node.origin.engine != REFERENCE for node in graph.nodes):
            from recaffe.operators import cuda

            self.gpu = cuda.CUDA

    def candidates(self, node: Node) -> list[KernelDef]:
        """The kernels that may take a node, best first."""
        on_gpu = node.origin.gpu and node.origin.engine != REFERENCE
        engines = [self.gpu if on_gpu else None, self.cpu if node.origin.engine in self._tuned else None]
        kernels = (engine.kernels.get(type(node.op)) for engine in engines if engine)
        return [
            kernel for kernel in kernels if kernel and kernel.suits(specs(node.inputs), specs(node.outputs))
        ]

"""Choosing the kernel of each node. A node without one runs its reference."""

from collections.abc import Mapping

from recaffe.operators.backend.device import Device
from recaffe.operators.backend.expression import fusible_inputs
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
        self._fusible: dict[Node, set[int] | None] = {}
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

    def engine(self, gpu: Device | None) -> Engine | None:
        return self.gpu if gpu else self.cpu

    def candidates(self, node: Node) -> list[KernelDef]:
        """The kernels that may take a node, best first."""
        on_gpu = node.origin.gpu and node.origin.engine != REFERENCE
        engines = [self.gpu if on_gpu else None, self.cpu if node.origin.engine in self._tuned else None]
        kernels = (self._kernel(engine, node) for engine in engines if engine)
        return [
            kernel for kernel in kernels if kernel and kernel.suits(specs(node.inputs), specs(node.outputs))
        ]

    def _kernel(self, engine: Engine, node: Node) -> KernelDef | None:
        if type(node.op) in engine.kernels or not engine.elementwise or not node.op.elementwise:
            return engine.kernels.get(type(node.op))
        if node not in self._fusible:
            self._fusible[node] = fusible_inputs(node.op, specs(node.inputs), specs(node.outputs))
        return None if self._fusible[node] is None else engine.elementwise

    def fusible(self, kernels: Mapping[Node, KernelDef]) -> dict[Node, set[int]]:
        """The nodes whose kernels are generated, each with the inputs that need not be stored."""
        generated = (node for node, kernel in kernels.items() if kernel is kernel.engine.elementwise)
        return {node: self._fusible[node] or set() for node in generated}

"""Shape inference for sizes that are free or depend on the data, by trying several of them side by side.

Each value has a spec in each *probe*, and a size is fixed if it is the same in all. The first probes differ
in the sizes that they make up for what only a run can tell. The others have other sizes of input.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from recaffe.operators import Spec
from recaffe.operators.spec import DType
from recaffe.proto import RecaffeError
from recaffe.runtime.graph.constants import array_of
from recaffe.runtime.graph.inference import infer_node
from recaffe.runtime.graph.ir import Graph, Node, Value, specs
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.onnx.writer import RULES, Sizes

# The probes in which an unknown size is a round number, a large one of its own, 1 and 0.
ROUND, DISTINCT, ONE, ZERO = range(4)
FIRST_VARIATION = 4
_ROUND_SIZE, _LARGE_SIZE = 192, 4099
_SHAPE_SIZE = 256  # no larger tensor is taken to be a shape
_MOST_GROWTH = 2**16  # in values

# The size of one axis in each probe.
Axis = tuple[int, ...]
_Outcome = list[Spec] | RecaffeError | None


class Probes:
    def __init__(self, variations: int, sizes: dict[Value, Sizes]) -> None:
        self.count, self.sizes = FIRST_VARIATION + variations, sizes
        self.specs: dict[Value, list[Spec]] = {}  # of the values whose rank is known
        self.failed: set[int] = set()  # the variations that the net does not take
        self._large = itertools.count(_LARGE_SIZE, 2)

    def taken(self) -> list[int]:
        return [k for k in range(self.count) if k not in self.failed]

    def fixed(self, size: int) -> Axis:
        return (size,) * self.count

    def unknown(self) -> Axis:
        return (_ROUND_SIZE, next(self._large), 1, 0, *[_ROUND_SIZE] * (self.count - FIRST_VARIATION))

    def axes(self, value: Value) -> list[Axis] | None:
        return list(zip(*(spec.shape for spec in self.specs[value]))) if value in self.specs else None

    def record(self, value: Value, found: Sequence[Spec]) -> None:
        """Probes that agree share a spec, so that an operator is inferred and translated once for them."""
        self.specs[value] = [found[0] if _is_same(spec, found[0]) else spec for spec in found]
        self.sizes[value] = tuple(n[0] if len(set(n)) == 1 else None for n in self.axes(value) or ())
        value.spec, value.dtype = found[0], found[0].dtype

    def record_constant(self, value: Value) -> None:
        assert value.constant is not None
        self.record(value, [Spec.of(array_of(value.constant))] * self.count)

    def assume(self, value: Value, dtype: DType | None, axes: Sequence[Axis | None] | None) -> None:
        """None stands for what is unknown."""
        self.specs.pop(value, None)
        self.sizes.pop(value, None)
        value.spec, value.dtype = None, dtype
        if dtype is not None and axes is not None:
            known = [axis or self.unknown() for axis in axes]
            self.record(value, [Spec(tuple(axis[k] for axis in known), dtype) for k in range(self.count)])

    def copy(self, value: Value, source: Value) -> None:
        if source in self.specs:
            self.record(value, self.specs[source])
        else:
            self.assume(value, source.element_type, None)

    def select(self, values: Sequence[Value], probe: int) -> tuple[int, ...]:
        """Give the values their specs in one probe. The result is the same for probes that agree."""
        for value in values:
            value.spec = self.specs[value][probe] if value in self.specs else None
        return tuple(id(value.spec) for value in values)

    def infer(self, node: Node) -> None:
        """Record the specs of its outputs, if its shape rule can tell them."""
        outcomes: dict[tuple[int, ...], _Outcome] = {}
        found = []
        for probe in range(self.count):
            if (key := self.select(node.inputs, probe)) not in outcomes:
                outcomes[key] = _outcome(node)
            found.append(outcomes[key])
        self.select(node.inputs, ROUND)
        first, second = found[ROUND], found[DISTINCT]
        # A fault may be that of a size which was made up, or be in a sub-net that these shapes never run.
        if isinstance(first, RecaffeError) and first is second and not node.origin.parent:
            raise first
        for probe, outcome in enumerate(found[FIRST_VARIATION:], FIRST_VARIATION):
            if not (isinstance(outcome, list | type(first)) or isinstance(first, RecaffeError)):
                self.failed.add(probe)
        if not (isinstance(first, list) and isinstance(second, list)):
            for value in node.outputs:
                self.assume(value, None, None)
            return
        for k, value in enumerate(node.outputs):
            self.record(value, [(each if isinstance(each, list) else first)[k] for each in found])


def _is_same(a: Spec, b: Spec) -> bool:
    if a is b or a != b or a.data is None or b.data is None:
        return a == b and a.data is b.data
    return np.array_equal(a.data, b.data)


def _outcome(node: Node) -> _Outcome:
    try:
        if not infer_node(Graph(""), node):
            return None
        _evaluate(node)
    except RecaffeError as fault:
        return fault
    return specs(node.outputs)


def _evaluate(node: Node) -> None:
    """Work out now what follows from weights alone, and arithmetic on shapes."""
    arrays = [given.data for given in specs(node.inputs) if given.data is not None]
    if not node.is_pure or len(arrays) < len(node.inputs):
        return
    is_constant = all(value.constant is not None for value in node.inputs) and not _swells(node)
    if is_constant or all(output.size <= _SHAPE_SIZE for output in specs(node.outputs)):
        with node.origin.error_context():
            for value, array in zip(node.outputs, node.op(*arrays)):
                value.spec, value.constant = Spec.of(array), Tensor(array) if is_constant else None


def _swells(node: Node) -> bool:
    """Whether the file is better off with the operator, as for 8-bit weights or a large mask of ones."""
    before, after = (sum(spec.size for spec in specs(side)) for side in (node.inputs, node.outputs))
    kind = node.op.type_name
    return kind.endswith("Dequantize") or (kind in RULES and 0 < before < after - _MOST_GROWTH)

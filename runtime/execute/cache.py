"""A program: some nodes, and the executables that have been compiled for them. Threads share it."""

import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from recaffe.proto import WorkspaceError
from recaffe.runtime.compile.pipeline import Assumptions, Settings, Source, compile_partition
from recaffe.runtime.execute.executable import Executable
from recaffe.runtime.graph.ir import Node, Value
from recaffe.runtime.graph.placement import REFERENCE
from recaffe.runtime.graph.tensor import UNWRITTEN

T = TypeVar("T")

_EXECUTABLES_KEPT = 32  # for each partition
# A weight may change twice, and once more for every so many runs. After that it is an input for good.
_FREE_CHANGES, _RUNS_PER_CHANGE = 2, 500

_compiling = threading.RLock()


def lru_get(cache: OrderedDict[Hashable, T], key: Hashable, make: Callable[[], T], most: int) -> T:
    if key not in cache:
        cache[key] = make()
        if len(cache) > most:
            cache.popitem(last=False)
    cache.move_to_end(key)
    return cache[key]


class Program:
    """It is cut into partitions where shapes depend on data. The node there is interpreted."""

    def __init__(
        self,
        name: str,
        nodes: Sequence[Node],
        numbers: Mapping[Value, int],
        results: Collection[Value],
        settings: Settings,
    ) -> None:
        reads = {value: position for position, node in enumerate(nodes) for value in node.inputs}
        self.source = Source(name, nodes, numbers, reads | dict.fromkeys(results, math.inf))
        self._settings, self.runs = settings, 0
        self.written = {numbers[value]: node for node in nodes for value in node.outputs}
        self.inputs = {numbers[value]: value for value in reads if numbers[value] not in self.written}
        state, data = {value.name for value in results}, data_inputs(nodes, results)
        own = {number for number, value in self.inputs.items() if value.name in state}
        fed = {value for value in self.inputs.values() if value.name in (settings.inputs or ())}
        # Only their place says that these are data. One that is a whole number may be a setting too, like the
        # 0 that starts a Range, and shapes may follow from it.
        self._presumed = {numbers[x] for x in data - fed if not x.producer} - own
        data |= fed
        flowing = {number for number, value in self.inputs.items() if value in data or value.producer}
        self.varying = {*self.written, *own, *flowing}  # values that are never built in
        self._free = self.varying - own | set(map(numbers.__getitem__, data))
        self._has_symbols = any(node.origin.engine != REFERENCE for node in nodes)
        # By input: the changes that it has left, and as of which run.
        self._credit: dict[int, tuple[float, int]] = {}
        self.executables: dict[int, tuple[Executable, ...]] = {}  # by the position of their first node

    def let_vary(self, numbers: Collection[int]) -> None:
        """Never build in the values of these inputs."""
        self.varying.update(numbers)
        self._presumed.difference_update(numbers)

    def compile(
        self, start: int, values: list[Any], tried: Container[Executable], general: bool = True
    ) -> None:
        """Add an executable for these inputs, unless another thread has added any that were not `tried`."""
        with _compiling:
            known = self.executables.get(start, ())
            if all(executable in tried for executable in known):
                kept = [executable for executable in known if self._learn_from(executable, values)]
                repays = self._settings.least_work <= 1 or any(each.owners or each.gpus for each in known)
                # `known` keeps the packed weights that did not change alive until the new one has them.
                new = self._compile(start, values, general and repays and self._has_symbols)
                self.executables[start] = (new, *kept)[:_EXECUTABLES_KEPT]

    def _learn_from(self, executable: Executable, values: list[Any]) -> bool:
        """Note why an executable does not suit these inputs, and say whether it may suit others."""
        resized = (
            k for k, key in executable.keys.items() if values[k] is not None and values[k].key[0] != key[0]
        )
        self._free.update(resized)
        changed = [number for number, tensor in executable.assumed.items() if values[number] is not tensor]
        for number in changed:
            credit, when = self._credit.get(number, (_FREE_CHANGES, self.runs))
            if (credit, when) == (_FREE_CHANGES, self.runs) or when != self.runs:
                credit = min(credit + (self.runs - when) / _RUNS_PER_CHANGE, _FREE_CHANGES) - 1
            self._credit[number] = credit, self.runs
            # A one-off net whose weights change at once, as in a gradient check, will not repay packing them.
            if credit < 0 or (self._settings.least_work > 1 and self.runs <= 2):
                self.varying.add(number)
        return not changed

    def _compile(self, start: int, values: list[Any], general: bool) -> Executable:
        if not start:
            require_fed({self.inputs[k]: values[k] for k in self.inputs}, self.source.nodes)
            whole = {k for k in self.inputs if values[k].key[1].kind in "iub"}  # indices and masks
            self._free |= whole
            self.varying -= {k for k in whole & self._presumed if not values[k].key[0]}
            self._presumed = set()
        for free in (self._free, ()) if general else ((),):
            try:
                assumptions = Assumptions(self.varying, free)
                return Executable(compile_partition(self.source, start, values, assumptions, self._settings))
            except Exception:
                # Someone's own shape rule may want real integers. A true fault shows again without symbols.
                if not free:
                    raise
        raise AssertionError


def data_inputs(nodes: Sequence[Node], results: Iterable[Value]) -> set[Value]:
    """What reaches a result as the first input of every operator on the way: data, not weights."""
    flowing = set(results)
    for node in reversed(nodes):
        if node.inputs and not flowing.isdisjoint(node.outputs):
            flowing.update(node.inputs[1:] if node.op.looks_up else node.inputs[:1])
    return flowing


def require_fed(inputs: Mapping[Value, Any], nodes: Iterable[Node]) -> None:
    if missing := [value for value, tensor in inputs.items() if tensor is UNWRITTEN]:
        (first, *others), node = missing, next(node for node in nodes if missing[0] in node.inputs)
        names = ", ".join(value.name for value in others[:4]) + ", ..." * (len(others) > 4)
        fault = f"blob {first.name!r} has no value; feed it, or run the net that fills it"
        node.origin.fail(WorkspaceError(fault + f" (nor have {len(others)} more: {names})" * bool(others)))


if hasattr(os, "register_at_fork"):  # a child must not inherit the lock in mid-compile
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )

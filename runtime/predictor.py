"""Predictor: an init net and a predict net, as a function from arrays to arrays."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from recaffe.operators.spec import Shape, Spec
from recaffe.proto import NetDef, NetSource, WorkspaceError, load_net
from recaffe.proto.errors import suggestion
from recaffe.runtime.file_access import require_no_files
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.parsing import net_outputs, read_first, unread_outputs
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor
from recaffe.runtime.workspace import Workspace

T = TypeVar("T")

# What a layer calls the first of its parameters.
_PARAMETER_PORTS = ("w", "scale", "slope")


def input_names(net: NetDef, graph: Graph, filled: Container[str]) -> list[str]:
    """The blobs to feed: those that an operator reads and nothing fills, in declared order.

    Published init nets often fill the input too, with a dummy. Then it is the first declared.
    """
    read = [value.name for value in graph.inputs]
    names = list(dict.fromkeys([*filter(set(read).__contains__, net.external_input), *read]))
    return [name for name in names if name not in filled] or names[:1]


def by_name(names: Collection[str], given: Sequence[tuple[str, T]]) -> dict[str, T]:
    """What is given without a name goes, in order, to those of `names` that are not named."""
    named = {name: value for name, value in given if name}
    free = [name for name in names if name not in named]
    unnamed = [value for name, value in given if not name]
    if len(unnamed) > len(free):
        fault = f"got {len(given)} inputs, but the net takes: {', '.join(names)}"
        raise WorkspaceError(f"{fault}; to feed a blob that the init net fills, give its name")
    return named | dict(zip(free, unnamed))


def load_pair(init_net: NetSource, predict_net: NetSource) -> tuple[NetDef, NetDef]:
    """Both nets. They are swapped if the second needs nothing, and the first needs what the second gives."""
    init, predict = load_net(init_net), load_net(predict_net)
    filled = {name for op in predict.op for name in op.output}
    if not any(read_first(predict.op)) and not filled.isdisjoint(read_first(init.op)):
        raise WorkspaceError("the nets are swapped: the init net, which fills the weights, comes first")
    return init, predict


def _is_parameter(value: Value, spec: Spec, reader: Node) -> bool:
    """Whether it is a layer's parameter, or a table (not a dummy for one) whose rows are looked up."""
    ports = [port.name for port in reader.op.signature.inputs]
    if reader.op.looks_up and "indices" in ports:
        return value is reader.inputs[0] and spec.size > 1
    return len(ports) > 1 and ports[1] in _PARAMETER_PORTS and value in reader.inputs[1:]


class Predictor:
    """Runs a model in a workspace of its own. It can read `parent`'s blobs, and never changes them.

    A `device` of "cpu", "cuda" or "cuda:1" runs it there, whatever its options say.
    Several threads may call `run` at once. A model that reads or writes files needs `allow_files`.
    A pickled Predictor carries its weights, so its init net does not run again.
    `inputs` and `outputs` name the blobs that `run` takes and gives.
    """

    def __init__(
        self,
        init_net: NetSource,
        predict_net: NetSource,
        parent: Workspace | None = None,
        *,
        device: str | None = None,
        allow_files: bool = False,
    ) -> None:
        init, predict = load_pair(init_net, predict_net)
        if not (predict.op or predict.external_output):
            raise WorkspaceError("the predict net is empty: it has no operators and no outputs")
        self._definition = NetDef()
        self._definition.CopyFrom(predict)
        for net in () if allow_files else (init, self._definition):
            require_no_files(net)
        self._weights = Workspace(parent, isolated=True, device=device)
        self._weights.run_net_once(init)
        self._start()

        graph, own = self.net.graph, self._weights.local_blobs()
        self._accepted = list(
            dict.fromkeys([*self._definition.external_input, *(v.name for v in graph.inputs)])
        )
        self.inputs = input_names(self._definition, graph, set(own))
        # What the parent holds is left to it, unless the caller passes more arrays than the rest takes.
        self._unfilled = [
            n for n in self.inputs if (b := self._weights.find_blob(n)) is None or b.content is UNWRITTEN
        ]
        self._all_filled = all(value.name in own for value in graph.inputs)
        self.outputs = list(self._definition.external_output) or [
            value.name for value in unread_outputs(graph)
        ]

    def _start(self) -> None:
        self.workspace = Workspace(self._weights, isolated=True)
        self.net = self.workspace.create_net(self._definition)
        self._idle = [self.workspace]
        self._declared = list(self._definition.external_input)
        self._fed: set[str] = set()  # the blobs that the same calls would have fed in Caffe2

    def __getstate__(self) -> dict[str, Any]:
        blobs = filter(None, map(self._weights.find_blob, [*self._accepted, *self.outputs]))
        arrays = {blob.name: tensor.array for blob in blobs if (tensor := blob.read()) is not UNWRITTEN}
        rebuilt = ("workspace", "net", "_idle", "_declared", "_fed")
        state = {key: value for key, value in vars(self).items() if key not in rebuilt}
        return state | {"_weights": (arrays, self._weights.device, self._weights.root_folder)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        arrays, device, root_folder = state["_weights"]
        self._weights = Workspace(device=device).child({name: Tensor(x) for name, x in arrays.items()})
        self._weights.root_folder = root_folder
        self._start()

    def run(self, inputs: Sequence[Any] | Mapping[str, Any] | np.ndarray) -> list[Any]:
        """Give the outputs for a list of inputs, a dict of them by name, or a single array.

        What a call feeds stays for later calls. A list goes to the declared inputs in order, as in Caffe2,
        unless that would leave an input unfed or overwrite a weight.
        """
        if isinstance(inputs, Mapping):
            named = inputs
            for name in named:
                if not self._accepts(name):
                    raise WorkspaceError(f"the net has no input {name!r}{suggestion(name, self._accepted)}")
            self._fed.update(named)
        else:
            named = self._by_position(inputs)
        try:
            session = self._idle.pop()
        except IndexError:
            session = self._new_session()
        try:
            for name, value in named.items():
                session.feed_blob(name, value)
            session.run_net(self._definition.name)
            return [session.fetch_blob(name) for name in self.outputs]
        finally:
            self._idle.append(session)

    def _accepts(self, name: str) -> bool:
        return name in self._accepted

    def _by_position(self, inputs: Sequence[Any] | np.ndarray) -> dict[str, Any]:
        arrays = [inputs] if isinstance(inputs, np.ndarray | str | bytes) else list(inputs)
        named = dict(zip(self._declared, arrays))
        fits = len(arrays) <= len(self._declared) and all(
            n in named or n in self._fed for n in self._unfilled
        )
        if fits and not any(map(self._overwrites_weight, named, named.values())):
            self._fed.update(named)
            return named
        for names in self._other_orders(fits):
            if len(arrays) <= len(names):
                return dict(zip(names, arrays))
        raise WorkspaceError(
            f"got {len(arrays)} inputs, but the net takes {len(self.inputs)}: {', '.join(self.inputs)}"
        )

    def _other_orders(self, fits: bool) -> Iterator[list[str]]:
        """Where positional inputs may go, best first. Weights are fed only if nothing else is left."""
        yield self._unfilled
        others = {value.name for value in self.net.graph.inputs}.difference(*self._weight_names)
        for names in (self.inputs, self._accepted):
            yield [name for name in names if name in others]
        if fits:
            yield self._declared
        yield self._accepted if self._all_filled else self.inputs

    def _overwrites_weight(self, name: str, array: Any) -> bool:
        """An array in the very shape of a constant is taken to replace a default."""
        parameters, constants = self._weight_names
        return name in parameters or (name in constants and constants[name] != getattr(array, "shape", None))

    @cached_property
    def _weight_names(self) -> tuple[set[str], dict[str, Shape]]:
        """The layers' parameters, and the shapes of the other constants that the init net fills.

        Nothing marks a weight. Those constants have several values, not all zero, and are not the data.
        """
        graph, parameters, constants = self.net.graph, set(), {}
        data = graph.upstream(net_outputs(self._definition, graph))
        for value in graph.inputs:
            blob = self._weights.find_blob(value.name)
            if blob is None or value.name in self._unfilled:
                continue
            spec, is_own = blob.spec(), self._all_filled or value.name not in self.inputs
            if any(_is_parameter(value, spec, node) for node in value.uses):
                parameters.add(value.name)
            elif is_own and value not in data and spec.size > 1 and np.count_nonzero(blob.read().array):
                constants[value.name] = spec.shape
        return parameters, constants

    def _new_session(self) -> Workspace:
        """Each caller at work has its own activations. All share the weights and the executables."""
        session = Workspace(self._weights, isolated=True)
        session._share(self.net.code)
        return session

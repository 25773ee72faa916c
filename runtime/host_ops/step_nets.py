"""How a saved RecurrentNetwork ties its step net to its inputs, states and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from recaffe.operators import require
from recaffe.proto import NetDef
from recaffe.proto.files import parse
from recaffe.runtime.graph.building import Nested
from recaffe.runtime.graph.ir import Graph, Node


class Link(NamedTuple):
    """In step t, blob `inner` of a step net is `window` rows of `outer`, from row t + `offset` on."""

    inner: str
    outer: str
    offset: int
    window: int = 1


class Recurrent(Nested):
    """The arguments that RecurrentNetwork and its gradient share."""

    step_net: NetDef | None = None
    timestep: str = "timestep"
    recurrent_states: tuple[str, ...] = ()
    initial_recurrent_state_ids: tuple[int, ...] = ()
    link_internal: tuple[str, ...] = ()
    link_external: tuple[str, ...] = ()
    link_offset: tuple[int, ...] = ()
    link_window: tuple[int, ...] = ()
    alias_src: tuple[str, ...] = ()
    alias_dst: tuple[str, ...] = ()
    alias_offset: tuple[int, ...] = ()
    backward_step_net: NetDef | None = None
    backward_link_internal: tuple[str, ...] = ()
    backward_link_external: tuple[str, ...] = ()
    backward_link_offset: tuple[int, ...] = ()
    param: tuple[int, ...] = ()
    param_grads: tuple[str, ...] = ()
    outputs_with_grads: tuple[int, ...] = ()
    input_names: tuple[str, ...] = ()  # the step nets' names for the inputs, if those may have been renamed
    recompute_blobs_on_backward: tuple[str, ...] = ()  # the backward step net does that itself
    enable_rnn_executor: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 1) -> Self:
        """Until 2017, step nets were saved as text."""
        given = {name: value for name, value in arguments.items() if not name.startswith("rnn_executor")}
        for name in ("step_net", "backward_step_net"):
            if isinstance(text := given.get(name), bytes):
                given[name] = parse(NetDef, text, name) if text else NetDef()
        return super().from_arguments(given, outputs)

    def __post_init__(self) -> None:
        require(self.step_net is not None, "needs a `step_net` argument")
        for names in (
            ("recurrent_states", "initial_recurrent_state_ids"),
            ("link_internal", "link_external", "link_offset", *["link_window"] * bool(self.link_window)),
            ("alias_src", "alias_dst", "alias_offset"),
            ("backward_link_internal", "backward_link_external", "backward_link_offset"),
            ("param", *["param_grads"] * bool(self.param_grads)),
        ):
            require(len({len(getattr(self, n)) for n in names}) == 1, f"{', '.join(names)} differ in length")

    @property
    def step(self) -> Graph:
        return self.bodies["step_net"]

    @property
    def links(self) -> list[Link]:
        windows = self.link_window or [1] * len(self.link_offset)
        return list(map(Link, self.link_internal, self.link_external, self.link_offset, windows))

    @property
    def backward_links(self) -> list[Link]:
        sides = self.backward_link_internal, self.backward_link_external, self.backward_link_offset
        return list(dict.fromkeys(map(Link, *sides)))

    def writer(self, state: str) -> Link:
        """The link by which a step adds a row to a state. The state starts with `offset` rows."""
        found = [link for link in self.links if link.outer == state and link.inner in self.step.written]
        require(found, f"step net {self.step.name!r} writes no blob that is linked to the state {state!r}")
        return max(found, key=lambda link: link.offset)

    def forward_names(self) -> Sequence[str]:
        return self.input_names or self.origin.inputs

    def outer_names(self) -> list[str]:
        self._check_links()
        own = {self.timestep, *self.link_internal}
        names = [value.name for value in self.step.inputs if value.name not in own]
        for name in names:
            fault = f"step net {self.step.name!r} overwrites {name!r}, which all steps share"
            require(name not in self.step.written, f"{fault}; make it a recurrent state")
        return names

    def _check_links(self) -> None:
        assert self.step_net is not None
        net, inputs, states = f"step net {self.step.name!r}", self.forward_names(), self.recurrent_states
        blobs = {*self.step_net.external_input, *self.step.written, *(x.name for x in self.step.inputs)}
        for link in self.links:
            fault = f"{net} links {link.inner!r} to {link.outer!r}"
            require(link.outer in (*states, *inputs), f"{fault}, which is neither a state nor an input")
            require(link.inner in blobs, f"{fault}, but has no blob {link.inner!r}")
            require(
                link.offset >= 0 and link.window > 0,
                f"{fault} with offset {link.offset}, window {link.window}",
            )
        for state, position in zip(states, self.initial_recurrent_state_ids):
            require(
                0 <= position < len(inputs), f"no input gives the state {state!r} of {net} its first value"
            )
            writer = self.writer(state)
            fits = all(k.offset + k.window <= writer.offset + 1 for k in self.links if k.outer == state)
            require(fits, f"{net} should write one row of {state!r}, after those that it reads")
        for source in self.alias_src:
            require(source in states, f"an output is an alias of {source!r}, which is no state of {net}")

    def random_nodes(self) -> list[Node]:
        return [node for node in _all_nodes(self.step) if node.op.random]


def _all_nodes(graph: Graph) -> list[Node]:
    return [
        n for node in graph.nodes for n in (node, *(n for b in node.bodies.values() for n in _all_nodes(b)))
    ]

"""Adding a RecurrentNetwork to a net. `rnn_cell` has the usual cells ready made."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from caffe2.python import workspace
from caffe2.python._gradient_registry import GradientSlice, differentiate
from caffe2.python._nets import Net
from caffe2.python._references import BlobReference, CreateOperator, references
from recaffe.proto import NetDef, OperatorDef, RecaffeError, make_argument
from recaffe.runtime.graph.writing import operator_def

__all__ = ["recurrent_net", "retrieve_step_blobs", "set_rnn_executor_config"]

# A step net's blob, the sequence or state that it is a row of, and which row, counted from the step.
_Link = tuple[str, str, int]


def recurrent_net(
    net: Net,
    cell_net: Net,
    inputs: Sequence[tuple[Any, Any]],
    initial_cell_inputs: Sequence[tuple[Any, Any]],
    links: Mapping[Any, Any],
    timestep: Any = None,
    scope: str | None = None,
    outputs_with_grads: Iterable[int] = (0,),
    recompute_blobs_on_backward: Iterable[Any] | None = None,
    forward_only: bool = False,
) -> tuple[BlobReference, ...]:
    """Run `cell_net` once for each step. For each state this gives its value after every step, and its last.

    `inputs` pairs blobs of `cell_net` with the sequences that they step through, and `initial_cell_inputs`
    pairs the blobs in which it finds its states with their first values. `links` maps each of the latter to
    the blob that holds its next value. Gradients flow back only from the outputs in `outputs_with_grads`.
    """
    scope, following = scope or net.NextName("recurrent"), {str(a): str(b) for a, b in links.items()}
    sequences, initial = (
        {str(inner): references(outer)[0] for inner, outer in side} for side in (inputs, initial_cell_inputs)
    )
    if missing := [name for name in initial if name not in following]:
        raise RecaffeError(
            f"`links` does not say which blob of step net {cell_net.Name()!r} follows {missing[0]!r}"
        )
    clock, step = "timestep" if timestep is None else str(timestep), NetDef()
    step.CopyFrom(cell_net.Proto())
    own = {clock, *sequences, *initial}
    shared = [BlobReference(name) for name in dict.fromkeys(_read_first(step.op)) if name not in own]
    given = [*sequences.values(), *initial.values(), *shared]
    states = {name: f"{scope}/{name}_states" for name in initial}
    rows = [
        link for name, state in states.items() for link in ((name, state, 0), (following[name], state, 1))
    ]
    rows += [(name, str(sequence), 0) for name, sequence in sequences.items()]
    outputs = [following[name] + suffix for name in states for suffix in ("_all", "_last")]
    arguments = {
        "recurrent_states": list(states.values()),
        "initial_recurrent_state_ids": [len(sequences) + k for k in range(len(states))],
        "alias_src": [state for state in states.values() for _ in range(2)],
        "alias_dst": outputs,
        "alias_offset": [1, -1] * len(states),
        **_link_arguments("link", rows),
    }
    if not forward_only:
        positions = {str(blob): k for k, blob in enumerate(given) if k >= len(given) - len(shared)}
        arguments |= _backward_arguments(step, rows, positions)
        arguments["outputs_with_grads"] = list(outputs_with_grads)
        arguments["recompute_blobs_on_backward"] = list(map(str, recompute_blobs_on_backward or ()))
    step.external_input[:] = dict.fromkeys([*step.external_input, *_read_first(step.op)])
    outputs_and_steps = [*map(BlobReference, outputs), f"{scope}/step_workspaces"]
    made = net.RecurrentNetwork(given, outputs_and_steps, step_net=step, timestep=clock, **arguments)
    return tuple(made[:-1])


def _read_first(operators: Iterable[OperatorDef]) -> Iterator[str]:
    """Unlike the runtime's function, this looks into no sub-net: those of a loop have names of their own."""
    written: set[str] = set()
    for op in operators:
        yield from (name for name in op.input if name not in written)
        written.update(op.output)


def _link_arguments(prefix: str, links: Sequence[_Link]) -> dict[str, Any]:
    sides = ("internal", "external", "offset")
    return {f"{prefix}_{side}": [link[k] for link in links] for k, side in enumerate(sides)}


def _backward_arguments(step: NetDef, links: Sequence[_Link], shared: Mapping[str, int]) -> dict[str, Any]:
    """Differentiate a step net. That may add to it, to keep what it would overwrite."""
    result = differentiate(step.op, {name: f"{name}_grad" for name, _, offset in links if offset})
    forward, operators = NetDef(op=result.forward(step.op)), result.operators
    del step.op[:]
    step.op.extend(forward.op)
    backward_links = [(f"{name}_grad", f"{outer}_grad", 1) for name, outer, offset in links if offset]
    taken = {name for name, _, _ in backward_links}

    def own_gradient(name: str) -> str:
        """Dense, and in a blob that no other link has."""
        grad, own = result.input_gradients[name], f"{name}_grad_linked"
        if isinstance(grad, GradientSlice):
            operators.append(operator_def("SparseToDense", [*grad, name], [own]))
        elif grad in taken:
            operators.append(operator_def("Copy", [grad], [own]))
        else:
            own = grad
        taken.add(own)
        return own

    reached = result.input_gradients
    backward_links += [
        (own_gradient(n), f"{outer}_grad", 0) for n, outer, at in links if not at and n in reached
    ]
    params = {position: own_gradient(name) for name, position in shared.items() if name in reached}
    reads = dict.fromkeys(_read_first(operators))
    return {
        "backward_step_net": NetDef(name=f"{step.name}_grad", op=operators, external_input=reads),
        "param": list(params),
        "param_grads": list(params.values()),
        **_link_arguments("backward_link", backward_links),
    }


def set_rnn_executor_config(
    rnn_op: OperatorDef, num_threads: int | None = None, max_cuda_streams: int | None = None
) -> None:
    """Note settings for Caffe2's executor, which change nothing here."""
    assert rnn_op.type in ("RecurrentNetwork", "RecurrentNetworkGradient"), f"{rnn_op.type} is not recurrent"
    settings = {"num_threads": num_threads, "max_cuda_streams": max_cuda_streams}
    rnn_op.arg.extend(make_argument(f"rnn_executor.{k}", v) for k, v in settings.items() if v is not None)


def retrieve_step_blobs(net: Net, prefix: str = "rnn") -> list[bytes]:
    """Put each blob of each step of the net's last run in the workspace, and give their names."""
    names: list[bytes] = []
    for number, op in enumerate((op for op in net.Proto().op if op.type == "RecurrentNetwork"), 1):
        steps, listing = BlobReference(op.output[-1]), BlobReference(f"{prefix}_{number}")
        workspace.RunOperatorOnce(
            CreateOperator("RecurrentNetworkBlobFetcher", steps, listing, prefix=prefix)
        )
        names += workspace.FetchBlob(listing).tolist()
    return names

"""The graph passes as NetDef in, NetDef out."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.proto import DeviceOption, NetDef, NetSource, OperatorDef, RecaffeError, load_net
from recaffe.proto.arguments import sub_nets
from recaffe.proto.errors import suggestion
from recaffe.runtime.graph.constants import array_of
from recaffe.runtime.graph.inference import infer_what_is_known
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.parsing import Parser, net_outputs, overwritten_inputs
from recaffe.runtime.graph.passes import cleanup, folding, recognition
from recaffe.runtime.graph.passes.decomposition import decompose
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.graph.writing import fill_for, write_operators
from recaffe.runtime.predictor import input_names, load_pair

__all__ = ["DEFAULT_PASSES", "PASSES", "register_pass", "rules"]

# A pass is a function that edits a graph and says how many changes it made.
Pass = Callable[[Graph], int]
Rule = Callable[[Graph, Node], bool]
# What a net is fed, by blob name: an example array, a Spec, or the shape of a float32 tensor.
Inputs = Mapping[str, Any]

_MOST_ROUNDS = 100
USER_PASSES: dict[str, Pass] = {}


def rules(*steps: Rule) -> Pass:
    """A pass that offers every node to each rule in turn."""
    return lambda graph: sum(graph.sweep(rule) for rule in steps)


def _tidily(*steps: Rule) -> Pass:
    """The same, for rules that leave operators behind which only the replaced ones read."""

    def run(graph: Graph) -> int:
        fired = 0
        for rule in steps:
            unread = {node for node in graph.nodes if not any(value.is_needed for value in node.outputs)}
            if count := graph.sweep(rule):
                cleanup.remove_dead_operators(graph, spared=unread)
            fired += count
        return fired

    return run


def _built_in(lossy: bool) -> dict[str, Pass]:
    return {
        "identity_op_clean": rules(cleanup.drop_identity, partial(cleanup.drop_cast_pair, lossy=lossy)),
        "remove_dead_ops": cleanup.remove_dead_operators,
        "merge_common_subexpressions": cleanup.merge_common_subexpressions,
        "recognize_norms": _tidily(recognition.recognize_standardizing, recognition.absorb_norm_affine),
        "fold_constants": rules(folding.fold_constant),
        "fold_affine": _tidily(folding.fold_into_layer),
        "decompose": _tidily(decompose),
    }


PASSES = tuple(_built_in(False))
DEFAULT_PASSES = tuple(name for name in PASSES if name != "decompose")


def register_pass(name: str, function: Pass) -> None:
    """Give a pass of your own a name for `optimize`. `recaffe optimize --plugin` also runs it by default."""
    if name in PASSES:
        raise RecaffeError(f"{name!r} is one of recaffe's own passes; choose another name")
    USER_PASSES[name] = function


@dataclass(frozen=True)
class Optimized:
    """The nets that `optimize_model` gives, and what it did to them."""

    init_net: NetDef
    predict_net: NetDef
    changes: dict[str, int]  # how often each pass fired
    folded: list[str]  # blobs of the init net whose values are now built in, so that feeding them does less


def optimize(
    net: NetSource,
    passes: Sequence[str | Pass] = DEFAULT_PASSES,
    keep: Collection[str] = (),
    *,
    inputs: Inputs | None = None,
    lossy: bool = False,
) -> NetDef:
    """A rewritten copy of a net. Its declared outputs and the blobs in `keep` have the same names and values.

    `inputs` tells the passes shapes and types; the result may then hold only for those. Without it,
    an input that a float operator reads is taken to be float32. With `lossy`, a
    cast to a narrower float and back is removed too.
    """
    return optimize_model(None, net, passes, keep, inputs=inputs, lossy=lossy).predict_net


def optimize_model(
    init_net: NetSource | None,
    predict_net: NetSource,
    passes: Sequence[str | Pass] = DEFAULT_PASSES,
    keep: Collection[str] = (),
    *,
    inputs: Inputs | None = None,
    lossy: bool = False,
) -> Optimized:
    """`optimize` for a pair of nets, so that weights can be folded. They go in a new init net.

    What the init net fills is taken for a weight unless it is plainly the data, or is in `keep` or
    `inputs`. With no init net, any constants that are made are filled by the predict net itself.
    """
    chosen = _choose(passes, lossy)
    init, net = (None, load_net(predict_net)) if init_net is None else load_pair(init_net, predict_net)
    keep = [keep] if isinstance(keep, str) else list(map(str, keep or ()))
    graph = _editable(net, keep)
    _describe_inputs(graph, net, inputs or {})
    if init:
        _mark_weights(graph, net, init, {*(inputs or ()), *keep})
    weights = {value: len(value.uses) for value in graph.inputs if value.constant is not None}
    changes = _run(graph, chosen, strict=bool(inputs))
    folded = [value.name for value, uses in weights.items() if len(value.uses) < uses]
    return Optimized(*_write(graph, init, net, keep), changes, folded)


def _choose(passes: Sequence[str | Pass], lossy: bool) -> list[tuple[str, Pass]]:
    known = _built_in(lossy) | USER_PASSES
    passes = [passes] if isinstance(passes, str) else passes
    for name in passes:
        if not callable(name) and name not in known:
            raise RecaffeError(
                f"there is no pass {name!r}{suggestion(str(name), known)}; the passes are {', '.join(known)}"
            )
    return [(p, known[p]) if isinstance(p, str) else (getattr(p, "__name__", "pass"), p) for p in passes]


def _editable(net: NetDef, keep: Collection[str]) -> Graph:
    graph = Parser(editing=True).parse(net)
    names = [*graph.written, *(value.name for value in graph.inputs), *net.external_input]
    for name in keep:
        if name not in names:
            raise RecaffeError(
                f"cannot keep {name!r}: net {net.name!r} has no such blob{suggestion(name, names)}"
            )
    outputs = net_outputs(net, graph)
    graph.set_results(
        [*outputs, *overwritten_inputs(graph), *(graph.written[n] for n in keep if n in graph.written)]
    )
    bound = (value for node in graph.nodes for value in (*node.inputs, *node.outputs) if value.is_bound)
    fixed = Counter(value.name for value in {*graph.inputs, *graph.results, *bound})
    graph.contested = frozenset(name for name, count in fixed.items() if count > 1)
    return graph


def _weights(init: NetDef) -> dict[str, Tensor]:
    """What an init net is sure to give: not what it draws at random, reads or loads."""
    graph = Parser(editing=True).parse(init)
    values: dict[Value, Array] = {}
    for node in graph.nodes:
        if node.is_pure and not node.bodies and all(value in values for value in node.inputs):
            with node.origin.error_context():
                values |= dict(zip(node.outputs, node.op(*(values[value] for value in node.inputs))))
    return {name: Tensor(values[value]) for name, value in graph.written.items() if value in values}


def _describe_inputs(graph: Graph, net: NetDef, inputs: Inputs) -> None:
    by_name = {value.name: value for value in graph.inputs}
    for name, given in inputs.items():
        if name not in by_name and name not in net.external_input:
            raise RecaffeError(f"net {net.name!r} has no input {name!r}{suggestion(name, by_name)}")
        spec = Spec.of(given).like() if isinstance(given, np.ndarray) else given
        by_name.get(name, Value(name)).spec = spec if isinstance(spec, Spec) else Spec(tuple(spec))


def _mark_weights(graph: Graph, net: NetDef, init: NetDef, fed: Collection[str]) -> None:
    """Published init nets fill the input too, with a dummy. Nor is the net's own state a constant."""
    filled, weights = {name for op in init.op for name in op.output}, _weights(init)
    data = [node.inputs[0] for node in graph.nodes if node.inputs and not node.op.foldable]
    if filled.issuperset(value.name for value in graph.inputs):
        data += graph.results
    varying = {
        *fed,
        *input_names(net, graph, filled),
        *graph.written,
        *(x.name for x in graph.upstream(data)),
    }
    for value in graph.inputs:
        if value.name in weights and value.name not in varying:
            value.constant, value.spec = weights[value.name], weights[value.name].spec


def _run(graph: Graph, passes: list[tuple[str, Pass]], strict: bool) -> dict[str, int]:
    """Repeat the passes until none fires. Two of them undo each other, so with both it is one round."""
    changes = dict.fromkeys((name for name, _ in passes), 0)
    for _ in range(_MOST_ROUNDS):
        before = sum(changes.values())
        infer_what_is_known(graph, strict)
        for name, run in passes:
            changes[name] += run(graph)
            graph.verify()
        if sum(changes.values()) == before or {"decompose", "recognize_norms"} <= set(changes):
            return changes
    raise RecaffeError(f"the passes were still changing the net after {_MOST_ROUNDS} rounds: {changes}")


def _write(graph: Graph, init: NetDef | None, net: NetDef, keep: Collection[str]) -> tuple[NetDef, NetDef]:
    given = set(graph.inputs)
    made = {x: node for node in graph.nodes for x in node.inputs if x.producer is None and x not in given}
    filled = {name for op in init.op for name in op.output} if init else set()
    operators = write_operators(graph, {*net.external_input, *filled, *(value.name for value in given)})
    fills = []
    for value, reader in made.items():
        assert value.constant is not None
        fills.append(fill_for(value.name, array_of(value.constant)))
        if reader.origin.device.ByteSize():
            fills[-1].device_option.CopyFrom(reader.origin.device)
    # An input that was read and no longer is goes, if the init net filled it. Others are the caller's.
    dropped = {value.name for value in given if not value.uses and value.constant is not None} - {
        *keep,
        *net.external_output,
    }
    new_net = _with_operators(net, operators if init else fills + operators)
    if net.external_input:
        new_net.external_input[:] = [n for n in net.external_input if n not in dropped] + [
            v.name for v in made if init
        ]
    return _with_operators(init, [*_without(init.op, dropped), *fills]) if init else NetDef(), new_net


def _without(operators: Sequence[OperatorDef], dropped: set[str]) -> list[OperatorDef]:
    read = {name for op in operators for name in op.input}
    return [
        op
        for op in operators
        if not op.output or not dropped.issuperset(op.output) or not read.isdisjoint(op.output)
    ]


def _with_operators(net: NetDef, operators: Iterable[OperatorDef]) -> NetDef:
    copy = NetDef()
    copy.CopyFrom(net)
    del copy.op[:]
    copy.op.extend(operators)
    written = {name for op in copy.op for name in op.output}
    gone = {name for op in net.op for name in op.output} - written - set(net.external_input)
    copy.external_output[:] = [name for name in net.external_output if name not in gone]
    return copy


def set_device(net: NetSource, device: DeviceOption | None) -> NetDef:
    """A copy of a net that runs wholly on `device`, or with None names no device. Random seeds stay."""
    copy = NetDef()
    copy.CopyFrom(load_net(net))
    for holder in _device_holders(copy):
        seed = holder.device_option.random_seed if holder.device_option.HasField("random_seed") else None
        holder.ClearField("device_option")
        if seed is not None:
            holder.device_option.random_seed = seed
    if device is not None:
        copy.device_option.MergeFrom(device)
    return copy


def _device_holders(net: NetDef) -> Iterator[NetDef | OperatorDef]:
    yield net
    for op in net.op:
        yield op
        for argument in op.arg:
            for body in sub_nets(argument):
                yield from _device_holders(body)

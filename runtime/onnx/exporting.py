"""From a Caffe2 model to an ONNX one."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from onnx import ModelProto

from recaffe.operators import Spec, require
from recaffe.operators.detection.proposals import Decoding
from recaffe.proto import NetDef, NetSource, WorkspaceError, load_net
from recaffe.proto.errors import suggestion
from recaffe.runtime.graph.host import ControlFlow
from recaffe.runtime.graph.ir import Graph, Node, Value
from recaffe.runtime.graph.parsing import Parser, net_outputs
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.onnx import (  # noqa: F401  (they fill the tables of rules)
    export_control,
    export_detection,
    export_forms,
    export_int8,
    export_layers,
    export_recurrent,
    export_rules,
)
from recaffe.runtime.onnx.probes import FIRST_VARIATION, ONE, ZERO, Axis
from recaffe.runtime.onnx.steps import Body, Dims, End, as_model
from recaffe.runtime.onnx.tidying import tidied
from recaffe.runtime.onnx.translator import Translator, has_rule, prepare
from recaffe.runtime.onnx.writer import dtype_of
from recaffe.runtime.predictor import load_pair
from recaffe.runtime.version import VERSION
from recaffe.runtime.workspace import Workspace

# For some inputs, a name for each axis that is free and a number for each of the others.
InputDims = Mapping[str, Sequence[int | str]]
# Axes that change together: an input, one of its axes, and the name to declare.
_Group = list[tuple[Value, int, str]]

# The batches to try besides the given one: larger, odd, past the end of a slice, and smaller.
_BATCHES: tuple[Callable[[int, str], int], ...] = (
    lambda n, _: 2 * max(n, 1),
    lambda n, _: 2 * n + 1,
    lambda n, _: 1024 * max(n, 1),
    lambda n, _: max(n // 2, 1),
    lambda n, _: 1,
)
# The same for images. All but the odd one keep a side a multiple of a pyramid's stride.
_SIDES: tuple[Callable[[int, str], int], ...] = (
    lambda n, name: n * (2 if name.endswith("height") else 3),
    lambda n, name: n * (3 if name.endswith("height") else 2) + 1,
    lambda n, name: n * (16 if name.endswith("height") else 17),
    lambda n, _: n // 2,
)


def to_onnx(
    init: NetSource, predict: NetSource, inputs: Mapping[str, Spec], dims: InputDims | None = None
) -> ModelProto:
    """A model that takes `inputs`. What the init net gives becomes its weights.

    The batch size is free if the net allows that, and so is a detector's image size. `dims` says which sizes
    are free instead, as in `{"data": [1, 3, "height", "width"]}`. An UntranslatableError lists all that is in
    the way.
    """
    init, predict = load_pair(init, predict)
    weights = Workspace(device="cpu")
    weights.run_net_once(init)
    return workspace_to_onnx(weights, predict, inputs, dims)


def workspace_to_onnx(
    weights: Workspace, predict: NetSource, inputs: Mapping[str, Spec], dims: InputDims | None = None
) -> ModelProto:
    """`to_onnx` with the weights that a workspace holds, such as one in which the net was trained."""
    net = load_net(predict)
    graph = Parser(editing=True).parse(net)
    prepare(graph, _outputs(net, graph))
    require(graph.results, f"net {net.name!r} computes no outputs")
    fed = _bind_inputs(graph, net, weights, inputs)
    translator, names = _most_general(graph, fed) if dims is None else _as_asked(graph, fed, dims)
    translator.obstacles.check(f"cannot export net {net.name!r} to ONNX")
    model = as_model(tidied(_declared(translator, graph, list(fed), names)), net.name or "net")
    model.producer_name, model.producer_version = "recaffe", VERSION
    return model


def _outputs(net: NetDef, graph: Graph) -> list[Value]:
    """Its outputs, with any input or weight that it declares as one and leaves as it is."""
    computed, read = net_outputs(net, graph), {value.name for value in graph.inputs}
    unread = (name for name in dict.fromkeys(net.external_output) if name not in read | graph.written.keys())
    graph.inputs.extend(map(Value, unread))
    values = {value.name: value for value in (*graph.inputs, *computed)}
    return [values[name] for name in net.external_output] or computed


def _bind_inputs(
    graph: Graph, net: NetDef, weights: Workspace, inputs: Mapping[str, Spec]
) -> dict[Value, Spec]:
    """Make constants of all that the net reads but `inputs`, and give the values of those."""
    read = {value.name: value for value in graph.inputs}
    for name in inputs:
        if name not in read and name not in net.external_input:
            raise WorkspaceError(f"net {net.name!r} has no input {name!r}{suggestion(name, read)}")
    unknown = []
    for name, value in read.items():
        if name not in inputs and value.is_needed:
            array = weights.fetch_blob(name) if weights.has_blob(name) else None
            if isinstance(array, np.ndarray):
                value.spec, value.constant = Spec.of(array), Tensor(array)
            elif value.is_result or any(_is_sure_to_read(node, name) for node in value.uses):
                unknown.append(name)
    if unknown:
        listed = ", ".join(unknown[:8]) + ", ..." * (len(unknown) > 8)
        raise WorkspaceError(f"the init net does not fill {listed}; give the shape of each input")
    return {read.get(name, Value(name)): given.like() for name, given in inputs.items()}


def _is_sure_to_read(node: Node, name: str) -> bool:
    """Control flow also lists the blobs that it may overwrite, and its rule tells if it misses one."""
    return has_rule(node) and not (
        isinstance(node.op, ControlFlow) and name in (y.name for y in node.outputs)
    )


# The name of each free axis of an input.
_Names = dict[tuple[Value, int], str]


def _translated(translator: Translator, graph: Graph) -> Translator:
    for value in graph.results:
        if value.constant is not None:
            translator.probes.record_constant(value)
    translator.add_all(graph)
    for value in graph.results:
        with translator.obstacles.noted(value.producer.origin.type if value.producer else "", value.name):
            dtype_of(value)  # which ONNX must be told
    return translator


def _as_asked(graph: Graph, fed: Mapping[Value, Spec], dims: InputDims) -> tuple[Translator, _Names]:
    translator, names = Translator(0), _Names()
    probes, known = translator.probes, [value.name for value in fed]
    for name in dims.keys() - known:
        raise WorkspaceError(f"dims are given for {name!r}, which is not an input{suggestion(name, known)}")
    free = {size: probes.unknown() for sizes in dims.values() for size in sizes if isinstance(size, str)}
    for value, spec in fed.items():
        sizes = dims.get(value.name, spec.shape)
        if len(sizes) != spec.ndim or any(n != m and n not in free for n, m in zip(sizes, spec.shape)):
            raise WorkspaceError(
                f"the dims of {value.name!r}, {list(sizes)}, do not fit its shape {spec.shape}"
            )
        probes.assume(value, spec.dtype, [free[n] if isinstance(n, str) else probes.fixed(n) for n in sizes])
        names |= {(value, axis): size for axis, size in enumerate(sizes) if isinstance(size, str)}
    return _translated(translator, graph), names


def _most_general(graph: Graph, fed: Mapping[Value, Spec]) -> tuple[Translator, _Names]:
    """Fix more and more sizes, until the net takes others for the rest and one translation serves all."""
    for batches, sides in _candidates(graph, fed):
        variations = [_variations(fed, batches, _BATCHES), _variations(fed, sides, _SIDES)]
        translator = Translator(sum(map(len, variations)))
        for value, spec in fed.items():
            others = (each[value] for each in itertools.chain(*variations))
            translator.probes.record(value, [*[spec] * FIRST_VARIATION, *others])
        _translated(translator, graph)
        if _is_general(translator, graph, *map(len, variations)):
            break
    return translator, {(value, axis): name for value, axis, name in (*batches, *sides)}


def _is_general(translator: Translator, graph: Graph, batches: int, sides: int) -> bool:
    """Whether a translation that was tried with so many other batches and image sizes serves them."""
    taken, first_side = set(translator.probes.taken()), FIRST_VARIATION + batches
    if translator.obstacles or translator.unserved & taken:
        return False
    # A net with an FC may take an image that is a pixel larger, but not the first, which is twice as high.
    if sides and first_side not in taken:
        return False
    # The length of an input such as a list of axes may decide a rank, which ONNX should be told.
    has_ranks = all(y in translator.probes.specs or y in translator.highest_ranks for y in graph.results)
    return not batches or (has_ranks and not taken.isdisjoint(range(FIRST_VARIATION, first_side)))


def _candidates(graph: Graph, fed: Mapping[Value, Spec]) -> Iterator[tuple[_Group, _Group]]:
    """The batch axes and the image axes to leave free, from most to none.

    Each input gets names of its own, as nothing says that they share their sizes.
    """
    batched = [value for value, spec in fed.items() if spec.ndim]
    batches = [(value, 0, f"{value.name}_batch" if k else "batch") for k, value in enumerate(batched)]
    images = [value for value, spec in fed.items() if spec.ndim == 4] if _is_told_its_size(graph) else []
    sides = [
        (value, axis, f"{value.name}_{side}" if k else side)
        for k, value in enumerate(images)
        for axis, side in zip(image_axes(fed[value].shape), ("height", "width"))
    ]
    for side_count in dict.fromkeys([len(sides), 0]):
        for batch_count in dict.fromkeys([len(batches), 1, 0]):
            yield batches[:batch_count], sides[:side_count]


def image_axes(shape: Sequence[int]) -> tuple[int, int]:
    """Those of its height and width. It has its channels last if only that axis is short enough."""
    return (1, 2) if shape[3] <= 4 < shape[1] else (2, 3)


def _is_told_its_size(graph: Graph) -> bool:
    """A detector with its `im_info` among the weights would clip all boxes to that one size."""
    names = image_infos(graph)
    return bool(names) and not any(x.name in names and x.constant is not None for x in graph.inputs)


def image_infos(graph: Graph) -> list[str]:
    """The blobs from which a detector reads the height, width and scale of its images."""
    own = (node.inputs[2].name for node in graph.nodes if isinstance(node.op, Decoding))
    inner = (name for node in graph.nodes for body in node.bodies.values() for name in image_infos(body))
    return list(dict.fromkeys([*own, *inner]))


def _variations(
    fed: Mapping[Value, Spec], group: _Group, changes: Sequence[Callable[[int, str], int]]
) -> list[dict[Value, Spec]]:
    found = {tuple(fed.values()): dict(fed)}
    for change in changes:
        shapes = {value: list(spec.shape) for value, spec in fed.items()}
        for value, axis, name in group:
            shapes[value][axis] = change(shapes[value][axis], name)
        varied = {value: fed[value].like(shape) for value, shape in shapes.items()}
        found.setdefault(tuple(varied.values()), varied)
    return list(found.values())[1:]


def _declared(translator: Translator, graph: Graph, fed: list[Value], names: _Names) -> Body:
    """An output's size has the name of an input's if it follows that one and no other."""
    probes, g = translator.probes, translator.g

    def axes(value: Value, skipped: Sequence[int] = (ONE, ZERO)) -> list[Axis]:
        return [
            tuple(axis[k] for k in probes.taken() if k not in skipped) for axis in probes.axes(value) or ()
        ]

    def name_of(axis: Axis) -> str | None:
        found = {name for (value, k), name in names.items() if axes(value)[k] == axis}
        return found.pop() if len(found) == 1 else None

    def dims(value: Value) -> Dims | None:
        if value not in probes.specs:
            return [None] * translator.highest_ranks[value] if value in translator.highest_ranks else None
        symbols = (names.get((value, k)) or name_of(axis) for k, axis in enumerate(axes(value)))
        return [n[0] if len(set(n)) == 1 else symbol for n, symbol in zip(axes(value, ()), symbols)]

    inputs, outputs = (
        [End(g.stand_in(x), x.element_type, dims(x)) for x in side] for side in (fed, graph.results)
    )
    return Body(inputs, g.steps, outputs)

"""Working out the shapes and types in a graph, without running it."""

import contextlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from recaffe.operators import NeedsData, Operator, Spec, require
from recaffe.operators.base import as_tuple
from recaffe.operators.layout import Ordered
from recaffe.operators.spec import BOOL, INT32, INT64
from recaffe.operators.symbolic import hint, is_symbolic, pinned
from recaffe.proto import OperatorError, RecaffeError
from recaffe.runtime.graph.host import ControlFlow, HostOperator
from recaffe.runtime.graph.ir import Graph, Node, Value

# Only a tensor this small can be a shape, a size or a scale that a shape rule reads.
_SETTING_SIZE = 256


def infer_node(graph: Graph, node: Node) -> bool:
    """Set the specs of a node's outputs. False if they depend on something unknown."""
    blanks = [Spec((), INT32)] * node.op.may_be_unwritten if isinstance(node.op, HostOperator) else []
    given = itertools.zip_longest(map(graph.spec_of, node.inputs), blanks)
    specs = [spec for spec in (known or blank for known, blank in given) if spec is not None]
    if len(specs) < len(node.inputs) or type(node.op).infer in (HostOperator.infer, ControlFlow.infer):
        return False
    with node.origin.error_context():
        try:
            outputs = _with_values(graph, node, specs, _output_specs(graph, node, specs))
        except NeedsData:
            return False
        except OperatorError as fault:
            if advice := _image_hint(node, specs):
                fault.args = (f"{fault} ({advice})",)
            raise
        require(
            len(node.outputs) <= len(outputs), f"has {len(node.outputs)} outputs but gives {len(outputs)}"
        )
    node.inferred = outputs
    for value, spec in zip(node.outputs, outputs):
        value.spec = spec
    return True


def _image_hint(node: Node, specs: list[Spec]) -> str | None:
    """What to feed in place of one image, as a library reads it, if that would suit the operator."""
    if not (isinstance(node.op, Ordered) and specs and specs[0].ndim == 3):
        return None
    shape = specs[0].shape
    hints = {(1, *shape): "for a batch of one, feed x[None]"}
    if node.op.order == "NCHW":
        hints[1, shape[2], *shape[:2]] = "for an HWC image, feed x.transpose(2, 0, 1)[None]"
    for better, advice in hints.items():
        with contextlib.suppress(OperatorError, NeedsData):
            node.op.output_specs([specs[0].like(better), *specs[1:]])
            return advice
    return None


def _output_specs(graph: Graph, node: Node, specs: list[Spec]) -> tuple[Spec, ...]:
    try:
        return node.op.output_specs(specs)
    except NeedsData:  # perhaps what it needs is a constant
        for k, value in enumerate(node.inputs):
            if _is_small(specs[k]) and (constant := graph.constant(value)) is not None:
                specs[k] = Spec.of(graph.read(constant))
    # Settings come last, and working out any more than they need would pin sizes for nothing.
    for value in filter(graph.withheld.__contains__, reversed(node.inputs)):
        with contextlib.suppress(NeedsData):
            return node.op.output_specs(specs)
        _work_out_withheld(graph, value)
        specs[:] = [spec if spec.data is not None else x.spec or spec for x, spec in zip(node.inputs, specs)]
    return node.op.output_specs(specs)


def _is_small(spec: Spec) -> bool:
    return bool(math.prod(hint(spec.shape)) <= _SETTING_SIZE)


def _work_out_withheld(graph: Graph, wanted: Value) -> None:
    needed, producers = {wanted}, dict[Node, None]()
    for value in reversed(list(graph.withheld)):
        if value in needed and value.producer:
            needed.update(value.producer.inputs)
            producers[value.producer] = None
    for node in reversed(producers):
        given = _with_data(graph, node, [spec for spec in map(graph.spec_of, node.inputs) if spec])
        node.inferred = _on_numbers(node.op, given, node.inferred)
        for value, spec in zip(node.outputs, node.inferred):
            value.spec = spec
            graph.withheld.pop(value, None)


def _with_values(graph: Graph, node: Node, specs: list[Spec], outputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
    """Do arithmetic on shapes now, so that a Reshape which reads its result does not end the partition."""
    waits = not graph.withheld.keys().isdisjoint(node.inputs)
    unknown = [x for x, spec in zip(node.inputs, specs) if spec.data is None and x not in graph.withheld]
    from_shapes = waits or any(x.producer and spec.data is not None for x, spec in zip(node.inputs, specs))
    if all(y.data is not None for y in outputs):  # a shape, which needs none of the values
        return outputs
    if not (from_shapes and node.is_pure and all(map(_is_small, (*specs, *outputs)))):
        return outputs
    if any(graph.constant(x) is None for x in unknown):
        return outputs
    given = [] if waits else _with_data(graph, node, specs)
    if given and any(is_symbolic(n) for y in outputs for n in y.shape):
        outputs = node.op.output_specs(given)  # the sizes of a constant were symbols until it was read
    has_symbols = any(x.is_symbolic for x in given) or any(is_symbolic(n) for y in outputs for n in y.shape)
    if not waits and not has_symbols:
        return _on_numbers(node.op, given, outputs)
    if not waits and (found := _on_symbols(node.op, given, outputs)):
        return found
    graph.withheld |= dict.fromkeys(node.outputs)
    return outputs


def _with_data(graph: Graph, node: Node, specs: list[Spec]) -> list[Spec]:
    sources = (graph.constant(x) if spec.data is None else spec.data for x, spec in zip(node.inputs, specs))
    arrays = (
        each if isinstance(each, np.ndarray) else graph.read(each) for each in sources if each is not None
    )
    return [Spec(array.shape, spec.dtype, array) for array, spec in zip(arrays, specs)]


def _on_numbers(op: Operator, inputs: list[Spec], outputs: Sequence[Spec]) -> tuple[Spec, ...]:
    """This pins whichever sizes it meets."""
    real = [spec.sized(int) for spec in outputs]
    return tuple(map(Spec.of, op.compute([spec.array() for spec in inputs], real)))


def _on_symbols(op: Operator, inputs: list[Spec], outputs: tuple[Spec, ...]) -> tuple[Spec, ...] | None:
    """Most references work on arrays of symbols too. One is believed if it is right for the sizes in hand."""
    if any(spec.dtype not in (INT32, INT64, BOOL) or any(map(is_symbolic, spec.shape)) for spec in outputs):
        return None
    expected = op.compute([spec.sized(hint).array() for spec in inputs], outputs)
    try:
        found = [
            np.asarray(y, object).ravel().tolist() for y in as_tuple(op.reference(*(x.data for x in inputs)))
        ]
    except (TypeError, IndexError, ValueError, AttributeError):
        return None
    for items, want in zip(found, expected):
        if any(isinstance(x, float) for x in hint(items)) or hint(items) != want.ravel().tolist():
            return None
    flat = (Spec.of_sizes(pinned(x) if y.dtype == BOOL else x, y.dtype) for x, y in zip(found, expected))
    return tuple(Spec(y.shape, y.dtype, np.reshape(x.data, y.shape)) for x, y in zip(flat, expected))  # type: ignore[arg-type]


def infer_what_is_known(graph: Graph, strict: bool = False) -> None:
    """Go on past a node whose inputs are unknown or, unless `strict`, unsuitable, carrying the type along."""
    for node in graph.nodes:
        with contextlib.nullcontext() if strict else contextlib.suppress(RecaffeError):
            infer_node(graph, node)
        if node.outputs and node.outputs[0].spec is None:
            node.outputs[0].dtype = node.op.guess_type(node.inputs[0].element_type if node.inputs else None)

"""From an ONNX model to a Caffe2 one."""

import functools
import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    helper,
)

from recaffe.operators import NeedsData, Spec, require
from recaffe.operators.tensor.shapes import Copy
from recaffe.proto import FormatError, NetDef, OperatorError, RecaffeError
from recaffe.runtime.graph.parsing import Foreign, foreign_type
from recaffe.runtime.graph.passes import remove_dead_operators
from recaffe.runtime.graph.writing import exact_fills, write_operators
from recaffe.runtime.onnx import (  # noqa: F401  (they fill RULES)
    import_control,
    import_einsum,
    import_fused,
    import_indexing,
    import_layers,
    import_quantized,
    import_random,
    import_recurrent,
    import_rules,
)
from recaffe.runtime.onnx.files import ModelSource, load_model, numpy_type, read_tensor
from recaffe.runtime.onnx.functions import STANDARD, body_for, is_defined, kind_of, standard_function
from recaffe.runtime.onnx.import_legacy import OLDEST_OPSET, WITHDRAWN, upgraded
from recaffe.runtime.onnx.int8_layers import use_int8_layers
from recaffe.runtime.onnx.obstacles import Obstacles, UntranslatableError
from recaffe.runtime.onnx.reader import RULES, Known, Reader, Rule, constant

_UNSTATED_OPSET = 7  # for a model that imports none
_DEEPEST_CALL = 64
_SETTING_SIZE = 256  # no larger constant affects a shape
_FAULTS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, defs.SchemaError)


def from_onnx(model: ModelSource) -> tuple[NetDef, NetDef]:
    """The init net and the predict net, whose `external_input` starts with the inputs to feed.

    An UntranslatableError lists all that is in the way.
    """
    translation, obstacles, outputs = _translated(model)
    obstacles.check("cannot import the ONNX model")
    return translation.nets(outputs)


def partly_from_onnx(model: ModelSource) -> tuple[NetDef, NetDef, dict[str, int]]:
    """The nets, with a stand-in for what has no translation, and how many of each type are in the way."""
    translation, obstacles, outputs = _translated(model)
    try:
        obstacles.check("the model cannot run")
    except UntranslatableError as error:
        warnings.warn(str(error), stacklevel=2)
    lacking = {foreign_type(kind, "onnx"): count for kind, count in obstacles.counts().items()}
    return *translation.nets(outputs), lacking


def _translated(model: ModelSource) -> tuple["_Translation", Obstacles, list[str]]:
    model, path = load_model(model)
    unstated = 1 if 0 < model.ir_version < 3 else _UNSTATED_OPSET  # opsets came with IR version 3
    source, opset = model.graph, _opset(model, unstated)
    scope = _Scope(path, {(f.domain, f.name, f.overload): f for f in model.functions}, opset, Obstacles())
    translation = _Translation(source, scope, Reader(source.name or "onnx", max(opset, OLDEST_OPSET)))
    for node in source.node:
        translation.add(node)
    return translation, scope.obstacles, [output.name for output in source.output]


def _opset(source: ModelProto | FunctionProto, unstated: int) -> int:
    opset = next((entry.version for entry in source.opset_import if entry.domain in STANDARD), unstated)
    if opset > defs.onnx_opset_version():
        raise FormatError(
            f"the model has opset {opset}, which onnx {onnx.__version__} does not know; upgrade that"
        )
    return opset


def declared_inputs(model: ModelSource) -> dict[str, Spec]:
    """The inputs to feed, with 1 for each free dimension."""
    specs = {}
    for entry in _fed(load_model(model)[0].graph):
        value = Known(entry.name)
        _describe(value, entry.type)
        if value.sizes is None or value.dtype is None:
            raise FormatError(f"the model does not declare the shape and type of its input {entry.name!r}")
        specs[entry.name] = Spec(tuple(n if isinstance(n, int) else 1 for n in value.sizes), value.dtype)
    return specs


def declared_types(model: ModelSource) -> list[dict[str, tuple[Any, Any]]]:
    """For the inputs and then the outputs, each one's type and shape. A free size has its name, if any."""

    def declared(entry: ValueInfoProto) -> tuple[Any, Any]:
        value = Known(entry.name)
        with suppress(OperatorError):  # such as a sequence, which importing refuses
            _describe(value, entry.type)
        return value.dtype, value.sizes

    graph = load_model(model)[0].graph
    return [{entry.name: declared(entry) for entry in side} for side in (_fed(graph), graph.output)]


def _fed(graph: GraphProto) -> list[ValueInfoProto]:
    """Older models list their weights among their inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return [entry for entry in graph.input if entry.name not in weights]


def _describe(value: Known, declared: TypeProto) -> None:
    kind = declared.WhichOneof("value")
    require(kind in (None, "tensor_type"), f"a value of {kind} is not a tensor")
    tensor = declared.tensor_type
    if tensor.elem_type:
        value.dtype = numpy_type(tensor.elem_type)
    if tensor.HasField("shape"):
        value.sizes = tuple(
            size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
            for size in tensor.shape.dim
        )


def _complete(value: Known, inferred: TypeProto) -> None:
    """Add what onnx inferred. A size that the rule worked out stands."""
    own = value.sizes
    _describe(value, inferred)
    if own is not None and value.sizes is not None and len(own) == value.rank:
        value.sizes = tuple(other if size is None else size for size, other in zip(own, value.sizes))


@contextmanager
def _checking() -> Iterator[None]:
    """Blame the node for what onnx's checks or a rule's arithmetic raise."""
    try:
        yield
    except RecaffeError:
        raise
    except (*_FAULTS, ValueError, TypeError, IndexError, ArithmeticError) as error:
        raise OperatorError(f"it is not valid: {str(error).splitlines()[0]}") from None


class _Scope(NamedTuple):
    """What a graph shares with its subgraphs."""

    path: Path | None
    functions: Mapping[tuple[str, str, str], FunctionProto]  # the model's own
    opset: int
    obstacles: Obstacles
    depth: int = 0  # of calls

    def own_function(self, node: NodeProto) -> FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))

    def lacking(self, nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
        """Those that have no translation, and the same for the nodes of their subgraphs."""
        for node in nodes:
            if not ((kind := kind_of(node)) in RULES or self.own_function(node) or is_defined(kind)):
                yield node
            for entry in node.attribute:
                yield from self.lacking(entry.g.node)


class _Translation:
    """Of a model's graph, or with `outer` of a subgraph or a function's body."""

    def __init__(
        self, source: GraphProto, scope: _Scope, reader: Reader, outer: "_Translation | None" = None
    ) -> None:
        self._scope, self._reader, self._outer = scope, reader, outer
        self._opset = max(scope.opset, OLDEST_OPSET)
        self._values: dict[str, Known] = {}
        self._declared = {entry.name: entry.type for entry in (*source.value_info, *source.output)}
        self._faults: dict[str, str] = {}  # of inputs and weights, to report for the nodes that read them
        self._context = onnx.checker.C.CheckerContext()
        self._context.ir_version, self._context.opset_imports = onnx.IR_VERSION, {"": self._opset}
        if source.sparse_initializer:
            raise FormatError("the model has sparse initializers, which are not read")
        entries: list[TensorProto | ValueInfoProto] = [*source.initializer, *(() if outer else _fed(source))]
        for entry in entries:
            self._values[entry.name] = value = Known(entry.name, has_certain_rank=False)
            try:
                if isinstance(entry, ValueInfoProto):
                    self._reader.graph.inputs.append(value)
                    _describe(value, entry.type)
                else:
                    self._values[entry.name] = constant(
                        read_tensor(entry, scope.path), name="" if outer else entry.name
                    )
            except OperatorError as fault:
                self._faults[entry.name] = str(fault)

    def add(self, node: NodeProto) -> None:
        scope, kind, place = self._scope, kind_of(node), _place(node)
        results: Sequence[Known] = ()
        with scope.obstacles.noted(kind, place), _checking():
            if function := scope.own_function(node):
                results = self._call(node, function, scope.obstacles)
            elif kind in RULES:
                *helpers, main = upgraded(node, scope.opset) if scope.opset <= OLDEST_OPSET else [node]
                for each in helpers:
                    self._name(each, self._translate(each))
                results = self._translate(main)
            elif is_defined(kind):
                results = self._expand(node)
        for lacking in scope.lacking([node]):
            scope.obstacles.add(kind_of(lacking), _place(lacking))
        self._name(node, results or self._stand_in(node))

    def _stand_in(self, node: NodeProto) -> list[Known]:
        """An operator that can be shown but not run. What the model says of its outputs helps later rules."""
        inputs = []
        for name in _mentioned(node):
            with suppress(OperatorError):
                inputs.append(self._read(name))
        members = {"type_name": foreign_type(kind_of(node), "onnx"), "has_effects": False}
        outputs = self._reader.add(type("StandIn", (Foreign,), members)(), inputs, len(node.output))
        for name, value in zip(node.output, outputs):
            with suppress(OperatorError):
                _describe(value, self._declared.get(name, TypeProto()))
        return outputs

    def _expand(self, node: NodeProto) -> Sequence[Known]:
        """An operator that has no rule, but a definition. What stops that is reported as its own fault."""
        inputs, obstacles = self._inputs(node), Obstacles()
        is_standard = defs.has(kind_of(node))
        types = self._infer(defs.get_schema(node.op_type, self._opset), node, inputs) if is_standard else {}
        function = standard_function(
            node, self._opset, lambda: [_type(x) if x else TypeProto() for x in inputs]
        )
        results = self._call(node, function, obstacles)
        if obstacles and any(x and x.dtype is None for x in inputs):
            raise NeedsData("the type of an input is not known")
        obstacles.check("in its definition")
        return _described(node, inputs, results, types)

    def _call(self, node: NodeProto, function: FunctionProto, obstacles: Obstacles) -> list[Known]:
        scope = self._scope
        require(scope.depth < _DEEPEST_CALL, f"functions call themselves, or over {_DEEPEST_CALL} deep")
        fits = len(node.input) <= len(function.input) and not any(node.output[len(function.output) :])
        require(fits, f"its definition has {len(function.input)} inputs and {len(function.output)} outputs")
        scope = scope._replace(
            opset=_opset(function, scope.opset), obstacles=obstacles, depth=scope.depth + 1
        )
        inner = _Translation(GraphProto(), scope, self._reader, self)
        inner._values |= {name: x for name, x in zip(function.input, self._inputs(node)) if x}
        for each in body_for(function, node):
            inner.add(each)
        return [inner._read(own) if name else Known("") for own, name in zip(function.output, node.output)]

    def _inputs(self, node: NodeProto) -> list[Known | None]:
        return [self._read(name) if name else None for name in node.input]

    def _name(self, node: NodeProto, results: Sequence[Known]) -> None:
        for k, name in enumerate(node.output):
            value = self._values[name] = results[k] if k < len(results) else Known(name)
            # A subgraph's names may come again in another.
            value.name = value.name or (name if self._outer is None else "")

    def _translate(self, node: NodeProto) -> Sequence[Known]:
        inputs, function = self._inputs(node), RULES[node.op_type]
        self._reader.outputs, self._reader.opset = node.output, self._opset
        schema = None if node.op_type in WITHDRAWN else defs.get_schema(node.op_type, self._opset)
        attributes = {entry.name: self._attribute(entry) for entry in node.attribute}
        has_graphs = any(
            entry.type == entry.GRAPH for entry in node.attribute
        )  # which onnx cannot check alone
        types = self._infer(schema, node, inputs) if schema and not has_graphs else {}
        positional, keywords = _arguments(function, schema, inputs, attributes)
        made = function(self._reader, *positional, **keywords)
        results = [made] if isinstance(made, Known) else made
        require(not any(node.output[len(results) :]), f"only its first {len(results)} outputs are translated")
        return _described(node, inputs, results, types)

    def _read(self, name: str) -> Known:
        if name not in self._values and self._outer:
            return self._reader.capture(self._outer._read(name), self._outer._reader)
        require(name in self._values, f"it reads {name!r}, which nothing before it gives")
        require(name not in self._faults, self._faults.get(name, ""))
        return self._values[name]

    def _attribute(self, entry: AttributeProto) -> Any:
        if entry.type == entry.GRAPH:
            return functools.partial(self._subgraph, entry.g)
        return read_tensor(entry.t, self._scope.path) if entry.type == entry.TENSOR else _plain(entry)

    def _subgraph(self, source: GraphProto, reader: Reader, inputs: Sequence[Known]) -> list[Known]:
        inner, declared = _Translation(source, self._scope, reader, self), _fed(source)
        require(
            len(declared) == len(inputs), f"its graph should have {len(inputs)} inputs, got {len(declared)}"
        )
        for entry, value in zip(declared, inputs):
            inner._values[entry.name] = value
            if value.array is None:
                _complete(value, entry.type)
        for entry in source.output:
            _describe(Known(entry.name), entry.type)  # which refuses what is not a tensor
        for node in source.node:
            inner.add(node)
        return [inner._read(entry.name) for entry in source.output]

    def _infer(self, schema: Any, node: NodeProto, inputs: Sequence[Known | None]) -> dict[str, TypeProto]:
        """Have onnx check the node and work out its outputs, knowing the constants found so far."""
        if node.op_type == "Constant":
            return {}  # onnx would look for external data in the working directory
        if node.domain:
            node = NodeProto(
                op_type=node.op_type, input=node.input, output=node.output, attribute=node.attribute
            )
        onnx.checker.check_node(node, self._context)
        given = {name: x for name, x in zip(node.input, inputs) if x}
        # PyTorch leaves out the last axis of STFT's signal, which onnx's inference refuses.
        if node.op_type == "STFT" or any(x.dtype is None for x in given.values()):
            return {}
        types = {name: _type(x) for name, x in given.items()}
        small = {
            name: x.array
            for name, x in given.items()
            if x.array is not None and x.array.size <= _SETTING_SIZE
        }
        data = {name: onnx.numpy_helper.from_array(array) for name, array in small.items()}
        return onnx.shape_inference.infer_node_outputs(schema, node, types, data)

    def nets(self, outputs: list[str]) -> tuple[NetDef, NetDef]:
        graph = self._reader.graph
        graph.set_results(map(self._result, dict.fromkeys(outputs)))
        use_int8_layers(self._reader)
        remove_dead_operators(graph)
        reads = dict.fromkeys(x for node in graph.nodes for x in node.inputs)
        weights = {x: x.array for x in reads if isinstance(x, Known) and x.array is not None}
        operators = write_operators(graph, ())
        inputs = [value.name for value in (*graph.inputs, *weights)]
        predict = NetDef(name=graph.name, op=operators, external_input=inputs, external_output=outputs)
        init = NetDef(name=f"{graph.name}_init")
        for value, array in weights.items():
            init.op.extend(exact_fills(value.name, array))
        return init, predict

    def _result(self, name: str) -> Known:
        if name not in self._values or name in self._faults:
            raise FormatError(
                f"cannot give the model's output {name!r}: {self._faults.get(name, 'nothing does')}"
            )
        value = self._values[name]
        if value.name != name or value.array is not None:
            (value,) = self._reader.add(Copy(), [value if value.array is None else constant(value.array)], 1)
            value.name = name
        return value


def _place(node: NodeProto) -> str:
    return node.name or "".join(node.output[:1])


def _mentioned(node: NodeProto) -> Iterator[str]:
    """Its inputs, and those of the nodes of its subgraphs."""
    yield from filter(None, node.input)
    for entry in node.attribute:
        yield from (name for inner in entry.g.node for name in _mentioned(inner))


def _type(x: Known) -> TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.element), x.sizes)


def _described(
    node: NodeProto, inputs: Sequence[Known | None], results: Sequence[Known], types: Mapping[str, TypeProto]
) -> Sequence[Known]:
    """A node's results, told what onnx inferred of those that are new."""
    for name, value in zip(node.output, results):
        if value.array is None and not value.name and value not in inputs:
            _complete(value, types.get(name, TypeProto()))
    return results


def _plain(entry: AttributeProto) -> Any:
    value = helper.get_attribute_value(entry)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@functools.cache
def _parameters(function: Rule) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())[1:]


def _arguments(
    function: Rule, schema: Any, inputs: Sequence[Known | None], attributes: dict[str, Any]
) -> tuple[list[Known | None], dict[str, Any]]:
    """What to call a rule with. It need not take an attribute so long as that has its default value."""
    parameters = _parameters(function)
    ports = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    declared = schema.attributes if schema else {}
    defaults = {name: _plain(a.default_value) for name, a in declared.items() if a.default_value.name}
    positional, keywords = list(inputs), {}
    for name, value in (defaults | attributes).items():
        if name in ports:
            positional += [None] * (ports.index(name) + 1 - len(positional))
            is_float = np.asarray(value).dtype.kind == "f" and np.size(value)
            positional[ports.index(name)] = constant(value, np.float32 if is_float else np.int64)
        elif any(p.name == name or p.kind is p.VAR_KEYWORD for p in parameters):
            keywords[name] = value
        else:
            require(name in defaults and value == defaults[name], f"{name}={value!r:.40} is not translated")
    fits = len(positional) <= len(ports) or any(p.kind is p.VAR_POSITIONAL for p in parameters)
    require(fits, f"only its first {len(ports)} inputs are translated")
    return positional, keywords

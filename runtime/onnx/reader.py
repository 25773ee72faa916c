"""What import rules build a graph with."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recaffe.operators import Array, NeedsData, Operator, Spec, operator_type
from recaffe.operators.math.matrix import FC
from recaffe.operators.spec import DType, canonical_axis
from recaffe.operators.tensor.shapes import Copy
from recaffe.proto import DeviceOption, NetDef, OperatorDef
from recaffe.proto.tensors import data_type
from recaffe.runtime.graph.ir import Graph, Origin, Value
from recaffe.runtime.graph.passes import remove_dead_operators
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.graph.writing import write_operators
from recaffe.runtime.onnx.rules import registering

# Working out a constant must not make the init net much larger.
_SMALL = 4096
# Caffe2 requires these to name their second output.
_WITH_SIDE_OUTPUT = ("Concat", "Reshape")
# These fail, or else give a result of the rank that was inferred, whatever they are fed.
_SETTING_RANK = ("Conv", "ConvTranspose", "Flatten", "MatMul", "OnnxCheckShape", "Reshape")


@dataclass(eq=False, repr=False)
class Known(Value):
    """A value, with what the model says of it. A size is a number, a symbol or None.

    What is fed may differ, so a rule that builds a size in reads the value through `Reader.checked`.
    """

    sizes: tuple[int | str | None, ...] | None = None
    array: Array | None = None  # of a constant
    has_certain_rank: bool = True

    @property
    def rank(self) -> int:
        if self.sizes is None:
            raise NeedsData(f"the rank of {self.name!r} is not known")
        return len(self.sizes)

    @property
    def element(self) -> DType:
        if self.dtype is None:
            raise NeedsData(f"the type of {self.name!r} is not known")
        return self.dtype

    @property
    def is_float(self) -> bool:
        """A value of unknown type is taken for a float."""
        return self.dtype is None or self.dtype.kind == "f"

    @property
    def is_weight(self) -> bool:
        """Whether it is a constant, or one that is dequantized when the net is compiled."""
        node = self.producer
        if node and node.op.type_name == "OnnxDequantize":
            return all(x.constant is not None for x in node.inputs)
        return self.array is not None

    def size(self, axis: int) -> int | None:
        """The size of an axis, if that is fixed."""
        size = None if self.sizes is None else self.sizes[canonical_axis(axis, len(self.sizes))]
        return size if isinstance(size, int) else None

    def values(self) -> list[Any] | None:
        """Those of a constant, in a flat list."""
        return None if self.array is None else list(self.array.ravel().tolist())


def constant(values: Any, dtype: Any = None, name: str = "") -> Known:
    array = np.asarray(values, dtype)
    return Known(name, dtype=array.dtype, constant=Tensor(array), sizes=array.shape, array=array)


def ints(values: Any) -> Known:
    return constant(values, np.int64)


class Reader:
    """A graph under construction. An operator whose inputs are all constants is run, not added."""

    def __init__(self, name: str, opset: int, outer: "Reader | None" = None) -> None:
        self.graph, self.opset, self._outer = Graph(name), opset, outer
        self.outputs: Sequence[str] = ()  # of the ONNX node in hand
        self.prefix = f"{name}/" if outer else ""  # a branch's blobs are among the enclosing net's
        self.captured: dict[Known, Known] = {}  # the enclosing graph's values, each with its stand-in here
        self._made: dict[tuple[str, Known], Known] = {}
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count()

    def inner(self, role: str) -> "Reader":
        """One for a sub-net."""
        return Reader(f"{role}_{next(self._numbers)}", self.opset, self)

    def new_name(self) -> str:
        return f"{self.prefix}unnamed_{next(self._numbers)}"

    def capture(self, value: Known, owner: "Reader") -> Known:
        """A value of this graph or of an enclosing one, for use in this."""
        if owner is self or self._outer is None:
            return value
        if (value := self._outer.capture(value, owner)) not in self.captured:
            value.name, value.is_bound = value.name or self._outer.new_name(), True
            self.captured[value] = replace(value, producer=None, uses={})
        return self.captured[value]

    def as_net(self, results: Sequence[Known], names: Sequence[str] = ()) -> NetDef:
        """A sub-net that gives `results` under these names. Its constants join the enclosing net's."""
        assert self._outer is not None
        graph, outputs = self.graph, [self.add(Copy(), [value], 1)[0] for value in results]
        for output, name in itertools.zip_longest(outputs, names):
            output.name = name or self.new_name()
        graph.set_results(outputs)
        remove_dead_operators(graph)
        own = (x for node in graph.nodes for x in node.inputs if x not in self.captured.values())
        for x in dict.fromkeys(x for x in own if isinstance(x, Known) and x.array is not None):
            x.name, x.is_bound = x.name or self.new_name(), True
            self.captured[replace(x, uses={})] = x
        self.captured = {value: inner for value, inner in self.captured.items() if inner.uses}
        for value in (value for node in graph.nodes for value in node.outputs):
            value.name = value.name or self.new_name()
        graph.inputs += self.captured.values()
        return NetDef(
            name=graph.name, op=write_operators(graph, ()), external_output=[y.name for y in outputs]
        )

    def __call__(self, kind: str, /, *inputs: Known | None, **arguments: Any) -> Known:
        return self.several(kind, 1 + (kind in _WITH_SIDE_OUTPUT), *inputs, **arguments)[0]

    def once(self, kind: str, x: Known) -> Known:
        """An operator with no arguments, unless this graph has done it to x already."""
        if (kind, x) not in self._made:
            self._made[kind, x] = self(kind, x)
        return self._made[kind, x]

    def several(self, kind: str, count: int, /, *inputs: Known | None, **arguments: Any) -> list[Known]:
        """Inputs and arguments that are None are left out."""
        given = [x for x in inputs if x is not None]
        op = operator_type(kind).from_arguments({k: v for k, v in arguments.items() if v is not None}, count)
        if all(x.dtype is not None for x in given):
            op.signature.check_types([Spec((), x.element) for x in given], op.types)
        arrays = [x.array for x in given if x.array is not None]
        # Quantized weights stay as small as they are, for the layers that can use them so.
        if len(arrays) == len(given) and not op.random and kind != "OnnxDequantize":
            specs = op.output_specs(list(map(Spec.of, arrays)))
            if specs[0].size <= _SMALL + sum(array.size for array in arrays):
                return [constant(array) for array in op.compute(arrays, specs)[:count]]
        return self.add(op, given, count)

    def add(self, op: Operator, inputs: Sequence[Known], count: int) -> list[Known]:
        sets_rank = op.type_name in _SETTING_RANK or (isinstance(op, FC) and op.axis >= 0)
        is_certain = sets_rank or all(x.has_certain_rank for x in inputs)
        outputs = [Known("", has_certain_rank=is_certain) for _ in range(count)]
        origin = Origin(self.graph.name, len(self.graph.nodes), op.type_name, "", (), (), DeviceOption())
        self.graph.add(op, inputs, outputs, origin)
        return outputs

    def set_device(self, y: Known, device: DeviceOption) -> None:
        """For the operator that gives y."""
        assert y.producer is not None
        y.producer.origin = replace(y.producer.origin, definition=OperatorDef(device_option=device))

    def checked(self, x: Known, axes: Collection[int] = ()) -> Known:
        """x, behind a check at run time of its rank and of the sizes that it is said to have on `axes`."""
        if x.array is not None or (x.has_certain_rank and not axes):
            return x
        shape = [fixed_size(x, k, "it") if k in axes else -1 for k in range(x.rank)]
        y = self("OnnxCheckShape", x, shape=shape)
        y.dtype, y.sizes = x.dtype, x.sizes
        return y

    def wants(self, index: int) -> bool:
        return any(self.outputs[index : index + 1])

    def cast(self, x: Known, dtype: Any) -> Known:
        return x if x.dtype is not None and x.dtype == dtype else self("Cast", x, to=data_type(dtype))

    def scaled(self, x: Known, factor: float) -> Known:
        return x if factor == 1 else self("Scale", x, scale=factor)

    def size(self, x: Known, axis: int) -> Known:
        """That of an axis at run time."""
        return self("Gather", self("Shape", x), ints(axis), wrap_indices=True)

    def full(self, like: Known, value: float, dtype: Any) -> Known:
        return self("Expand", constant(value, dtype), self("Shape", like))

    def where(self, condition: Known, a: Known, b: Known) -> Known:
        return self("Where", *self.broadcast(condition, a, b))

    def broadcast(self, *values: Known) -> list[Known]:
        """The values in one shape, for Caffe2's operators that need that."""
        if (
            len({x.sizes for x in values}) == 1
            and values[0].sizes is not None
            and None not in values[0].sizes
        ):
            return list(values)
        first = values[0]
        for other in values[1:]:
            first = first if other.sizes == () else self("Expand", first, self("Shape", other))
        shape = self("Shape", first)
        return [first, *(self("Expand", other, shape) for other in values[1:])]


def listed(value: Known | None) -> list[Any] | None:
    """The values of an optional constant: none if it is absent, and None if it is not constant."""
    return [] if value is None else value.values()


def fixed_size(x: Known, axis: int, purpose: str) -> int:
    size = x.size(axis)
    if size is None:
        raise NeedsData(f"{purpose} needs {x.name!r} to have a fixed size")
    return size


# A rule takes the reader, the node's inputs by position and its attributes by keyword, and gives its outputs.
# An attribute that later opsets made an input is passed as that input. A rule refuses with `require`.
Rule = Callable[..., Known | Sequence[Known]]
# An attribute that is a graph. It adds its nodes to a reader, given its inputs, and gives its outputs.
Subgraph = Callable[[Reader, Sequence[Known]], list[Known]]
RULES: dict[str, Rule] = {}
rule = registering(RULES)

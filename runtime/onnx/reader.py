"""What import rules build a graph with."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recaffe.operators import Array, NeedsData, Operator, Spec, operator_type
from recaffe.operators.math.matrix import FC
from recaffe.operators.spec import DType, canonical_axis
from recaffe.proto import DeviceOption
from recaffe.proto.tensors import data_type
from recaffe.runtime.graph.ir import Graph, Origin, Value
from recaffe.runtime.graph.tensor import Tensor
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

    def __init__(self, name: str, opset: int) -> None:
        self.graph, self.opset = Graph(name), opset
        self.outputs: Sequence[str] = ()  # of the ONNX node in hand

    def __call__(self, kind: str, /, *inputs: Known | None, **arguments: Any) -> Known:
        return self.several(kind, 1 + (kind in _WITH_SIDE_OUTPUT), *inputs, **arguments)[0]

    def several(self, kind: str, count: int, /, *inputs: Known | None, **arguments: Any) -> list[Known]:
        """Inputs and arguments that are None are left out."""
        given = [x for x in inputs if x is not None]
        op = operator_type(kind).from_arguments({k: v for k, v in arguments.items() if v is not None}, count)
        if all(x.dtype is not None for x in given):
            op.signature.check_types([Spec((), x.element) for x in given], op.types)
        arrays = [x.array for x in given if x.array is not None]
        if len(arrays) == len(given):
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
RULES: dict[str, Rule] = {}
rule = registering(RULES)

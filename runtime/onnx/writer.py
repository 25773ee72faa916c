"""What export rules write ONNX nodes with."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from recaffe.operators import NeedsData, Spec, require
from recaffe.operators.spec import BOOL, INT64, DType
from recaffe.runtime.graph.constants import array_of
from recaffe.runtime.graph.ir import Value
from recaffe.runtime.graph.tensor import Tensor
from recaffe.runtime.onnx.rules import registering
from recaffe.runtime.onnx.steps import Body, End, Step
from recaffe.runtime.onnx.steps import element_type as element_type

# A shape with None for each size that is not fixed.
Sizes = tuple[int | None, ...]
# A node's input. A float stands for a float32 constant, and an int or a list of them for an int64 one.
Operand = Value | float | list[int] | None
# From the number of a step and the carried values: whether to go on, those values, and others to stack.
LoopStep = Callable[[Value, list[Value]], Sequence[Value | None]]


def constant(array: Any, name: str = "") -> Value:
    array = np.asarray(array)
    return Value(name, spec=Spec.of(array), constant=Tensor(array))


def ints(values: Any) -> Value:
    return constant(np.array(values, np.int64))


def floats(values: Any) -> Value:
    return constant(np.array(values, np.float32))


def spec(value: Value) -> Spec:
    """A size that is free has some value that it may take. A rule that builds that in is found out."""
    if value.spec is None:
        raise NeedsData
    return value.spec


def dtype_of(value: Value) -> DType:
    if value.element_type is None:
        raise NeedsData
    return value.element_type


def number(value: float, like: Value) -> Value:
    return constant(np.array(value, dtype_of(like)))


class _KnownSizes(dict[Value, Sizes]):
    def __missing__(self, value: Value) -> Sizes:
        if value.constant is None:
            raise NeedsData
        return spec(value).shape


class Writer:
    """A list of ONNX nodes. Only the net's own values have specs, so a rule asks before it transforms."""

    def __init__(self) -> None:
        self.sizes: dict[Value, Sizes] = _KnownSizes()
        self.outputs: Sequence[Value] = ()  # of the operator in hand
        self.steps: list[Step] = []
        self._stand_ins: dict[Value, Value] = {}

    def __call__(self, kind: str, *inputs: Operand, **attributes: Any) -> Value:
        return self.several(kind, 1, *inputs, **attributes)[0]

    def several(self, kind: str, count: int, *inputs: Operand, **attributes: Any) -> list[Value]:
        outputs = [Value("") for _ in range(count)]
        self.steps.append(Step(kind, list(map(self._operand, inputs)), outputs, attributes))
        return outputs

    def _operand(self, x: Operand) -> Value | None:
        if x is None or isinstance(x, Value):
            return x and self.stand_in(x)
        return floats(x) if isinstance(x, float) else ints(x)

    def stand_in(self, value: Value) -> Value:
        """What the nodes read for one of the net's values."""
        return self._stand_ins.get(value, value)

    def bind(self, original: Value, translated: Value) -> None:
        translated = self.stand_in(translated)
        if original.is_result and (translated.name or translated.constant is not None):
            translated = self("Identity", translated)
        translated.name = translated.name or original.name
        self._stand_ins[original] = translated

    def described(self, y: Value, dtype: Any, sizes: Sequence[int | None]) -> Value:
        """A node's output, with a type and a shape that shape inference would not find."""
        y.dtype, self.sizes[y] = np.dtype(dtype), tuple(sizes)
        return y

    def end(self, value: Value) -> End:
        return End(self.stand_in(value), value.element_type, self.sizes.get(value))

    def size(self, x: Value, axis: int) -> int:
        """For a rule that has to build it in."""
        size = self.sizes[x][axis]
        require(size is not None, f"axis {axis} of {x.name!r} needs a fixed size")
        return size or 0

    def length(self, x: Value, axis: int = 0) -> Value:
        """The size of an axis when the model runs, as a scalar."""
        return self("Gather", self("Shape", x), axis)

    def cast(self, x: Value, dtype: Any) -> Value:
        if x.element_type is not None and x.element_type == dtype:
            return x
        if x.constant is not None:
            return constant(array_of(x.constant).astype(dtype), x.name)
        return self("Cast", x, to=element_type(dtype))

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        """x in a shape that may hold a -1."""
        if x.constant is not None:
            array = array_of(x.constant)
            return x if array.shape == tuple(shape) else constant(array.reshape(shape), x.name)
        return self("Reshape", x, ints(shape), allowzero=int(0 in shape) or None)

    def reshaped_to(self, x: Value, *parts: Value | list[int]) -> Value:
        """x in the shape that these vectors make up. Unlike a -1, that serves an empty tensor too."""
        return self("Reshape", x, self("Concat", *parts, axis=0), allowzero=1)

    def single(self, x: Value) -> Value:
        """x as a scalar, if it has one value in some other shape."""
        sizes = self.sizes.get(x) if x.constant is None else spec(x).shape
        return self.reshaped(x, ()) if sizes and set(sizes) == {1} else x

    def transposed(self, x: Value, axes: Sequence[int]) -> Value:
        if list(axes) == sorted(axes):
            return x
        if x.constant is not None:
            return constant(array_of(x.constant).transpose(axes), x.name)
        return self("Transpose", x, perm=list(axes))

    def matrix(self, x: Value, axis: int) -> Value:
        """x flattened to two axes, as FC and Softmax see it."""
        if x.spec and x.spec.ndim == 2 and axis in (1, -1):
            return x
        if x.constant is not None:
            shape = spec(x).shape
            return self.reshaped(x, [int(np.prod(part)) for part in (shape[:axis], shape[axis:])])
        return self("Flatten", x, axis=axis)

    def shaped_as(self, x: Value, like: Value) -> Value:
        return self("Reshape", x, self("Shape", like), allowzero=1)

    def backwards(self, x: Value) -> Value:
        """With its first axis reversed."""
        return self("Slice", x, [-1], [np.iinfo(np.int64).min], [0], [-1])

    @contextmanager
    def apart(self) -> Iterator[list[Step]]:
        """Collect the nodes that are written meanwhile, in place of adding them."""
        outer, self.steps = self.steps, []
        try:
            yield self.steps
        finally:
            self.steps = outer

    def subgraph(self, inputs: Sequence[Value], write: Callable[[], Sequence[Value]]) -> Body:
        """`write` adds its nodes and gives its outputs. They may read any value of the enclosing graphs."""
        with self.apart() as steps:
            outputs = [self.end(y)._replace(value=self("Identity", y)) for y in write()]
        return Body(list(map(self.end, inputs)), steps, outputs)

    def loop_body(self, carried: Sequence[Value], step: LoopStep) -> Body:
        """For a Loop. `carried` are new values, and a step that always goes on gives None for that."""
        count, goes_on = self.described(Value(""), INT64, ()), self.described(Value(""), BOOL, ())
        return self.subgraph(
            [count, goes_on, *carried], lambda: [y or goes_on for y in step(count, list(carried))]
        )


# A rule takes the writer, the operator and its inputs, and gives its outputs. It refuses with `require`.
Rule = Callable[..., Value | Sequence[Value]]
RULES: dict[str, Rule] = {}
rule = registering(RULES)

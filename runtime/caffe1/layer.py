"""One layer of a Caffe 1 net, as the rule that translates it sees it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recaffe.operators import Array, Spec, require
from recaffe.operators.spec import Shape, canonical_axis
from recaffe.proto import NetDef, OperatorDef, caffe1_pb2
from recaffe.runtime.graph.inference import infer_what_is_known
from recaffe.runtime.graph.parsing import Parser
from recaffe.runtime.graph.writing import fill_for, operator_def

_IMAGE_RANK = 4  # assumed of an input whose shape the net does not give


@dataclass
class Translation:
    """The operators and weights so far. `specs` holds for the input shapes that the net declares."""

    name: str
    taken: set[str]
    is_test: bool = True
    fixed_sizes: bool = False  # whether the declared sizes may be built in
    operators: list[OperatorDef] = field(default_factory=list)
    weights: dict[str, Array] = field(default_factory=dict)
    shared: dict[str, str] = field(default_factory=dict)  # weights, by the name that layers share them under
    inputs: dict[str, Shape | None] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    specs: dict[str, Spec] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)

    def fresh(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self.taken)
        self.taken.add(name)
        return name

    def add_input(self, name: str, shape: Sequence[int] | None) -> None:
        require(min(shape or [0]) >= 0, f"the input {name!r} cannot have the shape {shape}")
        self.inputs[name] = None if shape is None else tuple(shape)
        self.ranks[name] = _IMAGE_RANK if shape is None else len(shape)
        if shape is not None:
            self.specs[name] = Spec(tuple(shape), np.dtype(np.float32))

    def add_weight(self, name: str, array: Array) -> str:
        self.weights[name], self.specs[name] = array, Spec(array.shape, array.dtype)
        return name

    def extend(self, operators: Sequence[OperatorDef]) -> None:
        """Add a layer's operators, and check them against the shapes that are known."""
        graph = Parser(editing=True).parse(NetDef(name=self.name, op=operators))
        for value in graph.inputs:
            value.spec = self.specs.get(value.name)
        infer_what_is_known(graph, strict=True)
        for name, value in graph.written.items():
            self.specs.pop(name, None)
            if value.spec:
                self.specs[name], self.ranks[name] = value.spec.like(), value.spec.ndim
        self.operators += operators


class Layer:
    """`message` is a LayerParameter or the older form, from this schema or from any Caffe's."""

    def __init__(self, net: Translation, message: Any, blobs: Sequence[Array]) -> None:
        self.net, self.message, self.blobs = net, message, blobs
        self.bottoms: list[str] = list(message.bottom)
        self.tops: list[str] = list(message.top)
        self.operators: list[OperatorDef] = []
        # A rule that gives its tops another rank says so here, for a net whose shapes are unknown.
        self.rank = net.ranks.get(self.bottoms[0], _IMAGE_RANK) if self.bottoms else _IMAGE_RANK

    @property
    def x(self) -> str:
        return self.bottoms[0]

    @property
    def y(self) -> str:
        return self.tops[0] if self.tops else self.message.name

    @property
    def shape(self) -> Shape | None:
        """That of `x`, when the inputs are as declared. They need not be, so it is only for checks."""
        return self.net.specs[self.x].shape if self.x in self.net.specs else None

    def settings(self, kind: str) -> Any:
        """The message `KIND_param`, or its defaults where this layer's schema has none."""
        name = f"{kind}_param"
        return getattr(self.message if hasattr(self.message, name) else caffe1_pb2.LayerParameter(), name)

    def axis(self, axis: int) -> int:
        return canonical_axis(axis, self.rank)

    def expect_blobs(self, count: int) -> None:
        require(self.blobs or not count, "the weights have nothing for it; are the two files of one model?")
        require(
            len(self.blobs) == count, f"it takes {count} blobs of weights, but the file has {len(self.blobs)}"
        )

    def fitted(self, index: int, shape: Sequence[int | None]) -> Array:
        """A stored blob in this shape, where None is any size. Older files pad shapes with ones."""
        array, extra = self.blobs[index], self.blobs[index].ndim - len(shape)
        is_vector = len(shape) == 1 and array.size == max(array.shape, default=1)
        sizes = (array.size,) if is_vector else array.shape[max(extra, 0) :]
        fits = len(sizes) == len(shape) and math.prod(sizes) == array.size
        wanted = ", ".join("?" if size is None else str(size) for size in shape)
        fault = (
            f"its weights do not fit: blob {index} should have the shape ({wanted}), but has {array.shape}"
        )
        require(fits and all(want in (None, size) for want, size in zip(shape, sizes)), fault)
        return array.reshape(sizes)

    def sizes(self, start: int, stop: int) -> list[int | None]:
        """The sizes of these axes of `x`, or None for each."""
        return list((self.shape or (None,) * self.rank)[start:stop])

    def weight(self, suffix: str, array: Array, index: int | None = None) -> str:
        """A weight's name. With the `index` of its blob, layers that share that blob get one name."""
        specs = [] if index is None else self.message.param[index : index + 1]
        key = "".join(getattr(spec, "name", spec) for spec in specs)
        if key not in self.net.shared or not key:
            self.net.shared[key] = self.net.add_weight(self.net.fresh(self.y + suffix), array)
        return self.net.shared[key]

    def add(self, op_type: str, inputs: Sequence[str], output: str = "", **arguments: Any) -> str:
        """Add an operator, and give its output. If that is not named, it is a new blob."""
        outputs = [output or self.temporary(op_type)]
        if op_type in ("Concat", "Reshape"):  # Caffe2 requires their second output
            outputs.append(self.temporary("dims"))
        self.emit(op_type, inputs, outputs, arguments)
        return outputs[0]

    def emit(
        self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], arguments: Mapping[str, Any]
    ) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        self.operators.append(operator_def(op_type, inputs, outputs, **given))

    def temporary(self, stem: str) -> str:
        return self.net.fresh(f"_{self.y}_{stem.lower()}")

    def constant(self, values: Any, dtype: Any = np.float32) -> str:
        self.operators.append(fill_for(self.temporary("constant"), np.array(values, dtype, ndmin=1)))
        return self.operators[-1].output[0]

    def affine(self, x: str, scale: float, shift: float) -> str:
        """x * scale + shift."""
        x = x if scale == 1 else self.add("Scale", [x], scale=float(scale))
        return self.add("Add", [x, self.constant(shift)], broadcast=1) if shift else x

    def finish(self, result: str) -> None:
        """Give the blob `result` the name of the first top."""
        if self.operators and self.operators[-1].output[0] == result:
            self.operators[-1].output[0] = self.y
        elif result != self.y:
            self.add("Copy", [result], self.y)

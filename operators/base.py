"""The Operator base class: what every operator defines, and what is derived from that."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self, dataclass_transform

import numpy as np

from recaffe.operators.arguments import convert_arguments
from recaffe.operators.checks import require_memory
from recaffe.operators.signature import Signature, by_name
from recaffe.operators.spec import FLOAT16, FLOAT32, INT64, MOST_AXES, Array, DType, Spec, require
from recaffe.operators.symbolic import greatest
from recaffe.proto import OperatorError

_AWKWARD = frozenset([FLOAT16, np.dtype(np.uint64)])

# Stands for a tensor while operators are being emitted. Only the emitter knows what it is.
Handle = Any
Rng = np.random.RandomState | None


class GradientSlice(NamedTuple):
    """A sparse gradient: zeros, with each row of `values` added at its index."""

    indices: Handle
    values: Handle


class Emitter(Protocol):
    """Where gradient and decomposition rules put their operators: a NetDef, a graph or a tape."""

    def emit(self, op: "Operator", *inputs: Handle, outputs: int = 1) -> Sequence[Handle]: ...

    def __call__(self, op: "Operator", *inputs: Handle) -> Handle:
        """Emit an operator that has one output."""
        return self.emit(op, *inputs)[0]


@dataclass(frozen=True)
class Backward:
    """One use of an operator, as its gradient rule sees it. A gradient that nothing gives is None."""

    emitter: Emitter
    inputs: Sequence[Handle]
    outputs: Sequence[Handle]
    output_grads: Sequence[Handle | None]

    @property
    def dy(self) -> Handle:
        require(self.output_grads[0] is not None, "only its first output can be differentiated")
        return self.output_grads[0]

    def __call__(self, op: "Operator", *inputs: Handle) -> Handle:
        return self.emitter(op, *inputs)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Operator:
    """What an operator means. A subclass's annotated fields are its NetDef arguments.

    A subclass defines `infer` and `reference`, and registers with `@operator`.
    """

    type_name: ClassVar[str]
    ports: ClassVar[str]
    # The element types that its inputs may share: "float", "number" or "any".
    types: ClassVar[str] = "float"
    # The class of its XGradient operator, if `@operator` made one.
    gradient_type: ClassVar[Any] = None
    # Cheap enough to be part of preparing weights, so it may run once when its inputs are constant.
    foldable: ClassVar[bool] = False
    # It does something besides computing its outputs, so it is never skipped, put off or repeated.
    has_effects: ClassVar[bool] = False
    # It may read only a few rows of its first input, so that is not converted whole if it is float16.
    looks_up: ClassVar[bool] = False
    # It picks among values, so the last bit of one can change all that follows. A run keeps its own choice.
    chooses: ClassVar[bool] = False
    # Its first output has the element type of its first input.
    keeps_type: ClassVar[bool] = False
    # It treats each sample of its first input on its own, so a batch may run a part at a time.
    per_sample: ClassVar[bool] = False
    # It slides a window over an image. The cheap operators after such a layer belong with it.
    is_layer: ClassVar[bool] = False
    # Its reference uses only NumPy's element-wise functions, broadcasting and sums, so kernels can be
    # generated from it and from `backward`.
    elementwise: ClassVar[bool] = False
    # Its outputs have a row for each box, and the number of boxes changes from run to run.
    rows_are_boxes: ClassVar[bool] = False
    # It has no kernel of its own, and is compiled as its decomposition.
    runs_decomposed: ClassVar[bool] = False
    # The arguments that stand for an engine of Caffe2's which changes the result.
    engine_arguments: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __init_subclass__(cls) -> None:
        # Generating these methods for each of some hundreds of classes would double the time to start.
        dataclass(init=False, repr=False, eq=False, match_args=False, kw_only=True)(cls)

    def __init__(self, **arguments: Any) -> None:
        fields = _fields(type(self))  # type: ignore[arg-type]
        if missing := [name for name in fields.keys() - arguments.keys() if not hasattr(type(self), name)]:
            made = {name: fields[name].default_factory for name in missing}
            if dataclasses.MISSING in made.values():
                raise TypeError(f"{type(self).__name__} needs the arguments {sorted(missing)}")
            arguments |= {name: make() for name, make in made.items()}
        for name in arguments.keys() - fields.keys():
            raise TypeError(f"{type(self).__name__} has no argument {name!r}")
        vars(self).update({name: arguments.get(name, field.default) for name, field in fields.items()})
        self.__post_init__()

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
        )

    def __post_init__(self) -> None:
        """Check the arguments."""

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 1) -> Self:
        """The operator for a NetDef's arguments and number of outputs."""
        return cls(**convert_arguments(cls, cls.type_name, arguments))

    @classmethod
    def arguments_from(cls) -> type["Operator"]:
        """The class whose fields are this operator's arguments."""
        return cls

    def arguments(self) -> dict[str, Any]:
        """The arguments that differ from their defaults."""
        fields: Any = dataclasses.fields(self)  # type: ignore[arg-type]
        values = ((field, getattr(self, field.name)) for field in fields)
        return {
            f.name: float(value) if f.type is float else value  # Caffe2 refuses an int for a float
            for f, value in values
            if isinstance(value, np.ndarray) or value != f.default
        }

    def replace(self, **arguments: Any) -> Self:
        return dataclasses.replace(self, **arguments)  # type: ignore[type-var]

    @property
    def signature(self) -> Signature:
        return Signature.parse(self.ports)

    @property
    def random(self) -> bool:
        """Whether `reference` takes a generator as `rng`. Such an operator runs exactly once per run."""
        return False

    def written(self, outputs: int) -> int:
        """How many of the outputs that a net names are written."""
        return outputs

    def infer(self, *inputs: Any, **_: Any) -> Spec | tuple[Spec, ...]:
        """Check the inputs' specs and give those of all outputs, optional ones too."""
        raise NotImplementedError

    def reference(self, *inputs: Any, **_: Any) -> Array | tuple[Array, ...]:
        """The outputs, in NumPy. The caller casts and reshapes them to what `infer` gave."""
        raise NotImplementedError

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        """Nominal arithmetic, for benchmark figures and for choosing an engine."""
        return greatest(0, *(spec.size for spec in (*inputs, *outputs)))  # type: ignore[no-any-return]

    def guess_type(self, given: DType | None) -> DType | None:
        """Its first output's type, from its first input's alone. As in Caffe2, unknown floats are float32."""
        if given is None and self.keeps_type and self.types == "float":
            return FLOAT32
        return given if self.keeps_type else None

    def batched_inputs(self, inputs: Sequence[Spec], y: Spec) -> int:
        """How many leading inputs have y's batch axis, if it treats each sample on its own. Otherwise 0."""
        return int(self.per_sample)

    def is_identity(self, *inputs: Spec | None) -> bool:
        """Whether the first output is certain to equal the first input. An unknown spec is None."""
        return False

    @property
    def is_composite(self) -> bool:
        """Whether `decompose` works with these arguments."""
        return type(self).decompose is not Operator.decompose

    def decompose(self, g: Emitter, *inputs: Any, **_: Any) -> Sequence[Handle]:
        """Emit primitive operators that give the same outputs."""
        raise NotImplementedError

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        """Emit the operators that give each input's gradient. By default that is its XGradient.

        It may give a `GradientSlice`, but is only given dense gradients.
        """
        if self.gradient_type is None:
            raise OperatorError("it has no gradient")
        return list(self.gradient_type(forward=self).emit_for(g))

    def gradient_ports(self) -> str:
        """The signature of its XGradient, where the arguments change that."""
        return str(self.gradient_type.ports)

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        """Specs for the inputs that its XGradient is not given, from those that it is."""
        return {} if "x" in given else {"x": given["dy"].like()}

    def backward(self, *inputs: Any, **given: Any) -> Array | tuple[Array | None, ...]:
        """XGradient in NumPy: it takes tensors by port name, and gives a gradient for each input."""
        raise NotImplementedError

    # The gradient of `backward`. It takes the gradients of backward's results, by input name, and
    # backward's own tensors, and gives gradients for those tensors by name; any left out are zero.
    # Without it, second gradients come from `decompose`.
    second: ClassVar[Callable[..., dict[str, Array]] | None] = None

    def output_specs(self, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
        """`infer`, with the inputs' types checked."""
        self.signature.check_types(inputs, self.types)
        specs = as_tuple(self.infer(*inputs))
        for spec in specs:
            require(all(n >= 0 for n in spec.shape), f"the output would have shape {spec.shape}")
            require(
                spec.ndim <= MOST_AXES, f"the output would have {spec.ndim} axes; the most is {MOST_AXES}"
            )
            extent = math.prod(filter(None, spec.shape))  # NumPy limits it even for an empty tensor
            require(extent < 2**59, f"an output of shape {spec.shape} is more than any memory holds")
        return specs

    def __call__(self, *inputs: Array, rng: Rng = None) -> tuple[Array, ...]:
        """Check the inputs and run the reference."""
        specs = self.output_specs([Spec.of(x) for x in inputs])
        require_memory(specs)
        return self.compute(inputs, specs, rng)

    def compute(self, inputs: Sequence[Array], specs: Sequence[Spec], rng: Rng = None) -> tuple[Array, ...]:
        """Run the reference on inputs that are already checked. An output may be a view of one."""
        if specs and all(spec.data is not None or not spec.size for spec in specs):
            return tuple(np.empty(s.shape, s.dtype) if s.data is None else s.data for s in specs)
        inputs = [self._workable(k, x) if x.dtype in _AWKWARD else x for k, x in enumerate(inputs)]
        extra = {"rng": rng or np.random.RandomState()} if self.random else {}
        with np.errstate(all="ignore"):
            outputs = as_tuple(self.reference(*inputs, **extra))
            return tuple(
                np.asarray(y).astype(s.dtype, copy=False).reshape(s.shape) for y, s in zip(outputs, specs)
            )

    def infer_by_running(self, *inputs: Spec | None) -> tuple[Spec, ...]:
        """`infer` for outputs whose shapes only computing them can tell. They carry their values."""
        arrays = [spec.array() for spec in inputs if spec]
        with np.errstate(all="ignore"):
            outputs = self.reference(*(x.astype(FLOAT32) if x.dtype == FLOAT16 else x for x in arrays))
        dtype = arrays[0].dtype
        return tuple(Spec.of(y.astype(dtype, copy=False) if y.dtype.kind == "f" else y) for y in outputs)

    def _workable(self, position: int, x: Array) -> Array:
        """float16 is computed in float32, and NumPy takes no uint64 for a count or an index."""
        if self.looks_up and position == 0:
            return x
        port = self.signature.inputs[min(position, len(self.signature.inputs) - 1)]
        return x.astype(FLOAT32) if x.dtype == FLOAT16 else x.astype(INT64) if port.kind == "int" else x


class Linear(Operator):
    """An operator whose first output is linear in its first input, the only one with a gradient."""

    def second(self, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
        others = [given[port.name] for port in self.signature.inputs[1:] if port.name in given]
        return {"dy": self(v["x"], *others)[0]}


class NoGradient(Operator):
    """An operator that a backward pass may reach, but through which no gradient flows."""

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        return [None] * len(g.inputs)


class SelfChecking(Operator):
    """It runs other operators, which check and convert their own inputs."""

    types, ports = "any", "inputs:any?* -> outputs?*"

    def __call__(self, *inputs: Array, rng: Rng = None) -> tuple[Array, ...]:
        raise NotImplementedError

    def compute(self, inputs: Sequence[Array], specs: Sequence[Spec], rng: Rng = None) -> tuple[Array, ...]:
        if specs and all(spec.data is not None for spec in specs):
            return tuple(spec.array() for spec in specs)
        return tuple(y.astype(s.dtype, copy=False).reshape(s.shape) for y, s in zip(self(*inputs), specs))


@functools.cache
def _fields(kind: Any) -> dict[str, Any]:
    return {field.name: field for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def named_tensors(op: Operator, inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[str, Any]:
    return by_name(op.signature.inputs, inputs) | by_name(op.signature.outputs, outputs)

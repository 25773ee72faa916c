"""The XGradient and XGradientGradient operators, derived from the definition of X."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from recaffe.operators.base import Backward, Handle, Operator, as_tuple, named_tensors
from recaffe.operators.signature import Port, Signature, by_name
from recaffe.operators.spec import Array, Spec, require, require_shape
from recaffe.operators.tape import second_from_rule
from recaffe.proto import OperatorError


class Gradient(Operator):
    """Runs `forward.backward`. Its ports are named after the forward operator's: x, y, dy, dx."""

    forward_type: ClassVar[type[Operator]]
    forward: Operator

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 1) -> Self:
        return cls(forward=cls.forward_type.from_arguments(arguments))

    @classmethod
    def arguments_from(cls) -> type[Operator]:
        return cls.forward_type

    def arguments(self) -> dict[str, Any]:
        return self.forward.arguments()

    @property
    def signature(self) -> Signature:
        return Signature.parse(self.forward.gradient_ports())

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Its inputs by port name."""
        return by_name(self.signature.inputs, inputs)

    def emit_for(self, g: Backward) -> list[Handle | None]:
        """Emit this operator for one use of the forward one, and give the gradient of each input."""
        ports = self.forward.signature
        known = named_tensors(self.forward, g.inputs, g.outputs) | {"dy": g.dy}
        require(
            all(grad is None for grad in g.output_grads[1:]), "only its first output can be differentiated"
        )
        if any(port.name not in known and port.count != "?" for port in self.signature.inputs):
            # The net did not keep a side output that the gradient reads.
            again = g.emitter.emit(self.forward, *g.inputs, outputs=len(ports.outputs))
            known = by_name(ports.outputs, again) | known
        inputs = [known[port.name] for port in self.signature.inputs if port.name in known]
        grads = by_name(
            self.signature.outputs, g.emitter.emit(self, *inputs, outputs=len(self.signature.outputs))
        )
        return [grads.get(f"d{port.name}") for port in ports.inputs[: len(g.inputs)]]

    def forward_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        specs = {**given, **self.forward.recover_inputs(given)}
        return {port.name: specs[port.name] for port in self.forward.signature.inputs if port.name in specs}

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        given = self.named(inputs)
        specs = self.forward_inputs(given)
        outputs = by_name(self.forward.signature.outputs, self.forward.output_specs(list(specs.values())))
        for name, spec in (outputs | {"dy": outputs["y"]}).items():
            if name in given:
                require_shape(name, given[name], spec.shape)
        return tuple(specs[port.name[1:]].like() for port in self.signature.outputs)

    def tensors(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """The inputs by name, with zeros of the right shape for forward inputs that are not among them."""
        given = self.named(inputs)
        recovered = self.forward.recover_inputs({name: Spec.of(x) for name, x in given.items()})
        return given | {name: _zeros(spec, given.get("dy")) for name, spec in recovered.items()}

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        given = self.tensors(inputs)
        asked = {name: given[name] for name in _parameters(type(self.forward).backward) if name in given}
        grads = by_name(self.forward.signature.inputs, as_tuple(self.forward.backward(**asked)))
        return tuple(grads[port.name[1:]] for port in self.signature.outputs)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        given = self.named(inputs)
        specs = [given.get(port.name) for port in self.forward.signature.inputs]
        known = [spec for spec in specs if spec is not None] or [given["dy"]]
        return 2 * self.forward.flops(known, [given["dy"]])

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        if self.gradient_type is None:
            raise OperatorError("it has no gradient")
        present = tuple(index for index, grad in enumerate(g.output_grads) if grad is not None)
        second = self.gradient_type(first=self, present=present)
        names = second.differentiated(len(g.inputs))
        inputs = [*(g.output_grads[index] for index in present), *g.inputs]
        grads = dict(zip(names, g.emitter.emit(second, *inputs, outputs=len(names))))
        return [grads.get(port.name) for port in self.signature.inputs[: len(g.inputs)]]


class SecondGradient(Operator):
    """The gradient of an XGradient. It takes the gradients of that one's outputs, then its inputs."""

    first_type: ClassVar[type[Gradient]]
    first: Gradient
    present: tuple[int, ...]  # which of the first gradient's outputs have a gradient

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], outputs: int = 1) -> Self:
        rest = dict(arguments)
        present = tuple(np.ravel(rest.pop("present", [0])).tolist())
        first = cls.first_type.from_arguments(rest)
        count = len(first.signature.outputs)
        require(present and set(present) <= set(range(count)), f"present must list outputs below {count}")
        return cls(first=first, present=tuple(map(int, present)))

    @classmethod
    def arguments_from(cls) -> type[Operator]:
        return cls.first_type.forward_type

    def arguments(self) -> dict[str, Any]:
        return self.first.arguments() | {"present": self.present}

    @property
    def signature(self) -> Signature:
        first = self.first.signature
        grads = tuple(Port(f"d{first.outputs[index].name}", None, "") for index in self.present)
        return Signature(grads + first.inputs, (Port("grads", None, "*"),))

    def differentiated(self, count: int) -> list[str]:
        """Which of the first gradient's `count` inputs get a gradient. What follows from x gets none."""
        ports = [port.name for port in self.first.signature.inputs[:count] if port.kind is None]
        sources = {port.name for port in self.first.forward.signature.inputs}
        return [
            name for name in ports if name in sources or name == "dy" or (name == "y" and "x" not in ports)
        ]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        grads, rest = inputs[: len(self.present)], inputs[len(self.present) :]
        outputs = self.first.output_specs(rest)
        for port, index, grad in zip(self.signature.inputs, self.present, grads):
            require_shape(port.name, grad, outputs[index].shape)
        given = self.first.named(rest)
        return tuple(given[name].like() for name in self.differentiated(len(rest)))

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        grads, rest = inputs[: len(self.present)], inputs[len(self.present) :]
        forward, given = self.first.forward, self.first.tensors(rest)
        names = [port.name[1:] for port in self.first.signature.outputs]
        v = {name: np.zeros_like(given[name]) for name in names}
        v |= {names[index]: grad for index, grad in zip(self.present, grads)}
        found = forward.second(v, given) if forward.second else second_from_rule(forward, v, given)
        return tuple(found.get(name, np.zeros_like(given[name])) for name in self.differentiated(len(rest)))


def derive_gradients(forward: type[Operator], ports: str, name: str) -> list[type[Operator]]:
    """Make the gradient operator classes of `forward`, and attach them to it."""

    def derive(base: type[Operator], of: type[Operator], type_name: str, **members: Any) -> type[Operator]:
        members |= {"type_name": type_name, "ports": ports, "types": forward.types}
        of.gradient_type = type(type_name, (base,), members | {"__doc__": f"The gradient of {of.type_name}."})
        return of.gradient_type  # type: ignore[no-any-return]

    first = derive(Gradient, forward, name, forward_type=forward, elementwise=forward.elementwise)
    if forward.second is None and forward.decompose is Operator.decompose:
        return [first]
    return [first, derive(SecondGradient, first, f"{name}Gradient", first_type=first)]


def _zeros(spec: Spec, dy: Any) -> Any:
    """Beside an expression they are one too, as an array would pin its sizes."""
    is_expression = dy is not None and not isinstance(dy, np.ndarray | np.generic)
    if is_expression and dy.shape == spec.shape:
        return 0 * dy
    return np.broadcast_to(spec.dtype.type(0), spec.shape)


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)

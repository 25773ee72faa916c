"""Differentiating a decomposition rule by running it on arrays and walking back over what it did."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from recaffe.operators.base import Backward, Emitter, GradientSlice, Handle, Operator
from recaffe.operators.spec import Array, require, wide


@dataclass(eq=False)
class Traced:
    array: Array


class Tape(Emitter):
    """An emitter that runs each operator at once. Gradients are recorded too, so they have gradients."""

    def __init__(self, adder: Operator, densifier: Operator) -> None:
        self._adder, self._densifier = adder, densifier
        self._steps: list[tuple[Operator, Sequence[Traced], Sequence[Traced]]] = []

    def emit(self, op: Operator, *inputs: Traced, outputs: int = 1) -> Sequence[Traced]:
        results = [Traced(array) for array in op(*(x.array for x in inputs))[:outputs]]
        self._steps.append((op, inputs, results))
        return results

    def gradients(self, seeds: Sequence[tuple[Traced, Traced]]) -> dict[Traced, Traced]:
        """The gradient of every tensor so far, given (tensor, gradient) pairs to start from."""
        grads: dict[Traced, Traced] = {}
        steps = self._steps[::-1]
        self._accumulate(grads, seeds)
        for op, inputs, outputs in steps:
            output_grads = [grads.get(y) for y in outputs]
            if any(output_grads):
                self._accumulate(
                    grads, list(zip(inputs, op.gradient(Backward(self, inputs, outputs, output_grads))))
                )
        return grads

    def _accumulate(self, grads: dict[Traced, Traced], terms: Sequence[tuple[Traced, Handle]]) -> None:
        for tensor, term in terms:
            if isinstance(term, GradientSlice):
                term = self(self._densifier, *term, tensor)
            if term is not None:
                grads[tensor] = self(self._adder, grads[tensor], term) if tensor in grads else term


def second_from_rule(op: Operator, v: Mapping[str, Array], given: Mapping[str, Array]) -> dict[str, Array]:
    """`Operator.second` for an operator that has a decomposition."""
    from recaffe.operators.registry import operator_type  # which derives gradients with this module's help

    tape = Tape(operator_type("Sum")(), operator_type("SparseToDense")())
    names = [port.name for port in op.signature.inputs if port.name in given]
    traced = {name: Traced(wide(np.asarray(given[name]))) for name in [*names, "dy"]}
    require(op.is_composite, "it has no second gradient with these arguments")
    outputs = op.decompose(tape, *(traced[name] for name in names))
    first = tape.gradients([(outputs[0], traced["dy"])])
    second = tape.gradients([(first[traced[name]], Traced(wide(grad))) for name, grad in v.items()])
    return {name: second[tensor].array for name, tensor in traced.items() if tensor in second}

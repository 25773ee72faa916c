"""An operator and the Relu after it under one name. The compiler takes them apart, and fuses them itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recaffe.operators.base import Backward, Emitter, Handle, Operator
from recaffe.operators.math.binary import Sum
from recaffe.operators.nn.convolution import Conv, Convolution
from recaffe.operators.registry import operator, operator_type
from recaffe.operators.spec import Array, Spec


class ThenRelu(Operator):
    runs_decomposed = keeps_type = True

    @property
    def first(self) -> Operator:
        raise NotImplementedError

    def infer(self, *inputs: Spec) -> Spec | tuple[Spec, ...]:
        return self.first.infer(*inputs)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return self.first.flops(inputs, outputs)

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(np.maximum(self.first.reference(*inputs), 0))

    def decompose(self, g: Emitter, *inputs: Handle) -> Sequence[Handle]:
        return [g(operator_type("Relu")(), g(self.first, *inputs))]

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        """Relu's own gradient reads only its output."""
        inner = operator_type("Relu")().gradient(replace(g, inputs=g.outputs))
        return self.first.gradient(replace(g, output_grads=inner))


@operator("x w b? -> y")
class ConvRelu(ThenRelu, Convolution):
    """Conv, then Relu."""

    @property
    def first(self) -> Operator:
        return Conv(**self.arguments())


@operator("terms* -> y")
class SumRelu(ThenRelu):
    """Sum, then Relu."""

    @property
    def first(self) -> Operator:
        return Sum()

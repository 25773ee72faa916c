"""Questions about a tensor's size. The shape rules answer them, so they need no reference."""

import numpy as np

from recaffe.operators.base import NoGradient, Operator
from recaffe.operators.registry import operator
from recaffe.operators.spec import Spec, canonical_axis


@operator("x -> y")
class Shape(NoGradient):
    """The shape of x, or the sizes of its `axes`."""

    types = "any"
    foldable = True

    axes: tuple[int, ...] = ()

    def infer(self, x: Spec) -> Spec:
        sizes = [x.shape[canonical_axis(axis, x.ndim)] for axis in self.axes] or x.shape
        return Spec.of_sizes(sizes)


@operator("x -> y")
class Size(NoGradient):
    """The number of values in x."""

    types = "any"
    foldable = True

    def infer(self, x: Spec) -> Spec:
        return Spec.of_sizes(x.size)


@operator("x -> y")
class IsEmpty(Operator):
    """Whether x has no elements, as one bool."""

    types = "any"

    def infer(self, x: Spec) -> Spec:
        return Spec.of(np.array(not x.size))


@operator("tensors:any* -> y")
class HasElements(Operator):
    """Whether any of the inputs has an element, as one bool."""

    def infer(self, *tensors: Spec) -> Spec:
        return Spec.of(np.array(any(x.size for x in tensors)))

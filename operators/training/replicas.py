"""Collectives among the replicas of a model in one process. They have NCCL's names, but do not use it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from recaffe.operators.base import Emitter, Handle, NoGradient
from recaffe.operators.checks import require_one_shape
from recaffe.operators.math.binary import Sum
from recaffe.operators.registry import operator
from recaffe.operators.spec import Array, Spec, require
from recaffe.operators.tensor.shapes import Concat, Copy, Split


class AmongReplicas(NoGradient):
    """It has an input and an output for each replica."""

    types = "number"

    def infer(self, *xs: Spec) -> tuple[Spec, ...]:
        require_one_shape(*xs)
        return (xs[0].like(self.output_shape(xs[0], len(xs))),) * len(xs)

    def output_shape(self, x: Spec, replicas: int) -> Sequence[Any]:
        return x.shape

    def shares(self, g: Emitter, xs: Sequence[Handle]) -> Sequence[Handle]:
        """Emit operators that give what each replica is to get a copy of."""
        return [g(Sum(), *xs)] * len(xs)


class FromRoot(AmongReplicas):
    root: int = 0

    def output_shape(self, x: Spec, replicas: int) -> Sequence[Any]:
        require(0 <= self.root < replicas, f"there is no root {self.root} among {replicas} inputs")
        return x.shape


@operator("x* -> y*")
class NCCLAllreduce(AmongReplicas):
    """Every output is the sum of the inputs."""

    def reference(self, *xs: Array) -> tuple[Array, ...]:
        return (sum(xs[1:], xs[0]),) * len(xs)

    def decompose(self, g: Emitter, *xs: Handle) -> Sequence[Handle]:
        total = g(Sum(), *xs)
        return [total, *(g(Copy(), total) for _ in xs[1:])]


@operator("x* -> y")
class NCCLReduce(FromRoot):
    """The sum of the inputs."""

    def reference(self, *xs: Array) -> tuple[Array, ...]:
        return NCCLAllreduce().reference(*xs)


@operator("x* -> y*")
class NCCLBroadcast(FromRoot):
    """Every output is the input number `root`."""

    def reference(self, *xs: Array) -> tuple[Array, ...]:
        return (xs[self.root],) * len(xs)

    def shares(self, g: Emitter, xs: Sequence[Handle]) -> Sequence[Handle]:
        return [xs[self.root]] * len(xs)


@operator("x* -> y*")
class NCCLAllGather(AmongReplicas):
    """Every output is the inputs, stacked along a new first axis."""

    def output_shape(self, x: Spec, replicas: int) -> Sequence[Any]:
        return (replicas, *x.shape)

    def reference(self, *xs: Array) -> tuple[Array, ...]:
        return (np.stack(xs),) * len(xs)

    def shares(self, g: Emitter, xs: Sequence[Handle]) -> Sequence[Handle]:
        return [g(Concat(axis=0, add_axis=True), *xs)] * len(xs)


@operator("x* -> y*")
class NCCLReduceScatter(AmongReplicas):
    """Output k is row k of the sum of the inputs."""

    def output_shape(self, x: Spec, replicas: int) -> Sequence[Any]:
        require(x.ndim and x.shape[0] == replicas, f"each input should have {replicas} rows, got {x.shape}")
        return x.shape[1:]

    def reference(self, *xs: Array) -> tuple[Array, ...]:
        return tuple(sum(xs[1:], xs[0]))

    def shares(self, g: Emitter, xs: Sequence[Handle]) -> Sequence[Handle]:
        return g.emit(Split(axis=0, add_axis=True, parts=len(xs)), g(Sum(), *xs), outputs=len(xs))

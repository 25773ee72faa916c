"""What makes a loop's random numbers repeatable. No net names these."""

import math
from collections.abc import Sequence

import numpy as np

from recaffe.operators.base import Operator, Rng, SelfChecking
from recaffe.operators.spec import INT64, Array, Spec


class DrawSeed(Operator):
    """All that is random in a run of a loop follows from this, so its gradient can run it again."""

    type_name, ports = "DrawSeed", "-> seed"

    @property
    def random(self) -> bool:
        return True

    def infer(self) -> Spec:
        return Spec((2,), INT64)

    def reference(self, rng: np.random.RandomState) -> Array:
        return rng.randint(0, 2**62, 2, INT64)


class Seeded(SelfChecking):
    """A random operator as a function of a seed and the step's number, which are its first inputs."""

    type_name = "Seeded"

    op: Operator
    stream: int

    def infer(self, seed: Spec, step: Spec, *inputs: Spec) -> tuple[Spec, ...]:
        return self.op.output_specs(inputs)

    def flops(self, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> int:
        return math.prod(outputs[0].shape)

    def __call__(self, *inputs: Array, rng: Rng = None) -> tuple[Array, ...]:
        seed, step, *given = inputs
        bits = np.random.SFC64([*seed.tolist(), step.item(), self.stream])
        return self.op(*given, rng=np.random.RandomState(bits))

"""Momentum updates with weight decay built in, as mixed-precision training uses."""

from recaffe.operators.registry import operator
from recaffe.operators.spec import Array
from recaffe.operators.training.updates import Update, WithMomentum


@operator("grad moment lr:float param -> step? new_moment new_param", aliases=["FP16MomentumSGDUpdate"])
class FP32MomentumSGDUpdate(WithMomentum, Update):
    """MomentumSGDUpdate of grad + `weight_decay` * param. float16 is always computed in float32."""

    weight_decay: float = 0.0
    fp32_update: bool = False

    def reference(self, grad: Array, moment: Array, lr: Array, param: Array) -> tuple[Array, ...]:
        step, new = self.descend(grad + self.weight_decay * param, moment, lr)
        return step, new, param - step

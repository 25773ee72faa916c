"""Operators that run other nets. Their bodies share the enclosing net's blob names, except Do's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from recaffe.operators import Array, Backward, Operator, Spec, operator, require
from recaffe.operators.base import Handle, NoGradient
from recaffe.operators.spec import BOOL, require_in_range
from recaffe.operators.tensor.shapes import ZerosLike
from recaffe.proto import NetDef
from recaffe.runtime.graph.host import ControlFlow, HostCall, HostOperator
from recaffe.runtime.graph.tensor import Tensor


@operator("condition:any* -> outputs?*")
class If(ControlFlow):
    """Run `then_net` if the first input is true, and otherwise `else_net`, if there is one."""

    then_net: NetDef | None = None
    else_net: NetDef | None = None

    def __post_init__(self) -> None:
        require(self.then_net is not None, "needs a `then_net` argument")

    @property
    def runs_one_body(self) -> bool:
        return self.else_net is not None

    def execute(self, condition: Callable[[], bool], run: Callable[[str], None]) -> None:
        run("then_net" if condition() else "else_net")


@operator("condition:any* -> outputs?*")
class While(ControlFlow):
    """Run `loop_net` for as long as the first input is true. `cond_net`, if given, runs before each test."""

    loop_net: NetDef | None = None
    cond_net: NetDef | None = None

    def __post_init__(self) -> None:
        require(self.loop_net is not None, "needs a `loop_net` argument")

    def execute(self, condition: Callable[[], bool], run: Callable[[str], None]) -> None:
        run("cond_net")
        while condition():
            run("loop_net")
            run("cond_net")


@operator("inputs:any* -> outputs*")
class Do(ControlFlow):
    """Run `net` with blobs of its own, but for `inner_blobs`.

    Each of those is the blob at its `outer_blobs_idx` among the inputs and then the outputs. The last input
    and the last output, which are a scope from CreateScope, are not counted. For gradients, a Do whose
    `scope_action` is "push" adds its `saved_fwd_blobs` to that scope, and one with "pop" starts with them.
    One with `reuse_workspace` starts with the blobs that are on top of the scope, and leaves its own there.
    """

    net: NetDef | None = None
    inner_blobs: tuple[str, ...] = ()
    outer_blobs_idx: tuple[int, ...] = ()
    copy_external_blobs: bool = False  # Caffe2 saves the shared blobs too if this is set
    scope_action: Literal["", "push", "pop"] = ""
    saved_fwd_blobs: tuple[str, ...] = ()
    reuse_workspace: bool = False

    def __post_init__(self) -> None:
        require(self.net is not None, "needs a `net` argument")
        require(
            len(set(self.inner_blobs)) == len(self.inner_blobs) == len(self.outer_blobs_idx),
            "needs one of outer_blobs_idx for each of inner_blobs, and no name twice",
        )

    @property
    def runs_one_body(self) -> bool:
        return True

    @property
    def scope_effect(self) -> str:
        return self.scope_action or ("reuse" if self.reuse_workspace else "")

    @property
    def saved_blobs(self) -> Sequence[str]:
        if self.scope_effect == "reuse" and self.net:
            return sorted({name for op in self.net.op for name in op.output}.difference(self.inner_blobs))
        return self.saved_fwd_blobs if self.scope_action else ()

    def bindings(self, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
        outer = [*inputs[:-1], *outputs[:-1]]
        require_in_range("outer_blobs_idx", np.array(self.outer_blobs_idx), len(outer))
        bound = {inner: outer[index] for inner, index in zip(self.inner_blobs, self.outer_blobs_idx)}
        require(len(set(bound.values())) == len(bound), "binds two inner blobs to the same outer one")
        popped = self.saved_blobs if self.scope_action == "pop" else ()
        return {inner: name for inner, name in bound.items() if inner not in popped}

    def execute(self, condition: Callable[[], bool], run: Callable[[str], None]) -> None:
        run("net")


@operator("-> scope")
class CreateScope(NoGradient):
    """The scope that a Do takes. It starts as an empty tensor."""

    def infer(self) -> Spec:
        return Spec((0,), BOOL)

    def reference(self) -> Array:
        return np.empty(0, BOOL)


@operator("scope:any -> y")
class HasScope(HostOperator):
    """Whether a Do has pushed anything on a scope that has not been popped since."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return {call.origin.outputs[0]: Tensor(np.array(call.inputs[0].array.dtype.hasobject))}


@operator("x:number ->")
class ZeroGradient(Operator):
    """Give x a gradient of zeros, so that it has one even if no loss depends on it."""

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        return ()

    def reference(self, x: Array) -> tuple[Array, ...]:
        return ()

    def gradient(self, g: Backward) -> Sequence[Handle]:
        return [g(ZerosLike(), g.inputs[0])]

"""Operators that run other nets. Their bodies share the enclosing net's blob names, except Do's."""

from collections.abc import Callable, Sequence

import numpy as np

from recaffe.operators import Array, Operator, Spec, operator, require
from recaffe.operators.spec import BOOL, require_in_range
from recaffe.proto import NetDef
from recaffe.runtime.graph.host import ControlFlow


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
    and the last output, which are a scope from CreateScope, are not counted.
    """

    net: NetDef | None = None
    inner_blobs: tuple[str, ...] = ()
    outer_blobs_idx: tuple[int, ...] = ()
    copy_external_blobs: bool = False  # these two serve Caffe2's gradient of a sub-net
    saved_fwd_blobs: tuple[str, ...] = ()
    reuse_workspace: bool = False

    def __post_init__(self) -> None:
        require(self.net is not None, "needs a `net` argument")
        require(not self.reuse_workspace, "reuse_workspace is not supported: a Do starts with an empty scope")
        require(
            len(set(self.inner_blobs)) == len(self.inner_blobs) == len(self.outer_blobs_idx),
            "needs one of outer_blobs_idx for each of inner_blobs, and no name twice",
        )

    @property
    def runs_one_body(self) -> bool:
        return True

    def bindings(self, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, str]:
        outer = [*inputs[:-1], *outputs[:-1]]
        require_in_range("outer_blobs_idx", np.array(self.outer_blobs_idx), len(outer))
        bound = {inner: outer[index] for inner, index in zip(self.inner_blobs, self.outer_blobs_idx)}
        require(len(set(bound.values())) == len(bound), "binds two inner blobs to the same outer one")
        return bound

    def execute(self, condition: Callable[[], bool], run: Callable[[str], None]) -> None:
        run("net")


@operator("-> scope")
class CreateScope(Operator):
    """The scope that a Do takes. It is an empty tensor, as a Do's own blobs last only while it runs."""

    def infer(self) -> Spec:
        return Spec((0,), BOOL)

    def reference(self) -> Array:
        return np.empty(0, BOOL)

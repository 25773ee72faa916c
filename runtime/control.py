"""Operators that run other nets. Their bodies share the enclosing net's blob names."""

from collections.abc import Callable, Mapping
from typing import Any

from recaffe.operators import NeedsData, Operator, Spec, operator, require
from recaffe.proto import NetDef
from recaffe.runtime.blob import UNWRITTEN, Tensor


class ControlFlow(Operator):
    """Whatever its bodies read and write becomes inputs and outputs of its node, declared or not."""

    types = "any"

    def nets(self) -> dict[str, NetDef]:
        return {name: value for name, value in vars(self).items() if isinstance(value, NetDef)}

    def infer(self, *inputs: Spec) -> Any:
        raise NeedsData

    def execute(self, condition: Callable[[], bool], run: Callable[[str], None]) -> None:
        """`condition` reads the first input's blob as it is now; `run` runs a body, if there is one of
        that name.
        """
        raise NotImplementedError


@operator("condition:any* -> outputs?*")
class If(ControlFlow):
    """Run `then_net` if the first input is true, and otherwise `else_net`, if there is one."""

    then_net: NetDef | None = None
    else_net: NetDef | None = None

    def __post_init__(self) -> None:
        require(self.then_net is not None, "needs a `then_net` argument")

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


def truth(blobs: Mapping[str, Tensor], name: str) -> bool:
    require(blobs[name] is not UNWRITTEN, f"its condition, blob {name!r}, has not been fed")
    condition = blobs[name].array
    require(
        condition.size == 1 and condition.dtype == bool,
        f"the condition should be one bool, got {blobs[name].spec}",
    )
    return bool(condition.item())

"""Operators that call Python functions. A net holds only a token, so a file can never bring code with it."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from recaffe.operators import Backward, operator, require
from recaffe.operators.base import Handle
from recaffe.operators.tensor.fills import ConstantFill
from recaffe.runtime.blob import Blob
from recaffe.runtime.graph.host import HostCall, HostOperator
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor

if TYPE_CHECKING:
    from recaffe.runtime.workspace import Workspace

# It reads the first blobs and writes the second. It is given a workspace only if it asked for one.
Function = Callable[[list[Blob], list[Blob], "Workspace | None"], object]


class Builder(NamedTuple):
    """Makes a function for each operator of each created net, so that they need not share their state."""

    build: Callable[[], Function]


class _Registered(NamedTuple):
    forward: Function | Builder
    backward: Function | Builder | None
    wants_workspace: bool


_functions: dict[str, _Registered] = {}


def register_function(
    name: str,
    forward: Function | Builder,
    backward: Function | Builder | None = None,
    wants_workspace: bool = False,
) -> str:
    """The token by which Python operators can call a function. It means nothing to any other process."""
    token = f"{name}:{uuid.uuid4().hex}"
    _functions[token] = _Registered(forward, backward, wants_workspace)
    return token


class FunctionCall(HostOperator):
    token: str = ""
    grad_output_indices: tuple[int, ...] = ()
    grad_input_indices: tuple[int, ...] = ()
    # Caffe2 would unpickle these, which can run any code.
    pickled_builder: bytes = b""
    pickled_grad_builder: bytes = b""
    pass_workspace: bool = False

    @property
    def is_commit_point(self) -> bool:
        return True

    @property
    def sees_workspace(self) -> bool:
        return self.token in _functions and _functions[self.token].wants_workspace

    @property
    def registered(self) -> _Registered:
        require(not self.pickled_builder, "holds a pickled function, and recaffe never unpickles")
        fault = f"this process has registered no function {self.token!r}; add the operator with net.Python(f)"
        require(self.token in _functions, fault)
        return _functions[self.token]

    def call(self, given: Function | Builder, call: HostCall) -> Mapping[str, Tensor]:
        if "function" not in call.state:
            call.state["function"] = given.build() if isinstance(given, Builder) else given
        reads, writes = call.origin.inputs, call.origin.outputs
        if self.sees_workspace:
            blobs = {name: call.store.create(name) for name in (*reads, *writes)}
        else:
            blobs = {name: Blob(name) for name in writes} | dict(zip(reads, map(Blob, reads, call.inputs)))
        workspace = call.store.workspace(call.store) if self.sees_workspace else None
        call.state["function"]([blobs[name] for name in reads], [blobs[name] for name in writes], workspace)
        outputs = {name: blobs[name].read() for name in writes}
        for name, tensor in outputs.items():
            require(tensor is not UNWRITTEN, f"the function did not write its output {name!r}")
        return outputs


@operator("inputs:any?* -> outputs?*")
class Python(FunctionCall):
    """Call a function of this process, which `net.Python` registered."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return self.call(self.registered.forward, call)

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        require(self.registered.backward, "it has no gradient; give net.Python a `grad_f`")
        given = self.grad_output_indices or range(len(g.outputs))
        wanted = self.grad_input_indices or range(len(g.inputs))
        require(set(given) <= set(range(len(g.outputs))), f"grad_output_indices {given} are out of range")
        require(set(wanted) <= set(range(len(g.inputs))), f"grad_input_indices {wanted} are out of range")
        zeros = ConstantFill(value=0.0, dtype_from_input=True)
        dys = [g(zeros, g.outputs[k]) if g.output_grads[k] is None else g.output_grads[k] for k in given]
        backward = PythonGradient(**self.arguments())
        grads = dict(zip(wanted, g.emitter.emit(backward, *g.inputs, *g.outputs, *dys, outputs=len(wanted))))
        return [grads.get(k) for k in range(len(g.inputs))]


@operator("inputs:any?* -> outputs?*")
class PythonGradient(FunctionCall):
    """Call the gradient function of a Python operator, with its inputs, its outputs and their gradients."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        backward = self.registered.backward
        require(backward, "its Python operator has no `grad_f`")
        assert backward is not None
        return self.call(backward, call)

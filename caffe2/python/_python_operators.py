"""Operators that call Python functions. Scripts reach them by `net.Python` and `core`."""

from collections.abc import Callable
from typing import Any

from caffe2.python._handles import TensorCPU, Workspace
from caffe2.python._references import CreateOperator
from recaffe import runtime
from recaffe.proto import OperatorDef
from recaffe.runtime.blob import Blob
from recaffe.runtime.host_ops.python import Builder, Function, register_function


def token_for(f: Any, grad_f: Any = None, pass_workspace: bool = False) -> str:
    """Register functions of (inputs, outputs), which are lists of tensors, and of a workspace if asked.

    Either may be a tuple (builder, args, kwargs), where the builder returns the function.
    """
    forward, backward = (g[0] if isinstance(g, tuple) else g for g in (f, grad_f))
    if not callable(forward) or not (backward is None or callable(backward)):
        raise TypeError("a Python operator needs a function of (inputs, outputs)")
    name = getattr(forward, "__name__", type(forward).__name__)
    return register_function(name, _adapted(f), grad_f and _adapted(grad_f), pass_workspace)


def _adapted(f: Any) -> Function | Builder:
    return Builder(lambda: _on_blobs(f[0](*f[1], **f[2]))) if isinstance(f, tuple) else _on_blobs(f)


def _on_blobs(function: Callable[..., object]) -> Function:
    def call(inputs: list[Blob], outputs: list[Blob], workspace: runtime.Workspace | None) -> None:
        extra = [] if workspace is None else [Workspace.around(workspace)]
        function(list(map(TensorCPU, inputs)), list(map(TensorCPU, outputs)), *extra)

    return call


def CreatePythonOperator(
    f: Any,
    inputs: Any,
    outputs: Any,
    grad_f: Any = None,
    pass_workspace: bool = False,
    python_func_type: Any = None,
    *args: Any,
    **kwargs: Any,
) -> OperatorDef:
    token = token_for(f, grad_f, pass_workspace)
    return CreateOperator("Python", inputs, outputs, *args, token=token, **kwargs)

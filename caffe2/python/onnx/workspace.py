"""The workspace of a prepared model."""

import functools
from collections.abc import Callable
from typing import Any

from caffe2.python import _handles, workspace
from recaffe import runtime

__all__ = ["Workspace"]


class Workspace:
    """Has the functions of `caffe2.python.workspace` as methods, which act on its own blobs."""

    def __init__(self, inner: runtime.Workspace | None = None) -> None:
        self._handle = _handles.Workspace() if inner is None else _handles.Workspace.around(inner)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(workspace, name) if name in workspace.__all__ else None
        if callable(function):
            return functools.partial(self._call, function)
        return getattr(self._handle.inner, name)  # for callers of fetch_blob and the like

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        name = f"onnx_{id(self):x}"
        _handles.NAMED.workspaces[name] = self._handle
        try:
            with workspace.WorkspaceGuard(name):
                return function(*arguments, **keywords)
        finally:
            self._handle = _handles.NAMED.workspaces.pop(name)

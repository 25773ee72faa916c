"""A user's Python file that defines operators, kernels or passes."""

import linecache
import os
import re
import sys
import traceback
import types
from dataclasses import dataclass
from importlib.util import decode_source
from typing import Any

from recaffe.proto import RecaffeError
from recaffe.proto.files import FilePath, read_file


@dataclass(frozen=True)
class Plugin:
    """It carries its source and runs that when it is unpickled, so a cluster needs no copy of the file."""

    path: str
    source: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (self.path, self.source)


def load_plugin(path: FilePath) -> Plugin:
    """Run a Python file as a module, for the operators, kernels and passes that it registers."""
    source, folder = read_file(path), os.path.dirname(os.path.abspath(path))
    if folder not in sys.path:  # so that it can import the files beside it, as a script can
        sys.path.append(folder)
    return _loaded(os.fspath(path), source)


def _loaded(path: str, source: bytes) -> Plugin:
    module = types.ModuleType("recaffe_plugin_" + re.sub(r"\W", "_", os.path.splitext(path)[0], flags=re.A))
    module.__file__, sys.modules[module.__name__] = path, module
    try:
        code = compile(source, path, "exec", dont_inherit=True)
        linecache.cache[path] = len(source), None, decode_source(source).splitlines(True), path
        exec(code, vars(module))
    except Exception as error:  # whatever the user's code raises
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise RecaffeError(f"cannot load the plugin {place}: {type(error).__name__}: {error}") from error
    return Plugin(path, source)

"""Builders of well-known models, and saved models as modules.

`from caffe2.python.models import squeezenet` gives a module with `init_net` and `predict_net`, read from
a folder of that name in $CAFFE2_MODELS, in ~/.caffe2/models or in this package.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from recaffe.proto import load_net

_NETS = ("init_net", "predict_net")


def _folders() -> list[Path]:
    home = Path(os.environ.get("CAFFE2_HOME", "~/.caffe2"), "models")
    return [Path(each).expanduser() for each in (os.environ.get("CAFFE2_MODELS"), home, *__path__) if each]


class _SavedModels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        package, _dot, name = fullname.rpartition(".")
        for folder in (
            _folders() if package == __name__ and not Path(__path__[0], f"{name}.py").exists() else ()
        ):
            if any((folder / name / f"{net}.pb").exists() for net in _NETS):
                return importlib.machinery.ModuleSpec(fullname, self, origin=str(folder / name))
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        module.__file__ = os.path.join(module.__spec__.origin, "__init__.py")
        for net in _NETS:
            setattr(module, net, load_net(Path(module.__spec__.origin, f"{net}.pb")))


sys.meta_path.insert(0, _SavedModels())

"""The public names and signatures are those in public_api.txt.

After changing one on purpose, run `python tests/test_public_api.py` to write that file again.
"""

import enum
import importlib
import inspect
import pkgutil
import runpy
from pathlib import Path

from google.protobuf.message import Message

import caffe2.python

SNAPSHOT = Path(__file__).with_name("public_api.txt")
REFERENCE = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "list_api.py"))
PACKAGES, is_ours, signature = (REFERENCE[name] for name in ("MODULES", "is_ours", "signature"))
# The layers behind brew, and the modules that only say that they are out of scope.
NOT_PUBLIC = {"helpers", "layers"}


def public_modules():
    for found in pkgutil.walk_packages(caffe2.python.__path__, "caffe2.python."):
        if not found.ispkg and "._" not in found.name and NOT_PUBLIC.isdisjoint(found.name.split(".")):
            yield found.name
    yield from (f"recaffe.{name}" for name in PACKAGES)


def describe(name, thing):
    if inspect.isroutine(thing) and callable(thing) and is_ours(thing):  # not a cached_property
        yield f"{name}{signature(thing)}"
    elif not inspect.isclass(thing) or issubclass(thing, Message) or not is_ours(thing):
        yield name
    elif issubclass(thing, enum.Enum):
        yield f"{name}: {' '.join(thing.__members__)}"
    else:
        members = {key for base in thing.__mro__ if is_ours(base) for key in vars(base)}
        yield f"class {name}{signature(thing) if members & {'__init__', '__new__'} else ''}"
        for key in sorted(key for key in members if not key.startswith("_")):
            yield from (f"    {line}" for line in describe(key, getattr(thing, key)))


def public_api():
    for module in map(importlib.import_module, public_modules()):
        yield f"[{module.__name__}]"
        for name in sorted(module.__all__):
            yield from describe(name, getattr(module, name))


def test_the_public_api_is_as_recorded():
    assert list(public_api()) == SNAPSHOT.read_text().splitlines(), __doc__


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_api()) + "\n")

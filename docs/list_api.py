"""Prints api.md from the public names and their docstrings. `make docs` runs it."""

import dataclasses
import functools
import importlib
import inspect

from google.protobuf.message import Message

RUNTIME = ("comparison", "onnx", "optimization", "scanning", "reports", "jobs", "cases")
MODULES = ["runtime", *(f"runtime.{name}" for name in RUNTIME), "proto", "operators", "operators.kernels"]
HEADER = """# API reference

Generated from the docstrings by `make docs`. `caffe2.python` keeps Caffe2's own interface: see
[Migrating](migrating.md#what-works)."""


class Elided:
    def __repr__(self):
        return "..."


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith(("caffe2.", "recaffe."))


def signature(function):
    """Without annotations and elaborate defaults, whose text varies with Python and the libraries."""

    def plain(parameter):
        default = parameter.default
        is_simple = default is parameter.empty or default is None or type(default) in (bool, int, float, str)
        return parameter.replace(annotation=parameter.empty, default=default if is_simple else Elided())

    return inspect.Signature([plain(each) for each in inspect.signature(function).parameters.values()])


def call(name, function):
    return f"{name}{signature(function)}".replace("(self, ", "(").replace("(self)", "()")


def text(thing, name=""):
    """Its own docstring, and not one that Python has made up for a record."""
    doc = inspect.cleandoc(thing.__doc__ or "")
    return "" if name and doc.startswith(f"{name}(") else doc


def entry(title, doc):
    body = "\n".join(f"  {line}".rstrip() for line in doc.splitlines()).lstrip()
    return f"- `{title}`" + (f": {body}" if body else "")


def members(kind):
    for name, member in vars(kind).items():
        if name.startswith("_") or (dataclasses.is_dataclass(kind) and name in kind.__dataclass_fields__):
            continue
        if isinstance(member, property | functools.cached_property):
            yield entry(name, text(member))
        elif inspect.isroutine(getattr(kind, name)):
            yield entry(call(name, getattr(kind, name)), text(getattr(kind, name)))


def is_documented_class(thing):
    return inspect.isclass(thing) and is_ours(thing) and not issubclass(thing, Message)


def section(module):
    things = {name: getattr(module, name) for name in module.__all__}
    classes = {name: x for name, x in things.items() if is_documented_class(x)}
    functions = {name: x for name, x in things.items() if inspect.isfunction(x)}
    yield from (f"## {module.__name__}", text(module))
    yield "\n".join(entry(call(name, x), text(x)) for name, x in functions.items())
    if others := [f"`{name}`" for name in things if name not in {*classes, *functions}]:
        yield f"Types and constants: {', '.join(others)}."
    for name, kind in classes.items():
        yield f"### {name}"
        if {"__init__", "__new__"} & vars(kind).keys():
            yield f"`{call(name, kind)}`"
        yield from (text(kind, name), "\n".join(members(kind)))


if __name__ == "__main__":
    sections = (section(importlib.import_module(f"recaffe.{name}")) for name in MODULES)
    print("\n\n".join([HEADER, *(part for parts in sections for part in parts if part)]))

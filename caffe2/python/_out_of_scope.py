"""The error for the modules that recaffe leaves out on purpose."""

from typing import NoReturn


def refuse(module: str) -> NoReturn:
    fault = f"{module} is out of scope: recaffe has no layers"
    raise ImportError(fault, name=module)

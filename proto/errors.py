"""The errors that recaffe raises. All are RuntimeErrors, because Caffe2 scripts catch that."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class RecaffeError(RuntimeError):
    """Something that the caller can put right; the message says what."""


class FormatError(RecaffeError):
    """A file or byte string does not hold what it should."""


class OperatorError(RecaffeError):
    """An operator was given arguments or inputs that it cannot work with."""


class WorkspaceError(RecaffeError):
    """A blob or net is missing, or a name is taken."""


class DeviceError(RecaffeError):
    """No device can serve a DeviceOption."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Text that proposes the known name nearest to `name`, or nothing if none is close."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    return f" (did you mean {by_lowercase[nearest[0]]!r}?)" if nearest else ""


def optional_module(name: str, extra: str) -> Any:
    """Import a module that one of recaffe's extras installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RecaffeError(
            f"this needs {name} ({error}); install it with: pip install 'recaffe[{extra}]'"
        ) from None

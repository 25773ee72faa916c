"""Reading the names of a model's classes."""

import ast
import contextlib
import json
from typing import Any

from recaffe.proto import FormatError
from recaffe.proto.files import FilePath, read_text

_MOST_CLASSES = 10**7


def read_labels(path: FilePath, encoding: str | None = None) -> list[str]:
    """The name of each class in order, from a file with one on each line, or from JSON.

    JSON may be a list, a map from index to name or from name to index, or a configuration with `id2label`.
    Of a list of names for one class, the last is taken. An index that a map leaves out has an empty name.
    """
    text = read_text(path, "text with a label on each line", encoding)
    if not text.strip() or "\0" in text:
        raise FormatError(f"{path} has no labels; it should be text, with a label on each line")
    if (data := _structured(text.strip(), path)) is None:
        return [line.strip() for line in text.rstrip().split("\n")]
    names = _by_index(data, path)
    return [names.get(index, "") for index in range(max(names) + 1)]


def _structured(text: str, path: FilePath) -> Any:
    """None for plain lines, of which the first may be a token such as [PAD]."""
    is_json = str(path).lower().endswith(".json")
    if not (is_json or text.startswith(("{", "["))):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(text)  # ImageNet's labels go about as a printed Python dict
        if is_json or (text.startswith("{") and ":" in text[:100]):
            raise FormatError(f"{path} is not valid JSON: {error}") from None
        return None


def _by_index(data: Any, path: FilePath) -> dict[int, str]:
    data = data.get("id2label", data) if isinstance(data, dict) else data
    pairs = list(
        data.items() if isinstance(data, dict) else enumerate(data if isinstance(data, list) else ())
    )
    if not pairs:
        raise FormatError(f"{path} has no labels; it should be a list of names, or a map from index to name")
    if isinstance(data, dict) and all(type(value) is int for value in data.values()):
        pairs = [(index, name) for name, index in pairs]
    names: dict[int, str] = {}
    for index, given in pairs:
        name = given[-1] if isinstance(given, list | tuple) and given else given
        if not (
            str(index).isdecimal() and len(str(index)) < len(str(_MOST_CLASSES)) and isinstance(name, str)
        ):
            fault = f"should map each index below {_MOST_CLASSES:,} to a name"
            raise FormatError(f"{path} {fault}, but has {index!r:.40}: {given!r:.40}")
        if names.setdefault(int(index), name) != name:
            raise FormatError(f"{path} calls class {index} both {names[int(index)]!r} and {name!r}")
    return names

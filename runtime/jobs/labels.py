"""Reading the names of a model's classes."""

import ast
import contextlib
import json
import re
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
    is_json = str(path).lower().endswith(".json")
    try:
        names = _by_index(_parsed(text.strip()), path) if is_json or text.lstrip()[0] in "{[" else None
    except (ValueError, RecursionError) as error:
        if is_json or re.match(r"\s*\{[^{}]*:", text):
            raise FormatError(f"{path} is not valid JSON: {error}") from None
        names = None  # plain lines, of which the first is a token such as [PAD]
    if names is None:
        return [line.strip() for line in text.rstrip().split("\n")]
    return [names.get(index, "") for index in range(max(names) + 1)]


class _Pairs(list[tuple[Any, Any]]):
    """A map in which a key may come twice."""


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_Pairs)
    except ValueError:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, AttributeError):
            return _Pairs(ast.literal_eval(text).items())  # ImageNet's labels go about as a printed dict
        raise


def _by_index(data: Any, path: FilePath) -> dict[int, str]:
    data = dict(data).get("id2label", data) if isinstance(data, _Pairs) else data
    pairs = data if isinstance(data, _Pairs) else list(enumerate(data if isinstance(data, list) else ()))
    if not pairs:
        raise FormatError(f"{path} has no labels; it should be a list of names, or a map from index to name")
    if isinstance(data, _Pairs) and all(type(value) is int for _, value in data):
        pairs = [(index, name) for name, index in pairs]
    names: dict[int, str] = {}
    for index, given in pairs:
        name = given[-1] if type(given) in (list, tuple) and given else given
        if not (
            str(index).isdecimal() and len(str(index)) < len(str(_MOST_CLASSES)) and isinstance(name, str)
        ):
            fault = f"should map each index below {_MOST_CLASSES:,} to a name"
            raise FormatError(f"{path} {fault}, but has {index!r:.40}: {given!r:.40}")
        if names.setdefault(int(index), name) != name:
            raise FormatError(f"{path} calls class {index} both {names[int(index)]!r} and {name!r}")
    return names

"""Turning a user's file into text."""

import io
import math
import warnings

from recaffe.proto.errors import FormatError

# Left to choose among all that it knows, the library garbles short cp1252 files.
_USUAL_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_MOST_CHAOS = 0.2  # the library's default
_NAME_IT = "save it as UTF-8, or name its encoding, as in --encoding cp1251"


def decode_text(data: bytes, label: str, encoding: str | None = None) -> str:
    """The text, with no byte-order mark and with \\n for every line end. `label` names it in errors."""
    try:
        text = data.decode(encoding) if encoding else _detected(data, label)
    except (UnicodeError, LookupError) as error:
        raise FormatError(f"{label} is not in the encoding {encoding}: {error}") from None
    return io.StringIO(text.removeprefix("\ufeff"), newline=None).read()


def _detected(data: bytes, label: str) -> str:
    from charset_normalizer import from_bytes  # a binary model does not need it

    # Bytes that are valid Unicode are that, however odd they look. Almost any are valid cp1252.
    matches = from_bytes(data, cp_isolation=_USUAL_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda each: each.encoding == "cp1252", default=None)
    if match is None or (match.encoding == "cp1252" and match.chaos >= _MOST_CHAOS):
        raise FormatError(f"{label} is not plainly text in UTF-8, UTF-16 or cp1252; {_NAME_IT}")
    if match.encoding == "cp1252":  # a few words in another code page can pass for it
        warnings.warn(f"{label} is read as cp1252; if that is wrong, {_NAME_IT}", stacklevel=2)
    return str(match)

"""Showing what comes from a model."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Names come from files, and must not reach a terminal or a report as control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shape_text(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"

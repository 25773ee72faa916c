"""Showing what comes from a model."""

from collections.abc import Mapping, Sequence


def printable(text: str) -> str:
    """Names come from files, and must not reach a terminal or a report as control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shape_text(shape: Sequence[object]) -> str:
    """A size may be a name, or None if it is unknown."""
    sizes = ["?" if size is None else str(size) for size in shape]
    return ("x" if all(size.isdecimal() or size == "?" for size in sizes) else " x ").join(sizes) or "scalar"


def shapes_text(shapes: Mapping[str, Sequence[object]]) -> str:
    return ", ".join(f"{name} {shape_text(shape)}" for name, shape in shapes.items())

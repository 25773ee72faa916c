"""What the commands share: their options for models and inputs, and their tables."""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.proto import FormatError, WorkspaceError
from recaffe.runtime.predictor import Predictor


def add_model(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    nargs: Any = "?" if optional else None
    parser.add_argument("init", metavar="INIT", nargs=nargs, help="the init net, binary or text")
    parser.add_argument("predict", metavar="PREDICT", nargs=nargs, help="the predict net")


def add_shapes(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=_named_spec,
        metavar="NAME=1,3,224,224[:TYPE]",
        help=purpose,
    )


def add_running(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="an input; NAME= may be left out",
    )
    parser.add_argument(
        "--device", metavar="cpu|cuda[:ID]", help="run there, whatever the nets' device options say"
    )
    add_threads_and_json(parser)


def add_threads_and_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, metavar="N", help="by default, one for each CPU")
    parser.add_argument("--json", action="store_true", help="print JSON")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def _named_spec(text: str) -> tuple[str, Spec]:
    name, _, rest = text.rpartition("=")
    sizes, _, dtype = rest.partition(":")
    try:
        spec = Spec(
            tuple(int(size) for size in sizes.replace("x", ",").split(",") if size.strip()),
            np.dtype(dtype or "float32"),
        )
        if (
            min(spec.shape, default=0) >= 0
            and spec.dtype.kind in "fiub"
            and math.prod(filter(None, spec.shape)) < 2**48
        ):
            return name, spec
    except (ValueError, TypeError):
        pass
    raise argparse.ArgumentTypeError(f"expected something like data=1,3,224,224 or ids=8:int64, got {text!r}")


def use_threads(options: argparse.Namespace) -> None:
    if options.threads:
        from recaffe.operators.cpu import set_thread_count  # numba takes a while to import

        set_thread_count(options.threads)


def load_model(options: argparse.Namespace) -> Predictor:
    use_threads(options)
    return Predictor(options.init, options.predict, device=options.device)


def read_inputs(options: argparse.Namespace) -> list[tuple[str, Array]]:
    pairs = [text.partition("=")[::2] if "=" in text else ("", text) for text in options.input]
    return [(name, _read_array(path)) for name, path in pairs]


def _read_array(path: str) -> Array:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # NumPy's header parser raises many kinds
        raise FormatError(
            f"{path} is not a whole .npy file of numbers, as numpy.save writes: {error}"
        ) from None


def by_name(predictor: Predictor, inputs: Sequence[tuple[str, Array]]) -> dict[str, Array]:
    """Inputs without a name go, in order, to the model's inputs that are not named."""
    named = {name: array for name, array in inputs if name}
    free, unnamed = (
        [name for name in predictor.inputs if name not in named],
        [a for name, a in inputs if not name],
    )
    if len(unnamed) > len(free):
        raise WorkspaceError(f"got {len(inputs)} inputs, but the net takes: {', '.join(predictor.inputs)}")
    return named | dict(zip(free, unnamed))


def printable(text: str) -> str:
    """Names come from files, and must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose heading starts with > is aligned right."""
    from rich import box, console, table, text  # only tables need it, and it takes a while to import

    grid = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in columns:
        grid.add_column(
            heading.lstrip(">"), justify="right" if heading[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(text.Text(printable(str(cell))) for cell in row))
    print(printable(title))
    console.Console(width=shutil.get_terminal_size().columns if sys.stdout.isatty() else 400).print(grid)
    print()

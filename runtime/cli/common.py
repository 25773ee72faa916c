"""What the commands share: their small options, and their tables."""

import argparse
import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from recaffe.runtime.tools.text import printable


def add_threads_and_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, metavar="N", help="by default, one for each CPU")
    add_json(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_encoding(parser: argparse.ArgumentParser) -> None:
    what = "that of the text files, such as cp1251 or gbk; UTF-8, UTF-16 and cp1252 are recognized"
    parser.add_argument("--encoding", type=_encoding, metavar="NAME", help=what)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"expected something like cp1251 or gbk, got {name!r}") from None
    return name


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def use_threads(options: argparse.Namespace) -> None:
    if options.threads:
        from recaffe.operators.cpu import set_thread_count  # numba takes a while to import

        set_thread_count(options.threads)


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

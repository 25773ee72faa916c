"""The `recaffe` command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from recaffe.proto import RecaffeError
from recaffe.runtime.cli import bench, cases, compare, draw, export, inspect, optimize, run, warmup
from recaffe.runtime.plugins import load_plugin
from recaffe.runtime.tools.text import printable
from recaffe.runtime.version import VERSION


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 if the work failed, and 2 if the command line is wrong."""
    parser = argparse.ArgumentParser(
        prog="recaffe", description="Run, time, inspect, compare and convert Caffe2 models."
    )
    parser.add_argument("--version", action="version", version=f"recaffe {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, bench, inspect, compare, draw, export, optimize, cases, warmup):
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=summary,
            description=summary,
            epilog=examples,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(execute=module.execute, parser=command)
        module.configure(command)
        what = "first run this Python file, which defines operators, kernels or passes"
        command.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help=what)
    options, rest = parser.parse_known_args(argv)
    if rest:  # files may come after options, which only a command's own parser can sort out
        words = list(sys.argv[1:] if argv is None else argv)
        options = options.parser.parse_intermixed_args(words[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model's names may not fit the locale.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            options.plugins = list(map(load_plugin, options.plugin))
            return int(options.execute(options))
    except RecaffeError as error:
        _say(f"error: {error}")
        return 1
    except MemoryError as error:  # Python's own has no message
        _say(f"error: out of memory: {str(error) or 'try a smaller input or batch'}")
        return 1
    except BrokenPipeError:  # as when the output goes to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def _say(text: str) -> None:
    print(f"recaffe: {printable(text)}", file=sys.stderr)

"""Making sure, before any work is done, that a command's files can be written and will cost the user none."""

import argparse
import os
from collections.abc import Iterable

from recaffe.proto import FormatError
from recaffe.proto.files import FilePath


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace files that exist")


def check_targets(
    options: argparse.Namespace, targets: Iterable[FilePath | None], reads: Iterable[str | None] = ()
) -> None:
    """Not even --force replaces the model, or another file that the command `reads`."""
    paths = [path for path in targets if path]
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        options.parser.error("each output needs a file of its own")
    sources = [
        path
        for path in (options.init, options.predict, *options.plugin, *reads)
        if path and os.path.exists(path)
    ]
    for path in paths:
        if os.path.isdir(path):
            raise FormatError(f"cannot write {path}: it is a folder")
        if not os.path.isdir(os.path.dirname(path) or "."):
            raise FormatError(f"cannot write {path}: there is no folder {os.path.dirname(path)}")
        if not os.path.isfile(path):
            continue
        if any(os.path.samefile(path, source) for source in sources):
            raise FormatError(f"writing {path} would replace the model or an input; choose another name")
        if os.path.getsize(path) and not options.force:
            raise FormatError(f"{path} exists; choose another name, or pass --force to replace it")

"""The part of `recaffe run` that goes over many files."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence

from recaffe.runtime.cli import common, digests, feeds, models
from recaffe.runtime.jobs import Job, find_files, read_labels
from recaffe.runtime.jobs.conversion import Converter
from recaffe.runtime.jobs.job import Record
from recaffe.runtime.tools.inspection import Inspection
from recaffe.runtime.tools.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many files", "Each feeds the inputs that --input does not name.")
    group.add_argument("--batch", type=common.positive, default=1, metavar="N", help="files to run at once")
    group.add_argument(
        "--top", type=common.positive, metavar="K", help="give the first output's K best classes"
    )
    group.add_argument(
        "--labels", metavar="FILE", help="a name for each class, one to a line or as JSON; implies --top 5"
    )
    group.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="send the job to this Dask cluster, whose scheduler and workers need recaffe",
    )


def is_wanted(options: argparse.Namespace) -> bool:
    settings = options.files, options.top, options.labels, options.scheduler, options.batch > 1
    return (
        any(settings) or str(options.output).lower().endswith(".jsonl") or any(map(_is_many, options.input))
    )


def _is_many(text: str) -> bool:
    path = feeds.split_input(text)[1]
    return os.path.isdir(path) or (not os.path.exists(path) and any(mark in path for mark in "*?["))


def execute(options: argparse.Namespace) -> int:
    if str(options.output).lower().endswith(".npz"):
        options.parser.error(
            "the results of many files are JSON Lines; name an --output such as results.jsonl"
        )
    name, sources = _sources(options)
    paths, inspection = find_files(sources), Inspection(model := models.read_model(options))
    labels = read_labels(options.labels, options.encoding) if options.labels else []
    fixed, top = feeds.read_inputs(options, inspection), options.top or 5 * bool(labels)
    images = feeds.image_settings(options, inspection, name or feeds.next_input(inspection, fixed))
    job = Job(models.load_model(inspection, options), fixed, images, top, labels, name, Converter(model))
    journal = digests.open_journal(options, model, job) if options.output else None
    waiting, failed, not_finite = [path for path in paths if not (journal and journal.has(path))], 0, 0
    with contextlib.closing(_records(job, waiting, options)) as records:
        for record in _with_progress(records, len(waiting), shown=bool(journal) or not sys.stdout.isatty()):
            journal.add(record) if journal else print(json.dumps(record), flush=True)
            if "not_finite" in record and (not_finite := not_finite + 1) == 1:
                models.warn_not_finite(record["not_finite"], record["input"])
            if "error" in record:
                failed += 1
                print(printable(f"recaffe: skipped {record['input']}: {record['error']}"), file=sys.stderr)
    earlier = len(paths) - len(waiting)
    remark = f" ({not_finite} with NaN or infinity)" * bool(not_finite)
    print(f"{len(waiting) - failed} done{remark}, {failed} failed, {earlier} done earlier", file=sys.stderr)
    return 1 if failed else 0


def _sources(options: argparse.Namespace) -> tuple[str, list[str]]:
    """The input that the files feed, if it is named, and where they are.

    With no FILES, that is the --input that is a folder or a pattern, or else the first.
    """
    if options.files:
        return "", options.files
    if not options.input:
        options.parser.error("name the files to run")
    chosen = next(filter(_is_many, options.input), options.input[0])
    options.input.remove(chosen)
    name, path = feeds.split_input(chosen)
    return name, [path]


def _records(job: Job, paths: Sequence[str], options: argparse.Namespace) -> Generator[Record, None, None]:
    if options.scheduler:
        from recaffe.runtime.jobs.cluster import run_on_cluster  # it needs an extra

        yield from run_on_cluster(job, paths, options.batch, options.scheduler, options.plugins)
    else:
        yield from job.run(paths, options.batch)


def _with_progress(records: Iterable[Record], total: int, shown: bool) -> Iterator[Record]:
    from rich import console, progress  # it takes a while to import

    terminal, hidden = console.Console(stderr=True), not (shown and sys.stderr.isatty())
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    with progress.Progress(
        *columns, console=terminal, disable=hidden, transient=True, redirect_stdout=False
    ) as bar:
        yield from bar.track(records, total, description="Running")

"""Run a model once and show its outputs, or run it over many files and write JSON Lines.

Over many files, one that cannot be used is reported, the rest go on, and the exit status is 1.
A job that has an --output resumes when it is run again.

examples:
  recaffe run init_net.pb predict_net.pb --input data=image.npy
  recaffe run init_net.pb predict_net.pb --input image.npy --fetch 'fc*' --output results.npz
  recaffe run init_net.pb predict_net.pb photos --size 227 --mean 128 --bgr --top 5 --labels classes.txt
  recaffe run deploy.prototxt weights.caffemodel photos --size 227 --mean mean.binaryproto --bgr --top 5
  recaffe run model.onnx 'scans/*.npy' --batch 16 --output results.jsonl --scheduler tcp://localhost:8786
"""

import argparse
import io
import re
import warnings
import zipfile
from typing import Any
from urllib.parse import quote

import numpy as np

from recaffe.operators import Array
from recaffe.proto.files import write_file
from recaffe.runtime.cli import common, feeds, many, models, outputs
from recaffe.runtime.graph.tensor import UNWRITTEN
from recaffe.runtime.jobs.conversion import Converter
from recaffe.runtime.loading import is_onnx
from recaffe.runtime.predictor import by_name
from recaffe.runtime.tools.inspection import Inspection
from recaffe.runtime.tools.text import shape_text

_TOP = 5
# What would lead out of the folder where the archive is unpacked, or what zipfile would alter.
_PATH_LIKE = re.compile(r"^/|^[A-Za-z]:|(^|/)\.\.(/|$)|[\\\0]")


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument("files", nargs="*", metavar="FILES", help="files, folders or patterns to run in turn")
    models.add_running(parser)
    what = "show this blob as well, or all that match a pattern such as 'res2*'"
    parser.add_argument("--fetch", action="append", default=[], metavar="BLOB", help=what)
    parser.add_argument(
        "--output", metavar="FILE", help="save the outputs: as .npz, or for many files .jsonl"
    )
    outputs.add_force(parser)
    many.configure(parser)


def execute(options: argparse.Namespace) -> int:
    if is_onnx(options.init) and options.predict:
        options.predict, options.files = None, [options.predict, *options.files]
    if many.is_wanted(options):
        return many.execute(options)
    if options.output and not options.output.lower().endswith(".npz"):
        options.parser.error("--output should end in .npz, or for JSON Lines in .jsonl")
    outputs.check_targets(options, [options.output], feeds.input_files(options))
    arrays = _results(options)
    if options.output:
        write_file(options.output, _npz(arrays))
    summaries = {name: _summary(array) for name, array in arrays.items()}
    if faulty := [name for name, summary in summaries.items() if summary["not_finite"]]:
        models.warn_not_finite(faulty)
    if options.json:
        common.print_json(summaries)
        return 0
    rows = [
        (
            name,
            shape_text(s["shape"]),
            s["dtype"],
            ", ".join(f"{i}: {value:.4g}" for i, value in s["largest"]),
            s["not_finite"] or "",
        )
        for name, s in summaries.items()
    ]
    common.print_table(
        "Outputs", ["blob", "shape", "type", "largest values (flat index: value)", ">not finite"], rows
    )
    return 0


def _results(options: argparse.Namespace) -> dict[str, Array]:
    inspection = Inspection(model := models.read_model(options))
    inputs, more = feeds.read_inputs(options, inspection), models.fetched(inspection, options.fetch)
    predictor = models.load_predictor(model, options)
    models.run_once(predictor, Converter(model)(by_name(predictor.inputs, inputs)), "--input {}=FILE")
    workspace = predictor.workspace
    # A pattern may match the blobs of a branch that was not taken.
    more = [name for name in more if name in options.fetch or workspace.blob(name).content is not UNWRITTEN]
    arrays = {name: np.asarray(workspace.fetch_blob(name)) for name in [*predictor.outputs, *more]}
    return {name: array.astype("S") if array.dtype.hasobject else array for name, array in arrays.items()}


def _summary(array: Array) -> dict[str, Any]:
    values = array.ravel().astype(np.float64) if array.dtype.kind in "fiub" else np.empty(0)
    finite = np.flatnonzero(np.isfinite(values))
    top = finite[np.argsort(-values[finite], kind="stable")[:_TOP]]
    largest = [(int(index), float(values[index])) for index in top]
    return {
        "shape": array.shape,
        "dtype": str(array.dtype),
        "largest": largest,
        "not_finite": values.size - finite.size,
    }


def _npz(arrays: dict[str, Array]) -> bytes:
    """As numpy.savez writes it, which would take a blob called "file" for its own argument."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for key, array in zip(_keys(list(arrays)), arrays.values()):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return data.getvalue()


def _keys(names: list[str]) -> list[str]:
    """The names, percent-encoded where they would be taken for paths."""
    keys = names.copy()
    for index, name in enumerate(names):
        if _PATH_LIKE.search(name):
            key = quote(name, safe="")
            while key in keys:
                key += "_"
            keys[index] = key
            warnings.warn(f"blob {name!r} is saved as {key!r}, lest it be taken for a path", stacklevel=1)
    return keys

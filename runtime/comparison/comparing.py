"""Running the two sides of a comparison on the same inputs."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from recaffe.operators import Array, Spec
from recaffe.proto import DeviceError, NetDef, RecaffeError, WorkspaceError
from recaffe.runtime.blob import feedable
from recaffe.runtime.comparison.errors import COARSE_TOLERANCE, TOLERANCE, error_of, is_coarse
from recaffe.runtime.comparison.matching import Pairs, match
from recaffe.runtime.comparison.saved import SavedBlobs, read_blobs
from recaffe.runtime.comparison.traces import Trace, Write
from recaffe.runtime.comparison.verdict import Comparison, Judge
from recaffe.runtime.file_access import require_no_files
from recaffe.runtime.graph.devices import gpu_count, gpu_mode
from recaffe.runtime.jobs.conversion import Converter
from recaffe.runtime.loading import ModelFiles, is_onnx, read_model
from recaffe.runtime.predictor import by_name
from recaffe.runtime.tools.inputs import example_specs, seeded
from recaffe.runtime.tools.inspection import Inspection

_ENGINES = re.compile(r"reference|cpu|cuda(:\d+)?")
_CHOICES = "reference, cuda, onnxruntime, an .npz of blobs, an .onnx file, or the two files of another model"


def compare(
    model: Any,
    against: Any = "reference",
    inputs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    device: str | None = None,
    allow_files: bool = False,
) -> Comparison:
    """Run a model beside something else, and find the first layer that differs or is not finite.

    `model` is an ONNX model, or a pair: an init net and a predict net, or a .prototxt and a .caffemodel.
    `against` is "reference", "cpu", "cuda", "onnxruntime", another model, or blobs in a dict or an .npz.
    `inputs` has an array or a `Spec` for each name. The others come from the saved blobs, or are seeded.
    `tolerance` is a share of a layer's largest value: by default 1e-4, and 1e-2 after float16 or 8 bits.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise RecaffeError(f"the tolerance should be a number from 0 up, got {tolerance}")
    ours, other = _inspected(model, allow_files), _other_side(against, allow_files)
    fed = _inputs(ours, inputs or {}, other if isinstance(other, SavedBlobs) else None)
    is_a_gpu = isinstance(other, str) and other.startswith("cuda")
    trace = Trace(ours, fed, device or ("cpu" if is_a_gpu else None))
    pairs = _pairs(trace, other, device)
    return Judge(trace, pairs, _name_of(against, other), tolerance).comparison()


def _is_saved_blobs(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and str(source).lower().endswith((".npz", ".npy"))


def _inspected(source: Any, allow_files: bool) -> Inspection:
    if not isinstance(source, ModelFiles):
        source = read_model(*source[:2]) if isinstance(source, tuple | list) else read_model(source)
    for net in () if allow_files else (source.init or NetDef(), source.predict):
        require_no_files(net)
    return Inspection(source)


def _other_side(against: Any, allow_files: bool) -> str | SavedBlobs | Inspection:
    if isinstance(against, Mapping) or _is_saved_blobs(against):
        return SavedBlobs(against if isinstance(against, Mapping) else read_blobs(against))
    if not isinstance(against, str | os.PathLike) or is_onnx(against):
        return _inspected(against, allow_files)
    if against != "onnxruntime" and not _ENGINES.fullmatch(str(against)):
        raise RecaffeError(f"cannot compare against {str(against)!r}; choose {_CHOICES}")
    if str(against).startswith("cuda") and not gpu_count():
        cause = "RECAFFE_GPU=cpu hides it" if gpu_mode() else "it needs recaffe[cuda] and NVIDIA's driver"
        raise DeviceError(f"there is no GPU to compare against: {cause}")
    return str(against)


def _name_of(against: Any, other: object) -> str:
    if isinstance(other, str):
        return {"reference": "the reference", "onnxruntime": "ONNX Runtime"}.get(other, other)
    if isinstance(other, Inspection):
        return "the other model"
    return "the saved blobs" if isinstance(against, Mapping) else str(against)


def _inputs(ours: Inspection, inputs: Mapping[str, Any], saved: SavedBlobs | None) -> dict[str, Array]:
    ours.check_inputs(list(inputs))
    given = {**(saved.inputs(ours) if saved else {}), **inputs}
    specs = {
        name: x if isinstance(x, Spec) else Spec.of(np.asarray(feedable(name, x)))
        for name, x in given.items()
    }
    arrays = {name: spec.data for name, spec in specs.items() if spec.data is not None}
    for name in ours.inputs if saved else ():
        if name not in arrays:
            raise WorkspaceError(
                f"the saved blobs lack the input {name!r}; give the one that they were made from"
            )
    # A mask of zeros would hide everything, and most tables have at least two rows.
    made_up = seeded(
        {k: spec for k, spec in example_specs(ours, specs).items() if k not in arrays}, indices=2
    )
    return Converter(ours.model)(made_up | arrays)


def _pairs(trace: Trace, other: str | SavedBlobs | Inspection, device: str | None) -> Pairs:
    if isinstance(other, SavedBlobs):
        return other.match(trace)
    if other == "onnxruntime":
        from recaffe.runtime.comparison.onnx_runtime import blobs_in_onnx_runtime  # it needs an extra

        return SavedBlobs(blobs_in_onnx_runtime(trace)).match(trace)
    if isinstance(other, str):
        return match(trace, Trace(trace.inspection, trace.fed, other), _agree)
    try:
        return match(trace, Trace(other, _inputs_for(other, trace), device), _agree)
    except RecaffeError as error:
        raise type(error)(f"in the other model, {error}") from None


def _inputs_for(other: Inspection, trace: Trace) -> dict[str, Array]:
    """By name. Those that it has no name for go, in order, to its remaining inputs."""
    read = {value.name for value in other.graph.inputs}
    names = sorted(trace.fed, key=[*trace.inspection.inputs, *trace.fed].index)
    named = [(name, trace.fed[name]) for name in names if name in read]
    spare = len(set(other.inputs) - trace.fed.keys())
    unnamed = [("", trace.fed[name]) for name in names if name not in read][:spare]
    return Converter(other.model)(by_name(other.inputs, [*named, *unnamed]))


def _agree(x: Write, y: Write) -> bool:
    limit = COARSE_TOLERANCE if is_coarse(x.array) or is_coarse(y.array) else TOLERANCE
    return error_of(x.array, y.array) <= limit

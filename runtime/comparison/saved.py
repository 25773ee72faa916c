"""Blobs that another run has saved: `NAME` is a blob's last value, and `NAME#3` that after operator 3."""

import re
import warnings
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import numpy as np

from recaffe.operators import Array
from recaffe.proto import FormatError
from recaffe.proto.atomic_write import FilePath, file_errors
from recaffe.runtime.comparison.matching import Pairs
from recaffe.runtime.comparison.traces import Trace, Write
from recaffe.runtime.tools.inspection import Inspection


def read_blobs(path: FilePath) -> dict[str, Array]:
    """From an .npz, or from an .npy of the first output. Nothing is unpickled."""
    with file_errors("read", path), open(path, "rb") as file:
        try:
            archive = np.load(file, allow_pickle=False)
            members = {"arr_0": archive} if isinstance(archive, np.ndarray) else archive
            blobs = {key: _member(members, key) for key in members}
        except Exception:  # NumPy and zipfile raise many kinds
            raise FormatError(f"{path} is not a whole .npz or .npy file") from None
    if skipped := [key for key, array in blobs.items() if array is None]:
        warnings.warn(
            f"passed over {len(skipped)} blobs of objects in {path}, such as {skipped[0]!r}", stacklevel=2
        )
    return {key: array for key, array in blobs.items() if array is not None}


def _member(archive: Any, key: str) -> Array | None:
    try:
        return np.asarray(archive[key])
    except ValueError as error:
        if "allow_pickle" in str(error):
            return None
        raise


class SavedBlobs:
    """Where a blob has numbered values, its plain name is the value that it had before the run."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = {str(key): np.asarray(value) for key, value in arrays.items()}
        numbered = filter(None, (re.fullmatch(r"(.*)#(\d+)", key, re.S) for key in self._arrays))
        # For each blob that has numbered values, the key of the last.
        self._numbered = {key[1]: key[0] for key in sorted(numbered, key=lambda key: int(key[2]))}

    def _find(self, key: str) -> Array | None:
        """`recaffe run` percent-encodes a name that looks like a path."""
        return self._arrays.get(key, self._arrays.get(quote(key, safe="")))

    def _before(self, name: str, inspection: Inspection) -> Array | None:
        return self._find(name) if name in self._numbered or name not in inspection.graph.written else None

    def inputs(self, inspection: Inspection) -> dict[str, Array]:
        return {name: x for name in inspection.inputs if (x := self._before(name, inspection)) is not None}

    def match(self, trace: Trace) -> Pairs:
        found = {y: self._find(f"arr_{k}") for k, y in enumerate(trace.outputs)}
        found |= {x: self._before(name, trace.inspection) for name, x in trace.sources.items()}
        last = {f"{y.name}#{layer.outermost}": y for layer in trace.layers for y in layer.outputs.values()}
        last |= {name: y for name, y in trace.latest.items() if y.layer and name not in self._numbered}
        # A converted model numbers its operators otherwise, but ends with the same values.
        last |= {self._numbered[y.name]: y for y in trace.outputs if y.layer and y.name in self._numbered}
        found |= {y: array for key, y in last.items() if (array := self._find(key)) is not None}
        # Caffe2 gives a line of text for a blob that holds no tensor.
        return {
            x: Write(x.name, array)
            for x, array in found.items()
            if array is not None and (array.dtype.kind in "OSU") == (x.array.dtype.kind == "O")
        }

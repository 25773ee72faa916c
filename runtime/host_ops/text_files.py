"""Reading rows of tab-separated text."""

import codecs
import itertools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from recaffe.operators import Array, operator, require
from recaffe.operators.base import NoGradient
from recaffe.operators.checks import require_positive
from recaffe.operators.spec import DType
from recaffe.proto import FormatError
from recaffe.proto.atomic_write import file_errors
from recaffe.proto.tensors import numpy_type
from recaffe.runtime.graph.host import HostCall, HostOperator, Resource
from recaffe.runtime.graph.tensor import Tensor

_PARSERS = {"f": float, "i": int, "u": int, "O": lambda text: text.encode(errors="surrogateescape")}


class TextReader(Resource):
    """Strings keep their bytes, except that UTF-16 becomes UTF-8."""

    description = "a reader from CreateTextFileReader"

    def __init__(self, path: str, types: Sequence[DType], passes: int) -> None:
        with file_errors("read", path), open(path, "rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        self._path, self.types, self._lock = path, types, threading.Lock()
        encoding = "utf-16" if is_wide else "utf-8-sig"
        kinds = [each.kind for each in types]
        # What a line may hold and still be no row. In columns of strings, empty ones are values.
        self._lines = _lines(
            path,
            encoding,
            passes,
            blank=None if kinds == ["O"] else " \n" if set(kinds) == {"O"} else " \t\n",
        )

    def take(self, count: int) -> list[Array]:
        with self._lock:
            lines = list(itertools.islice(self._lines, count))
        rows = [self._row(*line) for line in lines]
        with np.errstate(over="ignore"):
            return [np.array([row[k] for row in rows], dtype) for k, dtype in enumerate(self.types)]

    def _row(self, number: int, line: str) -> list[Any]:
        where, cells, row = f"{self._path}, line {number}", line.split("\t"), []
        if not any(cells[len(self.types) :]):  # spreadsheets pad rows with tabs
            del cells[len(self.types) :]
        if len(cells) != len(self.types):
            raise FormatError(f"{where}: expected {len(self.types)} tab-separated columns, got {len(cells)}")
        for cell, dtype in zip(cells, self.types):
            try:
                row.append(_PARSERS[dtype.kind](cell))  # type: ignore[operator]
                if dtype.kind in "iu" and not np.iinfo(dtype).min <= row[-1] <= np.iinfo(dtype).max:
                    raise ValueError
            except ValueError:
                raise FormatError(f"{where}: {cell!r:.60} is not a number of type {dtype}") from None
        return row


def _lines(path: str, encoding: str, passes: int, blank: str | None) -> Iterator[tuple[int, str]]:
    for _ in range(passes):
        with file_errors("read", path), open(path, encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if blank is None or line.strip(blank):
                    yield number, line.removesuffix("\n")


@operator("-> reader")
class CreateTextFileReader(HostOperator):
    """Open `filename` to read it `num_passes` times. `field_types` has a DataType for each column."""

    filename: str = ""
    num_passes: int = 1
    field_types: tuple[int, ...] = ()

    @property
    def touches_files(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        types = list(map(numpy_type, self.field_types))
        require(
            types and all(each.kind in _PARSERS for each in types), "needs field_types of strings or numbers"
        )
        return call.results(TextReader(os.path.abspath(self.filename), types, self.num_passes))


@operator("reader -> columns*")
class TextFileReaderRead(HostOperator, NoGradient):
    """The next `batch_size` rows, as a vector for each column. At the end they are empty."""

    batch_size: int = 1

    @property
    def touches_files(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        require_positive("batch_size", self.batch_size)
        reader = call.held(TextReader)
        require(len(call.origin.outputs) == len(reader.types), f"needs {len(reader.types)} outputs")
        return call.results(*reader.take(self.batch_size))

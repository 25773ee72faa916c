"""A job: what to do with each file, and the record that it gives."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recaffe.operators import Array
from recaffe.operators.arrays import count_not_finite
from recaffe.proto import FormatError, RecaffeError, WorkspaceError
from recaffe.proto.files import read_file
from recaffe.runtime.jobs.inputs import ImageSettings, decode
from recaffe.runtime.model import Model
from recaffe.runtime.predictor import Predictor, by_name

# {"input": path}, with one of "outputs", "top" and "error", and perhaps "not_finite".
Record = dict[str, Any]
# A file's name, and its bytes or why they could not be read.
File = tuple[str, bytes | FormatError]


def batches(paths: Sequence[str], size: int) -> Iterator[list[File]]:
    def read(path: str) -> File:
        try:
            return path, read_file(path)
        except FormatError as error:
            return path, error

    return ([*map(read, paths[start : start + size])] for start in range(0, len(paths), size))


@dataclass(frozen=True)
class Job:
    """With `top`, a record has the first output's largest values in place of all outputs."""

    predictor: Model | Predictor
    fixed: Sequence[tuple[str, Array]] = ()  # inputs that are the same for every file
    images: ImageSettings = field(default_factory=ImageSettings)
    top: int = 0
    labels: Sequence[str] = ()
    input_name: str = ""  # the input that a file of one array feeds; by default the first that is not fixed
    convert: Callable[[dict[str, Array]], dict[str, Array]] = dict  # is applied to each file's inputs
    _fed: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def run(self, paths: Sequence[str], batch: int = 1) -> Iterator[Record]:
        """A record for each file, in this process."""
        return itertools.chain.from_iterable(map(self.run_batch, batches(paths, batch)))

    def run_batch(self, files: Sequence[File]) -> list[Record]:
        """Files of one shape run together. A bad one gets an error, and spoils no other."""
        records, alike = {}, dict[Any, dict[str, dict[str, Array]]]()
        fixed = {id(array) for _, array in self.fixed}
        for name, data in files:
            try:
                if isinstance(data, FormatError):
                    raise data
                arrays = decode(name, data, self.images, self.input_name)
                given = by_name(self.predictor.inputs, [*self.fixed, *arrays])
                varying = tuple(key for key, x in given.items() if id(x) not in fixed)
                feeds = self.convert(given)
                alike.setdefault((varying, *((key, x.shape, x.dtype) for key, x in feeds.items())), {})[
                    name
                ] = feeds
            except RecaffeError as error:
                records[name] = {"error": str(error)}
        for (varying, *_), group in alike.items():
            together = self._together(list(group.values()), varying) if len(group) > 1 else None
            for (name, feeds), outputs in zip(group.items(), together or itertools.repeat(None)):
                try:
                    records[name] = self._describe(outputs or self._outputs(feeds))
                except RecaffeError as error:
                    records[name] = {"error": str(error)}
        return [{"input": name, **records[name]} for name, _ in files]

    def _outputs(self, feeds: Mapping[str, Array]) -> list[Any]:
        if isinstance(self.predictor, Model):
            return list(self.predictor.run(feeds).values())
        for name in self._fed - feeds.keys():  # a Predictor would use the last file's
            raise WorkspaceError(f"the input {name!r} is missing")
        self._fed.update(feeds)
        return self.predictor.run(feeds)

    def _together(
        self, feeds: Sequence[Mapping[str, Array]], varying: Iterable[str]
    ) -> list[tuple[Array, ...]] | None:
        """Each one's outputs, or None if they must run apart: the batch fails, or does not split."""
        try:
            joined = {name: np.concatenate([each[name] for each in feeds]) for name in varying}
            outputs = self._outputs({**feeds[0], **joined})
        except (RecaffeError, ValueError):
            return None
        if len({np.shape(array)[:1] for array in (*joined.values(), *outputs)}) > 1:
            return None
        return list(zip(*(np.split(array, len(feeds)) for array in outputs)))

    def _describe(self, outputs: Sequence[Any]) -> Record:
        arrays = dict(zip(self.predictor.outputs, map(np.asarray, outputs)))
        faulty = [name for name, y in arrays.items() if count_not_finite(y)]
        remarks = {"not_finite": faulty} if faulty else {}
        if not self.top:
            return {"outputs": {name: _plain(y) for name, y in arrays.items()}} | remarks
        scores = np.atleast_2d(outputs[0])
        rows = [self._best(row.ravel()) for row in scores]
        return {"top": rows[0] if len(rows) == 1 else rows} | remarks

    def _best(self, scores: Array) -> list[Record]:
        if scores.dtype.kind not in "fiu":
            raise WorkspaceError(f"the first output holds {scores.dtype}, not scores")
        if self.labels and len(self.labels) != len(scores):
            raise FormatError(
                f"there are {len(self.labels)} labels, but the model gives {len(scores)} scores"
            )
        best: Iterable[int] = np.argsort(-scores.astype(float), kind="stable")[: self.top].tolist()
        return [
            {
                "index": index,
                **({"label": self.labels[index]} if self.labels else {}),
                "score": _plain(scores[index]),
            }
            for index in best
        ]


def _plain(array: Array) -> Any:
    """As JSON can hold it: strings decoded, and null for what is not finite."""
    if array.dtype.kind in "OS":
        return np.char.decode(array.astype("S"), errors="replace").tolist()
    return (
        np.where(np.isfinite(array), array, np.array(None)) if array.dtype.kind == "f" else array
    ).tolist()

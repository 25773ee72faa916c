"""Datasets in memory: records with nested lists, held as one flat tensor for each of their `fields`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np

from recaffe.operators import Array, operator, require
from recaffe.operators.base import NoGradient
from recaffe.operators.checks import require_positive
from recaffe.operators.spec import INT32, INT64, require_in_range
from recaffe.proto import BlobProto, FormatError, from_tensor_proto, to_tensor_proto
from recaffe.runtime.graph.host import HostCall, HostOperator, Resource, SharedOperator
from recaffe.runtime.graph.tensor import Tensor, holding


class Tree:
    """Level 0 has a row for each record. A field "a:lengths" starts a level, for the other "a:" fields."""

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields, paths = list(fields), [field.split(":") for field in fields]
        self.lengths = [k for k, path in enumerate(paths) if path[-1] == "lengths"]
        self.levels = []
        for field, path in enumerate(paths):
            lists = [k for k in self.lengths if k != field and paths[k][:-1] == path[: len(paths[k]) - 1]]
            inner = max(lists, key=lambda k: len(paths[k]), default=-1)
            require(inner < field, f"field {fields[field]!r} must come after {fields[inner]!r}")
            self.levels.append(self.lengths.index(inner) + 1 if lists else 0)

    def sizes(self, data: Sequence[Array]) -> list[int]:
        """The rows that all the fields of each level have."""
        require(len(data) == len(self.fields), f"there are {len(self.fields)} fields but {len(data)} blobs")
        sizes = [2**62 if data else 0] + [2**62] * len(self.lengths)
        for name, level, x in zip(self.fields, self.levels, data):
            require(x.ndim, f"field {name!r} has no axis of rows")
            sizes[level] = min(sizes[level], len(x))
        return sizes

    def advance(self, data: Sequence[Array], starts: Sequence[int], records: int) -> list[int]:
        """Where each level is after that many more records, or after the last."""
        sizes = self.sizes(data)
        stops = [max(min(starts[0] + records, sizes[0]), starts[0])]
        for level, field in enumerate(self.lengths, 1):
            rows = slice(starts[self.levels[field]], stops[self.levels[field]])
            stops.append(starts[level] + int(self._lengths(data, field, rows).sum(dtype=INT64)))
            require(stops[-1] <= sizes[level], f"{self.fields[field]!r} counts more values than there are")
        return stops

    def ends(self, data: Sequence[Array], records: int = 2**62) -> list[int]:
        return self.advance(data, [0] * (len(self.lengths) + 1), records)

    def offsets(self, data: Sequence[Array]) -> Array:
        """Where each record starts in each level, and where the last ends."""
        columns = [np.arange(self.ends(data)[0] + 1, dtype=INT64)]
        for field in self.lengths:
            columns.append(np.append(0, np.cumsum(data[field], dtype=INT64))[columns[self.levels[field]]])
        return np.stack(columns, 1)

    def cut(self, data: Sequence[Array], starts: Sequence[int], stops: Sequence[int]) -> list[Array]:
        return [x[starts[level] : stops[level]] for x, level in zip(data, self.levels)]

    def _lengths(self, data: Sequence[Array], field: int, rows: slice) -> Array:
        lengths = data[field][rows]
        is_valid = not lengths.size or (
            lengths.dtype.kind in "iu" and lengths.ndim == 1 and lengths.min() >= 0
        )
        require(is_valid, f"field {self.fields[field]!r} should be a vector of integers, none negative")
        return lengths


class Cursor(Resource):
    description, saved_type = "a cursor from CreateTreeCursor", "std::unique_ptr<TreeCursor>"

    def __init__(self, tree: Tree, offsets: Sequence[int] = ()) -> None:
        self.tree, self.offsets, self.lock = tree, list(offsets), threading.Lock()

    def to_proto(self) -> BlobProto:
        saved = BlobProto(content="".join(f"{field} " for field in self.tree.fields).encode())
        if self.offsets:
            saved.tensor.CopyFrom(to_tensor_proto(np.array(self.offsets, INT64)))
        return saved

    @classmethod
    def from_proto(cls, saved: BlobProto) -> Self:
        offsets = from_tensor_proto(saved.tensor) if saved.HasField("tensor") else np.zeros(0, INT64)
        if offsets.dtype != INT64 or offsets.ndim != 1 or (offsets < 0).any():
            raise FormatError(f"blob {saved.name!r} is a damaged cursor")
        return cls(Tree(saved.content.decode(errors="replace").split()), offsets.tolist())


class OnFields(HostOperator):
    fields: tuple[str, ...] = ()


@operator("-> cursor")
class CreateTreeCursor(OnFields):
    """A position in a dataset, at its start. Threads that share it each get other records."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(Cursor(Tree(self.fields)))


@operator("cursor ->")
class ResetCursor(SharedOperator):
    """Go back to the start."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        with (cursor := call.held(Cursor)).lock:
            cursor.offsets = []
        return {}


@operator("cursor -> offsets")
class GetCursorOffset(HostOperator):
    """The rows that a cursor has passed: of records, and then of each list's values."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(np.array(call.held(Cursor).offsets, INT32))


class ReadsBatch(SharedOperator, NoGradient):
    batch_size: int = 1
    enforce_batch_size: bool = False

    def __post_init__(self) -> None:
        require_positive("batch_size", self.batch_size)


@operator("cursor fields* -> batch*")
class ReadNextBatch(ReadsBatch):
    """The next `batch_size` records, and at the end none. `enforce_batch_size` drops a last, short batch."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        cursor, data = call.held(Cursor), call.arrays[1:]
        with cursor.lock:
            starts = cursor.offsets or [0] * (len(cursor.tree.lengths) + 1)
            stops = cursor.offsets = cursor.tree.advance(data, starts, self.batch_size)
        is_dropped = self.enforce_batch_size and stops[0] - starts[0] < self.batch_size
        return call.results(*map(np.copy, cursor.tree.cut(data, starts, starts if is_dropped else stops)))


@operator("cursor fields* -> offsets")
class ComputeOffset(HostOperator):
    """The table with which ReadRandomBatch finds each record."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(call.held(Cursor).tree.offsets(call.arrays[1:]))


@operator("cursor indices:int offsets:int fields* -> batch*")
class ReadRandomBatch(ReadsBatch):
    """ReadNextBatch in the order of `indices`. With `loop_over` it starts again at the end."""

    loop_over: bool = False

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        cursor, (_, indices, offsets, *data) = call.held(Cursor), call.arrays
        sizes, chosen = cursor.tree.sizes(data), self._next(cursor, indices.ravel())
        is_table = offsets.ndim == 2 and offsets.shape[1] == len(sizes) and offsets.dtype.kind in "iu"
        require(is_table and indices.dtype.kind in "iu", "needs integer indices, and ComputeOffset's offsets")
        require_in_range("indices", chosen, len(offsets) - 1)
        starts, stops = offsets[chosen].T, offsets[chosen + 1].T
        require((sizes >= stops.T).all() and (starts >= 0).all(), "the offsets are for another dataset")
        rows = list(map(_ranges, starts, stops))
        return call.results(*(x[rows[level]] for x, level in zip(data, cursor.tree.levels)))

    def _next(self, cursor: Cursor, indices: Array) -> Array:
        with cursor.lock:
            start = cursor.offsets[0] if cursor.offsets else 0
            is_over = start + (self.batch_size if self.enforce_batch_size else 1) > len(indices)
            start = 0 if is_over and self.loop_over else start
            cursor.offsets = [start + self.batch_size]
        return indices[:0] if is_over and not self.loop_over else indices[start : start + self.batch_size]


def _ranges(starts: Array, stops: Array) -> Array:
    counts = stops - starts
    return np.asarray(np.repeat(stops - np.cumsum(counts), counts) + np.arange(counts.sum()))


@operator("cursor fields* -> indices")
class SortAndShuffle(HostOperator):
    """An order for ReadRandomBatch: sort by a field, shuffle within `shuffle_size` batches, shuffle batches.

    An index of -1 is no field. As in Caffe2 the order is the same every time,
    unless the operator has a `random_seed`.
    """

    sort_by_field_idx: int = 1
    batch_size: int = 1
    shuffle_size: int = 1

    def __post_init__(self) -> None:
        require(min(self.batch_size, self.shuffle_size) > 0, "batch_size and shuffle_size must be positive")

    @property
    def random(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        tree, data, key = call.held(Cursor).tree, call.arrays[1:], self.sort_by_field_idx
        count, chunk = tree.sizes(data)[0], self.batch_size * self.shuffle_size
        is_key = key < 0 or (key < len(data) and not tree.levels[key] and data[key].ndim == 1)
        require(is_key, "it can sort only by a field that has one value for each record")
        order = np.arange(count) if key < 0 else np.argsort(data[key][:count], kind="stable")
        is_seeded = call.origin.device.HasField("random_seed")
        shuffled: Callable[[int], Array] = call.rng.permutation if is_seeded else _fixed_permutation
        for start in range(0, count - chunk, chunk) if chunk > 1 else ():
            order[start : start + chunk] = order[start + shuffled(chunk)]
        batches = order[: count - count % self.batch_size].reshape(-1, self.batch_size)
        batches[:] = batches[shuffled(len(batches))]
        return call.results(order.astype(INT64))


def _fixed_permutation(count: int) -> Array:
    """Caffe2's: Fisher-Yates on the minimal standard generator, with two swaps for a draw where they fit."""
    order, state, span = list(range(count)), 1, 2**31 - 3
    at, in_pairs = 1, count * count <= span
    while at < count:
        bounds = [at + 1, at + 2] if in_pairs and (count - at) % 2 == 0 else [at + 1, 1]
        choices = draw = bounds[0] * bounds[1]
        while draw >= choices:
            state = state * 16807 % (2**31 - 1)
            draw = (state - 1) // (span // choices)
        for other in divmod(draw, bounds[1])[: 1 + (bounds[1] > 1)]:
            order[at], order[other], at = order[other], order[at], at + 1
    return np.array(order, INT64)


@operator("fields* ->")
class CheckDatasetConsistency(OnFields):
    """Fail unless each field has as many rows as the lengths call for."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        tree, data = Tree(self.fields), call.arrays
        ends = tree.ends(data)
        for name, level, x in zip(self.fields, tree.levels, data):
            require(len(x) == ends[level], f"field {name!r} has {len(x)} rows, and should have {ends[level]}")
        return {}


@operator("fields* -> trimmed*")
class TrimDataset(OnFields):
    """Drop the last records, to leave a multiple of `multiple_of`."""

    multiple_of: int = 1

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        require_positive("multiple_of", self.multiple_of)
        tree, data = Tree(self.fields), call.arrays
        stops = tree.ends(data, tree.sizes(data)[0] // self.multiple_of * self.multiple_of)
        return call.results(*tree.cut(data, [0] * len(stops), stops))


class Packed(Resource):
    description = "packed records"

    def __init__(self, data: Sequence[Array]) -> None:
        self.data = data


@operator("fields* -> packed")
class PackRecords(OnFields):
    """A tensor with one element for each record, or with `pack_to_single_shared_ptr` one for them all."""

    pack_to_single_shared_ptr: bool = False

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        tree, data = Tree(self.fields), call.arrays
        offsets = tree.offsets(data)[[0, -1] if self.pack_to_single_shared_ptr else slice(None)].tolist()
        packed = [Packed(tree.cut(data, *ends)) for ends in zip(offsets, offsets[1:])]  # noqa: RUF007
        return call.results(holding(*packed) if self.pack_to_single_shared_ptr else np.array(packed, object))


@operator("packed prototypes?* -> fields*")
class UnPackRecords(OnFields):
    """The fields of PackRecords' records. With none, the prototypes give their types and shapes."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        packed, *prototypes = call.arrays
        require(all(isinstance(x, Packed) for x in packed.flat), "its first input should be PackRecords'")
        records = [x.data for x in packed.flat] or [[x[:0] for x in prototypes]]
        fits = all(len(record) == len(call.origin.outputs) for record in records)
        require(fits, "needs an output for each field, and prototypes if there are no records")
        return call.results(*map(np.concatenate, zip(*records)))

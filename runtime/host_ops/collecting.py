"""Collecting rows over many runs: all of them, the latest, or a sample."""

from collections.abc import Mapping

import numpy as np

from recaffe.operators import Array, Spec, operator, require
from recaffe.operators.checks import require_bytes, require_one_value, require_positive, row_count
from recaffe.runtime.graph.host import HostCall, HostOperator, Resource, SharedOperator
from recaffe.runtime.graph.tensor import UNWRITTEN, Tensor
from recaffe.runtime.host_ops.lookups import Map


class _Growing(Tensor):
    """The first rows of a larger array. Its next value may take over the rest, so appending is cheap."""

    __slots__ = ("spare",)
    spare: Array | None


def _require_like(rows: Spec, others: Spec) -> None:
    row_count("the new data", others)
    fits = rows.ndim and (rows.shape[1:], rows.dtype) == (others.shape[1:], others.dtype)
    require(fits or not rows.size, f"cannot add the rows of {others} to those of {rows}")


def _appended(head: Tensor, tail: Tensor) -> Tensor:
    _require_like(head.spec, tail.spec)
    if not head.spec.shape[0]:
        return tail
    (old, *row), rows = head.spec.shape, head.spec.shape[0] + tail.spec.shape[0]
    memory = head.spare if isinstance(head, _Growing) else None
    if isinstance(head, _Growing):
        head.spare = None
    if memory is None or len(memory) < rows:
        require_bytes(2 * (head.spec.nbytes + tail.spec.nbytes), "the longer tensor")
        memory = np.empty((2 * rows, *row), head.spec.dtype)
        memory[:old] = head.array
    memory[old:rows] = tail.array
    grown = _Growing(memory[:rows])
    grown.spare = memory
    return grown


@operator("x rows -> longer")
class Append(HostOperator):
    """x with more rows. An x that has none takes their type and shape."""

    is_atomic = True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return {call.origin.outputs[0]: _appended(*call.inputs)}


@operator("mutex blobs* -> longer*")
class AtomicAppend(Append):
    """Append to several tensors in one step. The inputs are the tensors, and then the rows for each."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        count, blobs = len(call.origin.outputs), call.inputs[1:]
        require(len(blobs) == 2 * count, "needs a tensor and its new rows for each output")
        return dict(zip(call.origin.outputs, map(_appended, blobs[:count], blobs[count:])))


class Collector(HostOperator):
    is_atomic = True
    num_to_collect: int = 0

    def __post_init__(self) -> None:
        require_positive("num_to_collect", self.num_to_collect)

    def with_room(self, kept: Array, data: Array, more: int) -> tuple[Array, int]:
        """A copy of the rows so far, with room for up to `more`, and how many there were."""
        _require_like(Spec.of(kept), Spec.of(data))
        count = min(len(kept), self.num_to_collect) if kept.size else 0
        rows = np.zeros((min(count + more, self.num_to_collect), *data.shape[1:]), data.dtype)
        rows[:count] = kept[:count].reshape(count, *data.shape[1:]) if count else data[:0]
        return rows, count


@operator("window:any next:int data:any mutex:any? visited:int? -> new_window new_next new_visited?")
class LastNWindowCollector(Collector):
    """The latest `num_to_collect` rows, in a ring whose next row to be overwritten is `next`."""

    may_be_unwritten = 2

    def infer(self, window: Spec, position: Spec, data: Spec, *others: Spec) -> tuple[Spec, ...]:
        return data.like((self.num_to_collect, *data.shape[1:])), position.like(), *others[1:]

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        kept, position, data, *others = call.arrays
        if UNWRITTEN in call.inputs[:2]:
            kept, position = np.zeros(0), np.array(0, np.int32)
        require_one_value(next=Spec.of(position))
        more, size = row_count("data", Spec.of(data)), self.num_to_collect
        window, count = self.with_room(kept, data, more)
        start = int(position.item()) if count == size else count
        if more > size:
            window[:], stop = data[-size:], 0
        else:
            window[(start + np.arange(more)) % size], stop = data, (start + more) % size
        return call.results(window, np.full_like(position, stop), *(visited + more for visited in others[1:]))


@operator(
    "reservoir visited:int data mutex ids:int? map? kept_ids:int? -> sample new_visited new_map? new_ids?"
)
class ReservoirSampling(Collector):
    """A uniform sample of `num_to_collect` of the rows so far. With `ids`, no id is in it twice."""

    @property
    def random(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        require(len(call.inputs) in (4, 7), "ids, map and kept_ids go together")
        kept, visited, data, _, *by_id = call.arrays
        require_one_value(visited=Spec.of(visited))
        rows = np.arange(row_count("data", Spec.of(data)))
        if by_id:
            ids, kept_ids = by_id[0].ravel(), by_id[2].ravel()[: len(kept) if kept.size else 0]
            require(len(ids) == len(rows), "needs an id for each row")
            rows = np.sort(np.unique(ids, return_index=True)[1])
            rows = rows[~np.isin(ids[rows], kept_ids)]
        sample, count = self.with_room(kept, data, len(rows))
        turns = np.arange(len(rows))
        drawn = call.rng.randint(max(int(visited.item()), count) + turns + 1) if len(rows) else turns
        places = np.where(count + turns < self.num_to_collect, count + turns, drawn)
        rows, places = rows[places < len(sample)], places[places < len(sample)]
        sample[places] = data[rows]
        if not by_id:
            return call.results(sample, visited + len(turns))
        new_ids = np.zeros(self.num_to_collect, ids.dtype)
        new_ids[: len(kept_ids)], new_ids[places] = kept_ids, ids[rows]
        positions = Map.of(new_ids[: len(sample)], np.arange(len(sample), dtype=np.int32))
        return call.results(sample, visited + len(turns), positions, new_ids)


class TensorVector(Resource):
    description = "a vector from CreateTensorVector"

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []


@operator("-> vector")
class CreateTensorVector(HostOperator):
    """An empty list of tensors."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(TensorVector())


@operator("blobs* -> vectors*")
class CollectTensor(Collector, SharedOperator):
    """Keep a uniform sample of `num_to_collect` runs. The inputs are vectors, and then a tensor for each."""

    @property
    def random(self) -> bool:
        return True

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        count = len(call.origin.outputs)
        require(len(call.inputs) == 2 * count, "needs a vector and a tensor for each output")
        place = call.number if call.number < self.num_to_collect else call.rng.randint(call.number + 1)
        for k in range(count) if place < self.num_to_collect else ():
            call.held(TensorVector, k).tensors[place : place + 1] = [call.inputs[count + k]]
        return dict(zip(call.origin.outputs, call.inputs))


@operator("vector -> size")
class TensorVectorSize(HostOperator):
    """The number of tensors in a vector."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        return call.results(np.int32(len(call.held(TensorVector).tensors)))


@operator("vector -> y")
class ConcatTensorVector(HostOperator):
    """A vector's tensors, joined along their first axis."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        tensors = list(call.held(TensorVector).tensors)
        require(tensors, "the vector is empty")
        for tensor in tensors:
            _require_like(tensors[0].spec, tensor.spec)
        return call.results(np.concatenate([tensor.array for tensor in tensors]))

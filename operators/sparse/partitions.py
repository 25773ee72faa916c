"""Dealing ids and their values out to shards, and collecting them again."""

from collections.abc import Sequence

import numpy as np

from recaffe.operators.base import Backward, Handle, NoGradient, Operator
from recaffe.operators.checks import row_count, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, INT64, Array, Spec, require, require_in_range
from recaffe.operators.tensor.lengths import checked_total, ids_of
from recaffe.operators.tensor.shapes import Parted


def _members(shards: Array, count: int) -> list[Array]:
    """The positions that each of `count` shards gets, in order."""
    return np.split(np.argsort(shards, kind="stable"), np.cumsum(np.bincount(shards, minlength=count))[:-1])


def _shard_of(keys: Array, count: int) -> Array:
    return np.asarray(keys.ravel().astype(INT64) % count)


@operator("keys:int values:any?* -> shards*")
class Partition(NoGradient, Parted):
    """Deal the keys, and each other input's slices, to shard `key % shards`. Each shard has all the outputs.

    `pack_first_input` divides the keys by the number of shards.
    """

    pack_first_input: bool = False

    def shard_count(self, inputs: int) -> int:
        require(self.parts % inputs == 0, f"{self.parts} outputs do not make shards of {inputs} each")
        return self.parts // inputs

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return tuple(
            spec for shard in self.shard_specs(self.shard_count(len(inputs)), *inputs) for spec in shard
        )

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        return tuple(y for shard in self.dealt(self.shard_count(len(inputs)), *inputs) for y in shard)

    def shard_specs(self, count: int, keys: Spec, *values: Spec) -> list[list[Spec]]:
        for x in values:
            fits = x.shape[: keys.ndim] == keys.shape
            require(fits, f"values should start with the keys' shape, {keys.shape}, got {x.shape}")
        sizes = np.bincount(_shard_of(keys.array(), count), minlength=count)
        return [[x.like((size, *x.shape[keys.ndim :])) for x in (keys, *values)] for size in sizes]

    def dealt(self, count: int, keys: Array, *values: Array) -> list[list[Array]]:
        packed = keys.astype(INT64) // count if self.pack_first_input else keys
        rows = [x.reshape(keys.size, *x.shape[keys.ndim :]) for x in (packed, *values)]
        return [[x[members] for x in rows] for members in _members(_shard_of(keys, count), count)]


@operator("lengths:int keys:int values:any?* -> shards*")
class LengthsPartition(Partition):
    """Partition for a ragged batch. Each shard's first output is how many keys it got from each segment."""

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        lengths, keys, *values = inputs
        counts = Spec((vector_size("lengths", lengths),), INT32)
        checked_total(lengths.array(), keys.size)
        shards = self.shard_specs(self.shard_count(len(inputs)), keys, *values)
        return tuple(spec for shard in shards for spec in (counts, *shard))

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        lengths, keys, *values = inputs
        shards = self.dealt(self.shard_count(len(inputs)), keys, *values, ids_of(lengths).reshape(keys.shape))
        return tuple(y for *rest, ids in shards for y in (np.bincount(ids, minlength=lengths.size), *rest))


@operator("keys:int shards* -> y")
class GatherByKey(Operator):
    """The inverse of Partition: for each key, the next row of shard `key % shards`."""

    types = "any"

    def infer(self, keys: Spec, *shards: Spec) -> Spec:
        rows = sum(row_count("each shard", shard) for shard in shards)
        require(rows == vector_size("keys", keys), f"the shards have {rows} rows for {keys.size} keys")
        require(all(x.shape[1:] == shards[0].shape[1:] for x in shards), "the shards' rows differ in shape")
        return shards[0].like((keys.size, *shards[0].shape[1:]))

    def reference(self, keys: Array, *shards: Array) -> Array:
        y = np.empty((keys.size, *shards[0].shape[1:]), shards[0].dtype)
        for k, members in enumerate(_members(_shard_of(keys, len(shards)), len(shards))):
            require(
                members.size == len(shards[k]), f"shard {k} has {len(shards[k])} rows for {members.size} keys"
            )
            y[members] = shards[k]
        return y

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        parts = 2 * (len(g.inputs) - 1)
        return [None, *g.emitter.emit(Partition(parts=parts), g.inputs[0], g.dy, outputs=parts)[1::2]]


@operator("keys:int -> positions*")
class KeySplit(NoGradient, Parted):
    """For each value from 0 up to `categorical_limit`, the positions of the keys that have it."""

    categorical_limit: int = 0

    def infer(self, keys: Spec) -> tuple[Spec, ...]:
        limit = self.categorical_limit
        require(limit == self.parts, f"categorical_limit should count the {self.parts} outputs, got {limit}")
        require_in_range("keys", keys.array(), limit)
        return self.infer_by_running(keys)

    def reference(self, keys: Array) -> tuple[Array, ...]:
        return tuple(members.astype(INT32) for members in _members(_shard_of(keys, self.parts), self.parts))

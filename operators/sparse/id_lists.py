"""Lists of ids: making, merging, finding and hashing them."""

import numpy as np

from recaffe.operators.arrays import last_positions
from recaffe.operators.base import NoGradient, Operator
from recaffe.operators.checks import matrix_shape, require_one_value, require_positive, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, INT64, Array, Spec, require, require_shape
from recaffe.operators.tensor.lengths import checked_total, ids_of


@operator("x -> lengths ids")
class DenseVectorToIdList(NoGradient):
    """The columns that are set in each row of x. As in Caffe2, those between -1.5 and 0.5 are not."""

    types = "number"

    def infer(self, x: Spec) -> tuple[Spec, ...]:
        matrix_shape("x", x)
        return self.infer_by_running(x)

    def reference(self, x: Array) -> tuple[Array, Array]:
        is_set = ~((x > -1.5) & (x < 0.5))
        return is_set.sum(1, INT32), np.nonzero(is_set)[1].astype(INT32)


@operator("lists:int* -> lengths ids")
class MergeIdLists(NoGradient):
    """Each sample's different ids, in rising order, from inputs that are pairs of lengths and ids."""

    def infer(self, *lists: Spec) -> tuple[Spec, ...]:
        require(len(lists) % 2 == 0, "the inputs should be pairs of lengths and ids")
        for k, (lengths, ids) in enumerate(zip(lists[::2], lists[1::2])):
            require_shape(f"lengths{k}", lengths, (lists[0].size,))
            require(ids.dtype == lists[1].dtype, f"ids{k} is {ids.dtype} but ids0 is {lists[1].dtype}")
            checked_total(lengths.array(), vector_size(f"ids{k}", ids))
        return self.infer_by_running(*lists)

    def reference(self, *lists: Array) -> tuple[Array, Array]:
        samples = np.concatenate([ids_of(lengths.astype(INT64)) for lengths in lists[::2]])
        ids = np.concatenate(lists[1::2])
        order = np.lexsort((ids, samples))
        samples, ids, is_new = samples[order], ids[order], np.ones(ids.size, bool)
        is_new[1:] = (ids[1:] != ids[:-1]) | (samples[1:] != samples[:-1])
        return np.bincount(samples[is_new], minlength=lists[0].size).astype(INT32), ids[is_new]


@operator("lengths:int n_split:int? -> y")
class LengthsSplit(Operator):
    """Cut each length into `n_split` that differ by at most 1, the longer first."""

    n_split: int = 0

    def infer(self, lengths: Spec, n_split: Spec | None = None) -> Spec:
        require_one_value(n_split=n_split)
        parts = n_split.values()[0] if n_split else self.n_split
        require_positive("n_split", parts)
        return Spec((vector_size("lengths", lengths) * parts,), INT32)

    def reference(self, lengths: Array, n_split: Array | None = None) -> Array:
        checked_total(lengths)
        parts = self.n_split if n_split is None else n_split.item()
        return np.asarray((lengths[:, None] + np.arange(parts)[::-1]) // parts)


@operator("index queries -> y")
class Find(NoGradient):
    """Where each query last occurs in `index`, or else `missing_value`."""

    types = "int"

    missing_value: int = -1

    def infer(self, index: Spec, queries: Spec) -> Spec:
        return queries.like()

    def reference(self, index: Array, queries: Array) -> Array:
        return last_positions(index.ravel(), queries, self.missing_value)


@operator("ids:int -> y")
class IndexHash(Operator):
    """A hash of each int32 or int64 id and `seed`, from 0 up to `modulo`."""

    seed: int = 0
    modulo: int = 0

    def infer(self, ids: Spec) -> Spec:
        return ids.like()

    def reference(self, ids: Array) -> Array:
        require(ids.dtype in (INT32, INT64), f"ids should be int32 or int64, got {ids.dtype}")
        require_positive("modulo", self.modulo)
        require(self.modulo <= np.iinfo(ids.dtype).max, f"modulo {self.modulo} does not fit {ids.dtype}")
        hashed = np.full(ids.size, self.seed * 0xDEADBEEF % 2**64, np.uint64).astype(ids.dtype)
        for byte in ids.ravel().view(np.int8).reshape(ids.size, -1).T:
            hashed = hashed * 65537 + byte  # which wraps round
        return np.asarray(hashed % self.modulo)

"""TopK where the rows differ in length, or in k. Values are ranked as TopK ranks them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from recaffe.operators.arrays import flattened
from recaffe.operators.base import Backward, Handle, Operator
from recaffe.operators.checks import require_per_row, require_positive, row_count, vector_size
from recaffe.operators.registry import operator
from recaffe.operators.spec import INT32, INT64, Array, Spec, as_matrix, require_in_range
from recaffe.operators.tensor.lengths import checked_total, falling_order, ids_of, positions_of, starts_of


class RaggedTopK(Operator):
    chooses = True

    def gradient(self, g: Backward) -> Sequence[Handle | None]:
        """A gradient that is offered for the positions is ignored."""
        return super().gradient(replace(g, output_grads=g.output_grads[:1]))


@operator("x lengths:int -> y indices", gradient="lengths:int indices:int dy -> dx")
class LengthsTopK(RaggedTopK):
    """The k largest values of each segment and their places in it. Past its end come 0 and -1."""

    k: int = -1

    def infer(self, x: Spec, lengths: Spec) -> tuple[Spec, Spec]:
        require_positive("k", self.k)
        y = x.like((vector_size("lengths", lengths), self.k))
        return y, Spec(y.shape, INT32)

    def reference(self, x: Array, lengths: Array) -> tuple[Array, Array]:
        checked_total(lengths, x.size)
        ids, ranks = ids_of(lengths), positions_of(lengths)
        top = ranks < self.k
        chosen, places = falling_order(x.ravel(), ids)[top], (ids[top], ranks[top])
        y, indices = np.zeros((lengths.size, self.k), x.dtype), np.full((lengths.size, self.k), -1)
        y[places], indices[places] = x.take(chosen), ranks[chosen]
        return y, indices

    def recover_inputs(self, given: Mapping[str, Spec]) -> dict[str, Spec]:
        return {"x": given["dy"].like([checked_total(given["lengths"].array().ravel())])}

    def backward(self, x: Array, lengths: Array, indices: Array, dy: Array) -> Array:
        require_in_range("indices", np.where(indices < lengths[:, None], indices, x.size), x.size, -1)
        dx = np.zeros_like(x)
        dx[(starts_of(lengths)[:, None] + indices)[indices >= 0]] = dy[indices >= 0]
        return dx


@operator("x k:int -> y indices", gradient="x k:int dy indices:int -> dx")
class FlexibleTopK(RaggedTopK):
    """The largest values along the last axis and their places on it, `k` of them for each row, as vectors."""

    def infer(self, x: Spec, k: Spec) -> tuple[Spec, Spec]:
        row_count("x", x)
        rows, columns = as_matrix(x.shape, -1)
        require_per_row(rows, k=k)
        require_in_range("k", k.array(), columns + 1)
        y = x.like([checked_total(k.array().ravel())])
        return y, Spec(y.shape, INT64)

    def reference(self, x: Array, k: Array) -> tuple[Array, Array]:
        rows, columns = np.indices(flattened(x, -1).shape).reshape(2, -1)
        chosen = falling_order(x.ravel(), rows)[columns < k.take(rows)]
        return x.take(chosen), columns[chosen]

    def backward(self, x: Array, k: Array, indices: Array, dy: Array) -> Array:
        require_in_range("indices", indices, x.shape[-1])
        dx = np.zeros_like(flattened(x, -1))
        dx[ids_of(k.ravel()), indices] = dy
        return dx

"""Dropout whose output's size is drawn too, so that no shape rule can give it."""

from collections.abc import Mapping

import numpy as np

from recaffe.operators import operator
from recaffe.operators.sparse.sampling import IdDropout
from recaffe.operators.spec import INT64
from recaffe.operators.tensor.lengths import checked_total
from recaffe.runtime.graph.host import HostCall, HostOperator
from recaffe.runtime.graph.tensor import Tensor


@operator("ids:int lengths:int -> new_ids new_lengths")
class SparseDropoutWithReplacement(HostOperator, IdDropout):
    """Replace each segment, with the chance `ratio`, by the one id `replacement_value`."""

    def perform(self, call: HostCall) -> Mapping[str, Tensor]:
        specs, (ids, lengths) = [tensor.spec for tensor in call.inputs], call.arrays
        self.signature.check_types(specs, self.types)
        self.require_ids(*specs)
        checked_total(lengths, ids.size)
        dropped, sizes = call.rng.random_sample(lengths.size) < self.ratio, lengths.astype(INT64)
        new_sizes = np.where(dropped, 1, sizes)
        new_ids = np.full(new_sizes.sum(), self.replacement_value, ids.dtype)
        new_ids[np.repeat(~dropped, new_sizes)] = ids[np.repeat(~dropped, sizes)]
        return call.results(new_ids, new_sizes.astype(lengths.dtype))

import numpy as np
import pytest

from recaffe.operators.backend.buffer import Buffer


@pytest.mark.parametrize("seed", range(40))
def test_buffers_index_and_reshape_as_arrays_do(seed):
    rng = np.random.RandomState(seed)
    memory = np.arange(2 * 3 * 4 * 6, dtype=np.float32).reshape(2, 3, 4, 6)
    axes, index = (
        tuple(rng.permutation(4)),
        (slice(None), slice(rng.randint(2), None, rng.choice([1, 1, -1, 2]))),
    )
    view, buffer = memory.transpose(axes)[index], Buffer.new(memory.shape).transpose(axes)[index]
    for shape in ((-1,), (view.shape[0], -1), (-1, 1, view.shape[-1]), (*view.shape[:2], -1), (2, -1)):
        expected = view.reshape(shape)
        reshaped = buffer.reshape(expected.shape)
        assert (reshaped is not None) == np.shares_memory(expected, memory)
        assert reshaped is None or (reshaped.within(memory) == expected).all()

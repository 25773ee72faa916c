import numpy as np
import pytest

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.vector import Ints
from recaffe.operators.cpu.launch import Launch


def test_a_table_of_offsets_that_is_too_narrow_is_refused():
    """NumPy 1 makes int32 by default on Windows."""

    def first(offsets: Ints) -> None:
        pass

    call = Microkernel(first)(Buffer.holding(np.zeros(4, np.int32)))
    with pytest.raises(TypeError, match="int32"):
        Launch([call]).words(lambda block: 1)

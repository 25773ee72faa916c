"""What a tuned CPU kernel is written with. docs/extending.md has an example."""

from recaffe.operators.backend.buffer import Buffer
from recaffe.operators.cpu import NUMBA
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import inline
from recaffe.operators.cpu.jit.target import LANES
from recaffe.operators.cpu.jit.vector import (
    Floats,
    Int32s,
    Ints,
    advance,
    keep,
    largest,
    load,
    magnitude,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    total,
    where_positive,
)
from recaffe.operators.cpu.jit.vector_math import exp, log, tanh
from recaffe.operators.cpu.launch import launch, scratch, split_range, task_count

__all__ = [
    "LANES",
    "NUMBA",
    "Buffer",
    "Floats",
    "Int32s",
    "Ints",
    "Microkernel",
    "advance",
    "dense",
    "exp",
    "inline",
    "keep",
    "largest",
    "launch",
    "load",
    "log",
    "magnitude",
    "maximum",
    "minimum",
    "scratch",
    "splat",
    "split_range",
    "sqrt",
    "store",
    "tanh",
    "task_count",
    "total",
    "where_positive",
]

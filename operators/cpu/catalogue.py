"""Every routine, for compiling ahead of time."""

import itertools
import sys

from recaffe.operators.cpu import elementwise, gemm, reductions
from recaffe.operators.cpu.conv import depthwise, winograd
from recaffe.operators.cpu.jit.compiler import Routine
from recaffe.operators.cpu.roi import sampling


def all_routines() -> list[Routine]:
    """Windows are compiled for each geometry, so only those of up to 7 pixels and stride 3 are here."""
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{__package__}.")]
    routines = [value for module in modules for value in vars(module).values() if isinstance(value, Routine)]
    routines += map(gemm.multiplying, (False, True))
    routines += map(elementwise.mapping, elementwise.FUNCTIONS)
    routines += map(sampling.largest_sample, ("max", "max_corner"))
    for make in (reductions.down_columns, reductions.along_rows, reductions.finishing):
        routines += map(make, reductions.RULES)
    for kernel, tiles in winograd.TILES.items():
        routines += (winograd.transform_input(tile + kernel - 1) for tile in tiles)
        routines += (winograd.transform_gradient(tile, kernel) for tile in tiles)
        routines += (winograd.transform_output(tile, kernel) for tile in tiles)
    geometries = itertools.product(("depthwise", "max", "mean"), range(1, 8), (1, 2, 3), [1])
    return list(dict.fromkeys([*routines, *itertools.starmap(depthwise.sliding, geometries)]))

"""Summing rows that are looked up in a large table.

The time goes on waiting for memory, so each row is asked for well before its turn.
"""

from collections.abc import Sequence

from recaffe.operators.buffer import ALIGNMENT, Buffer, round_up
from recaffe.operators.cpu.compiler import Routine
from recaffe.operators.cpu.elementwise import dense
from recaffe.operators.cpu.launch import NUMBA, cut, filled, launch, scratch, task_count
from recaffe.operators.cpu.target import LANES
from recaffe.operators.cpu.vector import Floats, Int32s, Ints, load, prefetch, splat, store
from recaffe.operators.kernel import Site
from recaffe.operators.segments import SegmentReduction
from recaffe.operators.spec import FLOAT32, INT32, INT64

_LINE = ALIGNMENT // FLOAT32.itemsize
_ROWS_AHEAD = 16
_CYCLES_PER_LINE = 16


@Routine
def _sum_segments(
    first: int,
    stop: int,
    segments: int,
    lengths: Int32s,
    count: int,
    is_long: bool,
    short_indices: Int32s,
    long_indices: Ints,
    weights: Floats,
    weight_step: int,
    height: int,
    width: int,
    table: Floats,
    is_mean: bool,
    totals: Floats,
    y: Floats,
) -> bool:
    """Segments `first` to `stop`. It declines an index outside the table, or lengths that do not add up."""
    start, whole = 0, width - width % LANES
    for segment in range(first):
        start += lengths[segment]
    for segment in range(first, stop):
        end = start + lengths[segment]
        if not 0 <= start <= end <= count:
            return True
        for i in range(0, width, LANES):
            store(totals, i, splat(0.0))
        for at in range(start, end):
            ahead = min(at + _ROWS_AHEAD, count - 1)
            later = (long_indices[ahead] if is_long else short_indices[ahead]) * width
            for i in range(0, width, _LINE):  # a prefetch never faults, so this index can wait for its check
                prefetch(table, later + i)
            prefetch(table, later + width - 1)
            index = long_indices[at] if is_long else short_indices[at]
            if not 0 <= index < height:
                return True
            row, weight = index * width, splat(weights[at * weight_step])
            for i in range(0, whole, LANES):
                store(totals, i, load(totals, i) + weight * load(table, row + i))
            if whole < width:
                store(totals, whole, load(totals, whole) + weight * load(table, row + whole, width - whole))
        factor = splat(1 / max(end - start, 1) if is_mean else 1.0)
        for i in range(0, width, LANES):
            store(y, segment * width + i, load(totals, i) * factor, width - i)
        start = end
    return stop == segments and start != count


@NUMBA.kernel("SparseLengthsSum", "SparseLengthsMean", "SparseLengthsWeightedSum")
def sum_segments(op: SegmentReduction, site: Site) -> Sequence[Buffer] | None:
    table, *weights, indices, lengths = site.inputs
    in_order = indices.is_dense and lengths.is_dense
    if not in_order or lengths.dtype != INT32 or indices.dtype not in (INT32, INT64):
        return None
    y, width = Buffer.new(site.outputs[0].shape), table.size // table.shape[0]
    cycles = indices.size * -(-width // _LINE) * _CYCLES_PER_LINE
    first, many = cut(lengths.size, task_count(site, cycles))
    chosen = first, first + many, lengths.size, lengths
    looked_up = indices.size, int(indices.dtype == INT64), indices, indices
    weighted = (dense(site, weights[0]), 1) if weights else (filled(site, 1, 1), 0)
    source = table.shape[0], width, dense(site, table)
    totals = scratch(site, round_up(width, LANES))
    launch(site, _sum_segments(*chosen, *looked_up, *weighted, *source, int(op.kind == "Mean"), totals, y))
    site.label = "prefetched rows"
    return [y]

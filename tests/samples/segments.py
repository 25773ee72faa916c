import numpy as np
from helpers import normal, spaced

from samples import sample


def ragged(rows, dtype):
    rng = np.random.RandomState(0)
    lengths = np.int32(rng.randint(0, 40, 300))
    return rng.randint(0, rows, lengths.sum()).astype(dtype), lengths


def samples(n):
    rows = 2 * n
    table, x, weights = spaced(5, 2, 3), spaced(rows, 2, 3), normal(rows)
    indices, lengths = np.int64([4, 0, 4, 1, 2, 4])[:rows], np.int32([4, 0, 2])[:n]
    ids, shuffled = np.int32([0, 0, 1, 2, 2, 2])[:rows], np.int64([3, 0, 3, 1, 0, 3])[:rows]
    for kind in ("Sum", "Mean", "WeightedSum"):
        weighted = [weights] * (kind == "WeightedSum")
        for prefix, segments in (("Lengths", lengths), ("SortedSegment", ids), ("UnsortedSegment", shuffled)):
            yield sample(prefix + kind, x, *weighted, segments)
            yield sample(f"Sparse{prefix}{kind}", table, *weighted, indices, segments)
        yield sample(f"UnsortedSegment{kind}", weights, *weighted, shuffled, num_segments=5)
        yield sample(f"SparseUnsortedSegment{kind}", table, *weighted, indices, shuffled, num_segments=5)
        yield sample(f"SparseLengths{kind}Gradient", *weighted, normal(n, 2), lengths, differentiable=False)
        for order in ("Sorted", "Unsorted"):
            yield sample(
                f"Sparse{order}Segment{kind}Gradient", *weighted, normal(n, 2), ids, differentiable=False
            )
        yield sample(f"Lengths{kind}Gradient", *weighted, normal(n), lengths, differentiable=False)
    yield sample("LengthsWeightedSum", x, weights, lengths, grad_on_weights=1)
    yield sample("SparseLengthsWeightedSum", table, weights, indices, lengths, grad_on_weights=1)
    yield sample(
        "SparseLengthsPositionalWeightedSum", table, normal(4), indices, lengths, differentiable=False
    )
    given = weights, normal(n, 2, 3), lengths, table, indices
    yield sample("SparseLengthsWeightedSumWithMainInputGradient", *given, outputs=2, differentiable=False)
    yield sample("LengthsMax", x, lengths)
    yield sample("SparseLengthsMax", table, indices, lengths, differentiable=False)
    for kind in ("Sum", "Mean", "Max", "LogSumExp", "LogMeanExp"):
        yield sample(f"SortedSegmentRange{kind}", x, ids)

    for kind in ("ToSegmentIds", "RangeFill", "ToWeights", "ToOffsets", "ToRanges"):
        yield sample(f"Lengths{kind}", lengths, differentiable=False)
    yield sample("LengthsToShape", np.full(n, 4, np.int32), differentiable=False)
    yield sample("SegmentIdsToLengths", ids, differentiable=False)
    yield sample("SegmentIdsToRanges", ids, table, differentiable=False)
    yield sample("LengthsTile", normal(n, 2), lengths)
    yield sample("LengthsGather", x, lengths, np.int32([2, 1, 2])[:n], differentiable=False)
    yield sample("LengthsPad", x, lengths, target_length=5, padding_value=2.0, differentiable=False)

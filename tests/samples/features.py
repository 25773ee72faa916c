from functools import partial

import numpy as np
from helpers import normal, positive, spaced

from samples import sample

plain = partial(sample, differentiable=False)


def calibration(n):
    x, runs, rising = normal(n, 2), np.int32([2, 3]), np.float32([-1, 1, -1, 0, 2])
    yield plain("BatchBoxCox", x, np.float32([0, 0.5]), positive(2))
    yield plain("BatchBucketize", x, np.int32([1, 0]), rising, runs)
    yield plain("Percentile", x, np.stack([rising, positive(5)], 1), runs)
    table = {f"percentile_{name}": rising.tolist() for name in ("raw", "mapping", "lower", "upper")}
    yield plain("BisectPercentile", x, lengths=[2, 3], **table)
    yield plain("PiecewiseLinearTransform", x, rising[2:], normal(2), positive(2), binary=1)
    yield plain("NGramFromCategorical", x, col_ids=[1, 0], categorical_limits=[2, 1], vals=[0, 1, 1])


def ragged(n):
    lengths, ids = np.int32([4, 0, 2, 1, 3])[:n], np.int64([3, 0, 2, 1, 2, 4, 0, 1, 3, 2])[: 2 * n]
    values, rows = spaced(2 * n), normal(2 * n, 2)
    yield sample("BatchSparseToDense", lengths, ids, values, dense_last_dim=5)
    yield sample("BatchDenseToSparse", lengths, ids, normal(n, 5))
    yield sample("SparseToDenseMask", ids, rows, np.zeros(2, "f4"), lengths, outputs=2, mask=[2, 7, 0])
    ranges = np.int32([[[0, 2], [1, 3]], [[4, 0], [2, 3]], [[3, 2], [0, 3]]])[:n]
    yield plain("GatherRanges", normal(5), ranges, outputs=2)
    yield plain(
        "GatherRangesToDense", normal(5), ranges, np.int64([3, 0, 2, 1, 4]), outputs=2, lengths=[2, 3]
    )
    yield plain("DenseVectorToIdList", normal(n, 4), outputs=2)
    yield plain("MergeIdLists", lengths, ids, lengths, ids + 1, outputs=2)
    yield plain("LengthsSplit", lengths, n_split=3)
    yield plain("Find", np.int64([2, 4, 2]), ids)
    yield plain("IndexHash", ids, modulo=100, seed=1)
    yield plain("Partition", ids, rows, outputs=4, pack_first_input=1)
    yield plain("LengthsPartition", lengths, ids, rows, outputs=6)
    yield plain("GatherByKey", ids, rows[ids % 2 == 0], rows[ids % 2 == 1])
    yield plain("KeySplit", ids % 2, outputs=2, categorical_limit=2)
    yield sample("LengthsTopK", values, lengths, outputs=2, k=3)
    yield sample("FlexibleTopK", spaced(n, 4), lengths, outputs=2)
    yield plain("SparseItemwiseDropoutWithReplacement", ids, lengths, outputs=2, ratio=0.5)


def by_rows(n):
    x, w, some = normal(n, 4), positive(n), np.arange(n)[1:]
    yield plain("CopyRowsToTensor", x, some, normal(4))
    yield plain("CopyRowsToTensorGradient", x)
    yield plain("RemoveDataBlocks", x, some)
    yield plain("Scatter", x, np.arange(n)[:, None], normal(n, 1))
    yield sample("RowMul", x, w)
    yield sample("ReduceTailSum", normal(n, 2, 2))
    yield sample("SquareRootDivide", x, np.arange(n))
    yield sample("ReduceFrontWeightedSum", x, w)
    yield sample("DotProductWithPadding", x, normal(n, 3), pad_value=0.5)
    yield sample("DotProductWithPadding", normal(n, 2), x, replicate=1)
    yield sample("ScaleBlobs", x, w, outputs=2, scale=0.5)
    yield plain("HasElements", x, w)
    yield plain("Histogram", x, w, bin_edges=[-1.0, 0.0, 1.0])
    yield plain("Quantile", x, w, quantile=0.4)
    yield plain("WeightedSample", positive(n, 4), x, outputs=2)
    yield plain("WeightedMultiSampling", positive(5).cumsum(), x)


def strings(n):
    words = np.array([b"caffe", b"", b"\xc3\xa9a\x00"], object)[:n]
    yield plain("StringPrefix", words)
    yield plain("StringSuffix", words, length=2)
    yield plain("StringStartsWith", words, prefix="ca")
    yield plain("StringEndsWith", words, suffix="e")
    yield plain("StringEquals", words, text="caffe")
    yield plain("StringJoin", normal(n, 2))


def ranking(n):
    lengths, scores = np.int32([4, 0, 2])[:n], spaced(2 * n, 1)
    grades = np.float32([1, 0, 2, 1, 0, 3])[: 2 * n]
    yield sample("PairWiseLoss", scores, grades, lengths)
    # Its loss counts each pair twice, and its gradient once.
    yield plain("LambdaRankNdcg", scores, grades, lengths, outputs=2)
    yield plain("LambdaRankNdcgGradient", scores, lengths, normal(2 * n), normal(n))
    yield sample("BernoulliJSD", spaced(n, 2) / 3 + 0.5, spaced(2, n) / 4 + 0.4)
    yield sample("CosineEmbeddingCriterion", scores, np.int32(grades > 0) * 2 - 1, margin=-0.3)
    yield plain("MultiClassAccuracy", normal(n, 5), lengths, outputs=2)
    yield plain("Perplexity", positive(n) / 4)


def samples(n):
    for family in (calibration, ragged, by_rows, strings, ranking):
        yield from family(n)

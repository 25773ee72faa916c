"""Random cases of the rarer operators. Run under Caffe2 with a file name, it records their results there."""

import json
import sys

import numpy as np

from caffe2.python import core, workspace


def case(kind, *inputs, outputs=1, grad=False, **arguments):
    """`outputs` is a count, or a list that has for each the input that it overwrites, or None."""
    return kind, inputs, [None] * outputs if isinstance(outputs, int) else outputs, grad, arguments


class Draw(np.random.RandomState):
    def floats(self, *shape):
        return np.asarray(self.standard_normal(shape), np.float32)

    def positives(self, *shape):
        return self.uniform(0.1, 0.9, shape).astype(np.float32)

    def ints(self, stop, *shape, start=0):
        return self.randint(start, stop, shape).astype(np.int32)

    def longs(self, stop, *shape, start=0):
        return self.randint(start, stop, shape).astype(np.int64)

    def sizes(self, count, stop=5):
        return self.randint(2, stop, count).tolist()


def optimizers(r):
    n, d = r.sizes(2)
    param, moment, squares, grad = r.floats(n, d), r.floats(n, d), r.positives(n, d), r.floats(n, d)
    lr, one, count, rows, some = r.positives(1), r.positives(1), r.longs(9, 1), r.longs(n, 4), r.floats(4, d)
    state, moves = np.stack([squares, moment], -1), r.positives(n, d)
    for given in ({}, {"decay": 0.7, "epsilon": 0.1}):
        yield case("Adadelta", param, squares, moves, grad, lr, outputs=3, **given)
    yield case("SparseAdadelta", param, squares, moves, rows, some, lr, outputs=[0, 1, 2])
    for given in ({}, {"weight_decay": 0.1, "beta1": 0.5, "bias_correction_first": False}):
        yield case("DecayAdagrad", param, moment, squares, grad, lr, count, outputs=3, **given)
    for given in ({}, {"alpha": 0.5, "beta": 0.3, "lambda1": 1.0, "lambda2": 0.2}):
        yield case("Ftrl", param, state, grad, outputs=[0, 1], **given)
        yield case("GFtrl", param, state, grad, outputs=[0, 1], **given)
        yield case("SparseFtrl", param, state, rows, some, outputs=[0, 1], **given)
    yield case("Ftrl", param, state, grad, lr, outputs=[0, 1])
    yield case("GFtrl", param, state, grad, lr, outputs=[0, 1])
    yield case("SparseFtrl", param, state, rows, some, lr, outputs=[0, 1])
    yield case("Storm", param, moment, one, grad, lr, outputs=3)
    yield case("SparseStorm", param, moment, one, some, rows, lr, outputs=[0, 1, 2], momentum=2.0, beta=0.5)
    yield case("Wngrad", param, one, grad, lr, outputs=4)
    yield case("SparseWngrad", param, one, rows, some, lr, outputs=[0, 1], epsilon=0.1)
    yield case("Lars", param, grad, lr, one, one + 1)
    yield case("Lars", param * 0, grad, lr, one, one + 1, offset=0.1, lr_min=0.3)
    yield case("LearningRateAdaption", lr, grad, moment)
    yield case("LearningRateAdaption", lr, grad, moment, lr_alpha=0.5, normalized_lr_adaption=False)
    tuning = param, moment, lr, one, r.floats(4), moment / 9, squares, r.positives(5), grad
    for t, given in ((1, {}), (3, {"nesterov": True, "beta": 0.5}), (6, {"zero_debias": False, "beta": 0.8})):
        yield case("YellowFin", *tuning, np.int64([t]), outputs=list(range(8)), curv_win_width=4, **given)
    yield case("SparseNormalize", param, rows, outputs=[0])
    yield case("SparseNormalize", param, rows, some, outputs=[0], use_max_norm=False, norm=2.0)
    yield case("Float16SparseNormalize", param.astype("f2"), rows, outputs=[0])
    for p in (1.0, 2.0):
        yield case("SparseLpRegularizer", param, rows, outputs=[0], p=p, reg_lambda=0.3)
    yield case("EnsureClipped", param, min=-0.5)
    yield case("EnsureClipped", param, rows, some, outputs=[0], min=-0.5, max=0.2)
    for t in range(3):
        yield case("WeightScale", param, count + t, stepsize=2, upper_bound_iter=7, scale=0.5)
    for given in ({}, {"counter_halflife": 3}):
        yield case("RowWiseCounter", r.longs(9, n), r.rand(n), rows, count, outputs=[0, 1], **given)


def features(r):
    n, d = r.sizes(2)
    x, lengths = r.floats(n, d), r.ints(5, d, start=2)
    yield case("BatchBoxCox", x, r.floats(d) * (np.arange(d) > 0), r.positives(d) + 1)
    coarse, rising = (
        np.round(x * 2) / 2,
        np.concatenate([np.sort(r.ints(4, k, start=-3)) / 2 for k in lengths]),
    )
    rising, shares = rising.astype("f4"), np.sort(r.positives(3, len(rising)))
    yield case("BatchBucketize", coarse, r.ints(d, d), rising, lengths)
    names = [f"percentile_{name}" for name in ("raw", "mapping", "lower", "upper")]
    for values in (x, coarse):
        yield case("Percentile", values, np.stack([rising, shares[0]], 1), lengths)
        yield case("BisectPercentile", values, lengths=lengths, **dict(zip(names, [rising, *shares])))
    pieces = np.sort(r.ints(3, d, 4, start=-2)).astype("f4"), r.floats(d, 3), r.floats(d, 3)
    yield case("PiecewiseLinearTransform", coarse, *pieces)
    first = {name: each[0] for name, each in zip(("bounds", "slopes", "intercepts"), pieces)}
    for scores in (x[:, :2], x[:, :1], x[0]):
        yield case("PiecewiseLinearTransform", scores, binary=True, **first)
    limits = {"col_ids": [1, 0], "categorical_limits": [3, 2], "vals": [2, 0, 1, 1, -1]}
    yield case("NGramFromCategorical", 2 * x, **limits)


def ragged(r):
    n, d = r.sizes(2)
    lengths = r.ints(4, n) + (np.arange(n) == 0)
    total = lengths.sum()
    ids, values, rows, x = r.ints(5, total), r.floats(total), r.floats(total, d), r.floats(n, 5)
    yield case("BatchSparseToDense", lengths, ids, values, dense_last_dim=6, default_value=2.0, grad=True)
    yield case("BatchSparseToDense", lengths, ids, values, x)
    yield case("BatchDenseToSparse", lengths, ids, x, grad=True)
    masked = {"mask": [4, 0, 2], "return_presence_mask": True, "outputs": 2, "grad": True}
    yield case("SparseToDenseMask", ids, rows, r.floats(d), lengths, **masked)
    yield case("SparseToDenseMask", ids.astype("i8"), values, r.floats(), **masked)
    ranges = np.stack([r.ints(6, n, 2), r.ints(4, n, 2)], -1)
    yield case("GatherRanges", r.floats(9), ranges, outputs=2)
    for keys in ([], [r.permutation(9).astype("i8")]):
        yield case("GatherRangesToDense", r.floats(9), ranges, *keys, outputs=2, lengths=[2, 3])
    yield case("DenseVectorToIdList", np.round(x), outputs=2)
    yield case("MergeIdLists", lengths, ids, lengths[::-1].copy(), r.ints(5, total), outputs=2)
    yield case("LengthsSplit", 3 * lengths + 1, n_split=d)
    yield case("LengthsSplit", lengths, np.int32([d]), n_split=7)
    yield case("Find", ids, r.ints(6, n, d), missing_value=-7)
    yield case("IndexHash", r.ints(2**31, n, start=-(2**31)), modulo=10**9, seed=d)
    yield case("IndexHash", r.longs(2**63, n, d, start=-(2**63)), modulo=10**15, seed=-n)
    for pack in (0, 1):
        yield case("Partition", ids - 2, rows, outputs=6, pack_first_input=pack)
        yield case("LengthsPartition", lengths, ids - 2, rows, outputs=6, pack_first_input=pack)
    yield case("GatherByKey", ids, rows[ids % 2 == 0], rows[ids % 2 == 1], grad=True)
    yield case("KeySplit", ids.astype("i8"), outputs=5, categorical_limit=5)
    yield case("LengthsTopK", np.round(values), lengths, outputs=2, k=2, grad=True)
    yield case("FlexibleTopK", np.round(x), r.longs(6, n, start=1), outputs=2, grad=True)
    segments = np.repeat(np.arange(n), lengths + 1).astype("i4")
    for order in ("Sorted", "Unsorted"):
        yield case(f"Sparse{order}SegmentSumGradient", x, segments)
        yield case(f"Sparse{order}SegmentMeanGradient", x, segments)
        yield case(f"Sparse{order}SegmentWeightedSumGradient", r.floats(len(segments)), x, segments)


def rows(r):
    n, d = r.sizes(2)
    x, w, some = r.floats(n, d), r.floats(n), r.longs(n, 2)
    yield case("CopyRowsToTensor", x, some, r.floats(d), outputs=[0])
    yield case("RemoveDataBlocks", x, some)
    yield case("Scatter", x, r.longs(d, n, 2), r.floats(n, 2), outputs=[0])
    yield case("Scatter", x, r.ints(n, 1, d - 1), r.floats(2, d), outputs=[0], axis=0)
    yield case("RowMul", r.floats(n, d, 2), w, grad=True)
    yield case("ReduceTailSum", r.floats(n, d, 2))
    yield case("SquareRootDivide", x, r.ints(3, n), grad=True)
    yield case("ReduceFrontWeightedSum", x, w, grad=True)
    yield case("ReduceFrontWeightedSum", r.floats(n, d, 2), x, num_reduce_dim=2, grad=True)
    yield case("DotProductWithPadding", x, r.floats(n, 3), pad_value=0.5, grad=True)
    yield case("DotProductWithPadding", x, r.floats(n, 2 * d), replicate=True, grad=True)
    yield case("DotProductWithPadding", r.floats(n, 3 * d), x, replicate=True, grad=True)
    yield case("ScaleBlobs", x, w, outputs=2, scale=0.5)
    yield case("SumInt", r.ints(9, n), r.ints(9, n))
    yield case("HasElements", x[:0], w[: n - 2])
    yield case("Histogram", np.round(x), w, bin_edges=[-1.0, 0.0, 0.5, 1.0])
    for given in ({"quantile": 0.3}, {"quantile": 0.8, "abs": False, "tol": 0.1}, {"quantile": 1.0}):
        yield case("Quantile", x, w, **given)


def strings(r):
    words = np.array([bytes(r.ints(99, k, start=97).tolist()) for k in r.ints(5, 6)], object).reshape(2, 3)
    yield case("StringPrefix", words)
    yield case("StringSuffix", words, length=2)
    yield case("StringStartsWith", words, prefix="a")
    yield case("StringEndsWith", words, suffix="ab")
    yield case("StringEquals", words, text="b")
    for x in (words, r.floats(2, 3) ** 9, r.longs(2**40, 3), r.floats(3) > 0):
        yield case("StringJoin", x)
    yield case("StringJoin", words, axis=1, delimiter=" - ")


def vision(r):
    x = r.floats(2, 2, 2, 4)
    for order in ("NCHW", "NHWC"):
        yield case("BatchMoments", x, outputs=2, order=order)
        yield case("BatchMomentsGradient", *r.floats(2, 2 if order == "NCHW" else 4), x, order=order)
    yield case("SpaceToBatch", x[:, :1], pad=1, pad_t=3, grad=True)
    yield case("BatchToSpace", r.floats(9, 1, 1, 2), block_size=3, pad=1, grad=True)
    yield case("IntegralImage", x[:1])
    yield case("IntegralImageGradient", x[:1], r.floats(1, 2, 3, 5))
    scales = {"temporal_scale": 2.0, "height_scale": 2.0, "width_scale": 2.0}
    yield case("ResizeNearest3D", r.floats(1, 2, 2, 1, 2), grad=True, **scales)
    yield case("RMACRegions", np.zeros([2, 1, *r.sizes(2, 40)], "f4"), scales=2)
    yield case("RMACRegions", np.zeros([1, 1, *r.sizes(2, 9)], "f4"), overlap=0.6)
    yield case("ConvRelu", x, r.floats(2, 1, 2, 2), r.floats(2), kernel=2, group=2)
    yield case("SumRelu", *r.floats(3, 4))
    yield case("LC", x, r.floats(1, 2, 2, 2, 2, 2), r.floats(1, 2, 2), kernel=2, stride=2, grad=True)
    yield case(
        "LC2D", x[..., :2], r.floats(2, 2, 1, 2, 2, 2), kernel=2, stride=2, pad=1, order="NHWC", grad=True
    )
    yield case("LC1D", x[0], r.floats(2, 3, 2, 3), r.floats(2, 3), kernels=[3], grad=True)
    yield case("LC3D", x[None], r.floats(1, 1, 3, 1, 2, 2, 2, 2), kernels=[2, 2, 2], grad=True)


def losses(r):
    lengths = r.ints(6, 3, start=1)
    n = lengths.sum()
    x, grades = r.floats(n), r.ints(3, n).astype("f4")
    yield case("BernoulliJSD", r.positives(n), r.positives(n), grad=True)
    yield case("CosineEmbeddingCriterion", x, r.ints(2, n) * 2 - 1, margin=0.2, grad=True)
    yield case("PairWiseLoss", x[:, None], grades[:, None], grad=True)
    yield case("PairWiseLoss", x[:, None], grades[:, None], lengths, grad=True)
    for given in (
        {},
        {"use_ndcg_as_loss": True, "use_exp_gain": False},
        {"use_idcg_normalization": False, "use_exp_gain": False},
    ):
        yield case("LambdaRankNdcg", x, grades, lengths, outputs=2, grad=True, **given)
    yield case("MultiClassAccuracy", r.floats(9, 4), r.ints(3, 9), outputs=2)
    yield case("Perplexity", r.positives(n))


def fused_rows(r, rows, size, scale_type):
    return np.hstack(
        [r.ints(256, rows, size).astype("u1"), (r.floats(rows, 2) / 9).astype(scale_type).view("u1")]
    )


def quantized(r):
    x = r.floats(3, 4 * r.randint(1, 4)) * np.float32([[1], [0], [30]]) + r.floats(3, 1)
    for name in ("4Bit", "2Bit", "4BitFake", "2BitFake"):
        yield case(f"FloatToFused{name}RowwiseQuantized", x)
        yield case(f"HalfToFused{name}RowwiseQuantized", x.astype("f2"))
        yield case(f"FloatToFused{name}RowwiseQuantized", r.floats(2, 16), engine="GREEDY")
    yield case("FloatToFused8BitRowwiseQuantizedHalfScaleBias", x)
    yield case("HalfFloatToFused8BitRowwiseQuantizedHalfScaleBias", x.astype("f2"))
    yield case("HalfFloatToFused8BitRowwiseQuantized", x.astype("f2"))
    yield case("FloatToRowwiseQuantized8Bits", x, outputs=2)
    small, large, scales = fused_rows(r, 3, 2, "f2"), fused_rows(r, 3, 2, "f4"), r.floats(3, 2)
    yield case("Rowwise8BitQuantizedToFloat", small, scales)
    yield case("Fused8BitRowwiseQuantizedToHalfFloat", large)
    for result in ("Float", "HalfFloat"):
        yield case(f"Fused8BitRowwiseQuantizedHalfScaleBiasTo{result}", small)
    lengths = r.ints(4, 3)
    indices, weights = r.longs(3, lengths.sum()), r.floats(lengths.sum())
    for kind in ("Sum", "Mean", "WeightedSum", "WeightedMean"):
        lookups = *[weights] * ("Weighted" in kind), indices, lengths
        yield case(f"SparseLengths{kind}8BitsRowwise", small, *lookups, scales)
        for bits in (4, 2) * (kind != "WeightedMean"):
            yield case(f"SparseLengths{kind}Fused{bits}BitRowwise", small, *lookups)
    for bits in (4, 2):
        yield case(f"Fused{bits}BitRowwiseQuantizedToFloat", small)
        yield case(f"Fused{bits}BitRowwiseQuantizedToHalf", small)


FAMILIES = [optimizers, features, ragged, rows, strings, vision, losses, quantized]


def cases(seed=0):
    """By a name that stays the same when another operator's are added."""
    found = {}
    for family in FAMILIES:
        for each in family(Draw(seed)):
            found[f"{each[0]}-{sum(other[0] == each[0] for other in found.values())}"] = each
    return found


def results(kind, inputs, outputs, grad, arguments):
    """The outputs, and with `grad` the gradients that come from the first."""
    workspace.ResetWorkspace()
    net, names = core.Net("net"), [f"x{k}" for k in range(len(inputs))]
    wanted = [f"y{k}" if over is None else names[over] for k, over in enumerate(outputs)]
    for name, x in zip(names, inputs):
        workspace.FeedBlob(name, x)
    getattr(net, kind)(names, wanted, **arguments)
    workspace.RunNetOnce(net)
    found = [workspace.FetchBlob(name) for name in wanted]
    if grad:
        workspace.FeedBlob(net.AddExternalInput("y_grad"), Draw(1).floats(*found[0].shape))
        grads = net.AddGradientOperators({wanted[0]: "y_grad"})
        workspace.RunNetOnce(net)
        found += [workspace.FetchBlob(grads[name]) for name in names if name in grads]
    return found


def written(x):
    """An array as its type, its shape and its values."""
    if x.dtype.kind == "f":
        return [x.dtype.str[1:], x.shape, [float(f"{value:.7g}") for value in x.ravel()]]
    return [x.dtype.str[1:], x.shape, [v.decode() if x.dtype == object else v for v in x.ravel().tolist()]]


if __name__ == "__main__":
    recorded = {name: [written(y) for y in results(*each)] for name, each in cases().items()}
    lines = (f"{json.dumps(name)}:{json.dumps(ys, separators=(',', ':'))}" for name, ys in recorded.items())
    with open(sys.argv[1], "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")

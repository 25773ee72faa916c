import numpy as np
from helpers import normal

from recaffe.operators.quantized import quantized_type
from samples import sample


def inference(kind, *inputs, **arguments):
    return sample(kind, *inputs, differentiable=False, **arguments)


def samples(n):
    x, ints = normal(n, 2, 4, 5), np.int64
    yield inference("OnnxCheckShape", x, shape=[-1, 2, -1, 5])
    yield inference("OnnxMatMul", x, normal(5, 3))
    yield inference("OnnxSqueeze", x[:, :1], ints([-3]))
    yield inference("OnnxUnsqueeze", x, ints([-1, 1]))
    yield inference("OnnxSlice", x, ints([-1, 1]), ints([-9, 3]), ints([3, 2]), ints([-2, 1]))
    yield inference("OnnxPad", x, ints([2, -1, 0, 3]), np.zeros((), "f4"), ints([2, 3]), mode="wrap")
    yield inference("OnnxPad", x, ints([2, 0, 0, 3]), np.ones((), "f4"), ints([2, 3]))
    yield inference("OnnxReduce", x, ints([1, -1]), reducer="LogSumExp", keepdims=0)
    yield inference("OnnxLogSoftmax", x, axis=1)
    yield inference("OnnxMod", x, np.float32([0.3]), fmod=1)
    yield inference("OnnxPoolIndex", np.full((n, 2, 1, 1), 7, "i4"), x, storage_order=1)
    yield inference("OnnxResize", x, np.float32([1, 1, 1.5, 0.6]), mode="cubic", antialias=1)
    yield inference("OnnxResize", x, ints([3, 9]), axes=[2, 3])
    yield from arithmetic(x)
    yield from indexing(x)
    yield from quantization(x)


def whole(low, high, *shape, dtype="i8"):
    return np.random.RandomState(shape).randint(low, high, shape).astype(dtype)


def arithmetic(x):
    for name in ("Round", "Expm1", "Asinh"):
        yield inference(f"Onnx{name}", 2 * x)
    yield inference("OnnxAcosh", 1 + x * x)
    yield inference("OnnxAtanh", x / 8)
    yield inference(
        "OnnxBitShift", whole(0, 256, len(x), 3, dtype="u1"), np.uint8([0, 3, 7]), direction="RIGHT"
    )
    yield inference("OnnxCumulative", x, np.array(-1))
    yield inference("OnnxCumulative", whole(-9, 9, *x.shape, dtype="i4"), np.array(2), exclusive=1, reverse=1)
    yield inference("OnnxReduce", x, np.int64([2]), reducer="SumSquare")
    yield inference("OnnxReduce", whole(-9, 9, *x.shape), np.int64([1, 3]), reducer="Max")
    yield inference("OnnxDFT", x[..., :2], np.array(2), np.array(8), inverse=1)
    yield inference("OnnxGridSample", x, normal(len(x), 3, 6, 2))
    yield inference("OnnxGridSample", x, normal(len(x), 3, 6, 2), padding_mode="border", align_corners=1)
    yield inference("OnnxGridSample", x, normal(len(x), 3, 6, 2), mode="cubic", padding_mode="reflection")


def indexing(x):
    n = len(x)
    yield inference("OnnxGatherElements", x, whole(-4, 4, n, 2, 7, 3, dtype="i4"), axis=2)
    yield inference("OnnxGatherND", x, whole(-2, 2, n, 6, 2), batch_dims=1)
    yield inference("OnnxScatterElements", x, np.resize([4, -5], (n, 1, 4, 2)), normal(n, 1, 4, 2), axis=-1)
    yield inference(
        "OnnxScatterElements", x, whole(0, 2, n, 3, 4, 5), normal(n, 3, 4, 5), axis=1, reduction="add"
    )
    yield inference("OnnxScatterND", x, np.stack([np.arange(n), np.arange(n) % 2 - 2], 1), normal(n, 4, 5))
    yield inference("OnnxNonZero", x > 1)
    yield inference("OnnxUnique", whole(0, 2, n, 2), outputs=4, axis=0, sorted=0)
    boxes, scores = normal(n, 9, 4), normal(n, 2, 9)
    yield inference(
        "OnnxNonMaxSuppression", boxes, scores, np.int64([4]), np.float32([0.1]), np.float32([-1])
    )


def quantization(x):
    n, scales, zero = len(x), np.float32([0.02, 0.01]), np.array(100, "u1")
    yield inference("OnnxQuantize", x, scales, np.int8([-3, 50]))
    yield inference("OnnxQuantize", x, scales[:1], zero)
    yield inference("OnnxDequantize", whole(0, 256, *x.shape, dtype="u1"), scales, np.uint8([9, 0]))
    yield inference("OnnxDynamicQuantize", x, outputs=3)
    image, filters = whole(0, 256, *x.shape, dtype="u1"), whole(-128, 128, 3, 2, 3, 3, dtype="i1")
    yield inference("OnnxMatMulInteger", image, whole(0, 256, 5, 19, dtype="u1"), zero, zero)
    yield inference("OnnxConvInteger", image, filters, zero, np.array(0, "i1"), pad=1)
    image, output = quantized(n, 4, 5, 3), dict(Y_scale=9.0, Y_zero_point=120)
    yield inference("OnnxInt8Conv", image, quantized(2, 3, 3, 3), w_scales=scales, pad=1, **output)
    yield inference(
        "OnnxInt8ConvTranspose", image, quantized(3, 2, 2, 2), w_scales=scales, stride=2, **output
    )
    yield inference("OnnxInt8FC", image, quantized(7, 60), **output)
    yield inference("OnnxInt8Add", image, image[:, ::-1], Y_scale=0.47, Y_zero_point=3)


def quantized(*shape):
    return whole(0, 256, *shape, dtype="u1").view(quantized_type("u1", 0.125, 128))

from helpers import normal

from samples import last, sample


def samples(n):
    def conv(kind, x, w, outputs=None, **arguments):
        bias = [] if outputs is None else [normal(outputs)]
        yield sample(kind, normal(n, *x), normal(*w), *bias, **arguments)
        yield sample(kind, last(normal(n, *x)), last(normal(*w)), *bias, order="NHWC", **arguments)

    yield from conv("Conv", (3, 6, 7), (19, 3, 3, 3), 19, kernel=3, pad=1, stride=2)
    yield from conv(
        "Conv", (4, 6, 7), (6, 2, 2, 3), kernel_h=2, kernel_w=3, group=2, dilation=2, pads=[1, 0, 2, 1]
    )
    yield from conv("Conv", (5, 6, 7), (5, 1, 3, 3), 5, kernel=3, group=5, legacy_pad=2)
    yield from conv("Conv", (5, 6, 7), (2, 5, 3, 3), 2, kernel=3, pad=1)
    yield from conv("Conv", (3, 9), (4, 3, 3), 4, kernels=[3], strides=[2], pads=[1, 2])
    yield from conv("Conv", (2, 4, 5, 4), (9, 2, 2, 3, 2), 9, kernels=[2, 3, 2], pads=[1, 0, 1, 0, 1, 1])
    yield from conv("ConvTranspose", (4, 3, 4), (4, 3, 3, 3), 6, kernel=3, stride=2, pad=1, adj=1, group=2)
    yield from conv("ConvTranspose", (3, 3, 4), (3, 2, 1, 2), kernels=[1, 2], strides=[2, 3])
    yield from conv("ConvTranspose", (3, 5), (3, 2, 4), 2, kernels=[4], strides=[2], dilations=[3])
    yield sample("FC", normal(n, 3, 4), normal(70, 12), normal(70))
    yield sample("FC", normal(n, 3, 4), normal(1, 5, 4), normal(5), axis=2, axis_w=2)
    yield sample("MatMul", normal(n, 3, 2), normal(6, 5))
    yield sample("MatMul", normal(4, n), normal(5, 2, 2), trans_a=1, trans_b=1)
    yield sample("MatMul", normal(n, 3), normal(n, 4), trans_a=1)
    yield sample("FCTransposed", normal(n, 3, 4), normal(4, 3, 5), normal(5), axis_w=2)
    for trans_a in (0, 1):
        for trans_b in (0, 1):
            a, b = normal(n, *(2, 3)[:: 1 - 2 * trans_a]), normal(n, *(3, 4)[:: 1 - 2 * trans_b])
            yield sample("BatchMatMul", a, b, trans_a=trans_a, trans_b=trans_b)
    yield sample("BatchMatMul", normal(n, 1, 3, 2), normal(5, 4, 3), trans_a=1, trans_b=1, broadcast=1)
    yield sample("BatchMatMul", normal(n, 2, 3), normal(3), broadcast=1)
    yield sample("BatchMatMul", normal(3), normal(n, 2, 3), trans_a=1, trans_b=1, broadcast=1)
    for order, x in (("NCHW", normal(n, 2, 5, 4)), ("NHWC", normal(n, 5, 4, 2))):
        window = {"kernel": 2, "kernel_h": 3, "stride_h": 2, "dilation_w": 2, "pad": 1, "order": order}
        yield sample("Im2Col", x, **window)
        yield sample("Col2Im", normal(n, 12, 3, 4) if order == "NCHW" else normal(n, 3, 4, 12), x, **window)

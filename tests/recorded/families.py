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


FAMILIES = [optimizers]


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
        workspace.FeedBlob("dy", Draw(1).floats(*found[0].shape))
        grads = net.AddGradientOperators({wanted[0]: "dy"})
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

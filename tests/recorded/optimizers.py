"""Ten steps of each optimizer on a tiny model. Run under Caffe2 with a file name, it records them there."""

import json
import sys
from types import SimpleNamespace

import numpy as np

from caffe2.python import model_helper, optimizer, workspace

SCHEDULE = {"policy": "step", "stepsize": 3, "gamma": 0.5}
SCALING = SimpleNamespace(stepsize=3, upper_bound_iter=7, scale=0.5, to_aux=True)
# For each run: the builder, whether it has a table with a sparse gradient, and the keywords.
RUNS = {
    "sgd": ("sgd", False, SCHEDULE),
    "momentum": ("sgd", False, {"momentum": 0.9, "nesterov": False}),
    "nesterov with decay": ("sgd", False, {"momentum": 0.9, "l2": 0.1}),
    "clipped": ("sgd", False, {"max_gradient_norm": 1.0}),
    "injected": ("sgd", False, {"allow_lr_injection": True}),
    "clipped and injected": ("adam", False, {"max_gradient_norm": 1.0, "allow_lr_injection": True}),
    "adagrad": ("adagrad", False, {"decay": 0.9, "weight_decay": 0.1}),
    "adam": ("adam", False, SCHEDULE),
    "rms_prop": ("rms_prop", False, {"momentum": 0.5}),
    "sparse sgd": ("sgd", True, {"max_gradient_norm": 1.0}),
    "sparse momentum": ("sgd", True, {"momentum": 0.9}),
    "sparse sums": ("sgd", True, {"momentum": 0.9, "sparse_dedup_aggregator": "sum"}),
    "sparse means": ("adagrad", True, {"sparse_dedup_aggregator": "mean"}),
    "sparse adagrad": ("adagrad", True, {"weight_decay": 0.1}),
    "row-wise adagrad": ("adagrad", True, {"rowWise": True}),
    "sparse adam": ("adam", True, {}),
    "row-wise adam": ("adam", True, {"rowWise": True}),
    "rectified adam": ("adam", True, {"enableRAdam": True, "beta2": 0.9}),
    "smart decay adam": ("adam", True, {"use_smart_decay": True}),
    "lars": ("sgd", False, {"momentum": 0.9, "lars": 0.5}),
    "adapted rate": ("adam", False, {"use_lr_adaption": True, "lr_alpha": 0.001}),
    "counted rows": ("adagrad", True, {"rowWise": True, "counter_halflife": 3, "weight_decay": 0.1}),
    "scaled weights": ("adagrad", False, {"weight_scale": SCALING}),
    "adadelta": ("adadelta", False, {}),
    "sparse adadelta": ("adadelta", True, {}),
    "decay adagrad": ("decay_adagrad", False, {"beta1": 0.5, "weight_decay": 0.1}),
    "wngrad": ("wngrad", False, {"moment_init": 2.0}),
    "sparse wngrad": ("wngrad", True, {"moment_init": 2.0}),
    "storm": ("storm", False, {}),
    "sparse storm": ("storm", True, {}),
    "ftrl": ("ftrl", False, {"lambda1": 0.1, "lambda2": 0.2}),
    "sparse ftrl": ("ftrl", True, {"lambda1": 0.0, "lambda2": 0.0, "sparse_dedup_aggregator": "sum"}),
    "group ftrl": ("gftrl", False, {"lambda1": 0.1, "lambda2": 0.2}),
    "yellowfin": ("yellowfin", False, {"beta": 0.9, "curv_win_width": 4}),
}


def model_with_gradients(sparse):
    model = model_helper.ModelHelper("model")

    def parameter(name, tag, *shape):
        values = np.linspace(-1, 1, np.prod(shape)).tolist()
        blob = model.param_init_net.GivenTensorFill([], name, shape=shape, values=values)
        model.AddParameter(blob, tag)
        return blob

    if sparse:
        y = model.net.Gather([parameter("table", "WEIGHT", 4, 2), "rows"], "y")
    else:
        y = model.net.FC(["x", parameter("w", "WEIGHT", 2, 3), parameter("b", "BIAS", 2)], "y")
    model.AddGradientOperators(
        [model.net.Sub([y, "target"], "error").Sqr([], "square").AveragedLoss([], "loss")]
    )
    return model


def train(builder, sparse, keywords):
    """The blobs that a checkpoint would hold after ten steps, and the names of the optimizer's own."""
    workspace.ResetWorkspace()
    optimizer.reset_optimizer_instance_count()
    model, keywords, random = model_with_gradients(sparse), dict(keywords), np.random.RandomState(0)
    if "l2" in keywords:
        optimizer.add_weight_decay(model, keywords.pop("l2"))
    rate = {"alpha": 0.1, "engine": ""} if "ftrl" in builder else {"base_learning_rate": 0.1}
    made = getattr(optimizer, f"build_{builder}")(model, **rate, **keywords)
    workspace.RunNetOnce(model.param_init_net)
    for step in range(10):
        workspace.FeedBlob("x", random.randn(5, 3).astype(np.float32))
        workspace.FeedBlob("rows", random.randint(4, size=5))  # so some row is always named twice
        workspace.FeedBlob("target", random.randn(5, 2).astype(np.float32))
        if step == 0:
            workspace.CreateNet(model.net)
        if step == 5 and "allow_lr_injection" in keywords:
            optimizer.set_lr_injection(0.25)
        workspace.RunNet(model.net)
    names = {name for op in model.param_init_net.Proto().op for name in op.output} - {"iteration_mutex"}
    names.update(filter(workspace.HasBlob, [made.get_cpu_blob_name("lr")]))
    blobs = {name: workspace.FetchBlob(name) for name in sorted(names)}
    return blobs, [sorted({str(blob) for blob in group}) for group in made.get_auxiliary_parameters()]


if __name__ == "__main__":
    np.asscalar = lambda value: value.item()  # Caffe2 still calls it
    lines = []
    for label, run in RUNS.items():
        blobs, auxiliary = train(*run)
        blobs = {name: np.round(value.astype(float), 8).tolist() for name, value in blobs.items()}
        lines.append(f"{json.dumps(label)}: {json.dumps([blobs, auxiliary])}")
    with open(sys.argv[1], "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")

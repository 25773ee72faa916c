"""A user's operators, kernels and passes."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import MODEL, X
from distributed import LocalCluster
from helpers import assert_close, net, op

from recaffe.operators import OPERATORS, Operator, operator, registry
from recaffe.operators.cpu import NUMBA
from recaffe.proto import OperatorError, load_net, save_net
from recaffe.runtime import Workspace, optimization
from recaffe.runtime.cli import main

PLUGIN = """
from recaffe.operators import Operator, operator
from recaffe.runtime.optimization import register_pass, rules

@operator("x -> y")
class Doubled(Operator):
    def infer(self, x):
        return x.like()

    def reference(self, x):
        return 2 * x

def flip(graph, node):
    fires = node.op.type_name == "Scale" and node.op.scale < 0
    node.op = node.op.replace(scale=-node.op.scale) if fires else node.op
    return fires

register_pass("flip", rules(flip))
"""
WRONG_KERNEL = """
from recaffe.operators.kernels import NUMBA
NUMBA.kernel("Doubled")(lambda op, ctx: [ctx.inputs[0]])
"""


@pytest.fixture(autouse=True)
def plugin(recaffe, monkeypatch):
    registry.load_families()
    for module, table in ((registry, "_types"), (registry, "_owners"), (NUMBA, "kernels")):
        monkeypatch.setattr(module, table, getattr(module, table).copy())
    monkeypatch.setattr("sys.path", sys.path.copy())
    Path("my ops.py").write_text(PLUGIN)
    layers = op("Scale", "data", "a", scale=-3.0), op("Doubled", "a", "b"), op("Negative", "b", "y")
    save_net(net(*layers), "predict.pbtxt")
    yield
    optimization.USER_PASSES.clear()


def test_each_command_takes_a_plugin(recaffe):
    assert "no operator 'Doubled'" in recaffe(f"run {MODEL} --input x.npy", 1)
    model = f"{MODEL} --plugin 'my ops.py'"
    recaffe(f"run {model} --input x.npy --output y.npz")
    assert_close(np.load("y.npz")["y"], 6 * X)
    assert "lacks: none" in recaffe(f"inspect {model}")
    for options, scale in (("", 3), ("--passes flip --force", 3), ("--passes remove_dead_ops --force", -3)):
        recaffe(f"optimize {model} --output out {options}")
        assert load_net("out/predict_net.pb").op[0].arg[0].f == scale


def test_a_plugin_imports_the_files_beside_it(recaffe):
    Path("more").mkdir()
    Path("more/beside_the_plugin.py").write_text(PLUGIN)
    Path("more/all.py").write_text("import beside_the_plugin")
    assert "lacks: none" in recaffe(f"inspect {MODEL} --plugin more/all.py")


def test_compare_finds_a_plugins_wrong_kernel(recaffe, capsys):
    Path("kernels.py").write_text(WRONG_KERNEL)
    line = f"compare {MODEL} --input x.npy --plugin 'my ops.py'"
    assert "3 of 3 layers agree" in recaffe(line)
    assert main(shlex.split(f"{line} --plugin kernels.py")) == 1
    assert "the reference is b (Doubled #1)" in capsys.readouterr().out


def test_a_cluster_gets_the_plugin_and_a_job_knows_its_version(recaffe):
    line = f"run {MODEL} x.npy --plugin 'my ops.py' --output out.jsonl"
    with LocalCluster(
        n_workers=1, threads_per_worker=1, dashboard_address="127.0.0.1:0", host="127.0.0.1"
    ) as cluster:
        recaffe(f"{line} --scheduler {cluster.scheduler_address}")
    assert_close(np.float32(json.loads(Path("out.jsonl").read_text())["outputs"]["y"]), 6 * X)
    Path("my ops.py").write_text(PLUGIN.replace("2 * x", "3 * x"))
    assert "other settings" in recaffe(line, 1)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import os\n1 / 0", "bad.py, line 2: ZeroDivisionError"),
        ("def f(:", "SyntaxError"),
        ("\0\1", "cannot load the plugin bad.py"),
        (PLUGIN.replace("Doubled", "Relu"), "'Relu' is already registered, as one of recaffe's own"),
        (PLUGIN.replace('"flip"', '"decompose"'), "one of recaffe's own passes"),
    ],
    ids=["raises", "syntax", "binary", "operator", "pass"],
)
def test_a_faulty_plugin_gets_one_line(recaffe, source, cause):
    Path("bad.py").write_text(source)
    (message,) = recaffe(f"inspect {MODEL} --plugin bad.py", 1).splitlines()
    assert cause in message


def test_defining_an_operator_again_replaces_it_with_all_that_came_with_it():
    def define(factor, **options):
        members = {"infer": lambda self, x: x.like(), "reference": lambda self, x: factor * x}
        operator("x -> y", **options)(type("Times", (Operator,), members | {"__module__": "notebook"}))

    workspace = Workspace()
    workspace.feed_blob("x", X)
    for factor, options in ((2, {"gradient": "dy -> dx", "aliases": ["By"]}), (5, {})):
        define(factor, **options)
        workspace.run_operator_once(op("Times", "x", "y"))
        assert_close(workspace.fetch_blob("y"), factor * X)
    assert not {"TimesGradient", "By", "ByGradient"} & OPERATORS.keys()
    with pytest.raises(OperatorError, match="'Relu' is already"):
        define(7, aliases=["Relu"])
    assert_close(OPERATORS["Times"]()(X)[0], 5 * X)

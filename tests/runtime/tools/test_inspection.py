"""inspect, draw and the forms of a benchmark report."""

import csv
import itertools
import json
import os
import re
import shutil
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
import pytest
from commands import MODEL
from helpers import net, op
from recorded import caffe1

from caffe2.python import core, net_drawer
from recaffe.proto import FormatError, save_net
from recaffe.runtime import BenchmarkReport, Layer, Timing, reports
from recaffe.runtime.cli import main
from recaffe.runtime.graph.writing import exact_fills
from recaffe.runtime.version import VERSION

HOSTILE = ['<img src=x onerror="document.title=`run`">', "</script><b>&amp;", '=1+1", \\N\x1b[2J\n$net']
LAYERS = [
    Layer(
        k, name, "Conv", "NUMBA direct", ms=Timing(ms, ms, 0.1), share=ms / 14, flops=10**7, bytes_read=10**5
    )
    for k, (name, ms) in enumerate(zip(HOSTILE, (2.0, 11.0, 1.0)))
]
REPORT = BenchmarkReport(HOSTILE[0], "cpu", 2, 5, True, Timing(14.0, 14.0, 0.5), LAYERS)


def test_inspect_gives_shapes_parameters_and_flops(recaffe):
    summary = json.loads(recaffe(f"inspect {MODEL} --shape 2,3,6,6 --json"))
    assert summary["inputs"] == {"data": {"shape": [2, 3, 6, 6], "dtype": "float32"}}
    assert [spec["shape"] for spec in summary["outputs"].values()] == [[2, 4, 4, 4]]
    assert (summary["parameter_count"], summary["flops"]) == (108 + 4, 128 * (54 + 2 + 1))
    shown = recaffe(f"inspect {MODEL} --shape data=2,3,6,6 --layers")
    assert "[y]\\x1b" in shown and "\x1b" not in shown and "6,912" in shown
    assert "x has 6 channels" in recaffe(f"inspect {MODEL} --shape data=2,6,6,3", 1)
    assert "did you mean 'data'" in recaffe(f"inspect {MODEL} --shape date=2,3,6,6", 1)


def test_inspect_lists_all_that_is_lacking_from_a_predict_net_alone(recaffe, capsys):
    body = net(op("Frobnicate", "a", "b"), op("Frobnicate", "b", "c"))
    model = net(op("Conv", "image w", "a"), op("If", "go", [], then_net=body), op("Cogitate", "a h", "y"))
    model.op[0].device_option.CopyFrom(core.DeviceOption(1, 3))
    save_net(model, "odd.pb")
    assert main(["inspect", "odd.pb", "--json"]) == 1
    summary = json.loads(capsys.readouterr().out)
    assert (list(summary["inputs"]), list(summary["parameters"])) == (["image", "go"], ["w", "h"])
    assert summary["missing"] == {"Frobnicate": 2, "Cogitate": 1}
    assert summary["devices"] == {"CUDA:3": 1, "CPU": 4}


def shown(line, capsys):
    """What `inspect` says of a model that lacks operators, and the types that `draw` shows in red."""
    assert main(f"draw {line} --output net.dot".split()) == 0
    red = re.findall(r'label="(\S+) #.*c53030', Path("net.dot").read_text())
    capsys.readouterr()
    assert main(f"inspect {line} --json".split()) == 1
    return json.loads(capsys.readouterr().out), red


def test_an_onnx_model_with_unknown_operators_is_inspected_and_drawn(recaffe, capsys):
    text = """<ir_version: 8, opset_import: ["": 17, "acme": 1]>
    g (float[n, 3, 8, 8] x, bool go) => (float[n, 3] y, seq(float) all)
    <float[2] w = {1, 2}, bool on = {1}, float rate = {0.5}> {
        pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        a, b = acme.Frob<alpha=1.5>(pooled, w)
        c = Softmax<axis=1>(a)
        d = Dropout(pooled, rate, on)
        y = If(go) <then_branch = t () => (float[n, 3] u) { u = acme.Frob(c) },
                    else_branch = e () => (float[n, 3] v) { v = Relu(d) }>
        all = acme.Relu(b)
    }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    summary, red = shown("m.onnx", capsys)
    assert summary["missing"] == Counter(red) == {"acme.Frob": 2, "onnx.Dropout": 1, "acme.Relu": 1}
    assert summary["layers"][0]["output"]["shape"] == ["n", 3, 4, 4]
    assert summary["outputs"] == {"y": {"shape": ["n", 3], "dtype": "float32"}, "all": None}
    assert summary["parameters"]["w"]["shape"] == [2]
    assert "no translation for acme.Frob, acme.Relu" in recaffe("bench m.onnx", 1)


def test_so_is_a_caffe_1_model(recaffe, capsys):
    layers = caffe1.layer("Frob", "frob_param { a: 1 }", tops="a") + caffe1.layer("ReLU", "", "a", "a", "r")
    line = " ".join(caffe1.write(".", layers + caffe1.layer("Sum", "", "a"), {"a": [np.ones(5, "f4")]}))
    summary, red = shown(line, capsys)
    assert summary["missing"] == Counter(red) == {"Frob": 1, "caffe.Sum": 1}
    assert (summary["operators"]["Relu"], summary["parameter_count"]) == (1, 5)
    assert "has the type 'Frob'" in recaffe(f"bench {line}", 1)


def test_inspect_counts_the_weights_that_are_not_finite(recaffe):
    assert "NaN or infinity: none" in recaffe(f"inspect {MODEL}")
    halves = exact_fills("v", np.float16([1, np.inf, np.nan, 2]))
    save_net(net(op("ConstantFill", [], "w", shape=[4, 3, 3, 3], value=np.nan), *halves), "init.pb")
    assert json.loads(recaffe(f"inspect {MODEL} --json"))["not_finite"] == {"w": 108, "v": 2}


TRANSFORMER = """<ir_version: 8, opset_import: ["": 17]>
g (int64[batch, length] ids, int64[batch, length] mask) => (float[a, b, c] y)
<float[512, 2] table = {ZEROS}, int64[1] zero = {0}, int64[1] two = {2}, float[2, 3] w = {1, 2, 3, 4, 5, 6}> {
    n = Shape<start=1>(mask)
    places = Slice(table, zero, n, zero)
    words = Gather(table, ids)
    x = Add(words, places)
    y = MatMul(x, w)
}""".replace("ZEROS", ",".join("0" * 1024))


def test_free_sizes_keep_their_names_until_a_shape_settles_them(recaffe, capsys):
    onnx.save(onnx.parser.parse_model(TRANSFORMER), "m.onnx")
    shown = recaffe("inspect m.onnx")
    assert "batch x length x 3" in shown and "with 1 for each free size (batch, length)" in shown
    summary = json.loads(recaffe("inspect m.onnx --shape ids=4,300 --json"))
    assert summary["inputs"]["mask"] == summary["inputs"]["ids"] == {"shape": [4, 300], "dtype": "int64"}
    assert [layer["output"]["shape"] for layer in summary["layers"][-2:]] == [[4, 300, 2], [4, 300, 3]]
    assert (summary["layers"][-1]["flops"], summary["free_sizes"]) == (2 * 1200 * 2 * 3, [])
    for options, shape in (("", [1, 1]), ("--shape 2,5", [2, 5])):
        assert main(f"bench m.onnx --runs 1 --json {options}".split()) == 0
        printed = capsys.readouterr()
        assert json.loads(printed.out)["input_shapes"] == {"ids": shape, "mask": shape}
        assert ("leaves batch and length free" in printed.err) == (not options)


def test_an_image_of_any_size_is_inspected_though_one_pixel_would_not_do(recaffe):
    text = """<ir_version: 8, opset_import: ["": 17]> g (float[1, 1, h, w] x) => (float[a, b, c, d] y)
        { y = MaxPool<kernel_shape=[3, 1], strides=[2, 1]>(x) }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    assert "1 x 1 x ? x w" in recaffe("inspect m.onnx")


def test_draw_shows_kernels_and_strides(recaffe):
    layers = [
        op("Conv", "data w", "a", dilation=2, pad=2),
        op("MaxPool", "a", "b", kernel_h=3, kernel_w=2, stride=2),
        op("AveragePool", "b", "y", global_pooling=1),
    ]
    save_net(net(*layers), "predict.pbtxt")
    for model, conv in ((MODEL, "a\\nkernel 3x3, stride 1x1, dilation 2x2"), ("predict.pbtxt", 'a"')):
        recaffe(f"draw {model} --output net.dot --force")
        assert all(part in Path("net.dot").read_text() for part in (conv, "kernel 3x2, stride 2x2", "global"))


def test_draw_labels_edges_with_shapes(recaffe):
    recaffe(f"draw {MODEL} --shape data=1,3,6,6 --output net.dot")
    text = Path("net.dot").read_text()
    assert (text.count(" -> "), text.count("1x4x4x4")) == (4, 3)


@pytest.mark.programs
def test_graphviz_shows_names_as_text(recaffe):
    save_net(net(*(op("Relu", [a], [b]) for a, b in itertools.pairwise(HOSTILE))), "hostile.pb")
    recaffe("draw hostile.pb --output hostile.svg")
    texts = re.findall(r"<text[^>]*>(.*?)</text>", Path("hostile.svg").read_text())
    assert "&lt;/script&gt;&lt;b&gt;&amp;amp;" in texts and "=1+1&quot;, \\N\\x1b[2J\\n$net" in texts


def test_draw_says_when_graphviz_is_missing(recaffe, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "install graphviz" in recaffe("draw predict.pbtxt --output net.png", 1)


def test_net_drawer(tmp_path):
    built = core.Net("drawn")
    built.Relu(built.FC(["x", "w", "b"], "y"), "y")
    assert len(net_drawer.GetPydotGraph(built).get_edges()) == 6
    producer = net_drawer.GetOpNodeProducer(True, shape="box")
    minimal = net_drawer.GetPydotGraphMinimal(built.Proto().op, "name", op_node_producer=producer)
    assert len(minimal.get_edges()) == 2 and "FC (op#0)" in minimal.to_string()
    net_drawer.GetGraphInJson(built, tmp_path / "net.json")
    assert [node["type"] for node in json.loads((tmp_path / "net.json").read_text())["nodes"]].count(
        "op"
    ) == 2
    plan = core.Plan("plan")
    plan.AddStep(core.execution_step("steps", built, num_iter=3))
    assert "x3" in net_drawer.GetPlanGraph(plan.Proto()).to_string()


def test_bench_writes_each_form_and_compares(recaffe):
    line = f"bench {MODEL} --shape data=2,3,40,40 --runs 3"
    Path("old.json").write_text(recaffe(f"{line} --json --csv t.csv --trace t.json --html t.html"), "utf-16")
    old = reports.read_report("old.json")
    assert [row["type"] for row in csv.DictReader(Path("t.csv").read_text().splitlines())] == [
        "Conv",
        "SpatialBN",
        "Relu",
    ]
    event = json.loads(Path("t.json").read_text())["traceEvents"][1]
    assert (event["name"], event["dur"]) == ("conv", 1e3 * old.layers[0].ms.median)
    page = Path("t.html").read_text()
    assert page.count("<circle") == 1
    assert (old.version, old.input_shapes) == (VERSION, {"data": (2, 3, 40, 40)})
    assert old.processor and old.ms.median <= old.p95_ms <= old.p99_ms
    assert all(part in page for part in (old.processor, VERSION, "data 2x3x40x40", f"{old.p99_ms:.3f} ms"))
    save_net(net(op("Conv", "data w", "conv")), "predict.pbtxt")
    assert re.search(r"bn +SpatialBN .*absent", recaffe(f"{line} --compare old.json"))
    assert "is not a report" in recaffe(f"{line} --compare t.json", 1)
    assert "replace the model" in recaffe(f"{line} --csv init.pb --force", 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"threads": "2"}, "its 'threads' is"),
        ({"device": None}, "is null"),
        ({"layers": [{}]}, "lacks 'index'"),
    ],
)
def test_a_damaged_report_is_refused_with_the_cause(tmp_path, change, cause):
    (tmp_path / "old.json").write_text(json.dumps(REPORT.to_json() | change))
    with pytest.raises(FormatError, match=cause):
        reports.read_report(tmp_path / "old.json")


def test_a_report_without_the_later_fields_opens(tmp_path):
    later = ("inner", "processor", "version", "input_shapes", "p95_ms", "p99_ms")
    (tmp_path / "old.json").write_text(
        json.dumps({k: v for k, v in REPORT.to_json().items() if k not in later})
    )
    assert reports.read_report(tmp_path / "old.json") == REPORT


def test_only_a_change_beyond_the_spread_stands_out():
    slower = [
        replace(layer, ms=Timing(0, layer.ms.median + gap, 0.1)) for layer, gap in zip(LAYERS, (0.1, 0, 3))
    ]
    changes = reports.compare(REPORT, replace(REPORT, layers=slower[::-1]))
    assert [(change.name, change.ms) for change in changes if change.stands_out] == [(HOSTILE[2], 3.0)]


def test_a_spreadsheet_takes_no_name_for_a_formula():
    names = [row["name"] for row in csv.DictReader(reports.as_csv(REPORT).splitlines())]
    assert names == [*HOSTILE[:2], "'=1+1\", \\N\\x1b[2J\\n$net"]


@pytest.mark.programs
def test_the_page_sorts_in_a_browser_and_shows_names_as_text(tmp_path):
    probe = """<script>
    const column = k => [...layers.tBodies[0].rows].map(row => row.cells[k].textContent);
    const seen = {names: column(1), fetched: document.querySelectorAll("[src], [href]").length};
    for (const order of ["falling", "rising"]) {
      document.querySelectorAll("#layers th button")[5].click();
      seen[order] = column(5);
    }
    document.documentElement.textContent = encodeURIComponent(JSON.stringify(seen));
    </script>"""
    (tmp_path / "page.html").write_text(reports.as_html(REPORT, reports.Ceilings(100, 20)) + probe)
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--dump-dom"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run(
        [browser, *flags, (tmp_path / "page.html").as_uri()], capture_output=True, timeout=120
    )
    assert json.loads(unquote(re.search(r"%7B.*%7D", done.stdout.decode())[0])) == {
        "names": [*HOSTILE[:2], '=1+1", \\N\\x1b[2J\\n$net'],
        "fetched": 0,
        "falling": ["11.000", "2.000", "1.000"],
        "rising": ["1.000", "2.000", "11.000"],
    }

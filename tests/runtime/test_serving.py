"""examples/serve.py."""

import http.client
import io
import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
from commands import MODEL, W, X
from helpers import ROOT, assert_close, net, op, run

from recaffe.runtime import Model
from recaffe.runtime.writing import fill_for

SCRIPT = ROOT / "examples" / "serve.py"
JSON, NPZ = "application/json", "application/x-npz"


def npz(**arrays):
    np.savez_compressed(data := io.BytesIO(), **arrays)
    return data.getvalue()


@pytest.fixture(scope="module")
def client():
    layers = op("Conv", "data w", "conv"), op("Gather", "w rows", "picked"), op("Log", "data", "log")
    model = Model(net(fill_for("w", W)), net(*layers))
    return runpy.run_path(str(SCRIPT))["create_app"](model, 10_000).test_client()


def test_it_answers_in_the_form_that_it_is_asked_in(client):
    assert client.get("/model").json["inputs"]["data"]["dtype"] == "float32"
    reply = client.post("/run", json={"data": X.tolist(), "rows": [2]})
    outputs = json.loads(reply.data, parse_constant=pytest.fail)
    assert_close(np.float32(outputs["conv"]), run("Conv", X, W))
    assert np.array_equal(np.equal(outputs["log"], None), X < 0)
    reply = client.post("/run", data=npz(data=np.float64(X), rows=[2]), content_type=NPZ)
    assert_close(np.load(io.BytesIO(reply.data))["picked"], W[2:3], 0)


@pytest.mark.parametrize(
    ("body", "kind", "status", "cause"),
    [
        ("data=1", "text/plain", 415, "Content-Type"),
        ("{", JSON, 400, "JSON object"),
        ("[1]", JSON, 400, "JSON object"),
        ("[" * 9000, JSON, 400, "JSON object"),
        ('{"data": [[1], [2, 3]], "rows": [0]}', JSON, 400, "rectangular"),
        ('{"data": [1]}', JSON, 422, "takes ['data', 'rows']"),
        ('{"data": ["a"], "rows": [0]}', JSON, 422, "should hold numbers"),
        ('{"data": [1e300], "rows": [0]}', JSON, 422, "do not fit float32"),
        ('{"data": [1], "rows": [0]}', JSON, 422, "operator #0 Conv"),
        (npz(data=X, rows=[4]), NPZ, 422, "operator #1 Gather"),
        (npz(data=X, rows=[0], w=W), NPZ, 422, "takes ['data', 'rows']"),
        (npz(data=X, rows=[{}]), NPZ, 400, ".npz of numbers"),
        (npz(data=X)[:-9], NPZ, 400, ".npz of numbers"),
        (npz(data=np.zeros(10**5)), NPZ, 413, "unpacked"),
        (" " * 10_001, JSON, 413, "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_gets_its_cause(client, body, kind, status, cause):
    reply = client.post("/run", data=body, content_type=kind)
    assert reply.status_code == status and cause in reply.json["error"]


def test_the_script_listens_on_loopback(recaffe):
    command = [sys.executable, SCRIPT, *MODEL.split(), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            host, port = server.stderr.readline().split("//")[1].split(":")
            assert host == "127.0.0.1"
            connection = http.client.HTTPConnection(host, int(port), timeout=600)
            connection.request("POST", "/run", json.dumps({"data": X.tolist()}), {"Content-Type": JSON})
            assert np.shape(*json.load(connection.getresponse()).values()) == (1, 4, 4, 4)
            connection.request(
                "POST", "/run", headers={"Content-Type": JSON, "Content-Length": str(17 << 20)}
            )
            assert connection.getresponse().status == 413
        finally:
            server.kill()

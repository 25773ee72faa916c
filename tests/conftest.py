import pytest

from caffe2.python import core, workspace


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for variable in ("RECAFFE_ENGINE", "RECAFFE_GPU"):
        monkeypatch.delenv(variable, raising=False)
    yield
    workspace.SwitchWorkspace("default")
    workspace.ResetWorkspace()
    core.SetEnginePref({}, {})


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a real GPU, not the emulator")

import pytest

from caffe2.python import core, workspace
from recaffe.operators.cpu import set_thread_count


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for variable in ("RECAFFE_ENGINE", "RECAFFE_GPU"):
        monkeypatch.delenv(variable, raising=False)
    yield
    workspace.SwitchWorkspace("default")
    workspace.ResetWorkspace()
    core.SetEnginePref({}, {})


@pytest.fixture(params=[1, 2, 3])
def threads(request):
    set_thread_count(request.param)
    yield
    set_thread_count(None)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a real GPU, not the emulator")

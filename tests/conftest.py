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

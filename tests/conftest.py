import shlex
import signal

import pytest
from commands import write_model

from caffe2.python import core, workspace
from recaffe.operators.cpu import set_thread_count
from recaffe.runtime.cli import main
from recaffe.runtime.execute import cache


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


@pytest.fixture
def compiled(monkeypatch):
    """A list that gets each partition that is compiled."""
    made, compile_partition = [], cache.compile_partition
    monkeypatch.setattr(
        cache, "compile_partition", lambda *given: made.append(compile_partition(*given)) or made[-1]
    )
    return made


@pytest.fixture
def interruptible():
    """A process that was started in the background would ignore Ctrl-C."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def recaffe(tmp_path, monkeypatch, capsys):
    """Runs a command line beside a small model. Gives what it printed: to stderr, if it is to fail."""
    monkeypatch.chdir(tmp_path)
    write_model()

    def call(line, status=0):
        assert main(shlex.split(line)) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a real GPU, not the emulator")

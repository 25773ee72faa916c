import pytest

from recaffe.runtime.graph import devices


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch, clean_slate):
    """The first GPU: a real one with --gpu, and otherwise an emulated one."""
    if not request.config.getoption("--gpu"):
        monkeypatch.setenv("RECAFFE_GPU", "emulate")
    return devices.find_gpu(devices.parse_device("cuda"))


@pytest.fixture
def emulator(monkeypatch, gpu):
    """For tests that count launches and copies, or need two devices."""
    monkeypatch.setenv("RECAFFE_GPU", "emulate")
    return devices.find_gpu(devices.parse_device("cuda"))

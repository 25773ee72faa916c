"""How the class for real GPUs reports failures, with stand-ins for the calls that need a card."""

import inspect
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from recaffe.operators.backend.device import Address, DeviceArray, Matrices
from recaffe.operators.cuda import instance_norm
from recaffe.operators.spec import FLOAT32
from recaffe.proto import DeviceError
from recaffe.runtime.graph import devices

pytestmark = pytest.mark.toolchain


@pytest.fixture
def hardware(gpu, monkeypatch):
    from recaffe.operators.cuda import cublas, hardware

    monkeypatch.delenv("RECAFFE_GPU", raising=False)
    caches = hardware.census, hardware._context, cublas.library
    for cached in caches:
        cached.cache_clear()
    yield hardware
    for cached in caches:
        cached.cache_clear()


def fail_to_start(hardware, monkeypatch, status, driver_version):
    runtime = hardware.cupy.cuda.runtime
    monkeypatch.setattr(runtime, "getDeviceCount", mock.Mock(side_effect=runtime.CUDARuntimeError(status)))
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: driver_version)


def test_an_old_driver_gives_cudas_own_message(hardware, monkeypatch):
    fail_to_start(hardware, monkeypatch, 35, 12040)
    message = r"driver version is insufficient .*driver is for CUDA 12\.4"
    with pytest.raises(DeviceError, match=message) as caught:
        devices.find_gpu(devices.parse_device("cuda"))
    assert "no GPU" not in str(caught.value)
    with pytest.warns(UserWarning, match=message):
        assert devices.gpu_count() == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("status", "version", "cause"), [(35, 0, "no NVIDIA driver"), (100, 13000, "no CUDA-capable device")]
)
def test_a_machine_with_no_gpu_says_so_only_when_asked_for_one(hardware, monkeypatch, status, version, cause):
    fail_to_start(hardware, monkeypatch, status, version)
    assert devices.gpu_count() == 0
    with pytest.raises(DeviceError, match=f"there is no GPU .*{cause}"):
        devices.find_gpu(devices.parse_device("cuda"))


@pytest.fixture
def card(hardware, monkeypatch):
    """Each call to the driver succeeds, and gives 3."""
    for name in dir(hardware.driver):
        if name.startswith("cu") and name[2].isupper() and callable(real := getattr(hardware.driver, name)):
            monkeypatch.setattr(hardware.driver, name, mock.Mock(return_value=(0, 3), real=real))
    properties = {"name": b"card", "major": 9, "minor": 0, "multiProcessorCount": 10}
    monkeypatch.setattr(hardware.cupy.cuda.runtime, "getDeviceProperties", lambda index: properties)
    monkeypatch.setattr(hardware.cupy.cuda, "MemoryPool", mock.Mock)
    monkeypatch.setattr(hardware, "cached_code", lambda path, compile_: b"")
    return hardware.Hardware(0)


def pack(card, blocks=1):
    return card.pack_launch(instance_norm._normalize, blocks, 256, (np.int32(1),))


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuModuleGetFunction", "cuLaunchCooperativeKernel"])
def test_the_driver_gets_the_pools_spare_memory_before_its_lack_is_an_error(hardware, card, call):
    full = (hardware.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
    getattr(hardware.driver, call).side_effect = [full, full, full, (0, 3)]
    with pytest.raises(DeviceError, match="cuda:0 is out of memory"):
        card.submit([pack(card)], ())
    card.submit([pack(card)], ())
    assert card._pool.free_all_blocks.call_count == 2
    assert hardware.driver.cuCtxPushCurrent.call_count == hardware.driver.cuCtxPopCurrent.call_count


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        ("cublasCreate_v2", 1, "out of memory: cuBLAS failed: the library was not initialized"),
        ("cublasSgemmStridedBatched", 3, "out of memory: cuBLAS failed: the resource allocation failed"),
        ("cublasSgemmStridedBatched", 13, "^cuBLAS failed: the function failed to launch"),
    ],
)
def test_a_failure_in_cublas_is_a_device_error(hardware, card, monkeypatch, call, status, message):
    library = hardware.cublas.library()
    check = getattr(library, call).errcheck
    monkeypatch.setattr(library, "cublasCreate_v2", lambda handle: None)
    monkeypatch.setattr(library, call, lambda *_: check(status))
    x = Matrices(Address(DeviceArray(card, SimpleNamespace(ptr=0), (1,), FLOAT32), 0, FLOAT32), False, 1, 1)
    with pytest.raises(DeviceError, match=message):
        card.submit([card.pack_product((1, 1, 1, 1), x, x, x, False)], ())


def test_cupys_failures_are_device_errors(hardware, card, monkeypatch):
    cuda = hardware.cupy.cuda
    card._pool.malloc.side_effect = cuda.memory.OutOfMemoryError(4, 0)
    with pytest.raises(DeviceError, match="cuda:0 is out of memory"):
        card.empty((1,), FLOAT32)
    monkeypatch.setattr(cuda, "alloc_pinned_memory", mock.Mock(side_effect=cuda.runtime.CUDARuntimeError(2)))
    with pytest.raises(DeviceError, match="out of memory"):
        card.new_flag()


@pytest.mark.parametrize(("wanted", "launched"), [(7, 7), (1000, 30)])
def test_a_cooperative_launch_has_no_more_blocks_than_run_at_once(hardware, card, wanted, launched):
    launch = pack(card, wanted)
    card.submit([launch], ())
    called = hardware.driver.cuLaunchCooperativeKernel
    inspect.signature(called.real).bind(*called.call_args.args)
    assert called.call_args.args[1] == launch._words[0] == launched


def test_compiling_leaves_numpy_and_numba_as_they_were():
    code = """
import numpy as np
vars(np).pop("row_stack", None)  # as in NumPy 2.5
from numba.cuda import dispatcher
before, asks = dict(vars(np)), dispatcher.get_current_device
from recaffe.operators.backend.device import Address
from recaffe.operators.cuda import compiler, indices
one, pointer = np.int32(1), Address(0, 0, np.dtype("i4"))
compiler.compile_ptx(indices._search, (one, (pointer, one, one, pointer)), (9, 0))
added = {name for name, value in vars(np).items() if before.get(name) is not value}
assert all(isinstance(getattr(np, name), type(np)) for name in added), added  # submodules that were imported
assert dispatcher.get_current_device is asks
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

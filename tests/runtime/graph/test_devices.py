"""CuPy that is installed but cannot be imported, as beside a numpy that is too old for it."""

import os
import subprocess
import sys

SCRIPT = """
from caffe2.python import workspace
from recaffe.proto import DeviceError, DeviceOption
from recaffe.runtime.graph.devices import find_gpu

print(workspace.has_gpu_support, workspace.NumCudaDevices())
try:
    find_gpu(DeviceOption(device_type=1))
except DeviceError as error:
    print(error)
"""


def test_queries_warn_and_only_use_of_the_gpu_fails(tmp_path):
    for name in ("cupy", "numba_cuda"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('built for another numpy')")
    env = {name: value for name, value in os.environ.items() if name != "RECAFFE_GPU"}
    env["PYTHONPATH"] = os.pathsep.join([str(tmp_path), *filter(None, [env.get("PYTHONPATH")])])
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("False 0\nGPU support is installed but does not load")
    assert "UserWarning: GPU support is installed but does not load" in done.stderr

"""Every kernel compiles and assembles for real GPUs. This needs recaffe[cuda], but no GPU."""

import contextlib
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, net, normal, op
from samples import samples, with_gradients

from recaffe.operators import OPERATORS, cuda
from recaffe.operators.backend.device import Address, leaves
from recaffe.operators.cuda import elementwise, emulator, reductions
from recaffe.operators.cuda.templates import Kernel
from recaffe.runtime import Workspace

pytestmark = pytest.mark.toolchain


@pytest.fixture(scope="module")
def compiler():
    from recaffe.operators.cuda import compiler

    return compiler


@pytest.fixture(scope="module")
def launches(compiler):
    """One launch of each kernel for each set of argument types that the samples give it."""
    seen, large = {}, {"x": normal(1, 1, 300, 300), "rois": np.float32([[0, 0, 9, 9]]), "one": normal(1)}
    jobs = [(with_gradients(each), each.feeds) for each in samples(3)]
    jobs.append((net(op("RoIAlign", "x rois", "a"), op("InstanceNorm", "x one one", "b")), large))
    deep = {"x": normal(1, 16, 3, 3), "rois": large["rois"], "dy": normal(1, 16, 1, 1)}
    jobs.append((net(op("RoIAlignGradient", "x rois dy", "dx")), deep))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RECAFFE_GPU", "emulate")

        def record(self, kernel, blocks, threads, given):
            seen.setdefault((kernel.name, compiler.type_of(given)), (kernel, given))
            return lambda arrays: None

        patch.setattr(emulator.Emulator, "pack_launch", record)
        for definition, feeds in jobs:
            workspace = Workspace(device="cuda")
            for name, value in feeds.items():
                workspace.feed_blob(name, value)
            on_gpu = [each for each in definition.op if cuda.CUDA.kernels.get(OPERATORS[each.type])]
            definition.external_output[:] = {name for each in on_gpu for name in each.output}
            with contextlib.suppress(
                RuntimeError
            ):  # an operator on the CPU may refuse what was never computed
                workspace.run_net_once(definition)
    return list(seen.values())


def test_the_samples_reach_every_kernel(launches):
    modules = [module for name, module in sys.modules.items() if name.startswith(cuda.__name__)]
    defined = {
        value.name for module in modules for value in vars(module).values() if isinstance(value, Kernel)
    }
    defined |= {f"elementwise_apply_{name}" for name in elementwise.FUNCTIONS}
    defined |= {f"reductions_reduce_{name}" for name in reductions._RULES}
    defined |= {f"reductions_spread_{name}" for name in reductions._SLOPES}
    assert {kernel.name for kernel, _ in launches} == defined


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (9, 0)], ids=["sm_75", "sm_80", "sm_90"])
def test_every_kernel_assembles_cleanly(compiler, launches, capability):
    for kernel, arguments in launches:
        ptx = compiler.compile_ptx(kernel, arguments, capability)
        code, report = compiler.assemble(ptx, capability)
        assert code.startswith(b"\x7fELF"), kernel.name
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, f"{kernel.name} spills:\n{report}"
        assert ".f64" not in ptx, f"{kernel.name} uses float64"
        assert ".extern .func" not in ptx, f"{kernel.name} has unresolved symbols"
        # The launch passes the block count and then these, so their sizes must be what the code expects.
        sizes = [
            8 if isinstance(leaf, Address) or callable(leaf) else leaf.itemsize for leaf in leaves(arguments)
        ]
        declared = re.findall(rf"\.param \.[a-z](\d+) [^,\n]*{kernel.name}_param_\d+", ptx)
        assert [int(bits) // 8 for bits in declared] == [4, *sizes], kernel.name


def test_the_block_reduction_is_right_with_real_threads_and_barriers():
    """numba's simulator runs each thread of a block as a Python thread, which the emulator does not."""
    code = """
import numpy as np
from numba import cuda
from recaffe.operators.cuda.launch import Groups, tiling
from recaffe.operators.cuda.templates import EMIT, REDUCE, Grid, PerGroup

def finish(group, totals, x, sums):
    sums[group] = totals[0]

x = np.arange(1800, dtype="f4").reshape(3, 600)
kernel = PerGroup(
    lambda g, k, x, sums: (x[g, k],), finish=finish, emit=lambda g, k, x, s: (600 * g + k, s[g] - x[g, k])
)
tiles, y = tiling(Groups(3, 600)), np.zeros(1800, "f4")

def run(y, sums):
    grid = Grid(lambda count: [cuda.blockIdx.x], lambda count: [cuda.threadIdx.x], cuda.syncthreads)
    shared = cuda.shared.array(tiles.threads, np.float32)
    kernel.build(grid)(tiles.tiles.size, (REDUCE | EMIT, tiles, y, y, (x, sums)), shared)

cuda.jit(run)[tiles.tiles.size, tiles.threads](y, np.zeros(3, "f4"))
assert (y.reshape(3, 600) == x.sum(1, keepdims=True) - x).all(), y
"""
    env = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, cwd=ROOT / "tests"
    )
    assert done.returncode == 0, done.stderr

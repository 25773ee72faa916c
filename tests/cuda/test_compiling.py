"""Every kernel compiles and assembles for real GPUs. This needs recaffe[cuda], but no GPU."""

import contextlib
import re
import sys
from functools import partial

import numpy as np
import pytest
from gpu_models import (
    OPTIMIZERS,
    SPARSE_OPTIMIZERS,
    clicks,
    images,
    language_model,
    pixels,
    recommender,
    segmenter,
    text,
    trainers,
    vision_transformer,
)
from helpers import net, normal, op
from samples import samples, with_gradients

from caffe2.python import gru_cell, rnn_cell
from recaffe.operators import cuda
from recaffe.operators.backend.device import Address, leaves
from recaffe.operators.cuda import emulator, reductions
from recaffe.operators.cuda.templates import Kernel
from recaffe.runtime import Workspace

pytestmark = pytest.mark.toolchain

CAPABILITIES = [(7, 5), (8, 0), (9, 0)]
GENERATED = {"generated_values", "generated_terms", "row_updates_update"}  # and then a digest
FOR_LARGE_ANGLES = {"cvt.rn.f64.s64", "mul.f64", "cvt.rn.f32.f64"}  # in CUDA's own sinf and cosf
PARTS = 8  # so that processes can share the generated kernels


@pytest.fixture(scope="module")
def compiler():
    from recaffe.operators.cuda import compiler

    return compiler


def run_samples():
    large = {"x": normal(1, 1, 300, 300), "rois": np.float32([[0, 0, 9, 9]]), "one": normal(1)}
    jobs = [(with_gradients(each), each.feeds) for each in samples(3)]
    jobs.append((net(op("RoIAlign", "x rois", "a"), op("InstanceNorm", "x one one", "b")), large))
    deep = {"x": normal(1, 16, 3, 3), "rois": large["rois"], "dy": normal(1, 16, 1, 1)}
    jobs.append((net(op("RoIAlignGradient", "x rois dy", "dx")), deep))
    for definition, feeds in jobs:
        workspace = Workspace(device="cuda")
        for name, value in feeds.items():
            workspace.feed_blob(name, value)
        definition.external_output[:] = {name for each in definition.op for name in each.output}
        with contextlib.suppress(RuntimeError):  # an operator on the CPU may refuse what was never computed
            workspace.run_net_once(definition)


def run_training_steps():
    """Their kernels are generated from fused chains, which no one operator's sample has."""
    models = [(vision_transformer, method, images(6)) for method in OPTIMIZERS]
    models += [(recommender, method, clicks(9, 0)) for method in SPARSE_OPTIMIZERS]
    models += [(partial(language_model, cell), "sgd", text(5, 3)) for cell in (rnn_cell.LSTM, gru_cell.GRU)]
    models.append((partial(segmenter, "NHWC"), "sgd", pixels(2)))
    for build, method, batch in models:
        both = trainers(build, method)
        both.feed(batch)
        both.gpu.run_net(both.name)


def run_long_chains():
    """These need the most registers: as many broadcast tensors as are fused, alone and under a sum."""
    workspace, chain = Workspace(device="cuda"), []
    for k in range(13):
        workspace.feed_blob(f"v{k}", normal(*[(4, 5, 6), (4, 1, 6), (5, 1)][k % 3]))
        chain += [op("Mul", f"x v{k}", "x"), op("Tanh", "x", "x")]
    chain[0].input[0] = "v0"
    for last in (op("Relu", "x", "y"), op("AveragedLoss", "x", "y"), op("Sum", ["v0", "v3"] * 30, "y")):
        workspace.run_net_once(net(*chain[:-2], last))


@pytest.fixture(scope="module")
def launches(compiler):
    """One launch of each kernel, for each set of argument types that it is given."""
    seen = {}

    def record(self, kernel, blocks, threads, given):
        seen.setdefault((kernel.name, compiler.type_of(given)), (kernel, given))
        return lambda arrays: None

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RECAFFE_GPU", "emulate")
        patch.setattr(emulator.Emulator, "pack_launch", record)
        run_samples()
        run_training_steps()
        run_long_chains()
    return [seen[key] for key in sorted(seen, key=str)]


def is_generated(kernel):
    return kernel.name.rpartition("_")[0] in GENERATED


def test_the_samples_reach_every_kernel(launches):
    modules = [module for name, module in sys.modules.items() if name.startswith(cuda.__name__)]
    defined = {
        value.name for module in modules for value in vars(module).values() if isinstance(value, Kernel)
    }
    defined |= {f"reductions_reduce_{name}" for name in reductions._RULES}
    defined |= {f"reductions_spread_{name}" for name in reductions._SLOPES}
    assert {kernel.name for kernel, _ in launches if not is_generated(kernel)} == defined
    assert {kernel.name.rpartition("_")[0] for kernel, _ in launches if is_generated(kernel)} == GENERATED


def assembles_cleanly(compiler, kernel, arguments, ptx, capability):
    code, report = compiler.assemble(ptx, capability)
    assert code.startswith(b"\x7fELF"), kernel.name
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, f"{kernel.name} spills:\n{report}"
    allowed = FOR_LARGE_ANGLES if re.search(r"\b(sin|cos)\(", getattr(kernel, "text", "")) else set()
    assert set(re.findall(r"\w[\w.]*\.f64[\w.]*", ptx)) <= allowed, f"{kernel.name} uses float64"
    assert ".extern .func" not in ptx, f"{kernel.name} has unresolved symbols"
    # The launch passes the block count and then these, so their sizes must be what the code expects.
    sizes = [
        8 if isinstance(leaf, Address) or callable(leaf) else leaf.itemsize for leaf in leaves(arguments)
    ]
    declared = re.findall(rf"\.param \.[a-z](\d+) [^,\n]*{kernel.name}_param_\d+", ptx)
    assert [int(bits) // 8 for bits in declared] == [4, *sizes], kernel.name
    assert 4 + 8 * len(sizes) <= 4096, f"{kernel.name} may have more parameters than a launch can pass"


@pytest.mark.parametrize("capability", CAPABILITIES, ids="sm_{0[0]}{0[1]}".format)
def test_every_written_kernel_assembles_cleanly(compiler, launches, capability):
    for kernel, arguments in (launch for launch in launches if not is_generated(launch[0])):
        ptx = compiler.compile_ptx(kernel, arguments, capability)
        assembles_cleanly(compiler, kernel, arguments, ptx, capability)


@pytest.mark.parametrize("part", range(PARTS))
def test_every_generated_kernel_assembles_cleanly(compiler, launches, part):
    """There are hundreds, so the PTX for the oldest GPU is assembled for all."""
    for kernel, arguments in [launch for launch in launches if is_generated(launch[0])][part::PARTS]:
        ptx = compiler.compile_ptx(kernel, arguments, CAPABILITIES[0])
        for capability in CAPABILITIES:
            assembles_cleanly(compiler, kernel, arguments, ptx, capability)

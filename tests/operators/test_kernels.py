"""The tuned kernels at sizes that reach their blocking, their threads and their edges."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import ENGINES, ROOT, assert_close, kernels, net, normal, op, run, workspace_on
from samples import samples, with_gradients

from recaffe.operators.buffer import Buffer
from recaffe.operators.cpu.catalogue import all_microkernels
from recaffe.operators.cpu.conv import winograd
from recaffe.operators.cpu.jit.compiler import Microkernel


def agree(kind, *inputs, tolerance=2e-5, **arguments):
    assert_close(*(run(kind, *inputs, engine=engine, **arguments) for engine in ENGINES[::-1]), tolerance)


def convolved(x, w, **arguments):
    """The tuned output and the method that gave it."""
    workspace = workspace_on("NUMBA", x=x, w=w, b=normal(len(w)))
    workspace.create_net(net(op("Conv", "x w b", "y", **arguments))).run()
    return workspace.fetch_blob("y"), kernels(workspace)[0]


@pytest.mark.parametrize(
    ("x", "w", "arguments", "method"),
    [
        ((2, 3, 61, 50), (70, 3, 7, 7), {"stride": 2, "pad": 3}, "direct"),
        ((1, 700, 7, 7), (300, 700, 1, 1), {}, "direct"),
        ((1, 300, 9, 9), (130, 300, 3, 3), {"stride": 2, "pad": 1}, "direct"),
        ((2, 48, 15, 15), (72, 16, 3, 3), {"group": 3, "pad": 1}, "direct"),
        ((2, 37, 30, 27), (37, 1, 5, 5), {"group": 37, "pad": 2, "stride": 2}, "depthwise"),
        ((2, 20, 40, 33), (2, 20, 9, 9), {"pad": 4}, "few outputs"),
        ((2, 70, 29, 31), (90, 70, 3, 3), {"pad": 1}, "winograd"),
        ((1, 130, 14, 14), (256, 130, 3, 3), {"pad": 1}, "winograd"),
    ],
)
def test_each_method_of_convolution(threads, x, w, arguments, method):
    y, kernel = convolved(normal(*x), normal(*w), **arguments)
    assert method in kernel
    assert_close(y, run("Conv", normal(*x), normal(*w), normal(w[0]), **arguments), 2e-5)


@pytest.mark.parametrize(
    ("kernel", "tile"), [(k, tile) for k, tiles in winograd.TILES.items() for tile in tiles]
)
def test_each_winograd_tile(monkeypatch, kernel, tile):
    monkeypatch.setattr(winograd, "best_tile", lambda *_: tile)
    x, w = normal(2, 21, 13, 18), normal(35, 21, kernel, kernel)
    assert_close(
        convolved(x, w, pads=[0, 1, 2, 3])[0], run("Conv", x, w, normal(35), pads=[0, 1, 2, 3]), 2e-5
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (op("Conv", "x w", "a", stride=2, pad=1), op("MaxPool", "a", "y", kernel=3, stride=2, legacy_pad=3)),
        (op("Conv", "x w", "a", pad=1), op("AveragePool", "a", "y", kernel=3, pad=1)),
        (op("Conv", "x p", "a"), op("Conv", "a d", "y", group=70, pad=1)),
        (op("Conv", "x p", "a"), op("Conv", "a d", "y", group=70, stride=2, dilation=2, pad=9)),
    ],
)
def test_a_large_image_between_two_layers_is_never_stored(threads, first, second):
    feeds = {
        "x": normal(3, 3, 130, 101),
        "w": normal(70, 3, 3, 3),
        "p": normal(70, 3, 1, 1),
        "d": normal(70, 1, 3, 3),
    }
    plain, tuned = both = [workspace_on(engine, **feeds) for engine in ENGINES]
    for workspace in both:
        workspace.create_net(net(first, op("Relu", "a", "a"), second))
    for poisoned in (False, True):
        feeds["x"][1, 2, 60, 7] = np.nan if poisoned else 0
        for workspace in both:
            workspace.feed_blob("x", feeds["x"])
            workspace.run_net("net")
        assert_close(tuned.fetch_blob("y"), plain.fetch_blob("y"))
    assert kernels(tuned)[1:] == ["fused", "fused"]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_winograd_does_not_spread_a_nan_past_its_windows(value):
    x, w = normal(1, 32, 24, 24), normal(32, 32, 3, 3)
    x[0, 3, 9, 9] = value
    y, kernel = convolved(x, w, pad=1)
    assert "winograd" in kernel and (~np.isfinite(y)).sum() == 32 * 9
    assert_close(y, run("Conv", x, w, normal(32), pad=1))


@pytest.mark.parametrize("shape", [(3001, 12), (37, 5003), (5, 7, 1031), (4099, 1), (2, 300, 17), (70, 3, 3)])
@pytest.mark.parametrize("kind", ["Sum", "Max", "L2"])
def test_reductions_over_every_axis(threads, kind, shape):
    for axes in ([0], [1], [-1], [0, -1], []):
        agree(f"Reduce{kind}", normal(*shape), axes=axes)


def test_larger_layers(threads):
    x, vector = normal(3, 37, 45, 33), normal(37)
    agree("FC", normal(50, 2100), normal(100, 2100), normal(100))
    agree("InstanceNorm", x, vector, vector)
    agree("InstanceNorm", normal(3, 45, 33, 37), vector, vector, order="NHWC")
    agree("InstanceNorm", normal(1, 37, 384, 320), vector, vector)  # too large for the cache
    agree("MaxPool", x, kernel=3, stride=2, legacy_pad=3)
    agree("Transpose", x, axes=[2, 0, 3, 1])
    agree("Mul", x, normal(45, 1))
    agree("Softmax", x, axis=3)


@pytest.mark.parametrize(
    ("kind", "inputs", "arguments"),
    [
        ("ReduceFrontSumGradient", [normal(50, 70), normal(40, 50, 70)], {}),
        (
            "InstanceNormGradient",
            [normal(4, 9, 60, 60), normal(9), normal(9), normal(4, 9, 60, 60, seed=1)],
            {"outputs": 3},
        ),
        (
            "RoIAlignGradient",
            [normal(1, 40, 50, 50), np.tile(np.float32([3, 4, 40, 45]), (60, 1)), normal(60, 40, 7, 7)],
            {"pooled_h": 7, "pooled_w": 7},
        ),
    ],
)
def test_the_headline_gradients_give_the_same_bits_on_every_run(kind, inputs, arguments):
    def bits():
        return b"".join(y.tobytes() for y in run(kind, *inputs, engine="NUMBA", **arguments))

    assert len({bits() for _ in range(20)}) == 1


@pytest.mark.parametrize("seed", range(40))
def test_buffers_index_and_reshape_as_arrays_do(seed):
    rng = np.random.RandomState(seed)
    memory = np.arange(2 * 3 * 4 * 6, dtype=np.float32).reshape(2, 3, 4, 6)
    axes, index = (
        tuple(rng.permutation(4)),
        (slice(None), slice(rng.randint(2), None, rng.choice([1, 1, -1, 2]))),
    )
    view, buffer = memory.transpose(axes)[index], Buffer.new(memory.shape).transpose(axes)[index]
    for shape in ((-1,), (view.shape[0], -1), (-1, 1, view.shape[-1]), (*view.shape[:2], -1), (2, -1)):
        expected = view.reshape(shape)
        reshaped = buffer.reshape(expected.shape)
        assert (reshaped is not None) == np.shares_memory(expected, memory)
        assert reshaped is None or (reshaped.within(memory) == expected).all()


def python(code, **environment):
    env = {**os.environ, **environment}
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, cwd=ROOT / "tests"
    )
    assert done.returncode == 0, done.stderr
    return done


def test_the_cache_is_announced_used_and_mended(tmp_path):
    code = "from helpers import *; assert run('Relu', np.float32([-1, 2]), engine='NUMBA').tolist() == [0, 2]"
    assert "compiling" in python(code, RECAFFE_CACHE_DIR=str(tmp_path)).stderr
    assert python(code, RECAFFE_CACHE_DIR=str(tmp_path)).stderr == ""
    for path in tmp_path.rglob("*.o"):
        path.write_bytes(path.read_bytes()[:200])
    assert "compiling" in python(code, RECAFFE_CACHE_DIR=str(tmp_path)).stderr


def test_a_processor_without_wide_vectors_gives_the_same_answers():
    code = """
from helpers import *
from recaffe.operators.cpu.jit.target import LANES
x, w, v = normal(2, 19, 14, 15), normal(21, 19, 3, 3), normal(19)
assert LANES == 4
for kind, inputs, arguments in [
    ("Conv", [x, w], {"pad": 1}), ("Conv", [x, w], {"stride": 2}), ("MaxPool", [x], {"kernel": 3}),
    ("InstanceNorm", [x, v, v], {}), ("ReduceFrontSum", [x], {}), ("Tanh", [x], {}),
    ("RoIAlign", [x, np.float32([[1, 2, 3, 9, 12]] * 9)], {"pooled_h": 5, "pooled_w": 5}),
]:
    assert_close(*(run(kind, *inputs, engine=engine, **arguments) for engine in ENGINES), 2e-5, kind)
"""
    python(code, NUMBA_CPU_NAME="generic")


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma", "vfmadd231ps.*ymm"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f", "vfmadd231ps.*zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", r"fmla\s+v\d+\.4s"),
    ],
    ids=["AVX2", "AVX-512", "NEON"],
)
def test_the_kernels_compile_for_other_processors(triple, cpu, features, instruction):
    """numba makes portable LLVM code for that processor's vectors, which LLVM then compiles for it."""
    code = f"""
import re
from unittest import mock
from llvmlite import binding as llvm
from numba import config, njit

njit(lambda: None)  # numba sets itself up for the real processor first.
triple = mock.patch.object(llvm, "get_process_triple", lambda: {triple!r})
with triple, mock.patch.object(config, "CPU_FEATURES", {features!r}):
    from recaffe.operators.cpu import gemm
    from recaffe.operators.cpu.jit import target
    from recaffe.operators.cpu.conv import depthwise
    from recaffe.operators.cpu.conv import winograd
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple({triple!r}).create_target_machine({cpu!r}, {features!r})
window = depthwise.window_microkernel("depthwise", 3, 1, 1)
for microkernel in (gemm.gemm_microkernel(False), winograd.transform_input(6), window):
    module = microkernel.module()
    module.triple, module.data_layout = {triple!r}, str(machine.target_data)
    assert re.search({instruction!r}, machine.emit_assembly(module)), microkernel.name
"""
    python(code)


def test_warmup_knows_every_microkernel_that_a_typical_net_needs(monkeypatch):
    used = set()
    call = Microkernel.__call__
    monkeypatch.setattr(Microkernel, "__call__", lambda self, *a, **k: used.add(self) or call(self, *a, **k))
    for each in samples(3):
        workspace_on("NUMBA", **each.feeds).run_net_once(with_gradients(each))
    convolved(normal(1, 32, 24, 24), normal(32, 32, 3, 3))
    assert len(used) > 40 and used <= set(all_microkernels())


@pytest.mark.parametrize("clip", [op("ReluN", "s", "y", n=2.0), op("Clip", "s", "y", min=-1.0, max=3.0)])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(
    ("w", "group"), [((70, 600, 1, 1), 1), ((40, 1, 3, 3), 40), ((40, 40, 3, 3), 1), ((2, 9, 3, 3), 1)]
)
def test_every_method_of_convolution_takes_in_a_clip(w, group, adds, clip):
    feeds = {"x": normal(1, w[1] * group, 20, 20), "w": normal(*w), "r": normal(1, w[0], 20, 20)}
    feeds["x"][0, 0, 0, 0] = np.nan if w[2] == 1 else 0
    layer = op("Conv", "x w", "s", group=group, pad=w[2] // 2)
    plain, tuned = both = [workspace_on(engine, **feeds) for engine in ENGINES]
    for workspace in both:
        workspace.create_net(net(layer, *[op("Sum", "s r", "s")] * adds, clip)).run()
    assert_close(tuned.fetch_blob("y"), plain.fetch_blob("y"), 1e-4)
    assert kernels(tuned)[-1] == "fused"

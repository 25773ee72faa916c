"""Processors other than this one. `make test-narrow` runs the kernels for those that it can stand in for."""

import pytest
from commands import python
from narrow import PROCESSORS, narrower

from recaffe.operators.cpu.jit import target


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma", "vfmadd...ps.*ymm"),
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f", "vfmadd...ps.*zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", r"fmla\s+v\d+\.4s"),
    ],
    ids=["AVX2", "AVX-512", "NEON"],
)
def test_the_kernels_compile_for_other_processors(triple, cpu, features, instruction):
    """numba makes portable LLVM code for that processor's vectors, which LLVM then compiles for it."""
    code = f"""
import os, re
from unittest import mock
from llvmlite import binding as llvm
from numba import njit

njit(lambda: None)  # numba sets itself up for the real processor first.
triple = mock.patch.object(llvm, "get_process_triple", lambda: {triple!r})
with triple, mock.patch.dict(os.environ, NUMBA_CPU_FEATURES={features!r}):
    from recaffe.operators.cpu import gemm
    from recaffe.operators.cpu.jit import target
    from recaffe.operators.cpu.conv import depthwise
    from recaffe.operators.cpu.conv import toom_cook, transforms
    from recaffe.operators.cpu.jit.generated import Access, Formula, GeneratedLoop, Instruction
    from recaffe.operators.spec import FLOAT32
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple({triple!r}).create_target_machine({cpu!r}, {features!r})
window = depthwise.window_microkernel("depthwise", 3, 1, 1)
tile, steps = toom_cook.Method(4, 3), (Instruction("tensor", FLOAT32), Instruction("erfc", FLOAT32, (0,)))
loop = GeneratedLoop(Formula(steps, (1,)), (Access.CONTIGUOUS,), False)
for microkernel in (gemm.gemm_microkernel(False), transforms.transform_input(tile, tile), window, loop):
    module = microkernel.module()
    module.triple, module.data_layout = {triple!r}, str(machine.target_data)
    assert re.search({instruction!r}, machine.emit_assembly(module)), microkernel.name
"""
    python(code)


def test_only_narrower_processors_that_the_host_can_run_are_tried():
    haswell = set(PROCESSORS["haswell"][1])
    assert list(narrower(16, haswell | {"+avx512f"})) == ["haswell", "generic"]
    assert list(narrower(8, haswell)) == list(narrower(16, haswell - {"+fma"})) == ["generic"]
    assert not narrower(4, {"+neon"})


@pytest.mark.parametrize("name", PROCESSORS if target.IS_X86 else ["generic"])
def test_each_of_them_has_the_width_that_it_is_there_for(name):
    lanes, features = PROCESSORS[name]
    code = f"from recaffe.operators.cpu.jit.target import LANES; assert LANES == {lanes}"
    python(code, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=",".join(features))

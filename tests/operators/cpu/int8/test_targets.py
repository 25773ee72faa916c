"""The int8 products use each processor's own instruction."""

import pytest
from commands import python

X86, ARM, AVX2 = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "+avx,+avx2,+fma"
TARGETS = [
    (X86, "haswell", AVX2, "vpmaddubsw.*ymm"),
    (X86, "alderlake", f"{AVX2},+avxvnni", "vpdpbusd.*ymm"),
    (X86, "skylake-avx512", f"{AVX2},+avx512f,+avx512bw", "vpmaddubsw.*zmm"),
    (X86, "cascadelake", f"{AVX2},+avx512f,+avx512bw,+avx512vnni", "vpdpbusd.*zmm"),
    (ARM, "neoverse-n1", "+neon", r"udot\s+v\d+\.4s"),
    (ARM, "apple-m1", "", r"udot\s+v\d+\.4s"),
    (ARM, "cortex-a72", "+neon", r"sm(ul|la)l\s+v\d+\.4s"),
]


@pytest.mark.parametrize(("triple", "cpu", "features", "instruction"), TARGETS, ids=[t[1] for t in TARGETS])
def test_a_tile_compiles_for_other_processors(triple, cpu, features, instruction):
    """Without numba, which would also compile these instructions for the real processor."""
    code = f"""
import re
from unittest import mock
from llvmlite import binding as llvm, ir

with mock.patch.object(llvm, "get_process_triple", lambda: {triple!r}):
    from recaffe.operators.cpu.int8 import product, weights
    from recaffe.operators.cpu.jit.vector import I32, I64, Simd
module = ir.Module()
function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I32.as_pointer(), I64.as_pointer(), I64]), "f")
(data, table, count), simd = function.args, Simd(ir.IRBuilder(function.append_basic_block()))
x, w = product.Operand(data, table, table, count, count), product.Panel(data, data, count)
product.emit_tile(simd, weights.OPERANDS[0], [[simd.splat(I32(0))] * 2] * 2, x, w, data)
simd.builder.ret_void()
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple({triple!r}).create_target_machine({cpu!r}, {features!r})
module.triple = {triple!r}
assert re.search({instruction!r}, machine.emit_assembly(llvm.parse_assembly(str(module))))
"""
    python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)

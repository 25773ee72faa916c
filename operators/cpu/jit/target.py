"""The processor that kernels are compiled for. Only this module knows about vector widths."""

import os
import re

from llvmlite import binding as llvm

TRIPLE: str = llvm.get_process_triple()
# numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another processor than the host.
CPU: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES: str = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if CPU == "generic" else llvm.get_host_cpu_features().flatten()
)

IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))
_HAS = set(FEATURES.split(","))

# Whether loading and storing part of a vector costs no more than the whole.
FREE_MASKS = "+avx512f" in _HAS
# Whether one instruction turns float16 into float32. Otherwise LLVM would call a library.
CONVERTS_HALVES = IS_ARM or "+f16c" in _HAS
# The float32 values in a vector register.
LANES = 16 if FREE_MASKS else 8 if "+avx" in _HAS else 4
_REGISTERS = 32 if FREE_MASKS or IS_ARM else 16
# Whether a multiply-add rounds only once.
HAS_FMA = IS_ARM or "+fma" in _HAS
# The instruction, if there is one, that multiplies two registers of int16 and adds neighbouring products.
# LLVM joins it with the addition that follows where the processor can.
_FEATURE, _NAME = {16: ("+avx512bw", "avx512.pmaddw.d.512"), 8: ("+avx2", "avx2.pmadd.wd")}.get(
    LANES, ("", "sse2.pmadd.wd")
)
PAIR_PRODUCTS = f"llvm.x86.{_NAME}" if IS_X86 and _FEATURE in _HAS | {""} else None
# The same for unsigned bytes by signed ones. Its sums are int16, and saturate.
SATURATING_PRODUCTS = {
    "llvm.x86.avx512.pmaddw.d.512": "llvm.x86.avx512.pmaddubs.w.512",
    "llvm.x86.avx2.pmadd.wd": "llvm.x86.avx2.pmadd.ub.sw",
}.get(PAIR_PRODUCTS or "")
# An exact one for bytes, four to a lane, that also adds to a sum. Its weights are signed only on x86.
# LLVM knows Arm's by the processor's name, and does not list it among the features.
_DOT_PRODUCT_CPUS = r"neoverse|apple-m|ampere|grace|oryon|cortex-(x|a55|a7[5-8]|a[57]\d\d)"
BYTE_PRODUCTS = None
if IS_X86 and {16: "+avx512vnni", 8: "+avxvnni"}.get(LANES) in _HAS:
    BYTE_PRODUCTS = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
elif IS_ARM and ("+dotprod" in _HAS or re.match(_DOT_PRODUCT_CPUS, CPU)):
    BYTE_PRODUCTS = "llvm.aarch64.neon.udot.v4i32.v16i8"
# The multiply-adds of whole vectors in a cycle. These two processors do one half of a vector at a time.
PRODUCTS_PER_CYCLE = 1 if (CPU, LANES) in (("znver1", 8), ("znver4", 16)) else 2

# A matrix product's register tile is 1 to TILE_VECTORS vectors wide. Each row keeps its sums in
# registers, beside one row of weights and one input value. Eight rows use up the address registers.
TILE_VECTORS = _REGISTERS // 8
TILE_ROWS = tuple(min(8, (_REGISTERS - 1 - width) // width) for width in range(1, TILE_VECTORS + 1))
# Saturating products take two more registers: one for themselves, and one of ones to add them up by.
SATURATING_ROWS = tuple(min(8, (_REGISTERS - 3 - width) // width) for width in range(1, TILE_VECTORS + 1))
PANEL = TILE_VECTORS * LANES
# The channels that a sliding window takes at once, with a sum in registers for each of several pixels.
WINDOW_LANES = LANES * _REGISTERS // 16
# The vectors that go through a long formula together, so that each covers the others' waits.
SIDE_BY_SIDE = _REGISTERS // 8

LINE = 16  # the float32 values in a cache line
# The working set that one task aims for: what a core's own cache holds, with room to spare.
CACHE_BYTES = (512 if FREE_MASKS or IS_ARM else 256) << 10
# More data than this is taken not to stay in the cache that the cores share.
SHARED_CACHE_BYTES = 16 << 20

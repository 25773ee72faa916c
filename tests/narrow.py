"""Runs the tests of the CPU kernels at each vector width below the host's. Arguments go to pytest."""

import os
import subprocess
import sys
from pathlib import Path

from recaffe.operators.cpu.jit import target

KERNEL_TESTS = Path(__file__).parent / "operators" / "cpu"
# Each x86 processor's float32 lanes and features. Elsewhere the kernels have only the narrowest width.
PROCESSORS = {
    "haswell": (8, ["+avx", "+avx2", "+fma", "+bmi", "+bmi2", "+f16c", "+lzcnt", "+movbe", "+popcnt"]),
    "generic": (4, []),
}


def narrower(lanes, features):
    """The processors with fewer lanes, whose code one with these features can run."""
    return {name: needs for name, (own, needs) in PROCESSORS.items() if own < lanes and {*needs} <= features}


def main(arguments):
    processors, failed = narrower(target.LANES, set(target.FEATURES.split(","))), False
    print(f"Narrower than {target.CPU}: {', '.join(processors) or 'none'}", flush=True)
    # The compiler and the catalogue are the same at any width.
    ignored = [f"--ignore={KERNEL_TESTS / name}" for name in ("jit", "test_catalogue.py")]
    for name, features in processors.items():
        env = {**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ",".join(features)}
        command = [sys.executable, "-m", "pytest", KERNEL_TESTS, *ignored, *arguments]
        failed |= subprocess.run(command, env=env).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

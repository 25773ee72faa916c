"""Compile the CPU kernels ahead of time, as when building a container image.

Kernels are compiled for the processor at hand. If the image will run on another, name that one in
NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, both here and there.

examples:
  recaffe warmup
  RECAFFE_CACHE_DIR=/opt/kernels recaffe warmup
"""

import argparse
import os

from recaffe.proto import RecaffeError


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def execute(options: argparse.Namespace) -> int:
    # These take a while to import, and other commands may not need them.
    from rich.progress import track

    from recaffe.operators.cpu.catalogue import all_microkernels
    from recaffe.operators.cpu.jit.compiler import kernel_folder

    microkernels = all_microkernels()
    for microkernel in track(microkernels, "Compiling", transient=True):
        microkernel.address  # noqa: B018
        if not os.access(kernel_folder() / f"{microkernel.name}.o", os.R_OK):
            raise RecaffeError(f"cannot write to {kernel_folder()}; name another folder in RECAFFE_CACHE_DIR")
    print(f"{len(microkernels)} kernels are ready in {kernel_folder()}")
    return 0

"""Compile the CPU kernels ahead of time, as when building a container image.

With a model it compiles only what that needs, for inputs of about the sizes given; otherwise all of them.
Kernels are compiled for the processor at hand. If the image will run on another, name that one in
NUMBA_CPU_NAME and NUMBA_CPU_FEATURES, both here and there.

examples:
  recaffe warmup
  recaffe warmup init_net.pb predict_net.pb --shape data=1,3,224,224
  RECAFFE_CACHE_DIR=/opt/kernels recaffe warmup
"""

import argparse
import os

from recaffe.proto import RecaffeError
from recaffe.runtime.cli import feeds, models


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser, optional=True)
    feeds.add_shapes(parser, "an input to run the model on")
    models.add_running(parser)


def execute(options: argparse.Namespace) -> int:
    # These take a while to import, and other commands may not need them.
    from rich.progress import track

    from recaffe.operators.cpu.catalogue import all_microkernels
    from recaffe.operators.cpu.jit.compiler import LOADED, kernel_folder

    if options.init:
        predictor, inputs = models.load_with_inputs(options)
        models.run_once(predictor, inputs, "--shape {}=1,3,224,224")
    microkernels = LOADED if options.init else all_microkernels()
    for microkernel in track(list(microkernels), "Compiling", transient=True):
        microkernel.address  # noqa: B018
        if not os.access(kernel_folder() / f"{microkernel.name}.o", os.R_OK):
            raise RecaffeError(f"cannot write to {kernel_folder()}; name another folder in RECAFFE_CACHE_DIR")
    print(f"{len(microkernels)} kernels are ready in {kernel_folder()}")
    return 0

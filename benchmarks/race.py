"""Time recaffe beside ONNX Runtime, OpenVINO and, if you have it, the original Caffe2.

    python benchmarks/race.py nets operators
    python benchmarks/race.py gradients --caffe2 /path/to/python-with-torch-1.10

Each runs in a process of its own, in float32, on two alternating inputs. A figure is the lowest median
of interleaved rounds, and counts only if the outputs agree with recaffe's.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import models
import numpy as np
from as_onnx import as_onnx

from recaffe.proto import NetDef, save_net

CONTESTANT = Path(__file__).with_name("contestant.py")


def race(job, pythons, options):
    """Milliseconds by runtime."""
    variables = ("RECAFFE_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    env, times = {**os.environ, **dict.fromkeys(variables, str(options.threads))}, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        inputs = np.random.RandomState(1).standard_normal((2, *job.shape)).astype("f4")
        np.savez(folder / "arrays.npz", inputs=inputs, is_net=job.is_net, **job.weights)
        save_net(NetDef(name="job", op=job.operators), folder / "net.pb")
        if "onnxruntime" in pythons:
            (folder / "net.onnx").write_bytes(as_onnx(job))
        for _ in range(options.rounds):
            for runtime, python in pythons.items():
                command = [python, CONTESTANT, runtime, folder, str(options.threads)]
                done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
                if done.returncode:
                    sys.exit(f"{runtime} failed:\n{done.stderr}")
                times.setdefault(runtime, []).append(float(np.load(folder / f"{runtime}.npz")["ms"]))
        outputs = {runtime: np.load(folder / f"{runtime}.npz")["outputs"] for runtime in pythons}
    for runtime, output in outputs.items():
        if not np.abs(output - outputs["recaffe"]).max() <= 2e-3 * np.abs(output).max():
            sys.exit(f"recaffe and {runtime} disagree")
    return {runtime: min(samples) for runtime, samples in times.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="+", choices=["nets", "operators", "gradients"])
    parser.add_argument("--caffe2", metavar="PYTHON", help="an interpreter that has the original")
    for name, default in (("threads", 2), ("batch", 1), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if "gradients" in options.groups and not options.caffe2:
        parser.error("only the original Caffe2 has these gradients, so they need --caffe2")
    for group in options.groups:
        peers = [] if group == "gradients" else ["onnxruntime", "openvino"]
        pythons = dict.fromkeys(["recaffe", *peers], sys.executable) | (
            {"caffe2": options.caffe2} if options.caffe2 else {}
        )
        nets = {name: build(options.batch) for name, build in models.NETS.items() if group == "nets"}
        print(f"\n| {group}, ms | {' | '.join(pythons)} | best peer / recaffe |")
        print("|---|" + "--:|" * (len(pythons) + 1))
        ratios = []
        for name, job in (nets or models.operators()[group == "gradients"]).items():
            ours, *others = times = race(job, pythons, options).values()
            ratios.append(min(others) / ours)
            print(f"| {name} | {' | '.join(f'{ms:.3g}' for ms in times)} | {ratios[-1]:.2f} |", flush=True)
        print(f"| geometric mean |{' |' * len(pythons)} {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()

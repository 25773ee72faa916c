"""Time recaffe beside ONNX Runtime, OpenVINO and, if you have it, Caffe2.

    python benchmarks/race.py nets operators --chart race.svg
    python benchmarks/race.py gradients embeddings --caffe2 /path/to/python-with-torch-1.10

Each runs in a process of its own, on two alternating inputs, or in `changing` on a new shape each time. All
groups but `int8` are in float32. A figure is the lowest median of interleaved rounds, and counts only if the
outputs agree with recaffe's.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path

import int8_models
import models
import numpy as np
import wide_models
from processes import run_apart

from recaffe.operators import Spec
from recaffe.proto import NetDef, save_net
from recaffe.runtime import Workspace
from recaffe.runtime.onnx import workspace_to_onnx

CONTESTANT = Path(__file__).with_name("contestant.py")
WITH_ONNX = ("nets", "wide", "small", "changing", "int8", "operators")
OTHER_JOBS = {"wide": wide_models.jobs, "int8": int8_models.jobs}
ONNX_PEERS = ("onnxruntime", "openvino")


def as_onnx(job):
    workspace = Workspace()
    for name, weight in job.weights.items():
        workspace.feed_blob(name, weight)
    net = NetDef(name="job", op=job.operators, external_output=job.operators[-1].output[:1])
    model = workspace_to_onnx(workspace, net, {"x": Spec(job.shape)})
    # The peers do better for sizes that they know.
    for axis, sizes in enumerate(zip(*job.shapes or [job.shape])):
        dim = model.graph.input[0].type.tensor_type.shape.dim[axis]
        dim.dim_value = sizes[0]
        if len(set(sizes)) > 1:
            dim.dim_param = f"size{axis}"
    del model.graph.value_info[:]
    return model.SerializeToString()


def race(job, pythons, options):
    """Milliseconds by runtime."""
    times = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        np.savez(folder / "arrays.npz", is_net=job.is_net, **job.weights)
        np.savez(folder / "inputs.npz", *job.inputs())
        save_net(NetDef(name="job", op=job.operators), folder / "net.pb")
        save_net(NetDef(op=job.fills), folder / "fills.pb")
        if pythons.keys() & ONNX_PEERS:
            (folder / "net.onnx").write_bytes(job.onnx() if job.fills else as_onnx(job))
        for _ in range(options.rounds):
            for runtime, python in pythons.items():
                run_apart(python, CONTESTANT, [runtime, folder, options.threads], options.threads)
                times.setdefault(runtime, []).append(float(np.load(folder / f"{runtime}.npz")["ms"]))
        outputs = {runtime: np.load(folder / f"{runtime}.npz")["outputs"] for runtime in pythons}
    for runtime, output in outputs.items():
        if not np.abs(output - outputs["recaffe"]).max() <= job.tolerance * np.abs(output).max():
            sys.exit(f"recaffe and {runtime} disagree")
    return {runtime: min(samples) for runtime, samples in times.items()}


def run_group(group, options):
    """Print a table, and give the milliseconds by job and runtime."""
    peers = options.peers if group in WITH_ONNX else []
    pythons = dict.fromkeys(["recaffe", *peers], sys.executable)
    pythons |= {"caffe2": options.caffe2} if options.caffe2 else {}
    print(f"\n| {group}, ms | {' | '.join(pythons)} | best peer / recaffe |")
    print("|---|" + "--:|" * (len(pythons) + 1))
    results, ratios = {}, []
    jobs = OTHER_JOBS.get(group, functools.partial(models.jobs, group))(options.batch)
    for name, job in jobs.items():
        results[name] = race(job, pythons, options)
        ours, *others = times = results[name].values()
        ratios.append(min(others) / ours)
        print(f"| {name} | {' | '.join(f'{ms:.3g}' for ms in times)} | {ratios[-1]:.2f} |", flush=True)
    print(f"| geometric mean |{' |' * len(pythons)} {statistics.geometric_mean(ratios):.2f} |")
    return results


def draw(groups, path):
    """A bar for each peer: its time over recaffe's."""
    from matplotlib import figure, rc_context

    picture = figure.Figure(figsize=(10, 3.2 * -(-len(groups) // 2)), layout="constrained")
    for place, (group, results) in enumerate(groups.items(), 1):
        axes = picture.add_subplot(-(-len(groups) // 2), min(len(groups), 2), place)
        peers = list(next(iter(results.values())))[1:]
        for k, peer in enumerate(peers):
            ratios = np.array([times[peer] / times["recaffe"] for times in results.values()])
            places = np.arange(len(results)) + 0.8 * ((k + 0.5) / len(peers) - 0.5)
            bars = axes.barh(places, ratios - 1, 0.8 / len(peers), left=1, label=peer)
            axes.bar_label(bars, [f"{ratio:.1f}" for ratio in ratios], padding=2, fontsize=7)
        axes.set(title=group, xscale="log", xlabel="times as long as recaffe takes", xmargin=0.1)
        axes.set_yticks(range(len(results)), list(results))
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
    picture.legend(*picture.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with rc_context({"svg.fonttype": "none"}):
        picture.savefig(path)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("groups", nargs="+", choices=[*WITH_ONNX, "gradients", "embeddings"])
    parser.add_argument("--caffe2", metavar="PYTHON", help="an interpreter that has Caffe2")
    parser.add_argument("--peers", nargs="+", choices=ONNX_PEERS, default=ONNX_PEERS)
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios, as .svg or .png")
    for name, default in (("threads", 2), ("batch", 1), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if not options.caffe2 and not set(options.groups) <= set(WITH_ONNX):
        parser.error("gradients and embeddings are timed beside Caffe2 only, so they need --caffe2")
    groups = {group: run_group(group, options) for group in options.groups}
    if options.chart:
        draw(groups, options.chart)


if __name__ == "__main__":
    main()

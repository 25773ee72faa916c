"""Time saved detectors beside Caffe2.

    python benchmarks/detectors.py --caffe2 /path/to/python-with-torch-1.10 FOLDER...

A folder holds init_net.pb, predict_net.pb, and a NAME.npy for each input, of which the image is data.npy.
The image moves sideways from run to run, so that the boxes change. A run is timed from feed to fetch, and a
figure is the lowest median of interleaved rounds. The best score shows that both found the same thing.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
from processes import run_apart

SECONDS = 3


def contestant(folder):
    from caffe2.proto import caffe2_pb2
    from caffe2.python import workspace

    init, net = (
        caffe2_pb2.NetDef.FromString((folder / f"{n}_net.pb").read_bytes()) for n in ("init", "predict")
    )
    workspace.RunNetOnce(init)
    for path in folder.glob("*.npy"):
        workspace.FeedBlob(path.stem, np.load(path))
    workspace.CreateNet(net)
    image, best, times, counts = workspace.FetchBlob("data"), None, [], set()
    while len(times) < 4 or sum(times[1:]) < SECONDS:
        moved, began = np.roll(image, 7 * len(times), -1), time.perf_counter()
        workspace.FeedBlob("data", moved)
        workspace.RunNet(net.name)
        scores, *_ = (workspace.FetchBlob(name) for name in ("score_nms", *net.external_output))
        times.append(time.perf_counter() - began)
        best = float(scores.max(initial=0)) if best is None else best
        counts.add(len(scores))
    print(json.dumps({"ms": 1e3 * np.median(times[1:]), "best": best, "counts": sorted(counts)}))


def measure(python, folder, threads):
    return json.loads(run_apart(python, __file__, ["--contestant", folder], threads))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--caffe2", required=True, metavar="PYTHON", help="an interpreter that has Caffe2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print("| model, ms | recaffe | caffe2 | caffe2 / recaffe | best scores | detections in a run |")
    print("|---|--:|--:|--:|--:|--:|")
    for folder in options.folders:
        pythons = (sys.executable, options.caffe2)
        rounds = [
            [measure(python, folder, options.threads) for python in pythons] for _ in range(options.rounds)
        ]
        ours, theirs = (min(results, key=lambda result: result["ms"]) for results in zip(*rounds))
        speed = f"{ours['ms']:.1f} | {theirs['ms']:.1f} | {theirs['ms'] / ours['ms']:.1f}"
        found = f"{ours['best']:.3f}, {theirs['best']:.3f} | {ours['counts'][0]} to {ours['counts'][-1]}"
        print(f"| {folder.name} | {speed} | {found} |", flush=True)


if __name__ == "__main__":
    contestant(Path(sys.argv[2])) if "--contestant" in sys.argv else main()

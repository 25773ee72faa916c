"""No thread touches shared memory that another has written, or writes what it has read, without a barrier.

The emulator runs a block's threads in turn, so a missing barrier does not change its results. Here the
kernels' source runs as plain Python, with a shared memory that knows who has used it since the last barrier.
"""

import collections

import numpy as np
import pytest
from gpu_checks import GPU
from helpers import assert_close, net, normal, op, workspace_on

from recaffe.operators.backend.device import map_leaves
from recaffe.operators.cuda import cooperative
from recaffe.operators.cuda import emulator as emulation
from recaffe.operators.cuda.cooperative import Teamwork
from recaffe.operators.cuda.templates import Grid
from recaffe.runtime import Workspace
from recaffe.runtime.graph import devices


class Interpreter:
    """It is also the shared memory, of whichever block is running."""

    def __init__(self, has_barriers):
        self.has_barriers, self.block, self.thread = has_barriers, None, None
        self.values, self.users = collections.defaultdict(dict), collections.defaultdict(dict)

    def run(self, kernel, blocks, arguments):
        teamwork = Teamwork(lambda *_: self, self.signal, self.wait)
        arrays = map_leaves(lambda leaf: getattr(leaf, "array", leaf), arguments)
        with np.errstate(all="ignore"):
            kernel.build(Grid(self.blocks, self.threads, self.barrier, teamwork))(blocks, arrays, self)

    def blocks(self, count):
        for self.block in range(count):
            yield self.block

    def threads(self, count):
        for self.thread in range(count):
            yield self.thread

    def barrier(self):
        if self.has_barriers:
            self.users[self.block].clear()

    def signal(self, counters, index):
        self.barrier()

    def wait(self, counters, index, count):
        self.barrier()

    def use(self, index, is_store):
        readers, writers = self.users[self.block].setdefault(int(index), (set(), set()))
        if (writers | readers if is_store else writers) - {self.thread}:
            raise RuntimeError(f"thread {self.thread} and another use float {index}")
        (writers if is_store else readers).add(self.thread)

    def __getitem__(self, index):
        self.use(index, is_store=False)
        return self.values[self.block].get(index, np.float32(np.nan))

    def __setitem__(self, index, value):
        self.use(index, is_store=True)
        self.values[self.block][index] = value


def interpret(monkeypatch, operator, feeds, has_barriers=True):
    def interpreted(kernel):
        return lambda blocks, arguments, _: Interpreter(has_barriers).run(kernel, blocks, arguments)

    monkeypatch.setattr(emulation, "_compiled", interpreted)
    monkeypatch.setattr(devices.find_gpu(GPU), "uses_numpy", False)
    on_gpu, plain = Workspace(device="cuda"), workspace_on("REFERENCE", **feeds)
    for name, value in feeds.items():
        on_gpu.feed_blob(name, value)
    for workspace in (on_gpu, plain):
        workspace.run_net_once(net(operator))
    assert_close(on_gpu.fetch_blob("y"), plain.fetch_blob("y"), 3e-5)


BOXES = np.float32([[0, 1, 0, 1100, 2], [0, 2, 1, 4, 2]])
CASES = {
    # Two blocks have a tile more than they can hold.
    "team": (op("InstanceNorm", "x v v", "y", order="NHWC"), {"x": (1, 540, 31), "v": (31,)}, 2),
    "turns": (
        op("InstanceNormGradient", "x v v dy", "y ds db"),
        {"x": (1, 2, 1100), "dy": (1, 2, 1100), "v": (2,)},
        1,
    ),
    "sum": (op("ReduceFrontSum", "x", "y"), {"x": (1500, 3)}, 1),
    "moments": (op("LayerNorm", "x", "y mean std"), {"x": (3, 700)}, 1),
    "spread": (op("ReduceBackMeanGradient", "dy x", "y"), {"x": (9, 50), "dy": (9,)}, 1),
    "boxes": (op("RoIAlign", "x rois", "y", pooled_h=2, pooled_w=2), {"x": (1, 8, 2, 600)}, 1),
    "pixels": (
        op("RoIAlignGradient", "x rois dy", "y", pooled_w=3),
        {"x": (1, 16, 3, 5), "dy": (2, 16, 1, 3)},
        1,
    ),
}


def feeds_of(shapes):
    return {"rois": BOXES} | {name: normal(*shapes[name], seed=k) for k, name in enumerate(shapes)}


@pytest.mark.parametrize("name", CASES)
def test_barriers_part_the_uses_of_shared_memory(name, emulator, monkeypatch):
    operator, shapes, blocks = CASES[name]
    monkeypatch.setattr(emulator, "resident_blocks", blocks)
    monkeypatch.setattr(cooperative, "_FEW", 1)  # so that a small team relays its summaries too
    interpret(monkeypatch, operator, feeds_of(shapes))


def test_a_missing_barrier_is_found(emulator, monkeypatch):
    operator, shapes, _ = CASES["spread"]
    with pytest.raises(RuntimeError, match="and another use float"):
        interpret(monkeypatch, operator, feeds_of(shapes), has_barriers=False)

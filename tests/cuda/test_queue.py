"""Packed launches and the arena: what is reused from run to run must not show in the results."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gpu_checks
import numpy as np
import pytest
from gpu_checks import outputs
from helpers import assert_close, normal, op

from recaffe.operators.cuda.queue import Queue

WEIGHTS = {"w": normal(4, 4, 3, 3) / 6, "b": normal(4)}


def layers(count):
    for k in range(count):
        yield op("Conv", f"x{k} w b", f"c{k}", pad=1)
        yield op("Tanh", f"c{k}", f"x{k + 1}")


def pair(*operators, **feeds):
    return gpu_checks.pair(*operators, **WEIGHTS | feeds)


def test_a_replayed_run_follows_its_inputs_its_weights_and_its_sizes():
    both = pair(*layers(3))
    for turn, batch in enumerate([1, 1, 1, 5, 5, 5, 1, 0, 9, 1, 5, 5, 5, 5, 5, 5]):
        weights = {"w": normal(4, 4, 3, 3, seed=turn) / 6} if turn > 10 else {}
        assert_close(*outputs(both, "x3", x0=normal(batch, 4, 6, 6, seed=turn), **weights))


def test_a_replay_gives_the_bits_of_the_first_run():
    on_gpu = pair(*layers(3))[:1]
    first, *later = (next(outputs(on_gpu, "x3", x0=normal(2, 4, 30, 30))) for _ in range(4))
    assert all((y == first).all() for y in later)


def test_a_later_run_packs_nothing_and_allocates_only_its_result(emulator):
    def cost(depth):
        workspace = pair(*layers(depth))[0]
        for _ in range(5):
            next(outputs([workspace], f"x{depth}", x0=normal(1, 4, 6, 6)))
        workspace.feed_blob("x0", normal(1, 4, 6, 6))
        before = emulator.allocations
        with mock.patch.object(Queue, "add", side_effect=AssertionError):
            workspace.run_net("net")
        return emulator.allocations - before

    assert cost(2) == cost(20) == 1


def test_a_net_keeps_one_arena_and_frees_it(emulator):
    gc.collect()
    before, sizes = emulator.used, []
    for batches in ([8], range(1, 9)):
        workspace = pair(*layers(3))[0]
        for batch in batches:
            next(outputs([workspace], "x3", x0=normal(batch, 4, 16, 16)))
        sizes.append(emulator.used - before)
        del workspace
        gc.collect()
        assert emulator.used == before
    assert sizes[1] < 1.01 * sizes[0]


def test_a_kernel_may_decline_in_the_middle_of_a_replayed_net():
    """The reference takes a box with too many samples, and reports a bad one."""
    tail = [op("Tanh", f"p{k}", f"p{k + 1}") for k in range(4)]
    both = pair(*layers(2), op("RoIAlign", "x2 rois", "p0"), *tail, x0=normal(1, 4, 6, 6))
    usual, vast, bad = (np.float32([[image, 1, 1, side, 4]]) for image, side in ((0, 4), (0, 5e6), (3, 4)))
    for rois in (usual, usual, vast, usual, bad, usual, vast):
        if rois is bad:
            with pytest.raises(RuntimeError, match=r"#4 RoIAlign .* batch index"):
                next(outputs(both, "p4", rois=rois))
        else:
            assert_close(*outputs(both, "p4", rois=rois))


def test_threads_share_a_gpu():
    def serve(seed):
        both = pair(*layers(3))
        for turn in range(5):
            assert_close(*outputs(both, "x3", x0=normal(2, 4, 9, 9, seed=10 * seed + turn)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(4)))

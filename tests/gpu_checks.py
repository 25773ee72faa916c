"""Running the same net on a GPU and by the reference."""

import contextlib
from unittest import mock

import numpy as np
from helpers import assert_close, net, workspace_on

from caffe2.python import core
from recaffe.runtime import EnginePreferences, Workspace

GPU = core.DeviceOption(1, 0)
COUNTERS_AND_RATES = {"AtomicIter", "Iter", "LearningRate"}


def pair(*operators, outputs=(), **feeds):
    """The same net on the GPU and on the reference."""
    both = Workspace(device="cuda"), workspace_on("REFERENCE")
    for workspace in both:
        for name, value in feeds.items():
            workspace.feed_blob(name, value)
        workspace.create_net(net(*operators, outputs=outputs))
    return both


def outputs(both, name, **feeds):
    for workspace in both:
        for blob, value in feeds.items():
            workspace.feed_blob(blob, value)
        workspace.run_net("net")
        yield workspace.fetch_blob(name)


def layers(workspace, name="net"):
    report = workspace.benchmark(name, 0, 1, per_layer=False)
    return [*report.layers, *report.inner]


def fell_back(workspace, name="net"):
    return {layer.type for layer in layers(workspace, name) if layer.fell_back}


def agree(*operators, names, tolerance=1e-5, **feeds):
    """Check these blobs, and that all ran on the GPU. Gives its workspace."""
    both = pair(*operators, outputs=names.split(), **feeds)
    for workspace in both:
        workspace.run_net("net")
    for name in names.split():
        assert_close(*(workspace.fetch_blob(name) for workspace in both), tolerance, name)
    assert not fell_back(both[0])
    return both[0]


@contextlib.contextmanager
def calls_to(device):
    """Gives a list that gets the name of each call that launches, or that makes the host wait."""
    calls = []

    def watched(name, method):
        return lambda *given: calls.append(name) or method(*given)

    with contextlib.ExitStack() as stack:
        for name in ("submit", "synchronize", "download", "overwrite"):
            stack.enter_context(mock.patch.object(device, name, watched(name, getattr(device, name))))
        yield calls


class Trainers:
    """A model that was built for the GPU, there and by the reference, from the same parameters."""

    def __init__(self, model):
        self.name, self.params = model.net.Name(), list(map(str, model.params))
        self.gpu = Workspace()
        self.cpu = Workspace(device="cpu", engines=EnginePreferences({0: ["REFERENCE"], 1: ["REFERENCE"]}))
        for index, fill in enumerate(model.param_init_net.Proto().op):
            fill.device_option.random_seed = index
        model.net.AddExternalOutput("loss")
        for workspace in (self.gpu, self.cpu):
            workspace.run_net_once(model.param_init_net.Proto())
        self._definition, self._is_created = model.net.Proto(), False

    def feed(self, batch):
        for workspace in (self.gpu, self.cpu):
            for name, value in batch.items():
                workspace.feed_blob(name, value, GPU)
            if not self._is_created:
                workspace.create_net(self._definition)
        self._is_created = True

    def follow_each_other(self, batches, tolerance=1e-4):
        """Take a step on each batch, and give the GPU's losses."""
        losses = []
        for batch in batches:
            self.feed(batch)
            for workspace in (self.gpu, self.cpu):
                workspace.run_net(self.name)
            losses.append([workspace.fetch_blob("loss") for workspace in (self.gpu, self.cpu)])
        assert_close(*np.transpose(losses), tolerance, "losses")
        return [on_gpu for on_gpu, _ in losses]

    def have_the_same_parameters(self, tolerance=1e-4):
        for name in self.params:
            assert_close(self.gpu.fetch_blob(name), self.cpu.fetch_blob(name), tolerance, name)

    def calls_in_a_step(self, device):
        with calls_to(device) as calls:
            self.gpu.run_net(self.name)
        return calls

"""The list from which `recaffe warmup` compiles."""

from helpers import normal, workspace_on
from kernel_checks import tuned
from samples import samples, with_gradients

from recaffe.operators.cpu.catalogue import all_microkernels
from recaffe.operators.cpu.jit.compiler import Microkernel


def test_warmup_knows_every_microkernel_that_a_typical_net_needs(monkeypatch):
    used = set()
    call = Microkernel.__call__
    monkeypatch.setattr(Microkernel, "__call__", lambda self, *a, **k: used.add(self) or call(self, *a, **k))
    for each in samples(3):
        workspace_on("NUMBA", **each.feeds).run_net_once(with_gradients(each))
    tuned("Conv", normal(1, 32, 24, 24), normal(32, 32, 3, 3))
    assert len(used) > 40 and used <= set(all_microkernels())


def test_no_two_microkernels_share_a_symbol():
    names = [microkernel.name for microkernel in all_microkernels()]
    assert len(set(names)) == len(names)

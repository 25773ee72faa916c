"""Microkernels' records, and the cache of their code."""

from typing import NamedTuple

import numpy as np
import pytest
from commands import python

from recaffe.operators.cpu.jit import compiler
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.vector import TaskInt
from recaffe.operators.cpu.records import Matrix, Rows


class Line(NamedTuple):
    slope: float
    start: TaskInt
    falls: bool


class Ramp(NamedTuple):
    y: Matrix
    line: Line


@Microkernel
def _ramp(count: int, ramp: Ramp) -> None:
    for i in range(count):
        ramp.y.data[i * ramp.y.pitch] = ramp.line.start + ramp.line.slope * (-i if ramp.line.falls else i)


Y = np.zeros(6, "f4")
RAMP = Ramp(y=Matrix(data=Y, pitch=2), line=Line(slope=0.5, start=7, falls=True))


def test_nested_records_travel_as_a_flat_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "kernel_folder", lambda: tmp_path)  # the cache is not keyed on this file
    assert _ramp(ramp=RAMP, count=3).arguments == [3, Y, 2, 0.5, 7, True]
    _ramp.bound(3, RAMP)()
    assert Y.tolist() == [7, 0, 6.5, 0, 6, 0]


@pytest.mark.parametrize(
    ("values", "named", "fault"),
    [
        ([3], {}, "takes"),
        ([3, RAMP, 1], {}, "takes"),
        ([3], {"rump": RAMP}, "rump"),
        ([3, RAMP], {"count": 3}, "takes"),
        ([RAMP, 3], {}, "ramp should be Ramp, got int"),
        ([3, RAMP._replace(y=Rows(Y, Y))], {}, "y should be Matrix, got Rows"),
    ],
)
def test_a_call_is_checked_by_name_and_record(values, named, fault):
    with pytest.raises(TypeError, match=fault):
        _ramp(*values, **named)


def test_the_cache_is_announced_used_and_mended(tmp_path):
    code = "from helpers import *; assert run('Relu', np.float32([-1, 2]), engine='NUMBA').tolist() == [0, 2]"
    assert "compiling" in python(code, RECAFFE_CACHE_DIR=str(tmp_path)).stderr
    assert python(code, RECAFFE_CACHE_DIR=str(tmp_path)).stderr == ""
    for path in tmp_path.rglob("*.o"):
        path.write_bytes(path.read_bytes()[:200])
    assert "compiling" in python(code, RECAFFE_CACHE_DIR=str(tmp_path)).stderr

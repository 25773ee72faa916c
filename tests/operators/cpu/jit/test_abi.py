"""A numba that has changed what it never promised gives an error, and no crash or wrong number."""

import re

import numba
import pytest
from commands import python
from helpers import ROOT

TRIAL = """
import os, re, numba, pytest
from numba.core import cpu, dispatcher
from numba.core.typing import templates

def rewrite(pattern, replacement):
    inspect = dispatcher.Dispatcher.inspect_llvm
    dispatcher.Dispatcher.inspect_llvm = lambda *a: re.sub(pattern, replacement, inspect(*a), count=1)

def swap(a, b):
    rewrite(f"(define .*){{a}}(.*){{b}}", rf"\\1{{b}}\\2{{a}}")

{change}
from helpers import *
with pytest.raises(RuntimeError) as caught:
    run("Relu", normal(3), engine="NUMBA")
print(caught.value)
os.environ["RECAFFE_ENGINE"] = "REFERENCE"
assert run("Relu", np.float32([-1, 2]), engine="NUMBA").tolist() == [0, 2]
"""
CHANGES = {
    "no compiler": ("numba.config.DISABLE_JIT = True", "AttributeError"),
    "no private option": ("del cpu.CPUTargetOptions.__base__._nrt", "_nrt"),
    "no templates": ("del templates.infer_global", "infer_global"),
    "other symbols": (r'rewrite(r"(define [^@]*@)", r"\1new")', "NameError"),
    "another argument": (r'rewrite("(define .*%excinfo)", r"\1, i64 %environment")', "has the type"),
    "the result elsewhere": ('rewrite("store .*%retptr.*", "")', "wrong numbers"),
    "fields in another order": ('swap("%arg.record.1.0", "%arg.record.1.1")', "wrong numbers"),
    "pointers in another order": ('swap("%arg.record.0", "%arg.record.3")', "wrong numbers"),
    "a runtime library": (r'rewrite("$", "\ndeclare void @NRT_start()")', "would need NRT_start"),
}


@pytest.mark.parametrize(("change", "cause"), CHANGES.values(), ids=CHANGES)
def test_an_incompatible_numba_is_named_with_a_way_out(change, cause, tmp_path):
    message = python(TRIAL.format(change=change), RECAFFE_CACHE_DIR=str(tmp_path)).stdout
    assert f"numba {numba.__version__} cannot" in message and cause in message
    assert "pip install 'numba" in message and "RECAFFE_ENGINE=REFERENCE" in message
    assert not list(tmp_path.glob("*/*.o"))  # generated loops, which owe nothing to numba, are a level down


def test_one_module_alone_reaches_into_numba():
    private = re.compile(r"numba\.(core|cpython|np)\b|_nrt|mangled_name|\.overloads|njit|lower_builtin")
    sources = (ROOT / "operators/cpu").rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["abi.py"]


def test_with_the_compiler_turned_off_the_reference_runs(tmp_path):
    code = """
from helpers import kernels, net, normal, op, workspace_on
workspace = workspace_on("NUMBA", x=normal(500, 500))
workspace.create_net(net(op("Relu", "x", "y"))).run()
assert workspace.fetch_blob("y").min() == 0
print(kernels(workspace))
"""
    done = python(code, NUMBA_DISABLE_JIT="1", RECAFFE_CACHE_DIR=str(tmp_path))
    assert "REFERENCE" in done.stdout and not list(tmp_path.iterdir())

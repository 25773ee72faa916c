"""Families of operators load when they are first asked for."""

import subprocess
import sys

CODE = """
import sys, pytest
from caffe2.python import core
from recaffe.operators import Operator, operator

rare = "recaffe.operators.training.rates"
core.Net("net").Relu("x", "y")
assert rare not in sys.modules
with pytest.raises(RuntimeError, match="already registered"):
    operator("x -> y")(type("YellowFin", (Operator,), {"__module__": "mine"}))
assert core.IsOperator("YellowFin") and core.IsOperator("Print") and not core.IsOperator("BlueFin")
"""


def test_a_family_is_not_imported_early_but_its_names_are_taken():
    subprocess.run([sys.executable, "-c", CODE], check=True)

"""Operator cases in JSON: checking them, and timing them."""

from recaffe.runtime.cases.reading import Case, read_cases
from recaffe.runtime.cases.running import Outcome, run_case

__all__ = ["Case", "Outcome", "read_cases", "run_case"]

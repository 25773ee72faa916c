"""A benchmark report in other forms: a web page, a table, a trace, and beside an earlier one."""

from recaffe.runtime.reports.ceilings import Ceilings, measure_ceilings
from recaffe.runtime.reports.comparison import Change, compare, read_report
from recaffe.runtime.reports.page import as_html
from recaffe.runtime.reports.tables import as_csv, as_trace

__all__ = [
    "Ceilings",
    "Change",
    "as_csv",
    "as_html",
    "as_trace",
    "compare",
    "measure_ceilings",
    "read_report",
]

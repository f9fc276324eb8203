"""Tables and figures from a run or a sweep. Nothing here imports torch."""

from hpcfl.report.document import Report
from hpcfl.report.table import Table

__all__ = ["Report", "Table"]

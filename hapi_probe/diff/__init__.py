"""Find where two runs diverge."""

from hapi_probe.diff.report import Diff, Difference
from hapi_probe.diff.runs import diff_runs

__all__ = ["Diff", "Difference", "diff_runs"]

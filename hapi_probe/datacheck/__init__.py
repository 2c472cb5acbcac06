"""Judge data: read samples, try the collate function and the model, and explain the fault."""

from hapi_probe.datacheck.guard import DataGuard, check_data
from hapi_probe.datacheck.problem import WARNING_CODES
from hapi_probe.datacheck.report import DataReport

__all__ = ["WARNING_CODES", "DataGuard", "DataReport", "check_data"]

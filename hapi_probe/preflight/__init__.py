"""Judge data: read samples, try the collate function and the model, and explain the fault."""

from hapi_probe.preflight.guard import DataGuard, check_data
from hapi_probe.preflight.problem import WARNING_CODES
from hapi_probe.preflight.report import DataReport

__all__ = ["WARNING_CODES", "DataGuard", "DataReport", "check_data"]

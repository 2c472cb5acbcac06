"""VisualDL output. The store is the source of truth: the dashboard can be rebuilt from it."""

from hapi_probe.dashboard.board import Dashboard, rebuild

__all__ = ["Dashboard", "rebuild"]

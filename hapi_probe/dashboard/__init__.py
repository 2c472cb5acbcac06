"""VisualDL output. The store is the source of truth: the dashboard can be rebuilt from it."""

from hapi_probe.dashboard.stored import is_current, rebuild

__all__ = ["is_current", "rebuild"]

"""Figures of a run. They are made without pyplot, so they need no display and leave no state."""

from hapi_probe.views.plots.curves import plot_curves
from hapi_probe.views.plots.layers import plot_distributions, plot_maps
from hapi_probe.views.plots.sheet import save

__all__ = ["plot_curves", "plot_distributions", "plot_maps", "save"]

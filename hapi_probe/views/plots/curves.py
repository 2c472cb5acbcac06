"""The loss and the metrics over a run."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hapi_probe.errors import UnknownNameError
from hapi_probe.record import PASS_COLUMNS, RESERVED_COLUMNS, STEP_COLUMNS, is_absent
from hapi_probe.store.run import Run
from hapi_probe.text import closest
from hapi_probe.views.overview import OTHER_DATASETS, by_dataset
from hapi_probe.views.plots.sheet import (
    BLUE,
    drawable,
    evaluation_styles,
    over_steps,
    sheet,
)

_COUNTERS = (*STEP_COLUMNS, *PASS_COLUMNS)


def plot_curves(run: Run, names: Sequence[str] = (), mode: str | None = None) -> Figure:
    """A panel for each metric: training by step, with a point for each evaluation.

    With `mode`, or where nothing was trained, that mode's batches alone.
    """
    shown = mode or ("train" if len(run.metrics()["step"]) else "eval")
    table, epochs = run.metrics(shown), run.epochs(shown)
    evaluations = run.epochs("eval") if mode is None and shown == "train" else {}
    columns = [name for name in {**table, **epochs, **evaluations} if name not in _COUNTERS]
    for name in names:
        if name not in columns:
            raise UnknownNameError(f"{run.folder} has no metric '{name}'. {closest(name, columns)}")
    names = names or [name for name in columns if name not in RESERVED_COLUMNS]
    if not names:
        raise UnknownNameError(
            f"{run.folder} has no {shown} metrics to draw. `hapi-probe show` lists what it holds."
        )
    figure, panels = sheet(str(run.folder), names, zoom=1.2)
    for name, axes in zip(names, panels, strict=True):
        own = by_dataset(shown, table if name in table else epochs)
        lines = [(label, part, "step") for label, part in own.items()]
        if evaluations:
            lines += [(*line, "train_step") for line in by_dataset("eval", evaluations).items()]
        styles = itertools.chain([{"color": BLUE, "linewidth": 1}], evaluation_styles())
        drawn = [
            _curve(axes, part, along, name, {"label": label, "markersize": 4, **style})
            for (label, part, along), style in zip(lines, styles, strict=False)
        ]
        steps, values = map(np.concatenate, zip(*drawn, strict=True))
        over_steps(axes, f"{shown} step", steps, ~np.isfinite(values))
        if len(steps):
            axes.legend(fontsize=8, frameon=False, loc="best" if len(steps) < 20_000 else 1)
    return figure


def _curve(
    axes: Axes, table: Mapping[str, np.ndarray], along: str, name: str, style: dict
) -> tuple[np.ndarray, np.ndarray]:
    if name not in table:
        return np.empty(0), np.empty(0)
    logged = ~is_absent(table[name])
    steps, values = table[along][logged], table[name][logged]
    style |= {"linestyle": ""} if style["label"] == OTHER_DATASETS else {}
    axes.plot(steps, drawable(values), **{"marker": "." if len(steps) < 50 else "", **style})
    return steps, values

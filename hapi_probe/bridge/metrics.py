"""Each batch's own value of hapi's metrics, which report only their running average."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from paddle import metric as builtin

from hapi_probe.bridge.patch import Patches


class BatchMetrics:
    """While `values` is a dict, every update of a metric leaves its batch's value there."""

    def __init__(self, metrics: Sequence[Any], patches: Patches) -> None:
        self.values: dict[str, float] | None = None
        taken: set[str] = set()
        for metric in metrics:
            names = [_unused(str(name), taken) for name in _as_list(metric.name())]
            measure = _MEASURES.get(type(metric)) or _by_twin(metric)
            patches.wrap(metric, "update", functools.partial(self._update, metric, names, measure))

    def _update(
        self, metric: Any, names: list[str], measure: Any, update: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self.values is None:
            return update(*args, **kwargs)
        returned, own = measure(metric, functools.partial(update, *args, **kwargs))
        for name, value in zip(names, _as_list(own), strict=False):
            self.values[name] = _as_float(value)
        return returned


def _unused(name: str, taken: set[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(1, len(taken) + 2))]
    taken.add(unused := next(c for c in candidates if c not in taken))
    return unused


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_float(value: Any) -> float:
    try:
        return value if type(value) is float else float(np.asarray(value).item())
    except (TypeError, ValueError):
        return math.nan


def _as_returned(metric: Any, update: Callable[[], Any]) -> tuple[Any, Any]:
    returned = update()
    return returned, returned


def _share_of_hits(misses: str, metric: Any, update: Callable[[], Any]) -> tuple[Any, float]:
    hits_before, misses_before = metric.tp, getattr(metric, misses)
    returned = update()
    hits = metric.tp - hits_before
    total = hits + getattr(metric, misses) - misses_before
    return returned, hits / total if total else 0.0


def _area(metric: Any, update: Callable[[], Any]) -> tuple[Any, float]:
    # `Auc.accumulate` takes milliseconds of Python, too much to run twice a step.
    positive, negative = metric._stat_pos.copy(), metric._stat_neg.copy()
    returned = update()
    positive, negative = metric._stat_pos - positive, metric._stat_neg - negative
    pairs = positive.sum() * negative.sum()
    won = (positive * (negative.cumsum() - negative / 2)).sum()
    return returned, float(won / pairs) if pairs else 0.0


def _by_twin(metric: Any) -> Callable[..., tuple[Any, Any]]:
    """Any other metric: a copy of it that sees nothing but this batch."""
    try:
        twin = copy.deepcopy(metric)
    except Exception:
        return _as_returned

    def measure(metric: Any, update: functools.partial[Any]) -> tuple[Any, Any]:
        args = [a.copy() if isinstance(a, np.ndarray) else a for a in update.args]
        returned = update()
        try:
            twin.reset()
            twin.update(*args, **update.keywords)
            return returned, twin.accumulate()
        except Exception:  # not defined on one batch, as an AUC with one class
            return returned, [math.nan] * len(_as_list(metric.name()))

    return measure


_MEASURES: dict[type, Callable[..., tuple[Any, Any]]] = {
    builtin.Accuracy: _as_returned,
    builtin.Precision: functools.partial(_share_of_hits, "fp"),
    builtin.Recall: functools.partial(_share_of_hits, "fn"),
    builtin.Auc: _area,
}

"""Each batch's own value of hapi's metrics, which report only their running average."""

from __future__ import annotations

import copy
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import metric as builtin

from hapi_probe.bridge import hapi
from hapi_probe.bridge.nested import as_list
from hapi_probe.bridge.patch import Patches
from hapi_probe.errors import best_effort
from hapi_probe.record import RESERVED_COLUMNS, Note, is_learning_rate
from hapi_probe.step import Reporter, Step
from hapi_probe.text import printable

# Takes a metric and its pending update; gives what the update returned, and the batch's value.
_Measure = Callable[[Any, Any], tuple[Any, Any]]
_FLOATS = (float, np.floating)


class BatchMetrics:
    """While `step` is set, every update of a metric leaves its batch's value in the step.

    A metric of the user's is run again only if `is_pure` shows that to be harmless. Otherwise the
    value is what `update` returns, or else what the loop's next call of `accumulate` does.
    """

    def __init__(
        self,
        model: paddle.Model,
        is_pure: Callable[..., bool] | None,
        reporter: Reporter,
        patches: Patches,
    ) -> None:
        self.step: Step | None = None
        self._is_pure, self._reporter = is_pure, reporter
        self._measures: dict[int, _Measure] = {}
        self._twins: dict[int, builtin.Metric] = {}
        self._awaited: dict[int, Step] = {}
        used: set[str] = set()
        for metric in hapi.metrics_of(model):
            names = [_unused(_column(str(name), model), used) for name in as_list(metric.name())]
            patches.wrap(metric, "update", functools.partial(self._update, metric, names))
            if (measure := _paddles_measure(metric)) is not None:
                self._measures[id(metric)] = measure
            else:
                patches.wrap(metric, "accumulate", functools.partial(self._late, metric, names))
                patches.wrap(metric, "reset", functools.partial(self._reset, metric))

    def _update(self, metric: Any, names: list[str], update: Any, *args: Any, **kwargs: Any) -> Any:
        if (step := self.step) is None:
            self._awaited.pop(id(metric), None)
            return update(*args, **kwargs)
        pending = functools.partial(update, *args, **kwargs)
        if id(metric) not in self._measures:
            with step.clock:
                self._measures[id(metric)] = self._users_measure(metric, pending)
        returned, own = self._measures[id(metric)](metric, pending)
        if isinstance(own, _FLOATS):
            step.metrics[names[0]] = float(own)
            return returned
        if own is None:
            self._awaited[id(metric)], step.metrics_come_late = step, True
        step.metrics.update(zip(names, map(_as_float, as_list(own)), strict=False))
        return returned

    def _late(
        self, metric: Any, names: list[str], accumulate: Any, *args: Any, **kwargs: Any
    ) -> Any:
        running = accumulate(*args, **kwargs)
        step = None if args or kwargs else self._awaited.pop(id(metric), None)
        if step is not None and step.metrics_come_late:
            step.metrics.update(zip(names, map(_as_float, as_list(running)), strict=False))
        return running

    def _reset(self, metric: Any, reset: Any, *args: Any, **kwargs: Any) -> Any:
        self._twins.pop(id(metric), None)  # its settings may change from one pass to the next
        return reset(*args, **kwargs)

    def _by_twin(self, metric: Any, update: functools.partial[Any]) -> tuple[Any, Any]:
        """The value of a copy that sees nothing but this batch."""
        own = [math.nan] * len(as_list(metric.name()))
        # It may not be defined on one batch, as an AUC with one class.
        with best_effort("computing a metric for one batch", expected=True):
            if id(metric) not in self._twins:
                self._twins[id(metric)] = twin_of(metric)
            own = _alone(self._twins[id(metric)], update)
        return update(), own

    def _users_measure(self, metric: builtin.Metric, update: functools.partial[Any]) -> _Measure:
        if self._is_pure is not None and self._is_pure(
            lambda: _alone(twin_of(metric), update), metric
        ):
            return self._by_twin
        note = (
            f"The metric {printable(type(metric).__name__)} was not shown to be free of side "
            "effects, so it is not run again for each batch's own value. What is kept is what its "
            "`update` returns, or else its running value whenever the loop asks for that."
        )
        self._reporter.emit(Note(note))
        return _as_returned


def _paddles_measure(metric: builtin.Metric) -> _Measure | None:
    """How to get a batch's value from one of Paddle's metrics, without running it again."""
    own = type(metric).update, type(metric).accumulate
    return next((m for kind, m in _MEASURES.items() if own == (kind.update, kind.accumulate)), None)


def twin_of(metric: builtin.Metric) -> builtin.Metric:
    """A copy with its own counts, which shares any network that the metric holds."""
    held = vars(metric).values()
    shared = {
        id(value): value for value in held if isinstance(value, paddle.nn.Layer | paddle.Model)
    }
    return copy.deepcopy(metric, shared)


def _column(name: str, model: paddle.Model) -> str:
    is_loss = hapi.loss_of(model) and re.fullmatch(r"loss(_\d+)?", name)
    taken = is_loss or name in RESERVED_COLUMNS or is_learning_rate(name)
    return f"{name}_metric" if taken else name


def _unused(name: str, taken: set[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(1, len(taken) + 2))]
    taken.add(unused := next(c for c in candidates if c not in taken))
    return unused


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


def _alone(twin: Any, update: functools.partial[Any]) -> Any:
    twin.reset()
    twin.update(
        *(a.copy() if isinstance(a, np.ndarray) else a for a in update.args), **update.keywords
    )
    return twin.accumulate()


_MEASURES: dict[Any, _Measure] = {
    builtin.Accuracy: _as_returned,
    builtin.Precision: functools.partial(_share_of_hits, "fp"),
    builtin.Recall: functools.partial(_share_of_hits, "fn"),
    builtin.Auc: _area,
}

"""The values of hapi's metrics for each batch, or for each pass."""

from __future__ import annotations

import copy
import dataclasses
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
from hapi_probe.record import RESERVED_COLUMNS, is_learning_rate
from hapi_probe.step import Step

# Takes a metric and its pending update; gives what the update returned, and the batch's value.
_Measure = Callable[[Any, Any], tuple[Any, Any]]
_FLOATS = (float, np.floating)


class BatchMetrics:
    """Reads a model's metrics from the calls that the loop makes, and never calls one itself.

    While `step` is set, an update of one of Paddle's metrics leaves its batch's value in the step.
    A metric of the user's has a value only for a whole pass: what its own `accumulate` returned
    after the pass's last update. `running_pass` gives the pass of a mode, and `on_pass_values` is
    given such a pass and its values, or None for each value that is out of date.
    """

    def __init__(
        self,
        model: paddle.Model,
        patches: Patches,
        running_pass: Callable[[str], Any],
        on_pass_values: Callable[[Any, dict[str, float | None]], None],
    ) -> None:
        self.step: Step | None = None
        self._running_pass, self._on_pass_values = running_pass, on_pass_values
        used: set[str] = set()
        for metric in hapi.metrics_of(model):
            names = [_unused(_column(str(name), model), used) for name in as_list(metric.name())]
            if (measure := _paddles_measure(metric)) is not None:
                patches.wrap(
                    metric, "update", functools.partial(self._update, metric, names, measure)
                )
                continue
            total = _Total(names)
            patches.wrap(metric, "update", functools.partial(self._add_to, total))
            patches.wrap(metric, "accumulate", functools.partial(self._accumulate, total))
            patches.wrap(metric, "reset", functools.partial(self._reset, total))

    def _update(
        self,
        metric: Any,
        names: list[str],
        measure: _Measure,
        update: Any,
        *args: Any,
        **named: Any,
    ) -> Any:
        if (step := self.step) is None:
            return update(*args, **named)
        returned, own = measure(metric, functools.partial(update, *args, **named))
        if isinstance(own, _FLOATS):
            step.metrics[names[0]] = float(own)
        else:
            step.metrics.update(zip(names, map(_as_float, as_list(own)), strict=False))
        return returned

    def _add_to(self, total: _Total, update: Any, *args: Any, **named: Any) -> Any:
        this_pass = None if self.step is None else self._running_pass(self.step.mode)
        if this_pass is None or this_pass is not total.its_pass:
            total.its_pass, total.is_whole = this_pass, this_pass is not None
        if this_pass is not None:
            self._on_pass_values(this_pass, dict.fromkeys(total.names))
        return update(*args, **named)

    def _accumulate(self, total: _Total, accumulate: Any, *args: Any, **named: Any) -> Any:
        running = accumulate(*args, **named)
        if total.is_whole and not (args or named):
            values = map(_as_float, as_list(running))
            self._on_pass_values(total.its_pass, dict(zip(total.names, values, strict=False)))
        return running

    def _reset(self, total: _Total, reset: Any, *args: Any, **named: Any) -> Any:
        total.is_whole = False
        return reset(*args, **named)


@dataclasses.dataclass
class _Total:
    """What a metric of the user's has added up."""

    names: list[str]
    its_pass: Any = None  # of its latest update
    is_whole: bool = False  # it has not been reset since that pass began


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


_MEASURES: dict[Any, _Measure] = {
    builtin.Accuracy: _as_returned,
    builtin.Precision: functools.partial(_share_of_hits, "fp"),
    builtin.Recall: functools.partial(_share_of_hits, "fn"),
    builtin.Auc: _area,
}

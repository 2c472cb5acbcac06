"""Read what a script's own calls of `paddle.metric` return."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.metric import Accuracy, Metric

from hapi_probe.bridge import metrics, tensors
from hapi_probe.bridge.patch import Patches, subclasses
from hapi_probe.bridge.watcher import Watcher
from hapi_probe.capture.samples.figures import Figures
from hapi_probe.capture.samples.loop_labels import Answers, classes_of
from hapi_probe.loops.automatic.evidence import Stored
from hapi_probe.loops.automatic.figure_owners import FigureOwners
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.step import Clock, Step


@dataclass(eq=False)
class _Count:
    """The steps and rows that a metric has been updated with since its last `reset`."""

    total: metrics.Total
    first: Stored | None = None
    last: Stored | None = None
    steps: int = 0
    rows: int = 0

    def reset(self) -> None:
        self.first, self.last, self.steps, self.rows = None, None, 0, 0


class OwnMetrics:
    """Reads what the script's calls of a metric return, and never calls one itself.

    A batch's value goes to the step that gave its predictions. What `accumulate` returns is a
    pass's value if the metric was updated with each step or each sample of that pass, and no other.
    """

    def __init__(
        self,
        lazy_session: LazySession,
        pending: PendingSteps,
        is_active: Callable[[], bool],
        owners: FigureOwners,
    ) -> None:
        self._lazy_session, self._pending = lazy_session, pending
        self._is_active, self._owners = is_active, owners
        self._patches, self._watcher = Patches(), Watcher(self._install, lasting=True)
        self._counts: dict[int, _Count] = {}
        self._place = -1  # the position in its pass of the latest step that updated a metric
        self._is_inside = False

    def watch(self) -> None:
        """Wrap the classes of metrics that have been defined so far, for this thread's steps."""
        self._watcher.start()
        for kind in subclasses(Metric):
            for name in vars(kind).keys() & {"update", "accumulate", "reset"}:
                handler = getattr(self, f"_{name}")
                self._patches.wrap(kind, name, functools.partial(self._called, handler))
        self._patches.wrap(Accuracy, "compute", functools.partial(self._called, self._compute))

    def close(self) -> None:
        self._watcher.stop()
        self._patches.remove()
        self._counts.clear()

    def _install(self, watcher: Watcher) -> None:
        metrics.around_accuracy(watcher, functools.partial(self._called, self._accuracy))

    def _called(self, handler: Any, method: Any, /, *args: Any, **named: Any) -> Any:
        lazy_session = self._lazy_session
        if self._is_inside or not (lazy_session.is_open and lazy_session.is_own_thread()):
            return method(*args, **named)
        if not self._is_active():
            return method(*args, **named)
        try:
            self._is_inside = True  # a subclass may call `super().update`
            return handler(functools.partial(method, *args, **named), *args, **named)
        finally:
            self._is_inside = False

    def _count_of(self, metric: Metric) -> _Count:
        if (count := self._counts.get(id(metric))) is None:
            count = self._counts[id(metric)] = _Count(metrics.Total(metric, has_loss=True))
            weakref.finalize(metric, self._counts.pop, id(metric), None).atexit = False
        return count

    def _update(
        self, update: Callable[[], Any], metric: Metric, /, *args: Any, **named: Any
    ) -> Any:
        count, key, given = None, id(metric), [*args, *named.values()]
        with self._lazy_session.guarded("reading a metric's name"):
            count = self._count_of(metric)
        if count is None:
            return update()
        total, rows = count.total, tensors.first_length(given) or 0
        returned, own = total.measure(metric, update) if total.measure else (update(), ())

        def store(step: Step | None, stored: Stored) -> None:
            is_again = count.last is stored
            count.first, count.last = count.first or stored, stored
            count.steps, count.rows = count.steps + (not is_again), count.rows + rows
            self._name(total, key, stored)
            self._pending.set_totals(count.first, stored, (0, 0), dict.fromkeys(total.names))
            if step is not None and is_again:  # no update's value is the batch's
                step.metrics = {n: v for n, v in step.metrics.items() if n not in total.names}
            elif step is not None and self._may_be_of(step, rows):
                step.metrics.update(total.named(own))
                stored.rows.add(rows)

        with self._lazy_session.guarded("reading a metric"):
            self._owners.store_metric(store, given)
        return returned

    def _may_be_of(self, step: Step, rows: int) -> bool:
        """Return False if a metric's `rows` seem to be a whole pass's, and not only `step`'s.

        More rows than the step has are accepted if each step updates the metric, as with tokens.
        """
        place = step.place or 0
        if step.mode == "eval" and rows > step.rows and place and not 0 <= place - self._place <= 1:
            return False  # they are the whole pass's
        self._place = place
        return True

    def _name(self, total: metrics.Total, key: int, stored: Stored) -> None:
        """Rename the metric's columns if another metric has taken those names in this step."""
        taken = {name for name, owner in stored.metrics.items() if owner != key}
        total.names = [metrics.unused(name, taken) for name in total.names]
        stored.metrics.update(dict.fromkeys(total.names, key))
        recorder = self._lazy_session.recorder
        recorder.add_not_averaged([n for n in total.not_averaged if n not in recorder.not_averaged])

    def _accumulate(
        self, accumulate: Callable[[], Any], metric: Metric, /, *args: Any, **named: Any
    ) -> Any:
        returned = accumulate()
        if (count := self._counts.get(id(metric))) is None or args or named:
            return returned

        def store(step: Step | None, stored: Stored) -> None:
            if count.first and count.last:
                values = count.total.named(returned)
                self._pending.set_totals(count.first, count.last, (count.steps, count.rows), values)

        with self._lazy_session.guarded("reading a metric"):
            self._owners.store_metric(store)
        return returned

    def _reset(self, reset: Callable[[], Any], metric: Metric, /, *args: Any, **named: Any) -> Any:
        if (count := self._counts.get(id(metric))) is not None:
            self._owners.store_metric(lambda step, stored: count.reset())
        return reset()

    def _compute(
        self, compute: Callable[[], Any], metric: Metric, /, *args: Any, **named: Any
    ) -> Any:
        returned = compute()
        given = [*args, *(named[key] for key in ("pred", "label") if key in named)]
        if len(given) > 1 and paddle.in_dynamic_mode():
            with self._lazy_session.guarded("reading a metric's labels"), self._clock:
                self._owners.derive(returned, given[:1])
                if (figures := self._owners.keeping_samples(given[:1])) is not None:
                    _offer(figures, given[1], classes_of(given[0], -1))
        return returned

    def _accuracy(
        self, operation: Callable[[], Any], scores: Any, top: Any, labels: Any, *rest: Any
    ) -> Any:
        returned, rows = operation(), top.shape[0]
        name = "acc" if top.shape[-1] == 1 else f"acc_top{top.shape[-1]}"

        def store(step: Step | None, stored: Stored) -> None:
            if step is not None and self._may_be_of(step, rows):
                stored.rows.add(rows)
                (values := stored.accuracies.setdefault(name, [])).append(value)
                step.metrics.update(_accuracy_columns(name, values))
                if len(values) > 1:
                    step.metrics.pop(name, None)
                if name == "acc" and rows < step.rows:  # such as a subgraph's seed nodes
                    step.hits = (value * rows, rows) if len(values) == 1 else None
            elif stored.its_pass is None or rows == stored.its_pass.samples:  # of a whole pass
                self._pending.set_totals(stored, stored, (0, rows), {name: float(value)})

        with self._lazy_session.guarded("reading an accuracy"), self._clock:
            value, figures = tensors.number_of(returned[0]), self._owners.keeping_samples([scores])
            if figures is not None and self._may_be_of(figures.step, rows):
                best, classes = (tensors.as_numbers(each)[..., 0].ravel() for each in (scores, top))
                _offer(figures, labels, np.where(np.isnan(best), np.nan, classes))
            self._owners.store_metric(store, [scores])
        return returned

    @property
    def _clock(self) -> Clock:
        return self._lazy_session.session.clock


def _offer(figures: Figures, labels: Any, predictions: np.ndarray) -> None:
    """Add `labels` and `predictions` to `figures`, if they are equal in number."""
    if tensors.count_of(labels) == len(predictions):
        figures.of_metric.append(Answers(np.array(tensors.as_numbers(labels)).ravel(), predictions))


def _accuracy_columns(name: str, values: list[Any]) -> dict[str, Any]:
    """Return a step's accuracies by column name. Several (of other heads or rows) are numbered."""
    if len(values) == 1:
        return {name: values[0]}
    return {f"{name}_{number}": value for number, value in enumerate(values[:8])}

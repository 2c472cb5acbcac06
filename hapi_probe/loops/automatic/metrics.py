"""Find a step's metrics in a loop that does not log them.

There are three sources: the losses that `backward` is called on (`Objectives`), the named numbers
that the network returns (`of_output`), and the script's calls of `paddle.metric` (`OwnMetrics`).
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.metric import Accuracy, Metric

from hapi_probe.bridge import metrics, nested, tensors
from hapi_probe.bridge.patch import Patches, subclasses
from hapi_probe.bridge.watcher import Watcher
from hapi_probe.capture.samples.loop_labels import Answers, classes_of
from hapi_probe.loops.automatic.evidence import Stored
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.loaders import LoaderPass
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.record import RESERVED_COLUMNS, is_learning_rate
from hapi_probe.step import Step

_MOST_TERMS = 8


class Objectives:
    """Names the columns of a step's losses, so that two objectives never share a column.

    `loss` is the sum over a step's backward passes. A few separate terms are also kept, as
    `loss_0`, `loss_1` and so on. If optimizers take turns, only the steps that use the same
    optimizers as the first step have `loss`.
    """

    def __init__(self) -> None:
        self._first: tuple[set[int], LoaderPass | None] | None = None  # its optimizers and pass
        self._numbers: dict[tuple[int, int], int] = {}  # by optimizer, and place among its losses
        self._take_turns = False
        # The latest step's optimizers and pass, if it had one loss.
        self._like_the_last: object = None

    def columns(
        self,
        terms: Sequence[Any],
        by: Sequence[int],
        its_pass: LoaderPass | None,
        is_partial: bool = False,
    ) -> dict[str, Any]:
        """Return the losses in `terms` by column name. `by` identifies each one's optimizer.

        `is_partial` says that the step left out an optimizer, which later steps may use.
        """
        is_numbered = len(terms) > 1 or self._take_turns or is_partial
        if terms and (by, its_pass) == self._like_the_last and not is_numbered:
            return {"loss": terms[0]}
        self._like_the_last = (by, its_pass) if len(terms) == 1 else None
        numbers, is_main = list(range(len(terms))), True
        if terms and len(by) == len(terms):
            earlier = self._first and self._first[1]
            goes_on = earlier is its_pass or (earlier is not None and not earlier.is_over)
            if self._first is None or not (self._take_turns or goes_on):
                self._first, self._numbers = (set(by), its_pass), {}
            keys = ((optimizer, by[:n].count(optimizer)) for n, optimizer in enumerate(by))
            numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in keys]
            is_main = set(by) == self._first[0]
            self._take_turns |= not is_main
        found = {"loss": _sum(terms)} if terms and is_main else {}
        if (is_numbered or self._take_turns) and len(terms) <= _MOST_TERMS:
            found |= {f"loss_{number}": term for number, term in zip(numbers, terms, strict=True)}
        return found

    def of_unknown_optimizer(self, terms: Sequence[Any]) -> dict[str, Any]:
        """Return the column of losses whose update is still to come, unless that may be wrong."""
        return {} if self._take_turns else {"loss": _sum(terms)}


def _sum(terms: Sequence[Any]) -> Any:
    if len(terms) == 1:
        return terms[0]
    with tensors.no_grad_eager():
        alike = (t if isinstance(t, float) else t.astype("float32").reshape([]) for t in terms)
        return functools.reduce(operator.add, alike)


def of_output(output: Any, rows: int) -> dict[str, Any]:
    """Return the floating-point scalars that a network's `output` holds under a name."""
    found = {}
    for path, value in () if tensors.is_tensor(output) else nested.leaves(output):
        name = path[-1] if path else None
        if not isinstance(name, str) or name in RESERVED_COLUMNS or is_learning_rate(name):
            continue
        if not isinstance(value, paddle.Tensor) or "float" not in tensors.dtype_name(value):
            continue
        # In a batch of one, a single number may be that sample's prediction.
        is_single = not value.ndim or (value.shape == [1] and (rows != 1 or "loss" in name.lower()))
        if is_single and tensors.has_values(value):
            found[name] = tensors.number_of(value)
    return found


@dataclass(eq=False)
class _Count:
    """The steps and rows that a metric has been updated with since its last `reset`."""

    total: metrics.Total
    first: Stored | None = None
    last: Stored | None = None
    steps: int = 0
    rows: int = 0


class OwnMetrics:
    """Reads what the script's calls of a metric return, and never calls one itself.

    A batch's value goes to the running step. What `accumulate` returns is a pass's value if the
    metric was updated with each step or each sample of that pass, and with no other.
    """

    def __init__(
        self,
        lazy_session: LazySession,
        pending: PendingSteps,
        is_active: Callable[[], bool],
        on_answers: Callable[[Answers], None],
    ) -> None:
        self._lazy_session, self._pending = lazy_session, pending
        self._is_active, self._on_answers = is_active, on_answers
        self._patches, self._watcher = Patches(), Watcher(self._install, lasting=True)
        self._counts: dict[int, _Count] = {}
        self._names: tuple[Stored | None, dict[str, int]] = None, {}  # column -> metric id
        self._accuracies: tuple[Stored | None, dict[str, list[Any]]] = None, {}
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

    @property
    def _step(self) -> Step | None:
        return self._lazy_session.session.steps.running

    def _count_of(self, metric: Metric) -> _Count:
        if (count := self._counts.get(id(metric))) is None:
            count = self._counts[id(metric)] = _Count(metrics.Total(metric, has_loss=True))
            weakref.finalize(metric, self._counts.pop, id(metric), None).atexit = False
        return count

    def _update(
        self, update: Callable[[], Any], metric: Metric, /, *args: Any, **named: Any
    ) -> Any:
        count, latest, step = None, self._pending.latest, self._step
        with self._lazy_session.guarded("reading a metric's name"):
            count = self._count_of(metric)
        if count is None:
            return update()
        total, is_again = count.total, count.last is latest
        count.first, count.last = count.first or latest, latest
        count.steps += not is_again
        count.rows += (rows := tensors.first_length([*args, *named.values()]) or 0)
        returned, own = total.measure(metric, update) if total.measure else (update(), ())
        with self._lazy_session.guarded("reading a metric"):
            self._name(count, id(metric))
            self._pending.set_totals(count.first, latest, (0, 0), dict.fromkeys(total.names))
            if step is not None and is_again:  # no update's value is the batch's
                step.metrics = {n: v for n, v in step.metrics.items() if n not in total.names}
            elif step is not None and self._may_be_of(step, rows):
                step.metrics.update(total.named(own))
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

    def _name(self, count: _Count, key: int) -> None:
        """Rename the metric's columns if another metric has taken those names in this step."""
        if self._names[0] is not count.last:
            self._names = count.last, {}
        owners, total = self._names[1], count.total
        taken = {name for name, owner in owners.items() if owner != key}
        total.names = [metrics.unused(name, taken) for name in total.names]
        owners.update(dict.fromkeys(total.names, key))
        recorder = self._lazy_session.recorder
        recorder.add_not_averaged([n for n in total.not_averaged if n not in recorder.not_averaged])

    def _accumulate(
        self, accumulate: Callable[[], Any], metric: Metric, /, *args: Any, **named: Any
    ) -> Any:
        returned, count = accumulate(), self._counts.get(id(metric))
        if count is not None and count.first and count.last and not (args or named):
            with self._lazy_session.guarded("reading a metric"):
                values = count.total.named(returned)
                self._pending.set_totals(count.first, count.last, (count.steps, count.rows), values)
        return returned

    def _reset(self, reset: Callable[[], Any], metric: Metric, /, *args: Any, **named: Any) -> Any:
        if (count := self._counts.get(id(metric))) is not None:
            count.first, count.last, count.steps, count.rows = None, None, 0, 0
        return reset()

    def _compute(
        self, compute: Callable[[], Any], metric: Metric, /, *args: Any, **named: Any
    ) -> Any:
        returned, step = compute(), self._step
        given = [*args, *(named[key] for key in ("pred", "label") if key in named)]
        if step is not None and step.keeps_samples and len(given) > 1 and paddle.in_dynamic_mode():
            with self._lazy_session.guarded("reading a metric's labels"), step.clock:
                self._offer(given[1], classes_of(given[0], -1))
        return returned

    def _accuracy(
        self, operation: Callable[[], Any], scores: Any, top: Any, labels: Any, *rest: Any
    ) -> Any:
        returned, step, latest = operation(), self._step, self._pending.latest
        if step is None or not self._may_be_of(step, top.shape[0]):
            return returned
        with self._lazy_session.guarded("reading an accuracy"), step.clock:
            if self._accuracies[0] is not latest:
                self._accuracies = latest, {}
            name = "acc" if top.shape[-1] == 1 else f"acc_top{top.shape[-1]}"
            (values := self._accuracies[1].setdefault(name, [])).append(
                tensors.number_of(returned[0])
            )
            step.metrics.update(_accuracy_columns(name, values))
            if len(values) > 1:
                step.metrics.pop(name, None)
            if step.keeps_samples:
                best, classes = (tensors.as_numbers(each)[..., 0].ravel() for each in (scores, top))
                self._offer(labels, np.where(np.isnan(best), np.nan, classes))
        return returned

    def _offer(self, labels: Any, predictions: np.ndarray) -> None:
        """Pass `labels` and `predictions` to `on_answers`, if they are equal in number."""
        if tensors.count_of(labels) == len(predictions):
            self._on_answers(Answers(np.array(tensors.as_numbers(labels)).ravel(), predictions))


def _accuracy_columns(name: str, values: list[Any]) -> dict[str, Any]:
    """Return a step's accuracies by column name. Several (of other heads or rows) are numbered."""
    if len(values) == 1:
        return {name: values[0]}
    return {f"{name}_{number}": value for number, value in enumerate(values[:8])}

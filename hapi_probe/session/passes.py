"""Track the passes of a session, and turn each ended `Step` into a `FinishedStep`."""

from __future__ import annotations

import collections
import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from hapi_probe.common.interrupts import finish_all
from hapi_probe.common.text import listing, sentence, translatable, translated
from hapi_probe.record import MODES, FinishedStep, Note, PassEnd
from hapi_probe.session import placeholders
from hapi_probe.session.dataset_numbers import Identity
from hapi_probe.session.held_steps import HeldSteps
from hapi_probe.session.recorder import Recorder
from hapi_probe.step import Clock, Step, TrainedParts

_NOT_ACCUMULATED = translatable(
    "Some epochs have no value of {metrics}, which is not a mean of batches. To have one, call "
    "the metric's reset() before each pass, and its accumulate() after it."
)


@dataclass
class Pass:
    """One epoch of one mode, with the totals of its steps so far."""

    mode: str
    is_validation: bool  # it is an evaluation inside `fit`
    loader: Iterable[Any] | None
    length: int | None = None  # the batches that a validation's loader is expected to give
    epoch: int | None = None  # set when its first step is stored
    steps: int = 0
    samples: int = 0
    batches: int | None = None  # the number that its loader gave, once that is exhausted
    recorded: bool = False  # one of its steps was recorded
    is_end_sent: bool = False  # `on_pass_end` was sent early, or is to be skipped
    waited: float = 0.0  # seconds spent waiting for data
    seconds: float = 0.0
    # The result of each metric's own `accumulate`, or None while that has not been called.
    metrics: dict[str, float | None] = field(default_factory=dict)
    hits: tuple[int, ...] = (0, 0, 0)  # the sums of its steps' `hits`, and how many had any
    data: Identity | None = None  # the dataset of its first step
    dataset: int = -1  # the number of `data`, once that is known
    labels: placeholders.UnusedLabels = field(default_factory=placeholders.UnusedLabels)

    def end(self, seconds: tuple[float, float, float] = (0.0, 0.0, 0.0)) -> PassEnd:
        """Return the record of this pass's end. `seconds` is the time after its last step."""
        known = {name: value for name, value in self.metrics.items() if value is not None}
        right, counted, steps = self.hits
        is_whole = steps == self.steps and not self.labels.are_placeholders
        if is_whole and counted not in (0, self.samples):  # it counts pixels or tokens, not samples
            known.setdefault("acc", float(right) / counted)
        return PassEnd(self.mode, self.epoch or 0, seconds, known, self.dataset)


class Passes:
    """Keeps the running `Pass` of each mode, and advances the recorder's step and epoch counters.

    `on_end` is called with each pass that ends, and with whether that pass had a loader.
    """

    def __init__(
        self,
        recorder: Recorder,
        clock: Clock,
        held: HeldSteps,
        on_end: Callable[[Pass, bool], None],
    ) -> None:
        self._recorder, self._clock, self._held, self._on_end = recorder, clock, held, on_end
        self.running: dict[str, Pass] = {}
        self.last_mode = ""  # of the latest step
        self._stored_mode = ""  # of the latest step that has ended
        # The latest passes that ended without a metric's value, which may still come.
        self._unaccumulated: collections.deque[Pass] = collections.deque(maxlen=2 * len(MODES))
        self._trained: TrainedParts | None = None  # by the latest inspected step
        self._trained_layers: weakref.WeakSet[Any] = weakref.WeakSet()  # in this session
        self._is_closed = False

    def begin(
        self,
        mode: str,
        loader: Iterable[Any] | None = None,
        *,
        validation: bool = False,
        length: int | None = None,
    ) -> Pass:
        """End the running pass of `mode`, and begin a new one. `validation` marks one in `fit`."""
        self.end(mode)
        self.running[mode] = Pass(mode, validation, loader, length)
        return self.running[mode]

    def of_step(self, mode: str, data: Identity | None) -> Pass:
        """Return the pass of a step of `mode` on `data`, beginning one if needed.

        Without a loader, nothing marks the end of an eval or predict pass. A new one then begins
        after a training step, or when the data changes.
        """
        current = self.running.get(mode)
        was_training, self.last_mode = self.last_mode == "train", mode
        if current is None:
            return self.begin(mode)
        is_unmarked = current.loader is None and mode != "train"
        if is_unmarked and (was_training or current.data not in (None, data)):
            return self.begin(mode)
        return current

    def add(self, step: Step, seconds: tuple[float, float, float] | None) -> FinishedStep:
        """Count a step that has ended, and return its record. With no `seconds`, it ended now."""
        recorder, mode, this_pass = self._recorder, step.mode, self.of_step(step.mode, step.data)
        if step.trained is not None and step.trained is not self._trained and mode == "train":
            this_pass = self._add_to_segment(step.trained, this_pass)
        self._stored_mode = mode
        if this_pass.epoch is None:
            this_pass.epoch = recorder.next_epoch[mode]
            recorder.next_epoch[mode] += 1
        if this_pass.dataset < 0 and (data := this_pass.data or step.data) is not None:
            this_pass.data, this_pass.dataset = data, recorder.datasets.number(mode, data)
        size, seconds = step.batch_size, seconds or self._clock.lap()
        for batch in step.batches:
            if (rows := batch.real_rows) is not None:
                size -= batch.size - len(rows)
        counters = step.number, this_pass.epoch, recorder.next_step["train"], size
        record = FinishedStep(mode, *counters, step.metrics, seconds, step.entries, step.samples)
        record.dataset, record.rules, record.memory = this_pass.dataset, step.rules, step.memory
        recorder.next_step[mode] += 1
        if mode != "train" and not this_pass.steps:
            recorder.segments.add_pass(record, step.networks)
        if step.hits is not None:
            this_pass.hits = tuple(map(operator.add, this_pass.hits, (*step.hits, 1)))
        for labels in step.unused_labels:
            this_pass.labels.add(labels)
            recorder.set_placeholders(mode, this_pass.epoch, this_pass.labels.are_placeholders)
        this_pass.steps += 1
        this_pass.samples += size
        this_pass.waited += record.seconds[0]
        this_pass.seconds += sum(record.seconds)
        return record

    def _add_to_segment(self, trained: TrainedParts, this_pass: Pass) -> Pass:
        """Begin a segment if a step has trained another network, and return the step's pass.

        Networks that take turns within a pass or a session, as a GAN's do, share a segment.
        """
        recorder, begins_pass = self._recorder, this_pass.epoch is None
        # Without a loader, only an evaluation can mark the end of a cross-validation fold.
        may_begin = begins_pass or (this_pass.loader is None and self._stored_mode == "eval")
        is_new = may_begin and self._trained_layers.isdisjoint(trained.layers)
        if is_new and recorder.segments.is_other(trained):
            this_pass = this_pass if begins_pass else self.begin("train")
            self._held.release()
            recorder.segments.begin(trained, recorder.next_step, recorder.next_epoch)
        recorder.segments.add(trained)
        self._trained = trained
        self._trained_layers |= trained.layers
        return this_pass

    def end(self, mode: str) -> None:
        """End the running pass of `mode`, and store its `PassEnd` if it had any step."""
        if (ended := self.running.pop(mode, None)) is None or ended.epoch is None:
            return
        if ended.mode != "train" or ended.loader is not None or not ended.is_end_sent:
            self._held.release()  # not for every pass: without a loader, one may be a single step
        if ended.labels.are_placeholders:
            self._recorder.emit(Note(translated(placeholders.NOTE)))
        has_loader, ended.loader = ended.loader is not None, None
        # The time after the last step is the epoch's only while its loader was running.
        seconds = self._clock.lap() if has_loader else (0.0, 0.0, 0.0)
        if ended.dataset < 0 and ended.data is not None:
            ended.dataset = self._recorder.datasets.number(mode, ended.data, is_last_chance=True)
        self._held.add_end(ended.end(seconds))
        if None in ended.metrics.values():
            self._unaccumulated.append(ended)
        self._on_end(ended, has_loader)

    def set_metrics(self, its_pass: Pass, values: dict[str, float]) -> None:
        """Set metrics of a whole pass. If it has ended without them, store another `PassEnd`."""
        is_late = self.running.get(its_pass.mode) is not its_pass and its_pass.epoch is not None
        is_news = is_late and any(its_pass.metrics.get(name) is None for name in values)
        its_pass.metrics.update(values)
        if is_news and not self._is_closed:
            self._held.add_end(its_pass.end())

    def close(self) -> None:
        self._is_closed = True
        finish_all(*(functools.partial(self.end, mode) for mode in self.running))

    def notes(self) -> list[Note]:
        """Return a note on the metrics that need `accumulate` and lack its value for some pass."""
        passes = self._unaccumulated
        late = {name for one in passes for name, value in one.metrics.items() if value is None}
        names = sorted(late.intersection(self._recorder.not_averaged))
        return [Note(sentence(_NOT_ACCUMULATED, metrics=listing(names)))] if names else []

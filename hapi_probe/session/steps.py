"""Begin, number and end the steps of a session."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from hapi_probe.bridge import watcher
from hapi_probe.bridge.gradients import learning_rates
from hapi_probe.common.lines import line_of
from hapi_probe.common.text import sentence, translatable, translated
from hapi_probe.errors import HealthError, OptionError, ProbeError
from hapi_probe.loader.batches import BatchTracker
from hapi_probe.options import check_choice
from hapi_probe.record import MODES, FinishedStep, Note, is_learning_rate
from hapi_probe.schedule import Schedule
from hapi_probe.session.dataset_numbers import Identity
from hapi_probe.session.dispatch import Dispatcher
from hapi_probe.session.passes import Passes
from hapi_probe.session.plain_steps import PlainSteps
from hapi_probe.session.recorder import Recorder
from hapi_probe.step import Clock, LoadedBatch, Step

_MISSED = translatable(
    "Some steps that were due to be recorded were not: they began like earlier steps of one mode, "
    "and proved to be of the other."
)


class Guess(NamedTuple):
    """What the automatic loop knows of a step as it begins, when its mode may be uncertain."""

    batch: LoadedBatch | None
    place: int  # the step's position among the evaluation steps of its pass
    is_sure: bool  # the mode is certain; if not, record the step if either mode would
    site: Hashable = None  # the lines through which the script has called its network
    pass_length: int | None = None  # as in `Step`; None if no DataLoader feeds it
    caller: FrameType | None = None  # of `forward`, which may be running already


class Steps:
    """Runs the steps of a session. A loop calls `begin` before each step, and `end` after it.

    `begin` creates the `Step`, and asks the `Schedule` what kind it is. A plain step goes to
    `PlainSteps`, and an inspected one to the `Dispatcher`. `end` has `Passes` make the
    `FinishedStep`, and passes that to `on_finished`.

    A step that begins with a `Guess` is not stored when it ends. It stays in `unsettled` until the
    loop knows its mode and calls `settle`.
    """

    def __init__(
        self,
        recorder: Recorder,
        clock: Clock,
        schedule: Schedule,
        passes: Passes,
        events: Dispatcher,
        plain: PlainSteps,
        tracker: BatchTracker,
        on_finished: Callable[[Step, FinishedStep], None],
    ) -> None:
        self._recorder, self._clock, self._schedule = recorder, clock, schedule
        self._passes, self._events, self._plain = passes, events, plain
        self._tracker, self._on_finished = tracker, on_finished
        self._data: dict[str, Identity] = {}  # the dataset of each mode's latest batch
        self.unsettled: dict[Step, str] = {}  # each with the mode that it is counted in so far
        self._settled_names: set[tuple[str, ...]] = set()  # each mode with its steps' metrics
        # The unsettled steps, by mode.
        self._counted: collections.Counter[str] = collections.Counter()
        self._has_trained = False  # a step of this session has been settled as training

    @property
    def running(self) -> Step | None:
        return self._plain.step or self._events.step

    def hand_over(self, batch: LoadedBatch) -> None:
        """Notify the listeners that `batch` will feed the next step."""
        self._data[batch.mode] = self._recorder.datasets.of_batch(batch)
        if batch.has_nonfinite:
            self._plain.inspect()
            self._schedule.inspect_within(0)
        self._events.on_event("on_batch", batch)

    def begin(
        self,
        mode: str,
        inputs: Sequence[Any] = (),
        labels: Sequence[Any] = (),
        batch_size: int = 0,
        *,
        can_be_plain: bool = False,
        guess: Guess | None = None,
    ) -> Step:
        """Start a step, and return it.

        Pass `can_be_plain=True` with `inputs` only if the network is called exactly once, on
        `inputs`.
        """
        if mode not in MODES:
            check_choice("mode", mode, MODES)
        if self._events.step is not None or self._plain.step is not None:
            raise OptionError(
                sentence("A step cannot begin inside another. End the current step first.")
            )
        number, setup = self._recorder.next_step[mode] + self._counted[mode], self._events.setup
        step = Step(mode, number, False, False, self._clock, inputs, labels, batch_size)
        if guess is None:
            self._enter_pass(step)
        else:
            step.place, step.pass_length, batch = guess.place, guess.pass_length, guess.batch
            options = self._recorder.options
            every = options.every if self._is_validation(step) else options.eval_every
            step.first_of_pass = not guess.place or callable(every)
            step.data = (
                self._data_of_line("eval", guess=guess) if batch is None else self._data[batch.mode]
            )
        if mode == "train":
            step.metrics = learning_rates(setup.optimizers)
            if can_be_plain and self._schedule.is_plain(number, setup.in_train_mode):
                self._plain.begin(step)
                return step
        with self._clock:
            step.recorded = self._is_due(step, guess) and self._recorder.is_writing
            if guess is None:
                self._passes.running[mode].recorded |= step.recorded
            self._plain.report()
            if mode == "train":
                self._schedule.inspecting(number, setup.in_train_mode)
            try:
                self._events.begin_step(step)
            except BaseException as error:
                self.end(error)
                raise
        return step

    def inspect(self) -> None:
        """Send the running step's events to the listeners, if it was a plain step so far."""
        self._plain.inspect()

    def make_part(self, guess: Guess, batch_size: int) -> Step:
        """Return an evaluation step for a call that may prove to be no part of the running step.

        No listener follows it. To have it stored, pass it to `count_as`.
        """
        step = Step("eval", 0, False, False, self._clock, batch_size=batch_size, place=guess.place)
        step.data = self._data_of_line("eval", guess=guess)
        return step

    def expect_training(self, step: Step) -> None:
        """Count a running step that began as an evaluation as a training step from now on."""
        step.mode, step.number = "train", self.next_training_number()
        step.metrics.update(learning_rates(self._events.setup.optimizers))
        for batch in step.batches:
            batch.mode = "train"

    def set_aside(self) -> Callable[[], None]:
        """Suspend the running step, and return a function that resumes it.

        Until then the step's hooks are removed, and other steps may run with their own listeners.
        """
        self._plain.inspect()
        if (step := self._events.step) is not None:
            with self._clock:
                step.match_batches()  # its batch may be forgotten by then
        resumers = watcher.set_aside(), self._events.set_aside(), self._tracker.set_aside()

        def resume() -> None:
            for resumer in resumers:
                resumer()

        return resume

    def end(self, error: BaseException | None = None) -> None:
        """End and store the running step. An `error` other than `HealthError` drops the step."""
        if (step := self._plain.step) is not None:
            try:
                if error is None and self._plain.end(step):
                    self._finish(step)
                    return self._recorder.collect_from_writer()
            except BaseException as raised:  # from the NaN check, or Ctrl-C
                self.end(None if isinstance(raised, Warning) else raised)
                raise
            self._plain.inspect()
        if (step := self._events.step) is None:
            return
        with self._clock:
            self._events.leave_step()
            if error is not None and not isinstance(error, HealthError):
                try:
                    return self._events.send_to_all("on_step_error", step, error)
                finally:
                    step.forget_calls()
            try:
                self._events.end_step(step)
            except (ProbeError, Warning):
                self._finish(step)
                raise
            except BaseException as interrupt:
                self._events.send_to_all("on_step_error", step, interrupt)
                raise
            self._finish(step)
            if error is None:
                self._recorder.collect_from_writer()

    def count_as(self, step: Step, mode: str | None) -> None:
        """Count a step as unsettled in this `mode`, or with None remove it from `unsettled`."""
        if (before := self.unsettled.pop(step, None)) is not None:
            self._counted[before] -= 1
        if before == "train" != mode:
            self._schedule.inspect_within(-1)  # the next training step gets this one's number
        if mode is not None:
            self.unsettled[step] = mode
            self._counted[mode] += 1

    def settle(self, step: Step, mode: str, seconds: tuple[float, float, float]) -> None:
        """Store an unsettled step, now that its `mode` is known. `seconds` is as in `Clock.lap`."""
        if self.unsettled[step] != mode:
            self.count_as(step, mode)
        self._counted[self.unsettled.pop(step)] -= 1
        step.mode, step.number = mode, self._recorder.next_step[mode]
        if mode != "train" and step.loss_if_evaluated is not None:
            step.metrics.setdefault("loss", step.loss_if_evaluated)
        self._has_trained |= mode == "train"
        if not self._records_as(mode, step, step.number):
            step.recorded, step.entries = False, []
            step.samples = step.samples if mode == "eval" and step.per_sample else None
        elif not step.recorded and self._recorder.is_writing:
            self._recorder.emit(Note(translated(_MISSED)))
        for name in list(filter(is_learning_rate, step.metrics)) if mode != "train" else ():
            del step.metrics[name]
        if (names := (mode, *step.metrics)) not in self._settled_names:
            self._settled_names.add(names)
            found = ("acc",) if mode == "train" else ("acc", "loss")  # training may skip a batch
            self._recorder.add_on_every_step(mode, (n for n in step.metrics if n.startswith(found)))
        self._on_finished(step, self._passes.add(step, seconds))

    def add_finished(self, step: Step, seconds: tuple[float, float, float]) -> None:
        """Store a step that no listener has followed. Another step may be running."""
        step.number, last_mode = self._recorder.next_step[step.mode], self._passes.last_mode
        self._on_finished(step, self._passes.add(step, seconds))
        self._passes.last_mode = last_mode or step.mode  # a teacher model's call ends no pass
        self._recorder.collect_from_writer()

    def _enter_pass(self, step: Step) -> None:
        """Find the dataset and the pass of a step whose mode is known."""
        mode, clock = step.mode, self._clock
        running = self._passes.running.get(mode)
        is_fed = running is not None and running.loader is not None
        step.data = self._data.get(mode) if is_fed else self._data_of_line(mode, step.inputs)
        this_pass = self._passes.of_step(mode, step.data)
        step.first_of_pass = not this_pass.recorded
        if this_pass.loader is None:  # with no watched loader, time between steps counts as data
            clock.data = time.perf_counter() - clock.lap_start - clock.probe

    def _data_of_line(
        self, mode: str, inputs: Sequence[Any] = (), guess: Guess | None = None
    ) -> Identity | None:
        """Identify data that has no loader by the user's line of code. All training data is one."""
        site, caller = (None, None) if guess is None else (guess.site, guess.caller)
        line = None if mode == "train" else line_of(caller or sys._getframe())
        datasets = self._recorder.datasets
        if site is not None and line is not None:
            return datasets.of_caller(line, site, self.next_training_number())
        return datasets.of_line(line, inputs[0] if inputs and line else None)

    def next_training_number(self) -> int:
        """Return the number of training steps that have ended, with the unsettled ones."""
        return self._recorder.next_step["train"] + self._counted["train"]

    def _is_due(self, step: Step, guess: Guess | None) -> bool:
        """Return True if `step`, which is beginning, is to be recorded."""
        if guess is None:
            this_pass = self._passes.running[step.mode]
            count = step.number if step.mode == "train" else this_pass.steps
            return self._schedule.records(
                step.mode, count, validation=this_pass.is_validation, length=this_pass.length
            )
        modes = [step.mode] if guess.is_sure else ["train", "eval"]
        return any(self._records_as(mode, step, self.next_training_number()) for mode in modes)

    def _records_as(self, mode: str, step: Step, training_number: int) -> bool:
        """Return True if a step that began with a `Guess` is to be recorded in this mode."""
        if mode == "train":
            return self._schedule.records(mode, training_number)
        return self._schedule.records(
            mode, step.place or 0, validation=self._is_validation(step), length=step.pass_length
        )

    def _is_validation(self, step: Step) -> bool:
        """Return True if `step`, as an evaluation, is recorded as rarely as those inside `fit`.

        That needs a DataLoader. Without one, `place` keeps counting from one pass to the next, so a
        whole pass could be missed.
        """
        options = self._recorder.options
        is_default = options.layers is None and options.eval_every is None
        return is_default and self._has_trained and step.pass_length is not None

    def _finish(self, step: Step) -> None:
        """Store a step that has ended, or add it to `unsettled` if it began with a `Guess`."""
        if step.place is not None:
            step.forget_calls()
            self.unsettled[step] = step.mode
            self._counted[step.mode] += 1
            return
        record = self._passes.add(step, None)
        step.forget_calls()
        self._on_finished(step, record)
        if (this_pass := self._passes.running[step.mode]).steps == this_pass.batches:
            self._passes.end(step.mode)

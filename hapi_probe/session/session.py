"""One call of `fit`, `evaluate` or `predict`, or one `attach`: its passes and its steps."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hapi_probe import globs, nonfinite
from hapi_probe.bridge import ranks, tensors
from hapi_probe.bridge.backward import before_backward, learning_rates
from hapi_probe.bridge.patch import Patches
from hapi_probe.bridge.transfer import Transfer
from hapi_probe.datacheck import WARNING_CODES, DataGuard
from hapi_probe.errors import HealthError, OptionError, RecordingWarning
from hapi_probe.record import FINGERPRINTS, MODES, Note, PassEnd, StepRecord
from hapi_probe.session import shutdown
from hapi_probe.session.clock import Clock
from hapi_probe.session.console import Console, Plan
from hapi_probe.session.passes import Pass
from hapi_probe.session.recorder import Recorder
from hapi_probe.step import Backend, Observer, Step, TrainingSetup
from hapi_probe.text import listing

# Steps whose metrics are still on a device wait for the next recorded step, but no more than this.
_MOST_HELD_STEPS = 1000


class Session:
    def __init__(
        self, recorder: Recorder, setup: TrainingSetup, backend: Backend, plan: Plan, verbose: bool
    ) -> None:
        self.recorder, self.setup, self.backend = recorder, setup, backend
        self.options = options = recorder.options
        self.clock = Clock()
        self.step: Step | None = None
        self.is_open = False
        verbose = verbose and not recorder.rank
        job = None if recorder.rank is None else ranks.rank_and_count()
        ignore = [code for code in options.ignore if code in WARNING_CODES]
        self.guard = DataGuard(
            options.check, setup.model, ignore=ignore, verbose=verbose, ranks=job
        )
        self._console = Console(recorder, plan) if verbose else None
        self._passes: dict[str, Pass] = {}
        self._observers: Sequence[Observer] = ()
        self._patches = Patches()
        self._held: list[StepRecord] = []
        self._reduced: set[str] = set()
        self._any_recorded = False
        self._last_mode = ""

    def open(self, loaders: Mapping[str, Any]) -> None:
        """Check the data, then take the run's folder."""
        check = functools.partial(self.guard.check_before, dict(loaders))
        self._observers = nonfinite.observers_for(
            self.setup, self.options, self.recorder, self.clock
        )
        try:
            self.recorder.open(check if loaders else lambda: None, self.backend.layer_classes())
        except BaseException:
            self._close_observers()
            raise
        self.is_open = True
        shutdown.register(self.close)
        before_backward(self._patches, self.recorder.wake_writer)
        self.clock.lap()

    def begin_pass(self, mode: str, loader: Any = None, *, validation: bool = False) -> Pass:
        """Begin an epoch; `validation` marks one inside `fit`, which records as rarely as it."""
        interleaved_with = self._passes.get(mode)
        self.end_pass(mode)
        schedule = self.options.every
        if mode != "train":
            schedule = self.options.eval_every or (schedule if validation else 1)
        self._passes[mode] = Pass(
            schedule, loader, interleaved_with=interleaved_with, on_batch=self._batch_arrived
        )
        return self._passes[mode]

    def end_pass(self, mode: str, only: Pass | None = None) -> None:
        """End the mode's pass; with `only`, unless another has taken that one's place."""
        if only is not None and self._passes.get(mode) is not only:
            return
        ended = self._passes.pop(mode, None)
        if ended is not None and ended.epoch is not None:
            self._release_held()
            # The time after the last step is the epoch's only while its loader was running.
            seconds = self.clock.lap() if ended.loader is not None else (0.0, 0.0, 0.0)
            self.recorder.emit(PassEnd(mode, ended.epoch, seconds))
            if self._console is not None and ended.loader is not None and self.is_open:
                self._console.pass_ended(mode, ended.waited / ended.seconds, ended.loader)

    def begin_step(self, mode: str, inputs: Sequence[Any] = (), labels: Sequence[Any] = ()) -> Step:
        started = time.perf_counter()
        if mode not in MODES:
            raise OptionError(f"`mode` is one of {listing(map(repr, MODES))}, not {mode!r}.")
        if self.step is not None:
            raise OptionError("A step cannot begin inside another. Close the first one before.")
        this_pass = self._pass_for(mode)
        if this_pass.loader is None:  # between the steps of an unwatched loop, data is fetched
            self.clock.data = started - self.clock.lap_start - self.clock.probe
        number, schedule = self.recorder.next_step[mode], this_pass.schedule
        count = number if mode == "train" else this_pass.steps
        due = bool(schedule(count)) if callable(schedule) else count % schedule == 0
        step = Step(mode, number, due and self.recorder.is_writing, not this_pass.recorded)
        step.inputs, step.labels = inputs, labels
        this_pass.give_batch(step)
        step.batch_size = tensors.first_length(inputs) or step.batch_size
        if mode == "train":
            step.metrics = learning_rates(self.setup.optimizers)
        self.step = step
        try:
            for observer in self._observers:
                observer.begin(step)
            if step.recorded:
                this_pass.recorded = True
                self._guarded(step, "preparing a step", self.backend.begin)
        except BaseException:
            self.abort_step()
            raise
        self.clock.probe += time.perf_counter() - started
        return step

    def end_step(self, error: BaseException | None = None) -> None:
        """Hand the step over. After an error it is dropped, unless a health check stopped it."""
        started, step = time.perf_counter(), self.step
        assert step is not None
        if error is not None and not isinstance(error, HealthError):
            return self.abort_step()
        this_pass = self._pass_for(step.mode)
        if this_pass.epoch is None:
            this_pass.epoch = self.recorder.next_epoch[step.mode]
            self.recorder.next_epoch[step.mode] += 1
        padded = 0 if step.padding is None else int(step.padding.sum())
        trained = self.recorder.next_step["train"]
        record = StepRecord(
            step.mode, step.number, this_pass.epoch, trained, step.batch_size - padded, step.metrics
        )
        try:
            if step.recorded:
                step.held_metrics = [held.metrics for held in self._held]
                taken = self._guarded(step, "finishing a step", self.backend.finish)
                record.entries, record.samples = taken or ([], None)
            if error is None:
                for observer in self._observers:
                    observer.end(step)
        finally:
            self.abort_step()
            this_pass.steps += 1
            self.recorder.next_step[step.mode] += 1
            now = time.perf_counter()
            self.clock.probe += now - started + step.hook_seconds
            record.seconds = self.clock.lap()
            this_pass.waited += record.seconds[0]
            this_pass.seconds += sum(record.seconds)
            self._submit(record, step.recorded)
            self.clock.probe += time.perf_counter() - self.clock.lap_start
        if error is None:
            if step.recorded:
                self.backend.confirm()
            self.recorder.deliver()

    def abort_step(self) -> None:
        step, self.step = self.step, None
        if step is not None and step.recorded:
            self.backend.release()

    def close(self, failed: bool, announce: bool = True) -> None:
        if not self.is_open:
            return
        self.is_open = False
        shutdown.unregister(self.close)
        missing_outputs: list[str] = []
        try:
            self.abort_step()
            self._patches.remove()
            self._close_observers()
            for mode in list(self._passes):
                self.end_pass(mode)
            if self._any_recorded:
                missing_outputs = [*self.backend.missing_outputs(), *self._unused_reducers()]
            for line in missing_outputs:
                self.recorder.emit(Note(line))
        finally:
            self.recorder.close(failed)
        if not failed and not self.recorder.rank:
            for line in missing_outputs:
                warnings.warn(RecordingWarning(line), stacklevel=2)
        if announce:
            self.announce()

    def announce(self) -> None:
        """Print the closing lines, once the run is closed."""
        console, self._console = self._console, None
        if console is not None and not self.recorder.is_open:
            console.closing()

    def _batch_arrived(self, this_pass: Pass) -> None:
        """A batch that is fetched inside a step is that step's, unless the network has run."""
        step = self.step
        if step is not None and self._passes.get(step.mode) is this_pass and not step.calls:
            this_pass.give_batch(step)

    def _pass_for(self, mode: str) -> Pass:
        """The running pass. Without a watched loader, training in between begins a new one."""
        current = self._passes.get(mode)
        interrupted = mode != "train" and self._last_mode == "train"
        self._last_mode = mode
        if current is None or (current.loader is None and interrupted):
            return self.begin_pass(mode)
        return current

    def _guarded(self, step: Step, doing: str, action: Callable[[Step], Any]) -> Any:
        try:
            return action(step)
        except Exception as error:
            self.backend.release()
            step.recorded = False
            self.recorder.fault(doing, error)
            return None

    def _submit(self, record: StepRecord, recorded: bool) -> None:
        if recorded:
            self._any_recorded = True
            if isinstance(self.options.reduce, Mapping):
                self._reduced.update(e.name for e in record.entries if e.kind != FINGERPRINTS)
        if self._console is not None:
            self._console.step_ended(record, self.backend.chosen)
        on_device = any(type(value) is not float for value in record.metrics.values())
        if not (on_device or self._held):
            return self.recorder.emit(record)
        self._held.append(record)
        if recorded or len(self._held) >= _MOST_HELD_STEPS:
            self._release_held()

    def _release_held(self) -> None:
        held, self._held = self._held, []
        transfer = Transfer()
        for record in held:
            transfer.add_metrics(record.metrics)
        transfer.run()
        for record in held:
            self.recorder.emit(record)

    def _unused_reducers(self) -> list[str]:
        if not isinstance(self.options.reduce, Mapping):
            return []
        return [
            f"{pattern!r} in `reduce` matches nothing that was recorded."
            for pattern in self.options.reduce
            if not any(globs.matches_series(pattern, name) for name in self._reduced)
        ]

    def _close_observers(self) -> None:
        observers, self._observers = self._observers, ()
        with contextlib.ExitStack() as stack:
            for observer in observers:
                stack.callback(observer.close)

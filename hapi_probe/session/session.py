"""One call of `fit`, `evaluate` or `predict`, or one `attach`: its passes and its steps."""

from __future__ import annotations

import functools
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import paddle

from hapi_probe.bridge import compat, hapi, ranks
from hapi_probe.bridge.functions import line_of
from hapi_probe.bridge.gradients import learning_rates
from hapi_probe.bridge.loader.watched import WatchedLoader
from hapi_probe.bridge.patch import Patches
from hapi_probe.capture.sample_rows import EvalSamples
from hapi_probe.causes.finder import CauseFinder
from hapi_probe.datacheck.first_step import FirstStep
from hapi_probe.datacheck.guard import DataGuard
from hapi_probe.errors import (
    HealthError,
    OptionError,
    ProbeError,
    RecordingWarning,
    warn,
)
from hapi_probe.interrupts import finish_all
from hapi_probe.nonfinite.detector import NonFiniteDetector
from hapi_probe.options import check_choice, is_due
from hapi_probe.record import MODES, NON_FINITE, Lack, Note, StepRecord
from hapi_probe.sandbox.process import can_fork_with, end_lost_children
from hapi_probe.session import shutdown
from hapi_probe.session.batches import BatchTracker
from hapi_probe.session.console import Console, Plan
from hapi_probe.session.dataset_numbers import Identity
from hapi_probe.session.dispatch import Dispatcher
from hapi_probe.session.held_steps import HeldSteps
from hapi_probe.session.passes import Pass, Unaccumulated
from hapi_probe.session.previews import PreviewTaker
from hapi_probe.session.profiling import Profiling
from hapi_probe.session.recorder import Recorder, WriterWaker
from hapi_probe.step import Call, Capture, Clock, LoadedBatch, Step, StepListener, TrainingSetup


class Session:
    """Turns a loop's marks into numbered steps, tells the listeners, and hands over the records.

    A loop puts its own wrappers in `patches`, which are removed when the session closes. One that
    finds its networks as it goes gives itself as `loop`: it then hears of each event first, names
    the network with `follow`, tells of its calls, and stores each step when it knows its mode.
    """

    def __init__(
        self,
        recorder: Recorder,
        setup: TrainingSetup,
        capture: Capture,
        verbose: bool,
        plan: Plan | None = None,
        *,
        loop: StepListener | None = None,
    ) -> None:
        compat.warn_if_untested(paddle.__version__)
        self.recorder, self.setup, self.capture = recorder, setup, capture
        self.options = options = recorder.options
        self.clock, self.patches = Clock(), Patches()
        self.is_open = False
        # Whether nothing will close it any more, so that it makes way for this recorder's run.
        self.is_abandoned: Callable[[Recorder], bool] = lambda successor: False
        self.if_no_steps: str | None = None  # advice
        self.before_close: Callable[[], None] = lambda: None
        self.waits = False  # the run's folder is not to be taken yet
        verbose = verbose and not recorder.rank
        self._detects = options.health == "stop" or bool(
            options.health and NON_FINITE not in options.ignore
        )
        is_hapis_loop = plan is not None and hapi.has_stock_loop(setup.model)
        self.guard = DataGuard(
            options.check,
            setup.model,
            ignore=options.ignore,
            patience=options.patience,
            verbose=verbose,
            ranks=None if recorder.rank is None else ranks.rank_and_count(),
            reporter=recorder,
            names_nan=setup.static or not self._detects,
            knows_splits=loop is None,
            is_hapis_loop=is_hapis_loop,
        )
        self._tracker = BatchTracker(recorder, may_change=not is_hapis_loop)
        self._loop = [] if loop is None else [loop]
        self._profiling = [] if options.profile is None else [Profiling(options.profile, recorder)]
        previews = [PreviewTaker(recorder, self._has_one_loader)] if options.previews else []
        self._last: list[StepListener] = [*previews, WriterWaker(recorder)]
        self._followed: dict[Capture, list[StepListener]] = {}
        if finds_calls := loop is None:
            self._followed[capture] = self._listeners_for(setup, capture)
        listeners = self._followed.get(capture, self._loop)
        self._events = Dispatcher(listeners, setup, self.clock, recorder, finds_calls)
        self._console = Console(recorder, plan or {}) if verbose else None
        self._passes: dict[str, Pass] = {}
        # Weakly: a pass holds its own, and the script may drop a loader after it.
        self._watched: weakref.WeakSet[WatchedLoader] = weakref.WeakSet()
        self._sources: dict[str, set[object]] = {}  # up to two for each mode
        self._data: dict[str, Identity] = {}  # of each mode's latest batch
        self._held, self._unaccumulated = HeldSteps(recorder), Unaccumulated()
        self._last_mode = ""
        self._have_recorded: set[Capture] = set()
        self.is_closed = False

    @property
    def step(self) -> Step | None:
        """The running step."""
        return self._events.step

    def open(self, loaders: Mapping[str, Iterable[Any]]) -> None:
        """Check the data, then take the run's folder."""
        try:
            shutdown.close_abandoned(self.recorder)
            self.is_open = True
            shutdown.register(self)
            check = functools.partial(self.guard.check_before, loaders)
            if self.recorder.rank:  # the ranks may have been joined since this was made
                self._console = None
            self.recorder.open(self, check, self.capture, waits=self.waits)
            self._events.open()
            self.clock.lap()
        except BaseException:
            self.close(failed=True, announce=False)
            raise

    def follow(self, setup: TrainingSetup, capture: Capture) -> None:
        """The next steps are of this network or program. Its listeners last until `unfollow`."""
        if capture is self.capture and capture in self._followed:
            return
        if capture not in self._followed:
            self._followed[capture] = self._listeners_for(setup, capture)
        self.setup, self.capture = setup, capture
        self._events.use(self._followed[capture], setup)

    def unfollow(self, capture: Capture) -> None:
        self._have_recorded.discard(capture)
        own = self._followed.pop(capture, [])
        shared = [*self._loop, self._tracker, self.guard, *self._profiling, *self._last]
        self._events.retire([listener for listener in own if listener not in shared])

    def remember(self, batch: LoadedBatch) -> None:
        """A batch has been fetched that may or may not feed a step."""
        with self.clock:
            self._tracker.remember(batch)

    def hand_over(self, batch: LoadedBatch) -> None:
        """Notify the listeners that `batch` will feed the next step."""
        self._data[batch.mode] = self.recorder.datasets.of_batch(batch)
        self._events.between("on_batch", batch)

    def on_call(self, step: Step, call: Call) -> None:
        self._events.on_call(step, call)

    def resubscribe(self) -> None:
        """Hear also of optimizers whose classes have been defined since the session opened."""
        self._events.subscribe()

    def watch(self, loader: Iterable[Any], mode: str, *, check: bool = False) -> WatchedLoader:
        """The loader's stand-in. With `check`, its data is checked when it is first seen."""
        started = time.perf_counter()
        if check:
            self.guard.check_before({mode: loader})
        self._watched.add(watched := self.guard.watch(loader, mode))
        watched.clock = self.clock
        watched.on_batch = self.hand_over
        if len(sources := self._sources.setdefault(mode, set())) < 2:
            sources.add(weakref.ref(self.guard.monitor_of(loader, mode).source))
        self.clock.lap_start += time.perf_counter() - started  # it belongs to no step
        return watched

    def _has_one_loader(self, mode: str) -> bool:
        return len(self._sources.get(mode, ())) == 1

    def begin_pass(
        self, mode: str, loader: Iterable[Any] | None = None, *, validation: bool = False
    ) -> Pass:
        """Begin an epoch; `validation` marks one inside `fit`, which records as rarely as it."""
        self.end_pass(mode)
        schedule = self.options.every
        if mode != "train":
            schedule = self.options.eval_every or (schedule if validation else 1)
        self._passes[mode] = Pass(mode, schedule, loader)
        return self._passes[mode]

    def loader_ended(self, mode: str, its_pass: Pass, batches: int) -> None:
        """End the pass once it has a step for each of so many batches: a loop may read ahead."""
        its_pass.batches = batches
        is_running = self.is_open and self._passes.get(mode) is its_pass
        if is_running and self.step is None and its_pass.steps >= batches:
            self.end_pass(mode)

    def end_pass(self, mode: str) -> None:
        if (ended := self._passes.pop(mode, None)) is None or ended.epoch is None:
            return
        self._held.release()
        has_loader, ended.loader = ended.loader is not None, None
        # The time after the last step is the epoch's only while its loader was running.
        seconds = self.clock.lap() if has_loader else (0.0, 0.0, 0.0)
        if ended.dataset < 0 and ended.data is not None:
            ended.dataset = self.recorder.datasets.number(mode, ended.data, is_last_chance=True)
        self.recorder.emit(ended.end(seconds))
        self._unaccumulated.add(ended)
        if not ended.is_told:
            self.tell_pass_end(mode)
        if self._console is not None and has_loader and ended.seconds:
            slowest = self.guard.slowest_parts.get(mode)
            self._console.pass_ended(mode, ended.waited / ended.seconds, slowest)

    def running_pass(self, mode: str) -> Pass | None:
        return self._passes.get(mode)

    def set_pass_metrics(self, its_pass: Pass, values: dict[str, float]) -> None:
        """Set metrics of a whole pass, which may have ended."""
        is_late = self._passes.get(its_pass.mode) is not its_pass and its_pass.epoch is not None
        is_news = is_late and any(its_pass.metrics.get(name) is None for name in values)
        its_pass.metrics.update(values)
        if is_news and self.is_open:
            self.recorder.emit(its_pass.end())

    def flush(self) -> None:
        """Hand every finished step to the writer, also those whose values are still on a device."""
        with self.clock:
            self._held.release()

    def tell_pass_end(self, mode: str) -> None:
        """By itself, for a pass whose last steps cannot be stored yet."""
        self._events.send("on_pass_end", mode)

    def begin_step(
        self,
        mode: str,
        inputs: Sequence[Any] = (),
        labels: Sequence[Any] = (),
        batch_size: int = 0,
        *,
        may_be_quiet: bool = False,
    ) -> Step:
        """With `inputs`, a step `may_be_quiet` only if its one call of the network is on those."""
        clock = self.clock
        if mode not in MODES:
            check_choice("mode", mode, MODES)
        if self._events.step is not None:
            raise OptionError("A step cannot begin inside another. Close the first one before.")
        running = self._passes.get(mode)
        data = self._data_of(mode, running is not None and running.loader is not None, inputs)
        this_pass = self._pass_for(mode, data)
        if this_pass.loader is None:  # between the steps of an unwatched loop, data is fetched
            clock.data = time.perf_counter() - clock.lap_start - clock.probe
        with clock:
            number, schedule = self.recorder.next_step[mode], this_pass.schedule
            count = number if mode == "train" else this_pass.steps
            recorded = is_due(schedule, count) and self.recorder.is_writing
            is_first = not this_pass.recorded
            step = Step(mode, number, recorded, is_first, clock, inputs, labels, batch_size, data)
            step.is_quiet = may_be_quiet and mode == "train" and not recorded
            this_pass.recorded |= recorded
            self._start(step)
        return step

    def start_step(self, step: Step, batch: LoadedBatch | None) -> None:
        """For a loop that makes its steps itself, in place of `begin_step`."""
        with self.clock:
            datasets = self.recorder.datasets
            step.data = self._data_of("eval", False) if batch is None else datasets.of_batch(batch)
            self._start(step)

    def _start(self, step: Step) -> None:
        if step.mode == "train":
            step.metrics = learning_rates(self.setup.optimizers)
        if step.recorded:
            step.held_metrics = [held.metrics for held in self._held.records]
            step.held_samples = [held.samples for held in self._held.records]
        try:
            self._events.begin_step(step)
        except BaseException as error:
            self.end_step(error)
            raise

    def end_step(
        self, error: BaseException | None = None, keep: Callable[[Step], None] | None = None
    ) -> None:
        """Store the step, or give it to `keep`. Any error but a health check's drops it."""
        if (step := self._events.step) is None:
            return
        with self.clock:
            self._events.leave_step()
            if error is not None and not isinstance(error, HealthError):
                try:
                    return self._events.send_to_all("on_step_error", step, error)
                finally:
                    self.forget_calls(step)
            if step.recorded:
                self._have_recorded.add(self.capture)
            try:
                self._events.end_step(step)
            except (ProbeError, Warning):
                (keep or self.store)(step)
                raise
            except BaseException as interrupt:
                self._events.send_to_all("on_step_error", step, interrupt)
                raise
            (keep or self.store)(step)
            if keep is None and (this_pass := self._passes[step.mode]).steps == this_pass.batches:
                self.end_pass(step.mode)
            if error is None:
                self.recorder.deliver()

    def close(self, failed: bool, announce: bool = True) -> None:
        """Leave nothing behind. If it is interrupted, another call goes on with it."""
        if self.is_closed:
            return
        missing: list[str] = []
        finish_all(
            self.before_close,
            lambda: setattr(self, "is_open", False),
            self.patches.remove,
            end_lost_children,
            *(watched.close for watched in self._watched),
            self._events.close,
            lambda: finish_all(*(functools.partial(self.end_pass, mode) for mode in self._passes)),
            lambda: missing.extend(self._note_missing(failed)),
            lambda: self.recorder.close(self, failed),
            lambda: shutdown.unregister(self),
            lambda: setattr(self, "is_closed", True),
        )
        for line in missing if not (failed or self.recorder.rank) else ():
            warn(RecordingWarning(line))
        if announce:
            self.announce()

    def announce(self) -> None:
        """Print the closing lines, once the run is closed."""
        console, self._console = self._console, None
        if console is not None and not self.recorder.is_open:
            console.closing()

    def _listeners_for(self, setup: TrainingSetup, capture: Capture) -> list[StepListener]:
        options, recorder = self.options, self.recorder
        listeners: list[StepListener] = [*self._loop, self._tracker]
        if options.health:  # ahead of the capture, whose own calls of the loss it is not to see
            listeners.append(CauseFinder(setup, options, recorder))
        listeners += [capture, EvalSamples(setup, recorder)]
        if options.check == "quick" and not (setup.static or can_fork_with(setup.network)):
            listeners.append(FirstStep(setup, self.guard))
        listeners += [self.guard, *self._profiling]
        if self._detects:
            # A network that was found without an optimizer may only be evaluated.
            can_stop = bool(not self._loop or setup.optimizers or setup.static)
            stops = options.health == "stop" and can_stop
            listeners.append(NonFiniteDetector(setup, stops, recorder))
        return [*listeners, *self._last]

    def _data_of(self, mode: str, is_fed: bool, inputs: Sequence[Any] = ()) -> Identity | None:
        """Without a loader, the user's line stands for the dataset. Training needs no line."""
        if is_fed:
            return self._data.get(mode)
        line = None if mode == "train" else line_of(sys._getframe())
        return self.recorder.datasets.of_line(line, inputs[0] if inputs and line else None)

    def _pass_for(self, mode: str, data: Identity | None) -> Pass:
        """Return the running pass. Without a loader, training or other data begins a new one."""
        current = self._passes.get(mode)
        was_training, self._last_mode = self._last_mode == "train", mode
        if current is None:
            return self.begin_pass(mode)
        is_unmarked = current.loader is None and mode != "train"
        if is_unmarked and (was_training or current.data not in (None, data)):
            return self.begin_pass(mode)
        return current

    def store(self, step: Step, seconds: tuple[float, float, float] | None = None) -> None:
        """Add a step that has ended to its pass. `seconds` are its own, if it has waited."""
        recorder, mode, this_pass = self.recorder, step.mode, self._pass_for(step.mode, step.data)
        if this_pass.epoch is None:
            this_pass.epoch = recorder.next_epoch[mode]
            recorder.next_epoch[mode] += 1
        if this_pass.dataset < 0 and (data := this_pass.data or step.data) is not None:
            this_pass.data, this_pass.dataset = data, recorder.datasets.number(mode, data)
        size, seconds = step.batch_size, seconds or self.clock.lap()
        for batch in step.batches:
            if (rows := batch.real_rows) is not None:
                size -= batch.size - len(rows)
        counters = step.number, this_pass.epoch, recorder.next_step["train"], size
        record = StepRecord(mode, *counters, step.metrics, seconds, step.entries, step.samples)
        record.dataset = this_pass.dataset
        recorder.next_step[mode] += 1
        this_pass.steps += 1
        this_pass.waited += record.seconds[0]
        this_pass.seconds += sum(record.seconds)
        self.forget_calls(step)
        if recorder.is_waiting and not (self.waits or self.capture.has_unknown_names):
            recorder.take_folder(together=step.recorded)
        if self._console is not None and not recorder.is_waiting:
            self._console.step_ended(record, self.capture.chosen)
        self._held.add(record, step.recorded)

    @staticmethod
    def forget_calls(step: Step) -> None:
        """They hold tensors in cycles, of which those through a gradient hook are never freed."""
        for call in step.calls:
            call.args, call.kwargs, call.output, call.frame = (), {}, None, None
        step.calls, step.trace_calls = [], lambda: None

    def _note_missing(self, failed: bool) -> list[str]:
        # What one network or program lacks, another may have given.
        each = [own.missing_outputs() for own in self._followed if own in self._have_recorded]
        lines = [line for line in (each[0] if each else ()) if all(line in own for own in each)]
        if not (self._last_mode or failed) and self.if_no_steps is not None:
            lines.append(f"Nothing was recorded, because the loop had no steps. {self.if_no_steps}")
        for line in lines:
            self.recorder.emit(line if isinstance(line, Lack) else Note(line))
        for note in self._unaccumulated.notes(self.recorder.not_averaged):
            self.recorder.emit(note)
        if self.recorder.is_waiting and not failed:
            self.recorder.take_folder(together=True)
        return list(map(str, lines))

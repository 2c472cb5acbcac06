"""`Session`, which records one `fit`, `evaluate`, `predict` or `attach`."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import paddle

from hapi_probe.bridge import compat, hapi, ranks, training
from hapi_probe.bridge.patch import Patches
from hapi_probe.capture.samples.sample_rows import EvalSamples
from hapi_probe.common.interrupts import finish_all
from hapi_probe.common.text import sentence, translated
from hapi_probe.datacheck.first_step import FirstStep
from hapi_probe.datacheck.guard import DataGuard
from hapi_probe.errors import (
    RecordingWarning,
    warn,
)
from hapi_probe.loader.batches import BatchTracker
from hapi_probe.loader.waiting import FetchedBatch, WaitingBatches
from hapi_probe.loader.watched import WatchedLoader
from hapi_probe.record import NON_FINITE, FinishedStep, Lack, Note
from hapi_probe.rerun.nonfinite.detector import NonFiniteDetector
from hapi_probe.rerun.sandbox.process import can_fork_with, end_lost_children
from hapi_probe.schedule import Schedule
from hapi_probe.session import shutdown
from hapi_probe.session.console import Console, Plan
from hapi_probe.session.dispatch import Dispatcher
from hapi_probe.session.held_steps import HeldSteps
from hapi_probe.session.input_scales import InputScales
from hapi_probe.session.memory import memory_listeners
from hapi_probe.session.passes import Pass, Passes
from hapi_probe.session.plain_steps import PlainSteps
from hapi_probe.session.previews import PreviewTaker
from hapi_probe.session.profiling import Profiling
from hapi_probe.session.recorder import Recorder, WriterWaker
from hapi_probe.session.segments import TrainedFinder
from hapi_probe.session.steps import Steps
from hapi_probe.session.suspects import Suspects
from hapi_probe.step import Call, Capture, Clock, Step, StepListener, TrainingSetup
from hapi_probe.trace.checkpoints.listener import CheckpointSteps
from hapi_probe.trace.given_inputs import InputSteps
from hapi_probe.trace.listener import Tracing


class Session:
    """Creates and connects the parts that record one call, and removes them when it ends.

    A loop from `loops/` drives the session. It calls `open`, marks epochs with `passes.begin` and
    `passes.end`, marks steps with `steps.begin` and `steps.end`, and calls `close`. It puts its own
    wrappers in `patches`, which `close` removes.

    The listeners that `_listeners_for` creates fill in each inspected `Step`. Every step that ends
    becomes a `FinishedStep`, which goes to the `recorder`. The recorder belongs to the Probe, and
    outlives the session.

    The automatic loop of `probe.attach()` finds its networks while it runs, and passes a listener
    as `loop`, which gets each event first. That loop names the current network with `follow`,
    reports its calls with `on_call`, and calls `steps.settle` once it knows a step's mode.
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
        self.clock, self.patches, self.schedule = Clock(), Patches(), Schedule(options)
        self.is_open = False
        # The loop sets the next four. `is_abandoned` returns True if nothing else will close this
        # session, so that it must be closed before a session of `successor` opens.
        self.is_abandoned: Callable[[Recorder], bool] = lambda successor: False
        self.if_no_steps: str | None = None  # advice for the user, if the loop ends without a step
        self.before_close: Callable[[], None] = lambda: None
        self.waits = False  # do not take the run's folder yet
        verbose = verbose and not recorder.rank
        self._detects_nan = options.health == "stop" or bool(
            options.health and NON_FINITE not in options.ignore
        )
        is_hapis_loop = plan is not None and hapi.has_stock_loop(setup.model)
        self.guard = DataGuard(
            options.check,
            setup.model,
            recorder.runner,
            patience=options.patience,
            verbose=verbose,
            ranks=None if recorder.rank is None else ranks.rank_and_count(),
            on_note=recorder.emit,
            names_nan=setup.static or not self._detects_nan,
            knows_splits=loop is None,
            is_hapis_loop=is_hapis_loop,
            compares_datasets=is_hapis_loop,
        )
        self._tracker = BatchTracker(recorder, may_change=not is_hapis_loop)
        self._loop = [] if loop is None else [loop]
        self._profiling: list[StepListener] = []
        if options.profile is not None:
            self._profiling = [Profiling(options.profile, recorder, lambda: self.setup)]
        previews = (
            [PreviewTaker(recorder, self.schedule, self._has_one_loader)]
            if options.previews
            else []
        )
        # These listeners come last, and are shared by all networks.
        self._last_listeners: list[StepListener] = [
            *previews,
            *([InputScales(self.guard, recorder)] if options.check and not is_hapis_loop else []),
            Suspects(recorder, self.clock, lambda: self.setup.network),
            *memory_listeners(recorder, self.schedule, lambda: self.setup),
            WriterWaker(recorder),
        ]
        self._followed: dict[Capture, list[StepListener]] = {}
        if finds_calls := loop is None:
            self._followed[capture] = self._listeners_for(setup, capture)
        listeners = self._followed.get(capture, self._loop)
        self._events = Dispatcher(listeners, setup, self.clock, recorder, finds_calls)
        self._plain = PlainSteps(
            self._events, self._tracker, loop, self.clock, recorder.wake_writer
        )
        self._plain.use(listeners)
        self._console = Console(recorder, self.schedule, plan or {}) if verbose else None
        # Held weakly: a running pass holds its loader, and the script may drop it afterwards.
        self._watched: weakref.WeakSet[WatchedLoader] = weakref.WeakSet()
        self._sources: dict[str, set[object]] = {}  # at most two loaders of each mode
        self._held = HeldSteps(recorder)
        self.passes = Passes(recorder, self.clock, self._held, self._pass_ended)
        self.steps = Steps(
            recorder,
            self.clock,
            self.schedule,
            self.passes,
            self._events,
            self._plain,
            self._tracker,
            self._step_finished,
        )
        self.is_closed = False

    def open(self, loaders: Mapping[str, Iterable[Any]]) -> None:
        """Check the data of `loaders`, open the run, and start to receive events."""
        try:
            shutdown.close_abandoned(self.recorder)
            self.is_open = True
            shutdown.register(self)
            check = functools.partial(self.guard.check_before, loaders)
            if self.recorder.rank:  # the distributed job may have started after `__init__`
                self._console = None
            self.recorder.open(self, check, self.capture, waits=self.waits)
            self.recorder.checkpoints.open(self)
            self._events.open()
            if self._events.calls is not None or self._loop:
                training.subscribe(self._plain, self.setup.optimizers, clearing=False)
            self.clock.lap()
        except BaseException:
            self.close(failed=True, announce=False)
            raise

    def follow(self, setup: TrainingSetup, capture: Capture) -> None:
        """Switch to the listeners of this network or program. They last until `unfollow`."""
        if capture is self.capture and capture in self._followed:
            return
        if capture not in self._followed:
            self._followed[capture] = self._listeners_for(setup, capture)
        self._use(setup, capture, self._followed[capture])

    def _use(self, setup: TrainingSetup, capture: Capture, listeners: list[StepListener]) -> None:
        self._plain.report()
        self.setup, self.capture = setup, capture
        self._events.use(listeners, setup)
        self._plain.use(listeners)
        self.schedule.inspect_within(0)  # other listeners planned the next inspected step

    def unfollow(self, capture: Capture) -> None:
        """Close the listeners that belong only to the network or program of `capture`."""
        own = self._followed.pop(capture, [])
        if capture is self.capture:
            self._use(
                TrainingSetup(None, static=True),
                Capture(),
                [*self._loop, self._tracker, self.guard, *self._last_listeners],
            )
        shared = [*self._loop, self._tracker, self.guard, *self._profiling, *self._last_listeners]
        self._events.retire([listener for listener in own if listener not in shared])

    def remember(self, fetched: FetchedBatch) -> WaitingBatches[Any]:
        """Note a batch that has just been fetched. Return all those that have fed no step yet."""
        with self.clock:
            self._tracker.remember(fetched)
        return self._tracker.waiting

    def on_call(self, step: Step, call: Call) -> None:
        """Add a call of the network that the loop has detected to `step`."""
        self._events.on_call(step, call)

    def put_in_opening(self, words: str) -> bool:
        """Have the console's first line begin with `words`. Return False unless that comes next."""
        if self._console is None or self._console.has_begun or self._waits_for_names:
            return False
        self._console.found = words
        return True

    @property
    def _waits_for_names(self) -> bool:
        return self.waits or self.capture.has_unknown_names

    def resubscribe(self) -> None:
        """Also watch the optimizer classes that were defined after the session opened."""
        self._events.subscribe()

    def watch(self, loader: Iterable[Any], mode: str, *, check: bool = False) -> WatchedLoader:
        """Wrap `loader` so that its batches are reported. With `check`, check a new one's data."""
        started = time.perf_counter()
        if check:
            self.guard.check_before({mode: loader})
        self._watched.add(watched := self.guard.watch(loader, mode))
        watched.clock = self.clock
        watched.on_batch = self.steps.hand_over
        if len(sources := self._sources.setdefault(mode, set())) < 2:
            sources.add(weakref.ref(self.guard.monitor_of(loader, mode).source))
        self.clock.lap_start += time.perf_counter() - started  # this time belongs to no step
        return watched

    def _has_one_loader(self, mode: str) -> bool:
        return len(self._sources.get(mode, ())) == 1

    def loader_ended(self, its_pass: Pass, batches: int) -> None:
        """Note that the loader of `its_pass` is exhausted, after giving `batches` batches.

        The pass ends only once it has a step for each batch, because a loop may read ahead.
        """
        its_pass.batches = batches
        is_running = self.is_open and self.passes.running.get(its_pass.mode) is its_pass
        if is_running and self.steps.running is None and its_pass.steps >= batches:
            self.passes.end(its_pass.mode)

    def _pass_ended(self, ended: Pass, had_loader: bool) -> None:
        if not ended.is_end_sent:
            self.send_pass_end(ended.mode)
        if self._console is not None and had_loader and ended.seconds:
            self._console.pass_ended(ended, self.guard.slowest_parts.get(ended.mode))

    def flush(self) -> None:
        """Hand every finished step to the writer, also those whose values are still on a device."""
        with self.clock:
            self._held.release()

    def send_pass_end(self, mode: str) -> None:
        """Send `on_pass_end`. A loop may do so early, while the pass's last steps are pending."""
        self._plain.report()
        self._events.send("on_pass_end", mode)

    def close(self, failed: bool, announce: bool = True) -> None:
        """Remove all hooks and patches, store what is pending, and release the run.

        If Ctrl-C interrupts this, calling it again finishes the work.
        """
        if self.is_closed:
            return
        missing: list[str] = []
        finish_all(
            self.before_close,
            lambda: setattr(self, "is_open", False),
            self.patches.remove,
            end_lost_children,
            *(watched.close for watched in self._watched),
            lambda: training.unsubscribe(self._plain),
            self._plain.leave,
            self._held.release,
            self._plain.report,
            self.recorder.check_summaries,
            self._events.close,
            lambda: self.recorder.checkpoints.close(self, failed),
            self.passes.close,
            self._tracker.waiting.clear,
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
        """Return the listeners for one network or program, in the order in which they run."""
        options, recorder = self.options, self.recorder
        listeners: list[StepListener] = [*self._loop, self._tracker]
        graph = getattr(capture, "graph", None)
        program = graph.program if graph is not None and setup.model is None else None
        listeners.append(TrainedFinder(recorder.segments, setup, program))
        # These come before the capture, so that they do not see its own calls of the loss. Only
        # rank 0 has them, because every rank runs the same script.
        if options.health and not recorder.rank:
            state = recorder.networks.of(setup.network)
            saves, report = recorder.checkpoints, lambda: self._plain.report()
            tracing = Tracing(setup, options, recorder, state, self.schedule)
            after_load = tracing.after_load
            listeners += [CheckpointSteps(saves, setup, capture, self.schedule, report, after_load)]
            listeners += [tracing, InputSteps(recorder.given_inputs, setup, graph, recorder)]
        listeners += [capture, EvalSamples(setup, recorder)]
        if options.check == "quick" and not (setup.static or can_fork_with(setup.network)):
            listeners.append(FirstStep(setup, self.guard, self.schedule))
        listeners += [self.guard, *self._profiling]
        if self._detects_nan:
            # A network that was found without an optimizer may only be evaluated.
            can_stop = bool(not self._loop or setup.optimizers or setup.static)
            stops = options.health == "stop" and can_stop
            listeners.append(NonFiniteDetector(setup, stops, recorder, self.guard.rerun_permit))
        return [*listeners, *self._last_listeners]

    def _step_finished(self, step: Step, record: FinishedStep) -> None:
        """Send a step's `record` on to the recorder, and take the folder if the wait is over."""
        recorder = self.recorder
        if recorder.is_waiting and not self._waits_for_names:
            recorder.take_folder(together=step.recorded)
        if self._console is not None and not recorder.is_waiting:
            self._console.step_ended(record, self.capture.chosen)
        self._held.add(record, step.recorded)

    def _note_missing(self, failed: bool) -> list[str]:
        """Add notes on what was never recorded, and return the messages to warn of."""
        # A name is missing only if none of the networks or programs gave it.
        each = [own.missing_outputs() for own in self._followed if own.has_recorded]
        lines = [line for line in (each[0] if each else ()) if all(line in own for own in each)]
        if not (self.passes.last_mode or failed) and self.if_no_steps is not None:
            lines.append(
                sentence(
                    "Nothing was recorded, because the loop had no steps. {advice}",
                    advice=translated(self.if_no_steps),
                )
            )
        for line in lines:
            self.recorder.emit(line if isinstance(line, Lack) else Note(line))
        for note in self.passes.notes():
            self.recorder.emit(note)
        if self.recorder.is_waiting and not failed:
            self.recorder.take_folder(together=True)
        return list(map(str, lines))

"""The fast path for plain steps, which are most training steps: a NaN check and no events."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import paddle

from hapi_probe.bridge import tensors, training
from hapi_probe.bridge.gradients import learning_rates
from hapi_probe.loader.batches import BatchTracker
from hapi_probe.loader.source import weak_reference
from hapi_probe.rerun.nonfinite.detector import NonFiniteDetector
from hapi_probe.session.dispatch import Dispatcher
from hapi_probe.step import Call, Clock, Step, StepListener


class PlainSteps:
    """Runs the plain steps of a session, calling the `NonFiniteDetector` instead of all listeners.

    During a plain step it replaces the `Dispatcher` as the `training.Subscriber`. If the step goes
    wrong or is unusual, `inspect` hands it to the `Dispatcher`. Otherwise the listeners get only
    its metrics, at the next `report`. The automatic `loop` still gets every backward pass and
    update, because it finds its steps by them.
    """

    def __init__(
        self,
        events: Dispatcher,
        tracker: BatchTracker,
        loop: StepListener | None,
        clock: Clock,
        wake_writer: Any,
    ) -> None:
        self._events, self._tracker, self._loop = events, tracker, loop
        self._detector: NonFiniteDetector | None = None
        self.wants_clearing = loop is not None
        self._clock, self._wake_writer = clock, wake_writer
        events.on_plain_call = self._called
        self.step: Step | None = None  # the running step, if it is plain
        self.thread: int | None = None  # set during a plain step
        self._scaled: list[paddle.Tensor] = []
        self._metrics: list[dict[str, Any]] = []  # both lists cover the steps since `report`
        self._updates: list[Any] = []

    def use(self, listeners: Sequence[StepListener]) -> None:
        """Find the `NonFiniteDetector` among `listeners`, which follow the next steps."""
        self._detector = next((x for x in listeners if isinstance(x, NonFiniteDetector)), None)

    def begin(self, step: Step) -> None:
        """Start a plain step. If it has `inputs`, its one call is on them, and is not hooked."""
        events = self._events
        self.step, self.thread, step.match_batches = (
            step,
            threading.get_ident(),
            self._match_batches,
        )
        events.thread, events.wants_clearing, self._scaled = None, False, []
        if self._detector is not None:
            self._call_timed(self._detector.on_step_begin, step, not step.inputs)
        if not step.inputs and events.calls is not None:
            events.calls.start(step)

    def end(self, step: Step) -> bool:
        """Check and end the step. Return False if it has to be inspected after all."""
        loss, calls = step.metrics.get("loss"), step.calls
        if (type(loss) is float and not math.isfinite(loss)) or len(calls) > 1 or step.per_sample:
            return False
        rows = calls[0].size if calls else tensors.first_length(step.inputs) or 0
        if self._detector is not None:
            self._call_timed(self._detector.on_step_end, step)
        if self.step is None or not self._tracker.end_plain_step(rows):
            return False
        step.batch_size = step.batch_size or rows
        self._metrics.append(step.metrics)
        self.leave()
        return True

    def leave(self) -> None:
        """Stop following the plain step, and let the `Dispatcher` get the events again."""
        events = self._events
        if events.calls is not None:
            events.calls.stop()
        self.step = self.thread = None
        events.thread, events.wants_clearing = threading.get_ident(), True

    def inspect(self) -> None:
        """Hand the running plain step, if there is one, to the listeners."""
        if (step := self.step) is not None:
            self.step = self.thread = None
            with self._clock:
                self.report()
                self._events.join_step(step, self._detector, self._scaled)
            self._scaled = []

    def report(self) -> None:
        """Notify the listeners of the plain steps that have ended."""
        if self._metrics:
            metrics, updates, self._metrics, self._updates = self._metrics, self._updates, [], []
            self._events.send(
                "on_plain_steps",
                metrics,
                [o for o in (each() for each in updates) if o is not None],
            )

    def loss_scaled(self, scaler: paddle.amp.GradScaler, loss: paddle.Tensor) -> None:
        if self.step is not None:
            self.step.scaler = scaler
            self._scaled.append(loss)

    def before_backward(self, roots: Sequence[paddle.Tensor]) -> None:
        losses, self._scaled = self._scaled or roots, []
        if self._loop is not None:
            self._call_timed(self._loop.on_before_backward, self.step, losses)
        if self._detector is not None:
            self._call_timed(self._detector.on_before_backward, self.step, losses)
        if training.here.running:  # inside an update, as with LBFGS
            self.inspect()
        self._wake_writer()

    def on_event(self, event: str, *args: Any) -> None:
        """Handle an event of `bridge.training`, other than the start of a backward pass."""
        # The step may have been handed to the listeners since the event began.
        if self.step is None:
            return self._events.on_event(event, *args)
        if self._loop is not None:
            self._call_timed(getattr(self._loop, event), self.step, *args)
        if event == "on_before_update":
            self._updates.append(weak_reference(args[0]))
            if (setup := self._events.setup).model is None:  # as the `Dispatcher` does
                self.step.metrics.update(
                    learning_rates(setup.optimizers, args[0], self.step.logged)
                )
            if self._detector is not None:
                self._call_timed(self._detector.on_before_update, self.step, args[0])

    def _called(self, step: Step, call: Call) -> None:
        call.size = tensors.first_length([*call.args, call.kwargs]) or 0
        if self._detector is not None:
            self._call_timed(self._detector.on_forward, step, call)

    def _call_timed(self, method: Any, *args: Any) -> None:
        """Call a listener's `method`, count its time as the Probe's, and report its exception."""
        clock, started = self._clock, perf_counter()
        spent = clock.probe
        try:
            method(*args)
        except Exception as error:
            self._events.on_fault(method, error)
        clock.probe = spent + perf_counter() - started

    def _match_batches(self) -> None:
        """Stand in for `Step.match_batches`, which works only once the step is inspected."""
        if (step := self.step) is not None:
            step.match_batches = lambda: None
            self.inspect()
            step.match_batches()

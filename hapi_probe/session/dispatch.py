"""Send the events of inspected steps to the listeners, time them, and catch their exceptions."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from hapi_probe.bridge import tensors, training
from hapi_probe.bridge.calls import NetworkCalls
from hapi_probe.bridge.gradients import learning_rates
from hapi_probe.common.interrupts import finish_all
from hapi_probe.errors import OUTSIDE_ERRORS, ProbeError, best_effort
from hapi_probe.step import (
    Call,
    Capture,
    Clock,
    RecorderProtocol,
    Step,
    StepListener,
    TrainingSetup,
)

_EVENTS = [name for name in vars(StepListener) if name.startswith("on_")]
_Table = dict[str, list[Callable[..., None]]]  # each event's handlers


class Dispatcher:
    """Calls the `StepListener` methods of one session's listeners.

    Events come from three places: `Steps` begins and ends a step, `calls` reports each call of the
    network, and `bridge.training` reports backward passes and updates. For the last, this class is
    a `training.Subscriber`. During a plain step `PlainSteps` gets those events instead.
    """

    def __init__(
        self,
        listeners: Sequence[StepListener],
        setup: TrainingSetup,
        clock: Clock,
        recorder: RecorderProtocol,
        finds_calls: bool = True,
    ) -> None:
        self._clock, self._recorder = clock, recorder
        self._tables: dict[tuple[StepListener, ...], _Table] = {}
        self._is_dynamic, self._is_open = not (setup.static and finds_calls), False
        self.use(listeners, setup)
        has_calls = finds_calls and not setup.static
        self.calls = NetworkCalls(setup.network, self.on_call) if has_calls else None
        self._unscaled: list[paddle.Tensor] = []  # the losses that were given to the GradScaler
        self.step: Step | None = None  # the running step, if it is inspected
        # None during a plain step, to get no events.
        self.thread: int | None = threading.get_ident()
        self.wants_clearing = True
        self.on_plain_call: Callable[[Step, Call], None] = lambda step, call: None

    def use(self, listeners: Sequence[StepListener], setup: TrainingSetup) -> None:
        """Send the events to `listeners` from now on. Earlier listeners still get `close`."""
        if (key := tuple(listeners)) not in self._tables:
            self._tables[key] = {event: _handlers_of(listeners, event) for event in _EVENTS}
        self.setup, self._handlers = setup, self._tables[key]
        self._captures = [each for each in listeners if isinstance(each, Capture)]

    def retire(self, listeners: Sequence[StepListener]) -> None:
        """Close listeners that will get no more events, and drop the references to them."""
        self._tables = {
            key: table for key, table in self._tables.items() if set(listeners).isdisjoint(key)
        }
        self._call_all(_handlers_of(listeners, "close"), ())

    def open(self) -> None:
        self._is_open = True
        if self.calls is not None:
            self.calls.open()
        self.subscribe()

    def subscribe(self) -> None:
        """Subscribe to `bridge.training`, or do so again to wrap new optimizer classes."""
        if self._is_dynamic and self._is_open:
            training.unsubscribe(self)
            clearing = bool(self._handlers["on_gradients_cleared"])
            training.subscribe(self, self.setup.optimizers, clearing=clearing)

    def close(self) -> None:
        self.step, self._is_open = None, False
        training.unsubscribe(self)
        if self.calls is not None:
            self.calls.close()
        everyone = dict.fromkeys(listener for key in self._tables for listener in key)
        self._call_all(_handlers_of(list(everyone), "close"), ())

    def begin_step(self, step: Step) -> None:
        self.step, self.thread, self._unscaled = step, threading.get_ident(), []
        self._call_each(self._handlers["on_step_begin"], (step,))
        if self.calls is not None:
            self.calls.start(step)

    def join_step(
        self, step: Step, notified: StepListener | None, scaled: list[paddle.Tensor]
    ) -> None:
        """Start to inspect a running plain step, by sending the events that were skipped.

        The listener `notified` has had them already. `scaled` holds the losses that were given to
        the GradScaler so far.
        """
        self.step, self.thread, self.wants_clearing = step, threading.get_ident(), True
        calls, step.calls, self._unscaled = step.calls, [], scaled
        begins, forwards = (
            [each for each in self._handlers[event] if each.__self__ is not notified]  # type: ignore[attr-defined]
            for event in ("on_step_begin", "on_forward")
        )
        self._call_each(begins, (step,))
        for call in calls:
            step.calls.append(call)
            self._call_each(forwards, (step, call))

    def leave_step(self) -> None:
        """Stop following the step, so that the listeners' own use of the network is not in it."""
        self.step = None
        if self.calls is not None:
            self.calls.stop()

    def set_aside(self) -> Callable[[], None]:
        """Suspend the running step, and return a function that resumes it."""
        step, unscaled, self.step = self.step, self._unscaled, None

        def resume() -> None:
            self.step, self._unscaled = step, unscaled

        return resume

    def end_step(self, step: Step) -> None:
        for capture in self._captures if step.recorded else ():
            capture.has_recorded = True
        self._call_each(self._handlers["on_step_end"], (step,))

    def send(self, event: str, *args: Any) -> None:
        """Call the listeners' method named `event`, and count the time as the Probe's."""
        if handlers := self._handlers[event]:
            with self._clock:
                self._call_each(handlers, args)

    def send_to_all(self, event: str, *args: Any) -> None:
        """Send an event at which listeners clean up: each gets it, even if another one raises."""
        self._call_all(self._handlers[event], args)

    def on_event(self, event: str, *args: Any) -> None:
        """Send `event` with the running step, or None, as its first argument."""
        if handlers := self._handlers[event]:
            with self._clock:
                self._call_each(handlers, (self.step, *args))
        if event == "on_before_update" and self.step is not None and self.step.mode == "train":
            # A loop may set the learning rate between its forward pass and its update.
            self.step.metrics.update(
                learning_rates(self.setup.optimizers, args[0], self.step.logged)
            )

    def loss_scaled(self, scaler: paddle.amp.GradScaler, loss: paddle.Tensor) -> None:
        if self.step is not None:
            self.step.scaler = scaler
            self._unscaled.append(loss)

    def before_backward(self, roots: list[paddle.Tensor]) -> None:
        scaled = self.step is not None and self.step.scaler is not None
        losses, self._unscaled = self._unscaled if scaled else roots, []
        self.on_event("on_before_backward", losses)

    def on_call(self, step: Step, call: Call) -> None:
        """Add a call of the network to `step`, and send `on_forward` unless the step is plain."""
        call.has_gradient = paddle.is_grad_enabled()
        if step.calls:
            given = tensors.arrays_in([*call.args, *call.kwargs.values()])
            call.values_so_far = step.calls[-1].values_so_far + sum(map(tensors.count_of, given))
        step.calls.append(call)
        if (old := step.call_to_forget()) is not None:
            old.args, old.kwargs, old.output, old.frame = (), {}, None, None
        if self.thread is None:
            self.on_plain_call(step, call)
        else:
            self.send("on_forward", step, call)

    def _call_all(self, handlers: Sequence[Callable[..., None]], args: tuple[Any, ...]) -> None:
        finish_all(*(functools.partial(self._call_each, [handler], args) for handler in handlers))

    def _call_each(self, handlers: Sequence[Callable[..., Any]], args: tuple[Any, ...]) -> None:
        for handler in handlers:
            try:
                handler(*args)
            except Exception as error:
                self.on_fault(handler, error)

    def on_fault(self, handler: Any, error: Exception) -> None:
        """Report a listener's `error` as a fault, or raise it if it is meant for the user."""
        if isinstance(error, ProbeError | Warning):  # the user's filter may raise a warning
            raise error
        listener = handler.__self__
        records = isinstance(listener, Capture)
        on_fault = self._recorder.fault if records else self._recorder.check_fault
        doing = f"running {type(listener).__name__}.{handler.__name__}"
        with best_effort(doing, on_fault, expected=OUTSIDE_ERRORS):
            raise error


def _handlers_of(listeners: Sequence[StepListener], event: str) -> list[Callable[..., None]]:
    """Return the bound method `event` of each listener that overrides it."""
    overriding = (
        x for x in listeners if getattr(type(x), event) is not getattr(StepListener, event)
    )
    return [getattr(listener, event) for listener in overriding]

"""Send each event to the listeners that want it, timing them and catching their faults."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from hapi_probe.bridge import training
from hapi_probe.bridge.calls import NetworkCalls
from hapi_probe.errors import OUTSIDE_ERRORS, ProbeError, best_effort
from hapi_probe.interrupts import finish_all
from hapi_probe.step import Call, Capture, Clock, Reporter, Step, StepListener, TrainingSetup

_EVENTS = [name for name in vars(StepListener) if not name.startswith("_")]


class Dispatcher:
    """The stream of events of one session. It is the session's subscriber to `bridge.training`."""

    def __init__(
        self,
        listeners: Sequence[StepListener],
        setup: TrainingSetup,
        clock: Clock,
        reporter: Reporter,
    ) -> None:
        self._setup, self._clock, self._reporter = setup, clock, reporter
        self._handlers = {
            event: [
                getattr(listener, event)
                for listener in listeners
                if getattr(type(listener), event) is not getattr(StepListener, event)
            ]
            for event in _EVENTS
        }
        self._calls = None if setup.static else NetworkCalls(setup.network, self._on_call)
        self._unscaled: list[paddle.Tensor] = []
        self.step: Step | None = None
        self.thread = threading.get_ident()

    def open(self) -> None:
        if self._calls is not None:
            self._calls.open()
            clearing = bool(self._handlers["on_gradients_cleared"])
            training.subscribe(self, self._setup.optimizers, clearing=clearing)

    def close(self) -> None:
        self.step = None
        training.unsubscribe(self)
        if self._calls is not None:
            self._calls.close()
        self.send_to_all("close")

    def begin_step(self, step: Step) -> None:
        self.step, self.thread, self._unscaled = step, threading.get_ident(), []
        self.send("on_step_begin", step)
        if self._calls is not None:
            self._calls.start(step)

    def leave_step(self) -> None:
        """From here on, what the listeners do with the network makes no events."""
        self.step = None
        if self._calls is not None:
            self._calls.stop()

    def send(self, event: str, *args: Any) -> None:
        if handlers := self._handlers[event]:
            with self._clock:
                for handler in handlers:
                    self._call(handler, args)

    def send_to_all(self, event: str, *args: Any) -> None:
        """For the events at which listeners clean up: one that raises holds up no other."""
        finish_all(*(lambda h=handler: self._call(h, args) for handler in self._handlers[event]))  # type: ignore[misc]

    def between(self, event: str, *args: Any) -> None:
        self.send(event, self.step, *args)

    def loss_scaled(self, scaler: paddle.amp.GradScaler, loss: paddle.Tensor) -> None:
        if self.step is not None:
            self.step.scaler = scaler
            self._unscaled.append(loss)

    def before_backward(self, roots: list[paddle.Tensor]) -> None:
        scaled = self.step is not None and self.step.scaler is not None
        losses, self._unscaled = self._unscaled if scaled else roots, []
        self.between("on_before_backward", losses)

    def _on_call(self, step: Step, call: Call) -> None:
        call.has_gradient = paddle.is_grad_enabled()
        step.calls.append(call)
        if (old := step.call_to_forget()) is not None:
            old.args, old.kwargs, old.output, old.frame = (), {}, None, None
        self.send("on_forward", step, call)

    def _call(self, handler: Callable[..., None], args: tuple[Any, ...]) -> None:
        try:
            handler(*args)
        except (ProbeError, Warning):  # meant for the user, whose filter may raise a warning
            raise
        except Exception:
            listener = handler.__self__  # type: ignore[attr-defined]
            records = isinstance(listener, Capture)
            on_fault = self._reporter.fault if records else self._reporter.check_fault
            doing = f"running {type(listener).__name__}.{handler.__name__}"
            with best_effort(doing, on_fault, expected=OUTSIDE_ERRORS):
                raise

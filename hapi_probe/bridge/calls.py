"""Notice each call of the network during a step."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn import Layer

from hapi_probe.bridge import layers
from hapi_probe.bridge.patch import Patches
from hapi_probe.bridge.training import here
from hapi_probe.bridge.watcher import compiles
from hapi_probe.step import Call, Step


class NetworkCalls:
    """Tells `on_call` of each outermost call between `start` and `stop`.

    `network.forward(x)` and a method such as `network.encode(x)` fire no hook of the network. On a
    recorded step they are noticed by the first layer that they call, as partial calls.
    """

    def __init__(self, network: Layer, on_call: Callable[[Step, Call], None]) -> None:
        self._on_call = on_call
        self._entry_points = layers.entry_points(network)
        self._parts = [
            part
            for entry in self._entry_points
            for _, child in layers.children(entry)
            for part in layers.entry_points(child)
        ]
        self._hooks, self._patches = layers.Hooks(), Patches()
        self._step: Step | None = None

    def open(self) -> None:
        self._patches.wrap(StaticFunction, "__call__", self._compiled)

    def close(self) -> None:
        self.stop()
        self._patches.remove()

    def start(self, step: Step) -> None:
        self._step = step
        for layer in self._entry_points:
            self._hooks.before(layer, self._called)
            self._hooks.after(layer, self._returned)
        for layer in self._parts if step.recorded and not step.inputs else ():
            self._hooks.before(layer, self._part_called)

    def stop(self) -> None:
        if self._step is not None:
            self._hooks.remove()
            self._step = None

    def _is_outermost(self, step: Step) -> bool:
        return not (step.calls and (is_running(step.calls[-1]) or layers.backward_call()))

    def _called(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (step := self._step) is not None and self._is_outermost(step):
            self._on_call(step, Call(layer, args, dict(kwargs), frame=sys._getframe(2)))

    def _returned(self, layer: Layer, args: tuple[Any, ...], output: Any) -> None:
        step = self._step
        if step is not None and step.calls and (call := step.calls[-1]).frame is sys._getframe(2):
            call.frame, call.output = None, output if step.keeps_outputs else None

    def _part_called(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (step := self._step) is None or not self._is_outermost(step):
            return
        caller: FrameType = sys._getframe(2)
        given: list[Any] = []
        for frame in layers.frames():
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            if names[:1] == ("self",):
                owner, *arguments = (frame.f_locals.get(name) for name in names)
                if any(owner is entry for entry in self._entry_points):
                    caller, given = frame, arguments
        self._on_call(step, Call(layer, (*given, *args), dict(kwargs), partial=True, frame=caller))

    def _compiled(self, run: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        """A compiled function that calls the network must not meet a hook: it would compile it."""
        step = self._step
        if step is None or here.isolation or not compiles():
            return run(function, *args, **kwargs)
        if not step.calls:
            self._on_call(step, Call(None, args, kwargs, partial=True))
        elif is_running(step.calls[-1]) and not step.recorded:
            return run(function, *args, **kwargs)  # a part, which does not call the whole network
        self.stop()
        try:
            return run(function, *args, **kwargs)
        finally:
            self.start(step)


def is_running(call: Call) -> bool:
    return call.frame is not None and any(frame is call.frame for frame in layers.frames())

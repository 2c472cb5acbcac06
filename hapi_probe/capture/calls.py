"""Note how a plain loop calls its network: the batch size, and what to run again."""

from __future__ import annotations

from typing import Any

from hapi_probe.bridge import layers, tensors
from hapi_probe.bridge.patch import Patches
from hapi_probe.step import Call, Step


class CallWatch:
    """Fills in `step.calls` between `start` and `stop`."""

    def __init__(self, network: Any, patches: Patches) -> None:
        self._entry_points = layers.entry_points(network)
        self._hooks = layers.Hooks()
        self._step: Step | None = None
        layers.around_compiled_calls(patches, self._compiled)

    def start(self, step: Step) -> None:
        self._step = step
        for layer in self._entry_points:
            self._hooks.before(layer, self._called)

    def stop(self) -> None:
        self._step = None
        self._hooks.remove()

    def _called(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        step = self._step
        if step is not None and not (step.calls and layers.backward_call()):
            step.batch_size = step.batch_size or tensors.first_length([args, kwargs]) or 0
            step.calls.append(Call(layer, args, dict(kwargs)))

    def _compiled(self, call: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        """A compiled function that calls the network must not meet a hook: it would compile it."""
        step = self._step
        if step is None or step.recorded:
            return call(function, *args, **kwargs)
        step.batch_size = step.batch_size or tensors.first_length([args, kwargs]) or 0
        self.stop()
        try:
            return call(function, *args, **kwargs)
        finally:
            self.start(step)

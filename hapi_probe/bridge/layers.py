"""Layers: their names, hooks that leave no trace, and where in a pass a hook fires."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ProgramTranslator, StaticFunction
from paddle.nn import Layer

from hapi_probe import taps
from hapi_probe.bridge.patch import Patches

_PADDLE = os.path.dirname(paddle.__file__) + os.sep

# Code that `to_static` has converted goes on converting what it calls, even when it runs eagerly;
# through `tap` that would reach the Probe's own code.
paddle.jit.ignore_module([taps])


def unwrapped(layer: Layer) -> Layer:
    """The network inside a DataParallel, so that names are the same as on one device."""
    while isinstance(layer, paddle.DataParallel):
        layer = layer._layers
    return layer


def children(layer: Layer) -> Iterator[tuple[str, Layer]]:
    return ((k, unwrapped(sub)) for k, sub in layer._sub_layers.items() if sub is not None)


def named_layers(network: Layer) -> dict[str, Layer]:
    """As `named_sublayers`, with the network itself under the empty name."""
    found: dict[str, Layer] = {}
    seen: set[int] = set()

    def visit(name: str, layer: Layer) -> None:
        if id(layer) not in seen:
            seen.add(id(layer))
            found[name] = layer
            for key, child in children(layer):
                visit(f"{name}.{key}" if name else key, child)

    visit("", unwrapped(network))
    return found


def named_parameters(network: Layer) -> dict[str, Any]:
    """As Paddle's own, by the names of `named_layers`; a tied parameter has its first name."""
    found: dict[int, tuple[str, Any]] = {}
    for name, layer in named_layers(network).items():
        for key, parameter in layer._parameters.items():
            if parameter is not None:
                found.setdefault(id(parameter), (f"{name}.{key}" if name else key, parameter))
    return dict(found.values())


def entry_points(network: Layer) -> list[Layer]:
    """The layers that a loop calls: the network, or the members of a container of networks."""
    network = unwrapped(network)
    if type(network).forward is not Layer.forward or "forward" in vars(network):
        return [network]
    return [entry for _, child in children(network) for entry in entry_points(child)]


class _Hook:
    """Acts only in the thread that set it and outside any tracing; a copy of it does nothing."""

    def __init__(self, action: Callable[..., None], before: bool, traced: bool) -> None:
        self._action, self._before, self._traced = action, before, traced
        self._thread = threading.get_ident()

    def __call__(self, layer: Layer, inputs: tuple[Any, ...], output: Any = None) -> None:
        if (self._traced or paddle.in_dynamic_mode()) and threading.get_ident() == self._thread:
            if self._before:
                # Paddle 2.6 gives a hook no keyword arguments; its caller has them.
                self._action(layer, inputs, sys._getframe(1).f_locals.get("kwargs") or {})
            else:
                self._action(layer, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inert_hook, ()


def _nothing(*args: Any) -> None:
    return None


def _inert_hook() -> Callable[..., None]:
    return _nothing


class Hooks:
    """A set of forward hooks. With `traced`, they also fire while a static program is built."""

    def __init__(self, traced: bool = False) -> None:
        self._traced = traced
        self._set: list[tuple[Any, Layer, bool]] = []

    def before(self, layer: Layer, action: Callable[[Layer, tuple, dict], None]) -> None:
        handle = layer.register_forward_pre_hook(_Hook(action, True, self._traced))
        self._set.append((handle, layer, layer._built))

    def after(self, layer: Layer, action: Callable[[Layer, Any], None]) -> None:
        handle = layer.register_forward_post_hook(_Hook(action, False, self._traced))
        self._set.append((handle, layer, layer._built))

    def remove(self) -> None:
        while self._set:
            handle, layer, built = self._set.pop()
            handle.remove()
            # A hooked call sets this flag, which would keep Paddle 2.6 on its slow path for good.
            if type(layer)._build_once is Layer._build_once:
                vars(layer)["_built"] = built


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def backward_call() -> str | None:
    """The name of the outermost running backward pass, "backward" or "grad", if there is one."""
    outermost = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("backward", "grad") and code.co_filename.startswith(_PADDLE):
            outermost = code.co_name
        frame = frame.f_back
    return outermost


def recompute_segment() -> Any:
    """The context of the innermost running PyLayer: the same object in forward and backward."""
    for frame in _frames():
        code = frame.f_code
        if code.co_name in ("forward", "backward") and code.co_varnames[:1] == ("ctx",):
            return frame.f_locals["ctx"]
    return None


def around_compiled_calls(patches: Patches, around: Callable[..., Any]) -> None:
    """`around(call, function, *args, **kwargs)` gets each call of a `to_static` function."""
    patches.wrap(StaticFunction, "__call__", around)


class EagerMode:
    """Makes `to_static` functions run as plain Python, where hooks fire, until `restore`."""

    def __init__(self) -> None:
        self._was_enabled = ProgramTranslator().enable_to_static
        paddle.jit.enable_to_static(False)

    def restore(self) -> None:
        paddle.jit.enable_to_static(self._was_enabled)

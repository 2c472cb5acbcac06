"""Temporary hooks and wrappers that watch eager code, and are hidden from compiled code."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ProgramTranslator, StaticFunction
from paddle.nn import Layer

from hapi_probe import taps
from hapi_probe.bridge.patch import Patches
from hapi_probe.bridge.training import here

# Takes a compiled function and its arguments, and returns True if it is to run uncompiled.
OnCompiled = Callable[[Any, tuple[Any, ...]], bool]


def compiles() -> bool:
    """Return True unless `to_static` functions run as plain Python just now."""
    return bool(ProgramTranslator().enable_to_static)


def runs_uncompiled(function: Any, args: tuple[Any, ...]) -> bool:
    """Serve as the `on_compiled` of a watcher that has to see inside compiled code."""
    return True


class _Hook:
    """A forward hook that acts only in the thread and the `isolated_run` depth where it was set.

    It does nothing while a static program is built, unless `traced` is True.
    """

    def __init__(self, action: Callable[..., Any], before: bool, traced: bool) -> None:
        self._action, self._before, self._traced = action, before, traced
        self._home = threading.get_ident(), here.isolation

    def __call__(self, layer: Layer, inputs: tuple[Any, ...], output: Any = None) -> Any:
        if not (self._traced or paddle.in_dynamic_mode()):
            return None
        if (threading.get_ident(), here.isolation) != self._home:
            return None
        if self._before:
            # Paddle 2.6 gives a hook no keyword arguments; its caller has them.
            return self._action(layer, inputs, sys._getframe(1).f_locals.get("kwargs") or {})
        return self._action(layer, inputs, output)


def _without_ours(hooks: dict[Any, Any], protocol: int) -> tuple[Any, ...]:
    """Act as a hook dict's `__reduce_ex__`, so that copies and pickles leave out our hooks."""
    return type(hooks), (), None, None, (i for i in list(hooks.items()) if type(i[1]) is not _Hook)


class _Hooks:
    """A set of forward hooks. With `traced`, they also fire while a static program is built."""

    def __init__(self, traced: bool = False) -> None:
        self._traced = traced
        self._set: list[tuple[dict[Any, Any], int, Layer, bool]] = []

    def before(self, layer: Layer, action: Callable[[Layer, tuple, dict], None]) -> None:
        """Call `action(layer, args, kwargs)` before each call of `layer`."""
        self._add(layer, layer._forward_pre_hooks, _Hook(action, True, self._traced))

    def around(self, layer: Layer, before: Callable[..., None], after: Callable[..., None]) -> None:
        """Set two hooks that enclose the layer's `forward`, and none of the hooks set so far."""
        self.before(layer, before)
        self.after(layer, after)
        layer._forward_post_hooks.move_to_end(self._set[-1][1], last=False)

    def after(self, layer: Layer, action: Callable[[Layer, tuple, Any], Any]) -> None:
        """Call `action(layer, args, output)` after each call. A result replaces the output."""
        self._add(layer, layer._forward_post_hooks, _Hook(action, False, self._traced))

    def _add(self, layer: Layer, hooks: dict[Any, Any], hook: _Hook) -> None:
        # Paddle's own handles cost several times as much, on every step. Its keys count from 0.
        self._set.append((hooks, -id(hook), layer, layer._built))
        hooks[-id(hook)] = hook
        vars(hooks)["__reduce_ex__"] = functools.partial(_without_ours, hooks)

    def remove(self) -> None:
        while self._set:
            hooks, key, layer, built = self._set[-1]
            hooks.pop(key, None)
            if _Hook not in map(type, hooks.values()):
                vars(hooks).pop("__reduce_ex__", None)
            # A hooked call sets this flag, which would keep Paddle 2.6 on its slow path forever.
            if type(layer)._build_once is Layer._build_once:
                vars(layer)["_built"] = built
            self._set.pop()


class Watcher:
    """A set of hooks and wrappers that is active between `start` and `stop`, or in a `with` block.

    `install` is given the watcher, and sets them with its `hooks` and `wrap`. A compiler would
    compile them too, so they are removed for each call of a `to_static` function, and `install`
    runs again afterwards. If `on_compiled` returns True, they stay and the function runs
    uncompiled.

    A watcher belongs to the running step, so `set_aside` pauses it, unless it is `lasting`.
    """

    def __init__(
        self,
        install: Callable[[Watcher], None],
        on_compiled: OnCompiled = lambda function, args: False,
        *,
        traced: bool = False,
        lasting: bool = False,
    ) -> None:
        self._install, self._on_compiled, self._lasting = install, on_compiled, lasting
        self.hooks, self._patches, self._of_compiled = _Hooks(traced), Patches(), Patches()
        self._home: tuple[int, int] | None = None

    def start(self) -> None:
        self._home = threading.get_ident(), here.isolation
        if not self._lasting:
            _started[self] = self._home
        around_compiled(self._of_compiled, self._compiled)
        self._install(self)

    def pause(self) -> None:
        """Stop watching, in a way that makes the next `start` cheap."""
        self._home = None
        _started.pop(self, None)
        self._uninstall()

    def stop(self) -> None:
        self.pause()
        self._of_compiled.remove()

    def __enter__(self) -> Watcher:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Wrap like `Patches.wrap`, for this thread's eager calls only. Skip a missing function."""
        if hasattr(owner, name):
            self._patches.wrap(owner, name, functools.partial(self._called, around))

    def _called(self, around: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._home == (threading.get_ident(), here.isolation) and paddle.in_dynamic_mode():
            return around(function, *args, **kwargs)
        return function(*args, **kwargs)

    def _uninstall(self) -> None:
        self.hooks.remove()
        self._patches.remove()

    def _compiled(self, run: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._called(self._compiled_at_home, run, function, *args, **kwargs)

    def _compiled_at_home(self, run: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not compiles():
            return run(function, *args, **kwargs)
        if self._on_compiled(function, (*args, *kwargs.values())):
            return _eagerly(run, function, *args, **kwargs)
        home, self._home = self._home, None
        self._uninstall()
        try:
            return run(function, *args, **kwargs)
        finally:
            self._home = home
            self._install(self)


# For each started watcher: its thread and `isolated_run` depth, or None while it is set aside.
_started: dict[Watcher, tuple[int, int] | None] = {}


def set_aside() -> Callable[[], None]:
    """Pause the watchers and taps of this thread's step. Return the function that restarts them."""
    home = threading.get_ident(), here.isolation
    paused = [watcher for watcher, its_home in list(_started.items()) if its_home == home]
    for watcher in reversed(paused):
        watcher.pause()
    _started.update(dict.fromkeys(paused))
    listeners, taps.listeners = taps.listeners, []

    def resume() -> None:
        taps.listeners += listeners
        for watcher in paused:
            if watcher in _started:
                watcher.start()

    return resume


def source_of(compiled: Any) -> Any:
    """Return the function or the method that a `to_static` function was made from."""
    return compiled.dygraph_function


def around_compiled(patches: Patches, around: Callable[..., Any]) -> None:
    """Route each call of compiled code through `around(run, function, *args, **kwargs)`."""
    patches.wrap(StaticFunction, "__call__", around)


def run_eagerly(patches: Patches) -> None:
    """Make `to_static` functions run as plain Python, where hooks fire. `jit.save` still works."""
    around_compiled(patches, _eagerly)


def _eagerly(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `run` while `to_static` is switched off."""
    was_enabled = ProgramTranslator().enable_to_static
    try:
        paddle.jit.enable_to_static(False)
        return run(*args, **kwargs)
    finally:
        paddle.jit.enable_to_static(was_enabled)

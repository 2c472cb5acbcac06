"""Hooks and wrappers that watch eager code for a while, and that compiled code never meets."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ProgramTranslator, StaticFunction

from hapi_probe.bridge import layers
from hapi_probe.bridge.patch import Patches
from hapi_probe.bridge.training import here

# Takes a compiled function and its arguments, and returns True if it is to run uncompiled.
OnCompiled = Callable[[Any, tuple[Any, ...]], bool]


def compiles() -> bool:
    """Return True unless `to_static` functions run as plain Python just now."""
    return bool(ProgramTranslator().enable_to_static)


class Watcher:
    """Between `start` and `stop`, keeps in place what `install` sets with `hooks` and `wrap`.

    A compiler would compile those too. So they are taken away for each call of a `to_static`
    function, and `install` runs again after it, unless `on_compiled` has it run uncompiled.
    """

    def __init__(
        self,
        install: Callable[[], None],
        on_compiled: OnCompiled = lambda function, args: False,
        *,
        traced: bool = False,
    ) -> None:
        self._install, self._on_compiled = install, on_compiled
        self.hooks, self._patches, self._of_compiled = layers.Hooks(traced), Patches(), Patches()
        self._home: tuple[int, int] | None = None

    def start(self) -> None:
        self._home = threading.get_ident(), here.isolation
        self._of_compiled.wrap(StaticFunction, "__call__", self._compiled)
        self._install()

    def stop(self) -> None:
        self._home = None
        self._uninstall()
        self._of_compiled.remove()

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """As `Patches.wrap`, for this thread's eager calls, if this Paddle has the function."""
        if hasattr(owner, name):
            self._patches.wrap(owner, name, functools.partial(self._called, around))

    def _called(self, around: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_home():
            return around(function, *args, **kwargs)
        return function(*args, **kwargs)

    def _is_home(self) -> bool:
        return self._home == (threading.get_ident(), here.isolation) and paddle.in_dynamic_mode()

    def _uninstall(self) -> None:
        self.hooks.remove()
        self._patches.remove()

    def _compiled(self, run: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_home() and compiles()):
            return run(function, *args, **kwargs)
        if self._on_compiled(function, (*args, *kwargs.values())):
            return layers.eagerly(run, function, *args, **kwargs)
        home, self._home = self._home, None
        self._uninstall()
        try:
            return run(function, *args, **kwargs)
        finally:
            self._home = home
            self._install()


def source_of(compiled: Any) -> Any:
    """Return the function or the method that a `to_static` function was made from."""
    return compiled.dygraph_function

"""End a forked trial of the network, a loss or a metric before it changes a file."""

from __future__ import annotations

import functools
import os
import pathlib
import sys
import types
from collections.abc import Callable
from typing import Any

from hapi_probe.bridge.patch import Patches
from hapi_probe.sandbox.process import CannotIsolate


def refuse_writes() -> None:
    """For the rest of this fork. The readers that it starts may write, as workers do."""
    own, patches = os.getpid(), Patches()

    def guard(writes: Callable[..., bool], run: Any, *args: Any, **named: Any) -> Any:
        path = next(iter((*args, *named.values())), None)
        is_file = not isinstance(path, int) and path != os.devnull
        if os.getpid() == own and is_file and writes(*args, **named):
            raise CannotIsolate(f"it writes to {path}")
        return run(*args, **named)

    modules = [module for module in list(sys.modules.values()) if type(module) is types.ModuleType]
    # Python 3.10's `Path`, like `from io import open`, holds the function under a name of its own.
    for owner in (
        pathlib.Path,
        *(module for module in modules if vars(module).get("open") is open),
    ):
        patches.wrap(owner, "open", functools.partial(guard, _has_write_mode))
    patches.wrap(os, "open", functools.partial(guard, _has_write_flags))
    patches.wrap(os, "mkdir", functools.partial(guard, _is_new))
    for name in ("remove", "unlink", "rmdir", "rename", "replace", "truncate"):
        patches.wrap(os, name, functools.partial(guard, lambda *args, **named: True))
    sys.dont_write_bytecode = True


def _has_write_mode(file: Any, mode: str = "r", *others: Any, **named: Any) -> bool:
    return not set(mode).isdisjoint("wax+")


def _has_write_flags(path: Any, flags: int, *others: Any, **named: Any) -> bool:
    return bool(flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT))


def _is_new(path: Any, *others: Any, **named: Any) -> bool:
    return not os.path.exists(path)

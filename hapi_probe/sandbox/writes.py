"""End a forked trial before it changes a file that training would find changed.

Each guard lasts for the rest of its fork. Readers that the fork starts are free of it.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import pathlib
import signal
import subprocess
import sys
import types
from collections.abc import Callable
from typing import Any

from hapi_probe.bridge.patch import Patches
from hapi_probe.sandbox.process import give_up
from hapi_probe.sandbox.reachable import is_users

# Takes a call's arguments, and tells whether it would change anything.
Test = Callable[..., bool]
# Python 3.10's `Path` holds references of its own to the functions of `os` and `io`.
_REMOVALS: list[tuple[Any, str]] = [
    *((os, name) for name in ("remove", "unlink", "rmdir", "rename", "replace")),
    *((pathlib.Path, name) for name in ("unlink", "rmdir", "rename", "replace")),
]


def refuse_removals() -> None:
    """For a stream that is read to its end. It may fill a cache, but not use up its files."""
    made: set[pathlib.Path] = set()

    def note(run: Any, *args: Any, **named: Any) -> Any:
        path = _target(args, named)
        if not isinstance(path, int) and not _resolved(path, named).exists():
            made.add(_resolved(path, named))
        return run(*args, **named)

    def is_old(*args: Any, **named: Any) -> bool:
        path = _resolved(_target(args, named), named)
        return made.isdisjoint((path, *path.parents))

    for owner, name in ((builtins, "open"), (pathlib.Path, "open"), (os, "open"), (os, "mkdir")):
        _wrap(owner, name, note)
    for owner, name in _REMOVALS:
        _refuse(owner, name, "moves or removes", is_old)


def refuse_writes() -> None:
    """For a stream that is left half-way, and whose cache would then look complete."""
    for owner, name in _REMOVALS:
        _refuse(owner, name, "moves or removes")
    for owner in (builtins, pathlib.Path):
        _refuse(owner, "open", "writes to", _has_write_mode)
    _refuse(os, "open", "writes to", _has_write_flags)
    for owner in (os, pathlib.Path):
        _refuse(owner, "mkdir", "writes to", lambda path, *rest, **named: not os.path.exists(path))
    _refuse(pathlib.Path, "touch", "writes to")
    for name in ("truncate", "link", "symlink"):
        _refuse(os, name, "writes to")
    sys.dont_write_bytecode = True


def refuse_outside_effects() -> None:
    """For a network, a loss or a metric, which training will call again."""
    import resource

    refuse_writes()
    _refuse(os, "system", "runs")
    _refuse(subprocess.Popen, "__init__", "runs")
    # The system stops a write to a file that is open already, or a C library's, and signals it.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXFSZ])
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    os.register_at_fork(after_in_child=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits))


def _refuse(owner: Any, name: str, verb: str, test: Test = lambda *args, **named: True) -> None:
    def guard(run: Any, *args: Any, **named: Any) -> Any:
        target = _target(args, named)
        if not isinstance(target, int) and target != os.devnull and test(*args, **named):
            give_up(f"it {verb} {target}")
        return run(*args, **named)

    _wrap(owner, name, guard)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original, patches = getattr(owner, name), Patches()
    for each in (owner, *_importers()):
        if vars(each).get(name) is original:
            patches.wrap(each, name, around)
    os.register_at_fork(after_in_child=patches.remove)


@functools.cache
def _importers() -> list[types.ModuleType]:
    """The modules that may hold a function by name, as after `from os import remove`."""
    own = [module for name, module in list(sys.modules.items()) if is_users(name)]
    return [io, *(module for module in own if type(module) is types.ModuleType)]


def _target(args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """The path, descriptor or command of a call."""
    return next(one for one in (*args, *named.values()) if not isinstance(one, subprocess.Popen))


def _resolved(path: Any, named: dict[str, Any]) -> pathlib.Path:
    folder = "" if named.get("dir_fd") is None else f"/proc/self/fd/{named['dir_fd']}"
    return pathlib.Path(folder, os.fsdecode(path)).resolve()


def _has_write_mode(file: Any, mode: str = "r", *rest: Any, **named: Any) -> bool:
    return not set(mode).isdisjoint("wax+")


def _has_write_flags(path: Any, flags: int, *rest: Any, **named: Any) -> bool:
    return bool(flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT))

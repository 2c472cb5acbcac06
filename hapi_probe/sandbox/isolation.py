"""Keep a trial read from touching what a fork shares with its parent."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import dataclasses
import errno
import faulthandler
import gc
import itertools
import logging
import mmap
import os
import signal
import stat
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge.loader.source import Source

_OBJECTS_SEARCHED = 3000
_LIVE_MODULES = (
    *("socket", "ssl", "subprocess", "queue", "_queue", "concurrent.", "paddle.io.reader"),
    *(f"multiprocessing.{name}" for name in ("queues", "connection", "managers", "pool")),
)
_SHARED_MODULES = ("multiprocessing.", "ctypes")
_PR_SET_PDEATHSIG = 1
_MAP_FIXED = 0x10


class CannotIsolate(BaseException):
    """The data cannot be read on the side. Not an Exception, so that no dataset swallows it."""


def detach_from_parent(keep: int) -> None:
    """In a fresh fork: be silent, die with the parent, and share no open file with it."""
    import resource

    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.freeze()  # the parent's garbage has finalizers that delete files and end processes
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    for name in os.listdir("/proc/self/fd"):
        if int(name) != keep:
            with contextlib.suppress(OSError):
                _make_private(int(name))
    _kept.extend((sys.stdout, sys.stderr))
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    logging.disable()
    warnings.simplefilter("ignore")


_kept: list[Any] = []  # a replaced stream would flush the parent's text when collected


def _make_private(fd: int) -> None:
    import fcntl

    mode, access = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    if fd in (1, 2) or (stat.S_ISREG(mode) and access == os.O_WRONLY):
        private = os.open(os.devnull, os.O_WRONLY)
    elif stat.S_ISREG(mode):  # a fork shares the offset of each open file
        private = os.open(f"/proc/self/fd/{fd}", access)
        os.lseek(private, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    elif fd == 0 or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        private = os.open(os.devnull, os.O_PATH)  # any use fails with EBADF
    else:
        return
    os.dup2(private, fd)
    os.close(private)


def protect(source: Source) -> None:
    """In a fork: keep writes to mapped arrays private, and a stream from using up files."""
    for value in _reachable(source):
        if isinstance(value, np.memmap) and value.mode in ("r+", "w+"):
            _map_privately(value)
    if source.stream:
        created: set[Any] = set()

        def refuse_changes(event: str, args: tuple[Any, ...]) -> None:
            if event == "open" and not isinstance(args[0], int):
                if not os.path.isfile(args[0]):
                    created.add(os.fspath(args[0]))
                elif args[2] & os.O_TRUNC and os.fspath(args[0]) not in created:
                    raise CannotIsolate("reading it rewrites a file")
            elif event in ("os.remove", "os.rename") and os.fspath(args[0]) not in created:
                raise CannotIsolate("reading it removes a file")

        sys.addaudithook(refuse_changes)


def _map_privately(array: Any) -> None:
    if array._mmap is None:
        return
    whole = np.frombuffer(array._mmap, "uint8")
    remap = ctypes.CDLL(None).mmap
    remap.restype = ctypes.c_ssize_t
    remap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_int64]
    start = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    with contextlib.suppress(OSError, TypeError), open(array.filename, "rb") as file:
        if remap(whole.ctypes.data, whole.size, access, flags, file.fileno(), start) != -1:
            return
    raise CannotIsolate("it maps a file that reading could change")


def find_live_resource(source: Source) -> str | None:
    """The name of something in the data that talks to another thread or process."""
    modules = _LIVE_MODULES + (_SHARED_MODULES if source.stream else ())
    for value in _reachable(source):
        module = str(type(value).__module__)
        named = any(module.startswith(m) if m[-1] == "." else module == m for m in modules)
        if named or isinstance(value, threading.Thread):
            return type(value).__name__
    return None


def holds_device_tensors(source: Source) -> bool:
    tensors = (value for value in _reachable(source) if isinstance(value, paddle.Tensor))
    return any(not tensor.place.is_cpu_place() for tensor in tensors)


def _reachable(source: Source) -> Iterator[Any]:
    """The objects nearest to the dataset, with only the first items of each container."""
    found = [source.dataset, source.sampler, source.collate_fn]
    found += [getattr(type(source.dataset), name, None) for name in ("__iter__", "__getitem__")]
    seen = set(map(id, found))
    for value in itertools.islice(found, _OBJECTS_SEARCHED):
        yield value
        for part in _parts(value):
            if id(part) not in seen:
                seen.add(id(part))
                found.append(part)


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        own = not str(value.__module__).startswith(("paddle", "numpy", "PIL"))
        return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *(named if own else ())]
    if issubclass(kind, dict):
        return list(itertools.islice(dict.values(value), 50))
    if issubclass(kind, (list, tuple, set, frozenset)):
        return list(itertools.islice(value, 8))
    opaque = (type, types.ModuleType, logging.Logger, paddle.nn.Layer, paddle.Model)
    return [] if issubclass(kind, opaque) else gc.get_referents(value)[:50]


def is_artefact(error: BaseException | None) -> bool:
    """Whether an error comes of reading on the side, and training would not meet it."""
    for _ in range(10):
        if error is None:
            break
        if isinstance(error, OSError) and error.errno in (errno.EBADF, errno.ENOTSOCK):
            return True
        if "CUDA error" in str(error) or "Bad file descriptor" in str(error):
            return True
        error = error.__cause__ or error.__context__
    return False


def copied(source: Source) -> Source:
    """A source to read where there is no fork. Large arrays are shared, and read-only."""
    if source.stream:
        raise CannotIsolate("a stream can only be read once")
    memo = {}
    for value in _reachable(source):
        if isinstance(value, np.ndarray) and value.nbytes > 1 << 24:
            memo[id(value)] = view = value.view()
            view.flags.writeable = False
    try:
        parts = copy.deepcopy((source.dataset, source.sampler, source.collate_fn), memo)
    except Exception:
        raise CannotIsolate("it cannot be copied") from None
    dataset, sampler, collate_fn = parts
    return dataclasses.replace(
        source, dataset=dataset, sampler=sampler, collate_fn=collate_fn, workers=0
    )

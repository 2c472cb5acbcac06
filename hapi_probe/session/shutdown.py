"""Close the sessions that are left open: when the script ends, or when another takes over."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit handler must be the earlier one)
import os
import sys
import threading
from collections.abc import Callable
from typing import Protocol

from hapi_probe.session.recorder import Recorder


class OpenSession(Protocol):
    """What is needed of a session to close it."""

    is_abandoned: Callable[[Recorder], bool]
    if_no_steps: str | None  # set for an attached loop

    def close(self, failed: bool) -> None: ...


_owners: dict[OpenSession, tuple[int, threading.Thread | None]] = {}


def register(session: OpenSession, *, is_of_this_thread: bool = True) -> None:
    _owners[session] = os.getpid(), threading.current_thread() if is_of_this_thread else None


def unregister(session: OpenSession) -> None:
    _owners.pop(session, None)


def latest() -> OpenSession | None:
    """The one that opened last, of those that are still open."""
    return next(reversed(_owners), None)


def open_in_this_thread() -> list[OpenSession]:
    """The latest first."""
    here = os.getpid(), threading.current_thread()
    return [session for session, owner in reversed(list(_owners.items())) if owner == here]


def close_abandoned(successor: Recorder) -> None:
    """Close what an earlier run of a notebook cell left attached, or a `fit` that Ctrl-C ended."""
    for session in open_in_this_thread():
        if session.is_abandoned(successor):
            session.close(failed=session.if_no_steps is None)


def _close_all(only_of_main_thread: bool) -> None:
    ended_by_exception = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for session, (pid, thread) in reversed(list(_owners.items())):
        if pid == os.getpid() and (thread is threading.main_thread() or not only_of_main_thread):
            session.close(ended_by_exception)


atexit.register(_close_all, False)
# This runs before atexit, while the thread pools that object storage needs still take work; but
# also before other threads, which may still be training, have ended.
threading._register_atexit(_close_all, True)  # type: ignore[attr-defined]

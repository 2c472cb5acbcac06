"""Close the runs that a script leaves open, so that one which just ends loses nothing."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  (its exit handler must be the earlier one)
import os
import sys
import threading
from collections.abc import Callable

Close = Callable[[bool], None]
_owners: dict[Close, tuple[int, threading.Thread]] = {}


def register(close: Close) -> None:
    """Have `close(failed)` called at exit."""
    _owners[close] = os.getpid(), threading.current_thread()


def unregister(close: Close) -> None:
    _owners.pop(close, None)


def _close_all(only_of_main_thread: bool) -> None:
    ended_by_exception = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for close, (pid, thread) in reversed(list(_owners.items())):
        if pid == os.getpid() and (thread is threading.main_thread() or not only_of_main_thread):
            close(ended_by_exception)


atexit.register(_close_all, False)
# This runs before atexit, while the thread pools that object storage needs still take work; but
# also before other threads, which may still be training, have ended.
threading._register_atexit(_close_all, True)  # type: ignore[attr-defined]

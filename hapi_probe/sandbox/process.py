"""Run a generator in a forked child, where what it changes is lost and a hang can be ended."""

from __future__ import annotations

import contextlib
import mmap
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator
from typing import Any

from hapi_probe.datacheck.problem import format_error
from hapi_probe.sandbox import isolation

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5
_BUSY_PATIENCES = 12  # work that computes is given this many times longer than work that waits


def can_fork() -> bool:
    return sys.platform == "linux"


class ChildFailed(Exception):
    """The work gave no result. `exit_code` is set if its process died, reading `index`."""

    def __init__(self, why: str, exit_code: int | None = None, index: int | None = None) -> None:
        super().__init__(why)
        self.exit_code, self.index = exit_code, index


class Heartbeat:
    """Shared with the child: a sign of life, and the sample that it is at."""

    def __init__(self) -> None:
        self.cells = memoryview(mmap.mmap(-1, 16)).cast("q")
        self.cells[1] = -1

    def beat(self, index: int | None = None) -> None:
        self.cells[0] += 1
        self.cells[1] = -1 if index is None else index


Work = Callable[[Heartbeat], Generator[Any, None, None]]


class ForkedGenerator:
    """Each `ask` makes the child compute one more item, and `answer` waits for it.

    `work` is called in the child's main thread; with `threaded`, its items are computed in another.
    Without `fork`, a thread of this process does it all.
    """

    def __init__(
        self,
        work: Work,
        patience: float,
        *,
        threaded: bool = False,
        fork: bool = True,
        waiting: Callable[[], None] = lambda: None,
    ) -> None:
        self._patience, self._waiting = patience, waiting
        self._heartbeat = Heartbeat()
        self._asked = False
        self._pid: int | None = None
        self._thread: threading.Thread | None = None
        self._pipe, theirs = multiprocessing.Pipe()
        if not fork:
            self._thread = threading.Thread(
                target=_serve, args=(lambda: work(self._heartbeat), theirs), daemon=True
            )
            self._thread.start()
            return
        try:
            self._pid = _fork(lambda: work(self._heartbeat), theirs, threaded)
        except OSError as error:
            self._pipe.close()
            raise ChildFailed(f"no process could be started ({format_error(error)})") from None
        finally:
            theirs.close()

    def __enter__(self) -> ForkedGenerator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> ForkedGenerator:
        return self

    def ask(self) -> None:
        if not self._asked:
            self._asked = True
            with contextlib.suppress(OSError):  # a death shows in the answer
                self._pipe.send_bytes(b"")

    def __next__(self) -> Any:
        self.ask()
        self._wait()
        self._asked = False
        try:
            kind, item = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            index = self._heartbeat.cells[1]
            code = self._reap(_GRACE_SECONDS)
            raise ChildFailed(
                "its process died", code or 0, index if index >= 0 else None
            ) from None
        if kind == "end":
            raise StopIteration
        if kind == "lost":
            raise ChildFailed(item)
        return item

    def _wait(self) -> None:
        beat, ticks = self._heartbeat.cells[0], -1
        beaten = computed = time.monotonic()
        while not self._pipe.poll(_POLL_SECONDS):
            self._waiting()
            now = time.monotonic()
            if beat != (beat := self._heartbeat.cells[0]):
                beaten = computed = now
            if ticks != (ticks := _cpu_ticks(self._pid)):
                computed = now
            if now - computed > self._patience or now - beaten > _BUSY_PATIENCES * self._patience:
                raise ChildFailed(f"it made no progress for {now - beaten:.0f} s")

    def close(self) -> None:
        self._pipe.close()
        self._reap(_GRACE_SECONDS)
        if self._thread is not None:
            self._thread.join(_GRACE_SECONDS)

    def _reap(self, grace: float) -> int | None:
        pid, self._pid = self._pid, None
        if pid is None:
            return None
        deadline = time.monotonic() + grace
        try:
            # Time to finish the sample: the dataset may be half-way through writing a cache.
            with contextlib.suppress(ChildProcessError):
                while time.monotonic() < deadline and not _has_exited(pid):
                    time.sleep(0.002)
        finally:
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(OSError):
                    kill(pid, signal.SIGKILL)
        try:
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except ChildProcessError:  # the program ignores SIGCHLD
            return None


def _has_exited(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _cpu_ticks(pid: int | None) -> int:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return sum(map(int, stat.read().rpartition(b")")[2].split()[11:13])) // 5
    except (OSError, ValueError):
        return 0


def _fork(start: Callable[[], Generator[Any, None, None]], pipe: Any, threaded: bool) -> int:
    state = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads; a hang is timed out
        pid = os.fork()
    if pid:
        return pid
    try:
        random.setstate(state)  # Python reseeds in a child
        isolation.detach_from_parent(keep=pipe.fileno())
        _serve(start, pipe, threaded)
    finally:
        os._exit(0)


def _serve(
    start: Callable[[], Generator[Any, None, None]], pipe: Any, threaded: bool = False
) -> None:
    with contextlib.suppress(EOFError, OSError), pipe:
        try:
            items = start()
            if threaded:
                thread = threading.Thread(target=_serve, args=(lambda: items, pipe))
                thread.start()
                thread.join()
                return
            with contextlib.closing(items):
                while _asked(pipe):
                    item = next(items, _END)
                    answer = ("end", None) if item is _END else ("item", item)
                    pipe.send_bytes(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))
        except BaseException as error:
            own = isinstance(error, (ChildFailed, isolation.CannotIsolate))
            pipe.send_bytes(pickle.dumps(("lost", str(error) if own else format_error(error))))
            while _asked(pipe):  # closing on an unread request would discard the answer
                pass


_END = object()


def _asked(pipe: Any) -> bool:
    try:
        pipe.recv_bytes()
    except (EOFError, OSError):
        return False
    return True


def how_it_died(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    try:
        return f"was killed by {signal.Signals(-exit_code).name}"
    except ValueError:
        return f"was killed by signal {-exit_code}"

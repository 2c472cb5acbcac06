"""What `probe.attach` returns: a session that the user's own loop drives."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from hapi_probe.bridge.loader.watched import LoaderStandIn
from hapi_probe.bridge.patch import Patches
from hapi_probe.capture.calls import CallWatch
from hapi_probe.errors import OptionError
from hapi_probe.session.passes import TimedLoader
from hapi_probe.session.session import Session


class Attachment:
    """Records until its `with` block ends, `close` is called, or the script ends."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.calls: CallWatch | None = None  # set where steps come from `probe.step()`
        self.patches = Patches()
        self._watched: dict[tuple[int, str], tuple[Any, Any]] = {}

    def __enter__(self) -> Attachment:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        clean_exit = isinstance(error, SystemExit) and not error.code
        self.close(failed=error is not None and not clean_exit)

    def close(self, failed: bool = False) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self.patches.remove)
            while self._watched:
                stack.callback(self._watched.popitem()[1][1].close)
            self.session.close(failed)

    def checked(self, loader: Any, mode: str) -> Any:
        """The watched loader; the data is checked when this first sees it."""
        key = id(loader), mode
        if key not in self._watched:
            started, guard = time.perf_counter(), self.session.guard
            with contextlib.ExitStack() as stack:
                for _, other in self._watched.values():
                    stack.enter_context(other.paused())
                guard.check_before({mode: loader})
            self._watched[key] = loader, guard.watch(loader, mode)
            self.session.clock.skip(time.perf_counter() - started)
        return self._watched[key][1]

    def one_pass(self, loader: Any, mode: str) -> Iterator[Any]:
        session = self.session
        this_pass = session.begin_pass(mode, self.checked(loader, mode))
        try:
            yield from TimedLoader(this_pass, session.clock)
        finally:
            if session.is_open and session.step is None:
                session.end_pass(mode, only=this_pass)


class AttachedLoader(LoaderStandIn):
    """What `probe.watch` returns."""

    def __init__(self, attachment_of: Any, loader: Any, mode: str) -> None:
        self._attachment_of, self._loader, self._mode = attachment_of, loader, mode

    def __iter__(self) -> Iterator[Any]:
        attachment = self._attachment_of()
        if attachment is None:
            raise OptionError(
                "A watched loader can only be iterated inside `with probe.attach(...):`."
            )
        return attachment.one_pass(self._loader, self._mode)

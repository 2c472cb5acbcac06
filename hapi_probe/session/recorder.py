"""A Probe's run over all its calls: the folder, the counters, and the writer while it is open."""

from __future__ import annotations

import errno
import platform
import warnings
from collections.abc import Callable
from typing import Any

import paddle

from hapi_probe._version import __version__
from hapi_probe.bridge import ranks
from hapi_probe.errors import ProbeWarning, RecordingError, RecordingWarning, StoreError
from hapi_probe.health.monitor import HealthMonitor
from hapi_probe.options import Options
from hapi_probe.record import MODES, Event, Note
from hapi_probe.session.writer_thread import WriterThread
from hapi_probe.store import claim
from hapi_probe.store.folder import Folder
from hapi_probe.store.location import folder_at

DEFAULT_PARENT = "runs"


class Recorder:
    """The `Reporter` of the parts on Paddle's side."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.folder: Folder | None = None
        if options.out is not None:
            self.folder = folder_at(options.out, options.storage_options)
        self.root: dict[str, Any] | None = None
        self.next_step = dict.fromkeys(MODES, 0)
        self.next_epoch = dict.fromkeys(MODES, 0)
        self._monitor: HealthMonitor | None = None
        self._writer: WriterThread | None = None
        self._has_room = True  # until the run passes max_bytes
        self._users = 0
        self._has_warned = False
        self._strict_fault: RecordingError | None = None

    @property
    def rank(self) -> int | None:
        rank, count = ranks.rank_and_count()
        return rank if count > 1 else None

    @property
    def is_open(self) -> bool:
        return self._users > 0

    @property
    def is_writing(self) -> bool:
        return self._writer is not None and not self._writer.broken

    @property
    def keeps_tensors(self) -> bool:
        return self._writer is not None and self._writer.keeps_tensors

    def open(self, check: Callable[[], None], layer_classes: dict[str, str]) -> None:
        """Run `check`, and only then take the folder, so that a refused run leaves none."""
        if self._users:  # a callback evaluates in the middle of `fit`
            check()
        elif self.root is not None:
            check()
            if not self._resume():
                self._begin(lambda: None, layer_classes)
        else:
            self._begin(check, layer_classes)
        self._users += 1

    def emit(self, event: Event) -> None:
        if self._writer is not None:
            self._writer.submit(event)

    def wake_writer(self) -> None:
        if self._writer is not None:
            self._writer.wake_writer()

    def fault(self, doing: str, error: BaseException) -> None:
        message = f"Recording failed while {doing}: {type(error).__name__}: {error}".rstrip(".\n")
        if not self._has_warned:
            self.emit(Note(message, marks_incomplete=True))
        if self.options.strict:
            # Raised by `deliver`: here we may be inside a hook, or Paddle's backward pass.
            if not self._has_warned:
                self._strict_fault = RecordingError(f"{message}.")
                self._strict_fault.__cause__ = error
        elif not self._has_warned:
            advice = (
                'Training goes on, and the run is marked "incomplete"; strict=True would raise.'
            )
            warnings.warn(RecordingWarning(f"{message}. {advice}"), stacklevel=2)
        self._has_warned = True

    def deliver(self) -> None:
        """Pass on, in the user's thread, what the writer thread has to say."""
        writer = self._writer
        while writer is not None and writer.inbox:
            message = writer.inbox.popleft()
            if isinstance(message, ProbeWarning):
                warnings.warn(message, stacklevel=2)
            else:
                self.fault(f"writing {self.folder}", message)
        if self._strict_fault is not None:
            fault, self._strict_fault = self._strict_fault, None
            raise fault

    def close(self, failed: bool) -> None:
        """Close the run, unless an outer call is still using it."""
        self._users -= 1
        if self._users:
            return
        try:
            if self._writer is not None:
                self._writer.close("failed" if failed else "finished")
                self._has_room = self._writer.keeps_tensors
            self.deliver()
        except RecordingError:
            if not failed:  # else the user's own exception is on its way
                raise
        finally:
            self._writer = None
            self._has_warned &= not self.options.strict

    def _begin(self, check: Callable[[], None], layer_classes: dict[str, str]) -> None:
        facts = {
            "options": self.options.described(),
            "versions": {
                "hapi_probe": __version__,
                "python": platform.python_version(),
                "paddle": paddle.__version__,
            },
            "device": paddle.get_device(),
            "layers": layer_classes,
        }
        try:
            if self.rank is None:
                check()
                where, root = self._claim(facts, 1)
            else:
                where, root = ranks.Rendezvous().agree(check, lambda n: self._claim(facts, n))
        except StoreError as error:
            if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.fault("making the run's folder", error)
            self.deliver()
            return
        if where is not None:
            self.folder = folder_at(where)
        segment, rank = root["segments"][-1], self.rank or 0
        self.root, self._has_warned, self._has_room = root, False, True
        self.next_step, self.next_epoch = dict(segment["first_step"]), dict(segment["first_epoch"])
        self._monitor = None
        if self.options.health and rank == 0:
            self._monitor = HealthMonitor(ignore=self.options.ignore)
        if rank >= segment["ranks"]:
            self.fault("joining the run", TimeoutError(f"rank 0 began without rank {rank}"))
            return
        assert self.folder is not None
        if rank:
            claim.open_rank(self.folder, root, rank)
        self._start_writer()

    def _claim(self, facts: dict[str, Any], count: int) -> tuple[str | None, dict[str, Any]]:
        if self.options.out is None:
            folder, root = claim.claim_dated(DEFAULT_PARENT, facts, count)
            return str(folder.path), root
        assert self.folder is not None
        return None, claim.claim(self.folder, self.options.if_exists, facts, count)

    def _resume(self) -> bool:
        """False if the run is no longer in its folder, so that a new one has to begin."""
        assert self.folder is not None and self.root is not None
        try:
            if not claim.reclaim(self.folder, self.root, self.rank or 0):
                return False
            self._start_writer()
        except (StoreError, OSError) as error:
            self.fault("opening the run again", error)
            self.deliver()
        return True

    def _start_writer(self) -> None:
        assert self.folder is not None and self.root is not None
        self.folder.outlast_outages()
        rank = self.rank or 0
        self._writer = WriterThread(
            self.folder, self.root, rank, self.options, self._monitor, self._has_room
        )

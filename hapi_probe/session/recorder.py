"""`Recorder`, which owns a Probe's run: its folder, its counters and its writer thread."""

from __future__ import annotations

import dataclasses
import errno
import functools
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle

from hapi_probe._version import __version__
from hapi_probe.bridge import ranks
from hapi_probe.bridge.transfer import DeviceQueue
from hapi_probe.common.interrupts import finish_all
from hapi_probe.common.lines import line_of_error, uncaught_error
from hapi_probe.common.privacy import map_texts, masked
from hapi_probe.common.text import say, sentence
from hapi_probe.errors import (
    ProbeWarning,
    RecordingError,
    RecordingWarning,
    StoreError,
    format_error,
    is_hidden_with_all_warnings,
    warn,
)
from hapi_probe.options import Options
from hapi_probe.record import MODES, Event, Finding, MarkerField, Note
from hapi_probe.rules.runner import Runner
from hapi_probe.session import writer_thread
from hapi_probe.session.budget import Budget
from hapi_probe.session.dataset_numbers import DatasetNumbers
from hapi_probe.session.faults import Faults
from hapi_probe.session.scalar_buffer import ScalarBuffer
from hapi_probe.session.segments import Segments
from hapi_probe.session.writer_thread import WriterThread
from hapi_probe.step import Capture, Step, StepListener
from hapi_probe.store import claim
from hapi_probe.store.folder import Folder
from hapi_probe.store.location import folder_at
from hapi_probe.store.marker import read_marker
from hapi_probe.trace.checkpoints.observer import Checkpoints
from hapi_probe.trace.given_inputs import GivenInputs
from hapi_probe.trace.listener import NetworkStates

DEFAULT_PARENT = "runs"
# Any thread may reopen a closed run to store scalars. A session that opens waits on this lock.
_reopening = threading.RLock()


class Recorder:
    """Owns the run of one Probe, over all of the Probe's sessions.

    A `Session` calls `open` when it starts and `close` when it ends. The first `open` takes the
    run's folder, and later ones resume the run. In between, records passed to `emit` go to the
    `WriterThread`, and `deliver` brings that thread's warnings back. Step and epoch numbers are
    kept here, so they continue from one session to the next. Listeners see this class as
    `RecorderProtocol`, which describes several of its methods.

    While a name in the `layers` option is still unknown, the recorder `is_waiting`: it keeps the
    events in memory until `take_folder`. So a misspelt name does not move an earlier run away.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        # Each step may repeat a note, and masking reads the whole environment.
        self._masked = functools.lru_cache(8)(lambda text: masked(text, options.storage_options))
        self.folder: Folder | None = None
        if options.out is not None:
            self.folder = folder_at(options.out, options.storage_options)
        self.shows_findings = False  # print findings if the script ignores all warnings
        self.printed: set[str] = set()  # what the `Console` of a later session need not repeat
        self.default_parent = DEFAULT_PARENT
        self.root: dict[str, Any] | None = None  # the run's root attributes, once it has a folder
        self.next_step = dict.fromkeys(MODES, 0)
        self.next_epoch = dict.fromkeys(MODES, 0)
        self.findings: list[Finding] = []
        self.datasets, self.segments = DatasetNumbers(self), Segments(self)
        self.not_averaged: dict[str, int] = {}  # as in `Marker`
        self.ranking: Any = None  # the `Ranking` of the training samples so far
        self.on_every_step: dict[str, list[str]] = {}  # as in `Marker`
        self._placeholders: dict[str, list[int]] = {}  # as in `Marker`
        self.is_waiting = self._is_claiming = self._has_failed = False
        self._early: list[Event] = []  # events that were emitted while there was no writer
        self._layer_classes: dict[str, str] = {}
        self.runner = Runner(options.ignore, self.add_finding, self.check_fault)
        self.device_queue = DeviceQueue()
        self.networks = NetworkStates(self.runner)
        self.given_inputs = GivenInputs(self)
        self.checkpoints = Checkpoints(self, bool(options.health), self.given_inputs)
        self._writer: WriterThread | None = None
        self._budget: Budget | None = None
        self._sessions: set[Any] = set()
        self.scalars = ScalarBuffer()
        self._error: dict[str, str] = {}  # as in `Marker`
        self._pid = 0  # of the process that writes the run
        self._faults = Faults(options.strict, self.emit)

    @property
    def rank(self) -> int | None:
        rank, count = ranks.rank_and_count()
        return rank if count > 1 else None

    @property
    def is_open(self) -> bool:
        return bool(self._sessions)

    @property
    def is_writing(self) -> bool:
        """Whether emitted events can still be stored, now or after `take_folder`."""
        return self.is_waiting or (self._writer is not None and not self._writer.broken)

    @property
    def keeps_tensors(self) -> bool:
        return self.is_waiting or (self._writer is not None and self._writer.keeps_tensors)

    @property
    def room(self) -> int:
        queued = 0 if self._writer is None else self._writer.queued_bytes
        return writer_thread.QUEUE_BYTES // 2 - queued  # summarising takes memory too

    def open(
        self, session: object, check: Callable[[], None], capture: Capture, waits: bool = False
    ) -> None:
        """Start or resume the run for `session`.

        The data `check` runs before the folder is taken, so a run that it refuses leaves no folder.
        With `waits`, a new run takes none until `take_folder`, unless it appends to an earlier one.
        """
        is_nested = self.is_open  # a callback evaluates in the middle of `fit`
        with _reopening:
            self._sessions.add(session)
        if is_nested:
            return check()
        self._layer_classes, self.is_waiting = capture.layer_classes, True
        if self.root is not None:
            check()
            if self._resume():
                return self.collect_from_writer()
            # The folder no longer holds the run, so start a new one. The data is already checked.
            check, self.root = lambda: None, None
            self._faults.forget_notes()
            self._faults.forget_warnings()
            self.findings = [event for event in self._early if isinstance(event, Finding)]
            self.runner.forget(but=self.findings)
            self.printed.clear()
        self.next_step, self.next_epoch = dict.fromkeys(MODES, 0), dict.fromkeys(MODES, 0)
        self.datasets.start({})
        self.segments.start(0, [], {})
        self.not_averaged, self.on_every_step, self._placeholders, self.ranking = {}, {}, {}, None
        waits = waits or capture.has_unknown_names
        self._begin(check, wait=waits and self.options.if_exists != "append")

    def take_folder(self, together: bool) -> None:
        """Stop waiting: take the run's folder, and write the events that were kept.

        In a distributed job this does nothing unless all ranks reach this call `together`.
        """
        if together or self.rank is None:
            self._begin(lambda: None, wait=False)

    def emit(self, event: Event) -> None:
        """Queue `event` for the writer thread, or keep it until there is one.

        Between sessions only findings and notes are kept. Any other event is dropped.
        """
        if isinstance(event, Note):
            event = dataclasses.replace(event, text=self._masked(event.text))
        if self._writer is not None:
            self._writer.submit(event)
        elif self.is_waiting or (not self.is_open and isinstance(event, Finding | Note)):
            self._early.append(event)

    def add_finding(self, finding: Finding, warning: ProbeWarning | None) -> None:
        """Store a finding that the `runner` reports, and issue its `warning`, if it has one."""
        texts = {name: getattr(finding, name) for name in ("message", "fix", "line")}
        finding = dataclasses.replace(finding, **map_texts(masked, texts))
        if finding not in self.findings:
            self.findings.append(finding)
            self.emit(finding)
        if warning is not None and self.shows_findings and is_hidden_with_all_warnings(warning):
            say(f"{type(warning).__name__}: {warning}")
        elif warning is not None:
            warn(warning)

    def add_not_averaged(self, names: Sequence[str]) -> None:
        """Store that a pass's value of these metrics is not the mean of its batches' values."""
        if names:
            segment = 0 if self.root is None else len(self.root["segments"]) - 1
            self.not_averaged = dict.fromkeys(names, segment) | self.not_averaged
            self.emit(MarkerField("not_averaged", self.not_averaged))

    def add_on_every_step(self, mode: str, names: Iterable[str]) -> None:
        """Store that an epoch has a mean of these metrics only if each of its steps has them."""
        known = self.on_every_step.get(mode, [])
        if new := [name for name in names if name not in known]:
            self.on_every_step = self.on_every_step | {mode: [*known, *new]}
            self.emit(MarkerField("on_every_step", self.on_every_step))

    def set_placeholders(self, mode: str, epoch: int, has_them: bool) -> None:
        """Store whether the labels of `epoch`, the latest of `mode`, are only placeholders."""
        known = self._placeholders.get(mode, [])
        if has_them != (known[-1:] == [epoch]):
            epochs = [*known, epoch] if has_them else known[:-1]
            self._placeholders = self._placeholders | {mode: epochs}
            self.emit(MarkerField("placeholders", self._placeholders))

    def check_summaries(self) -> None:
        """Wait for the writer thread's summaries, and give them to the rules."""
        if (writer := self._writer) is not None and self.options.health and not self.rank:
            writer.catch_up(commits=False)
            self._give_summaries(writer)

    def _give_summaries(self, writer: WriterThread) -> None:
        while writer.summaries:
            rules, facts = writer.summaries.popleft()
            rules.check(*facts)

    def commit(self) -> None:
        """Wait until every event that was emitted can be read from the store."""
        self.check_summaries()
        if (writer := self._writer) is not None:
            writer.catch_up(commits=True)
        self.store_late_scalars()

    def running_steps(self) -> list[Step]:
        """Return the step that each open session is in. Any thread may call this."""
        return [
            step for session in tuple(self._sessions) if (step := session.steps.running) is not None
        ]

    def store_late_scalars(self) -> None:
        """Reopen a closed run to add the scalars and findings that wait. Keep its status."""
        has_waiting = self.scalars.has_waiting or Finding in map(type, self._early)
        if not has_waiting or self.root is None or os.getpid() != self._pid:
            return
        with _reopening:
            if self.is_open or self._writer is not None:
                return
            if not self._resume():
                self._is_claiming = False
                self.scalars.take()
                gone = sentence(
                    "The last scalars were not stored: {folder} no longer holds their run.",
                    folder=self.folder,
                )
                return warn(RecordingWarning(gone))
            try:
                self.emit(MarkerField("error", self._error))
                self.end_now(self._has_failed)
                self.collect_from_writer()
            finally:
                self._writer = None

    def end_now(self, failed: bool) -> None:
        """Write what is queued, and close the run. Any thread may call this at exit."""
        if (writer := self._writer) is not None:
            writer.close("failed" if failed else "finished")

    def fail_afterwards(self) -> None:
        """Mark a closed run as failed, because its script has crashed since."""
        if self.root is not None and not self.is_open and not self._has_failed and self._resume():
            self.close(None, failed=True)

    def wake_writer(self) -> None:
        if self._writer is not None:
            self._writer.wake()

    def fault(self, doing: str, error: BaseException) -> None:
        self._faults.report(doing, error, incomplete=True)

    def check_fault(self, doing: str, error: BaseException) -> None:
        self._faults.report(doing, error, incomplete=False)

    def collect_from_writer(self) -> None:
        """Handle the writer thread's summaries, warnings and faults in the user's thread.

        With `strict=True`, this is where the `RecordingError` of an earlier fault is raised.
        """
        writer = self._writer
        if writer is not None and writer.summaries:
            self._give_summaries(writer)
        while writer is not None and writer.inbox:
            message = writer.inbox.popleft()
            if isinstance(message, ProbeWarning):
                warn(message)
            else:
                (self.fault if message.incomplete else self.check_fault)(
                    message.doing, message.error
                )
        self._faults.raise_pending()

    def close(self, session: object, failed: bool) -> None:
        """End `session`, and close the run unless an outer session is still using it."""
        self._sessions.discard(session)
        if self._sessions:
            return
        if self.is_waiting:  # the run was refused or interrupted before it had a writer
            if self._is_claiming and self.folder is not None and self._writer is None:
                claim.release(self.folder, self.rank or 0)
            self.findings = [finding for finding in self.findings if finding not in self._early]
            self.runner.forget(but=self.findings)
            self.is_waiting, self._is_claiming, self._early = False, False, []
            self._faults.forget_notes()
        self._has_failed, self._error = failed, _ending_error() if failed else {}
        if self._error:
            self.emit(MarkerField("error", self._error))
        try:
            finish_all(
                self.check_summaries, self._report_waiting_findings, lambda: self.end_now(failed)
            )
            self.collect_from_writer()
        except RecordingError:
            if not failed:  # do not replace the user's own exception
                raise
        finally:
            self._writer = None
            if self.options.strict:
                self._faults.forget_warnings()

    def _report_waiting_findings(self) -> None:
        self.runner.report_due(everything=True)

    def _begin(self, check: Callable[[], None], wait: bool) -> None:
        """Run `check`, and start a new run unless `wait`. A full disk does not stop training."""

        def decide(count: int) -> tuple[str | None, dict[str, Any] | None]:
            return (None, None) if wait else self._claim(count)

        try:
            if self.rank is None:
                check()
                where, root = decide(1)
            else:
                where, root = ranks.Rendezvous().agree(check, decide)
            if root is not None:
                self._join(where, root)
        except StoreError as error:
            self._is_claiming = False
            if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self.is_waiting = False
            self.fault("making the run's folder", error)
            self.collect_from_writer()

    def _claim(self, count: int) -> tuple[str | None, dict[str, Any]]:
        """Claim a folder for `count` ranks. Return its path if it is a dated one, and the root."""
        self._is_claiming = True
        facts = {
            "options": map_texts(masked, self.options.described()),
            "versions": {
                "hapi_probe": __version__,
                "python": platform.python_version(),
                "paddle": paddle.__version__,
            },
            "device": paddle.get_device(),
            "layers": self._layer_classes,
        }
        if self.options.out is None:
            self.folder, root = claim.claim_dated(self.default_parent, facts, count)
            return str(self.folder.location), root
        assert self.folder is not None
        return None, claim.claim(self.folder, self.options.if_exists, facts, count)

    def _join(self, where: str | None, root: dict[str, Any]) -> None:
        """Start this rank's writer in the claimed run, and continue from what that run holds."""
        if where is not None:
            self.folder = folder_at(where)
        assert self.folder is not None
        segment, rank = root["segments"][-1], self.rank or 0
        self.root, self._pid = root, os.getpid()
        self._budget = Budget(self.options.max_bytes, self.folder, segment["ranks"])
        for mode in MODES:  # add, because a run that has waited may already have counted steps
            self.next_step[mode] += segment["first_step"][mode]
            self.next_epoch[mode] += segment["first_epoch"][mode]
        if rank >= segment["ranks"]:
            self.is_waiting = False
            late = TimeoutError(sentence("rank 0 began without rank {rank}", rank=rank))
            return self.fault("joining the run", late)
        if rank:
            claim.open_rank(self.folder, root, rank)
        if len(root["segments"]) > 1 and (marker := read_marker(self.folder, root["id"], rank)):
            self.datasets.start(marker.datasets)
            self.segments.start(len(root["segments"]) - 1, marker.networks, marker.settings)
            self.not_averaged, self.on_every_step = marker.not_averaged, marker.on_every_step
            self._placeholders = marker.placeholders
        self._start_writer()

    def _resume(self) -> bool:
        """Reopen the run. Return False if it is gone from its folder, so a new one must begin."""
        assert self.folder is not None and self.root is not None
        try:
            self._is_claiming = True
            if not claim.reclaim(self.folder, self.root, self.rank or 0):
                return False
            self._start_writer()
        except (StoreError, OSError) as error:
            self.is_waiting = False
            self.fault("opening the run again", error)
        return True

    def _start_writer(self) -> None:
        assert self.folder is not None and self.root is not None and self._budget is not None
        self.folder.outlast_outages()
        self._writer = WriterThread(
            self.folder,
            self.root,
            self.rank or 0,
            self.options,
            self._budget,
            self.scalars,
        )
        self._writer.start()
        self._is_claiming = False
        early, self._early, self.is_waiting = self._early, [], False
        for event in early:
            self._writer.submit(event)


def _ending_error() -> dict[str, str]:
    """Describe the exception that is being handled, or that has just ended the script."""
    error = sys.exc_info()[1] or uncaught_error()
    if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
        error = error.__context__  # the script has caught it, and exits with a status of its own
    if error is None:
        return {}
    line = line_of_error(error)
    return {"what": format_error(error), "line": "" if line is None else str(line)}


class WriterWaker(StepListener):
    """Wakes the writer thread just before `backward()`, which releases the GIL."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def on_before_backward(self, step: Step | None, losses: Sequence[paddle.Tensor]) -> None:
        self._recorder.wake_writer()

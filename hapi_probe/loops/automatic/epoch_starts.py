"""Begin and end the session's passes where the script's epochs do."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from hapi_probe.loops.automatic.evidence import ModeEvidence
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.loaders import LoaderPass, Loaders
from hapi_probe.session.passes import Pass

_FEWEST_FOR_RULES = 8


class EpochStarts:
    """Begins an epoch at the first step of each pass over a loader.

    `Loaders.epoch_of` chooses a training step's pass. A pass over other data begins no training
    epoch while one is running. Without a loader, one begins when the script's counters change.
    """

    def __init__(self, lazy_session: LazySession, loaders: Loaders) -> None:
        self._lazy_session, self._loaders = lazy_session, loaders
        self._leaders: dict[str, LoaderPass | None] = {}  # the pass that is each mode's epoch
        self._epochs: dict[str, Pass] = {}
        self._counters: Sequence[int] = ()  # of the latest training step that had any
        # Of the latest evaluation without a loader: its counters, and whether it acted.
        self._unfed: tuple[Sequence[int], bool | None] = (), None
        # Of the latest such evaluation since training: its loop's run, and its conditions.
        self._latest: tuple[LoaderPass | None, Hashable] | None = None
        self._varies = False  # the conditions have changed from batch to batch

    def enter(self, mode: str, source: LoaderPass | None, counters: Sequence[int]) -> None:
        """Begin a new epoch of `mode` if a step from `source` is the first of one."""
        if mode == "train":
            self._latest, self._varies = None, False
            if counters and counters != self._counters:
                self._enter_counted(counters)
        leader = self._leaders.get(mode)
        if (
            source is not None
            and mode in source.epochs
            and (mode == "train" or leader in (None, source))
        ):
            return
        goes_on = mode == "train" and leader is not None and not leader.is_over
        if source is None:
            if leader is None or goes_on:
                return
        else:
            source.epochs.add(mode)
            if goes_on and leader is not None and leader.feed is not source.feed:
                return
        self._leaders[mode] = source
        loader = None if source is None else ()
        self._epochs[mode] = self._lazy_session.session.passes.begin(mode, loader)
        self._epochs[mode].is_end_sent = source is not None and source.is_end_sent

    def _enter_counted(self, counters: Sequence[int]) -> None:
        """Begin an epoch when the script counts one, unless a loader's pass is the epoch."""
        passes, self._counters = self._lazy_session.session.passes, counters
        if self._leaders.get("train") is None and "train" in passes.running:
            # The rules would take a few steps for a long training if each were an epoch.
            passes.running["train"].is_end_sent |= passes.running["train"].steps < _FEWEST_FOR_RULES
            passes.begin("train")

    def enter_unfed_evaluation(self, outcome: ModeEvidence, acts: bool | None) -> None:
        """Keep one pass for all of an agent's acting during an epoch, and only for that.

        A loop that runs again with other weights, or for another setting, begins a pass too.
        """
        passes, (earlier, acted) = self._lazy_session.session.passes, self._unfed
        self._unfed = (counters := outcome.counters), acts
        if self._leaders.get("eval") is None:
            if self._latest is not None and self._latest[1] != outcome.conditions:
                self._varies |= outcome.its_pass is self._latest[0] is not None
                if not self._varies:
                    passes.begin("eval")
            self._latest = outcome.its_pass, outcome.conditions
        if acts and acted is not False and counters == earlier:
            passes.last_mode = "eval"  # as if no training step had come between
        elif acts or acted or (acts is None and counters != earlier):
            passes.begin("eval")

    def end_exhausted(self, but: LoaderPass | None) -> None:
        """End the epochs whose passes have fed their last step, `but` that of a step that waits."""
        waiting = self._loaders.waiting
        for mode, leader in list(self._leaders.items()):
            if leader and leader.is_exhausted and leader is not but and not waiting.of(leader):
                del self._leaders[mode]
                self._lazy_session.session.passes.end(mode)

    def notify_end(self, mode: str, source: LoaderPass | None) -> None:
        """Send `on_pass_end` if `source` is exhausted, although its last steps are not stored yet.

        The rules count passes, even in a loop that never makes an update.
        """
        if source is None or source.is_end_sent or not source.is_exhausted:
            return
        if not self._loaders.waiting.of(source):
            source.is_end_sent = True
            if self._leaders.get(mode) is source:
                self._epochs[mode].is_end_sent = True
            self._lazy_session.session.send_pass_end(mode)

    def forget(self) -> None:
        self._leaders, self._epochs = {}, {}

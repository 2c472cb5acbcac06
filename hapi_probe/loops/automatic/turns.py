"""Keep each evaluation pass in one piece, although a loop takes turns between several datasets.

A run stores a mode's passes one after another. So while the loop that began one is running, the
steps on other data wait, and become passes of their own when it is over.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from hapi_probe.common.text import translatable, translated
from hapi_probe.loops.automatic.evidence import ModeEvidence
from hapi_probe.loops.automatic.loaders import LoaderPass, Loaders
from hapi_probe.record import Note
from hapi_probe.session.recorder import Recorder

_MOST_WAITING = 5000
_SPLIT = translatable(
    "An evaluation is stored as several epochs: it took turns with another, whose steps were too "
    "many to hold back in memory. Evaluate one dataset after the other, or record fewer layers."
)


class Turns:
    """Takes the evaluation steps in the order in which they ran, and gives them back by pass."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.leader: ModeEvidence | None = None  # the first step of the pass that is being stored
        self.waiting: dict[Hashable, list[ModeEvidence]] = {}
        self._bytes = 0
        self._cut: tuple[LoaderPass | None, Hashable] | None = None  # a pass that had to end early
        self._fed: list[LoaderPass] = []  # the passes over loaders that may be evaluating

    def running_with(self, source: LoaderPass) -> Sequence[LoaderPass]:
        """Return the passes that are running as a step that may evaluate begins on `source`."""
        self._fed = [one for one in self._fed if not (one.is_over or one is source)] + [source]
        return self._fed

    def add(
        self, outcome: ModeEvidence, trained_in: Sequence[LoaderPass]
    ) -> Iterator[ModeEvidence]:
        """Yield the steps that can be stored now. The loops `trained_in` hold the training too."""
        if (leader := self.leader) is not None and not _runs_beside(outcome, leader):
            yield from self.release()
        if (outcome.its_pass, data := _data_of(outcome)) == self._cut:
            self._recorder.emit(Note(translated(_SPLIT)))
        if self.leader is None or data == _data_of(self.leader):
            if self.leader is None and outcome.its_pass not in (None, *trained_in):
                self.leader = outcome
            yield outcome
            return
        self.waiting.setdefault(data, []).append(outcome)
        self._bytes += outcome.nbytes
        is_many = sum(map(len, self.waiting.values())) > _MOST_WAITING
        if is_many or self._bytes > max(self._recorder.room, 0):
            self._cut = self.leader.its_pass, _data_of(self.leader)
            yield from self.release()

    def is_over(self, loaders: Loaders) -> bool:
        """Return True if the pass over a loader for which steps wait has fed its last step."""
        source = None if self.leader is None else self.leader.source
        return source is not None and source.is_over and not loaders.waiting.of(source)

    def release(self) -> Iterator[ModeEvidence]:
        """Yield every step that waits, one pass after another."""
        waiting, self.waiting, self.leader, self._bytes = self.waiting, {}, None, 0
        for steps in waiting.values():
            yield from steps


def _runs_beside(outcome: ModeEvidence, leader: ModeEvidence) -> bool:
    is_inside = leader.its_pass in outcome.running_passes
    return is_inside and outcome.weights_set == leader.weights_set


def _data_of(outcome: ModeEvidence) -> Hashable:
    return outcome.source or outcome.reader or outcome.step.data

"""Keep the `Figures` of calls other than the running step's own, within limits on their memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from hapi_probe.bridge import tensors
from hapi_probe.capture.samples.figures import Figures
from hapi_probe.capture.samples.loss_formula import Formula
from hapi_probe.capture.samples.sample_rows import fill_samples
from hapi_probe.loader.recent import arrays_of
from hapi_probe.loops.automatic.boundaries import OpenStep
from hapi_probe.loops.automatic.capture import Captures
from hapi_probe.loops.automatic.evidence import ModeEvidence, Stored
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.step import Step

_MOST_FIGURES, _MOST_VALUES = 64, 1 << 22  # the second counts the values of their outputs

# Stores a metric's value. It is given the metric's step, or None between steps.
Storing = Callable[[Step | None, Stored], None]


@dataclass(eq=False)
class Owner:
    """A step, or a part of one, whose outputs the script may still use."""

    outcome: ModeEvidence
    figures: Figures
    whole: Whole | None = None  # set for a part
    looks_apart: bool = False  # a part that needs no figure to be an evaluation
    is_scored: bool = False  # the script has computed a figure from its outputs and its labels
    has_number: bool = False  # it has computed some number from them, which may be no such figure
    has_own_labels: bool = True  # those of a part are not the labels of its step's batch
    sites: set[Hashable] = field(default_factory=set)  # of a part's calls
    is_apart: bool = False  # a part that has become a step
    may_be_a_view: bool = False  # it has ended without a figure, and no loader has fed it
    age: int = 0  # how many steps have ended since it did

    @property
    def may_be_a_step(self) -> bool:
        return self.looks_apart or self.is_scored or self.figures.has_figure

    def is_a_view_for(self, later: ModeEvidence) -> bool:
        """Return True if this step has no figure, and may be on the batch of the `later` one."""
        own = self.outcome
        is_near = own.its_pass is later.its_pass or own.origin == later.origin
        is_alike = is_near and own.step.batch_size == later.step.batch_size
        return self.may_be_a_view and is_alike and not (own.has_figures or self.figures.has_figure)

    def judge(self, formula: Formula | None) -> None:
        """Note whether a part is scored so far, and whether against the labels of its whole."""
        if (whole := self.whole) is None or not (figures := self.figures).traces:
            return
        with tensors.no_grad_eager():
            self.is_scored |= bool(figures.step.metrics) or figures.is_scored(formula)
        self.has_number |= figures.has_number
        if (self.is_scored or self.has_number) and self.has_own_labels:
            fetched = whole.running.outcome.fetched
            batch = arrays_of(fetched.batch) if fetched else ()
            self.has_own_labels = not figures.shares_labels(whole.figures, batch)


@dataclass(eq=False)
class Whole:
    """A running step that has parts, and the metrics that wait until those are decided."""

    running: OpenStep
    figures: Figures
    parts: list[Owner] = field(default_factory=list)
    waiting: list[tuple[Storing, Owner | None]] = field(default_factory=list)
    early: int = 0  # how many of the parts began before any backward pass


class KeptFigures:
    """Holds the `owners` whose outputs the script may still use, and completes their steps."""

    def __init__(
        self, lazy_session: LazySession, pending: PendingSteps, captures: Captures
    ) -> None:
        self._lazy_session, self._tracer = lazy_session, captures.tracer
        self.owners: list[Owner] = []
        self.interrupted: Owner | None = None  # the one of them that waits for an evaluation
        pending.finish_figures = self._finish_step

    def forget(self) -> None:
        for owner in self.owners:
            owner.figures.close()
        self.owners.clear()
        self.interrupted = None

    def add(self, owner: Owner) -> None:
        """Add an owner, and complete the oldest ones as far as the limits require."""
        self.owners.append(owner)
        owner.outcome.awaits_figures = True
        older = [one for one in self.owners[:-1] if not one.figures.teaches]
        older = [one for one in older if one is not self.interrupted]
        for one in older[:-_MOST_FIGURES]:
            self.finish(one)
        older = [one for one in older if one.figures.outputs]
        while sum(one.figures.values for one in older) > _MOST_VALUES:
            self._fill_in(older.pop(0))

    def _finish_step(self, outcome: ModeEvidence) -> None:
        """Complete the figures of a step that has to be stored now."""
        for owner in [one for one in self.owners if one.outcome in (outcome, *outcome.others)]:
            self.finish(owner)

    def finish(self, owner: Owner) -> None:
        self.owners.remove(owner)
        owner.outcome.awaits_figures = False
        try:
            self._fill_in(owner)
            if owner.whole is None:
                owner.figures.note_lack(self._lazy_session.recorder)
        finally:
            owner.figures.close()

    def drop(self, owner: Owner) -> None:
        """Release an owner whose step has been joined to a later one, which has the figures."""
        self.owners.remove(owner)
        owner.outcome.awaits_figures = False
        owner.figures.close()

    def _fill_in(self, owner: Owner) -> None:
        """Give a step the figures that it has so far, and release the values of its outputs."""
        figures, queue = owner.figures, self._lazy_session.recorder.device_queue
        try:
            with self._lazy_session.guarded("reading a step's figures"):
                self._tracer.pause()
                owner.judge(owner.whole.figures.formula() if owner.whole else None)
                has_outputs = bool(figures.outputs)
                figures.fill_in()
                if has_outputs and figures.step.per_sample:
                    fill_samples(figures.step, queue)
        finally:
            figures.clear()

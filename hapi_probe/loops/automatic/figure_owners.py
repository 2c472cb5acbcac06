"""Give each figure to the step whose outputs it is computed from, whichever step is running.

A script may call its network on two batches before it scores either. So a step that has ended keeps
its `Figures` while the script may still use its outputs. And a call that may be on other data gets
`Figures` of its own, which become an evaluation step if the script scores them by themselves.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hapi_probe.bridge import tensors
from hapi_probe.capture.samples.figures import Figures
from hapi_probe.capture.samples.loss_formula import Formula
from hapi_probe.capture.samples.sample_rows import fill_samples
from hapi_probe.loader.recent import arrays_of
from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.boundaries import OpenStep
from hapi_probe.loops.automatic.capture import Captures
from hapi_probe.loops.automatic.evidence import ModeEvidence, Stored
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.session import joining
from hapi_probe.step import Call, Step

_MOST_STEPS_LATER = 4  # that may end before a step's outputs are scored
# The limits on the `Figures` that are kept, and on the values of their outputs.
_MOST_FIGURES, _MOST_VALUES = 64, 1 << 22
_LATEST_PARTS = 8  # whose outputs a further call may be given

# Stores a metric's value. It is given the metric's step, or None between steps.
Storing = Callable[[Step | None, Stored], None]


@dataclass(eq=False)
class _Owner:
    """A step, or a part of one, whose outputs the script may still use."""

    outcome: ModeEvidence
    figures: Figures
    whole: _Whole | None = None  # set for a part
    looks_apart: bool = False  # a part that needs no figure to be an evaluation
    is_scored: bool = False  # the script has computed a figure from its outputs and its labels
    has_number: bool = False  # it has computed some number from them, which may be no such figure
    has_own_labels: bool = True  # those of a part are not the labels of its step's batch
    sites: set[Hashable] = field(default_factory=set)  # of a part's calls
    is_apart: bool = False  # a part that has become a step
    age: int = 0  # how many steps have ended since it did

    @property
    def may_be_a_step(self) -> bool:
        return self.looks_apart or self.is_scored or self.figures.has_figure


@dataclass(eq=False)
class _Whole:
    """A running step that has parts, and the metrics that wait until those are decided."""

    running: OpenStep
    figures: Figures
    parts: list[_Owner] = field(default_factory=list)
    waiting: list[tuple[Storing, _Owner | None]] = field(default_factory=list)
    early: int = 0  # how many of the parts began before any backward pass


class FigureOwners:
    """Keeps the `Figures` of ended steps, interrupted steps and parts, and stores the metrics."""

    def __init__(
        self, lazy_session: LazySession, pending: PendingSteps, captures: Captures
    ) -> None:
        self._lazy_session, self._pending, self._captures = lazy_session, pending, captures
        self._tracer = captures.tracer
        self.others: list[_Owner] = []  # all but the running step itself
        self._wholes: dict[Step, _Whole] = {}
        self._interrupted: _Owner | None = None
        pending.finish_figures = self._finish_step

    def forget(self) -> None:
        for owner in self.others:
            owner.figures.close()
        self.others, self._wholes, self._interrupted = [], {}, None

    # Metrics.

    def store_metric(self, storing: Storing, given: Sequence[Any] = ()) -> None:
        """Call `storing` with the step that `given` was computed from, as soon as that is known."""
        step = self._lazy_session.session.steps.running
        if not self.others:
            return storing(step, self._pending.latest)
        if (owner := self._owner_of(given)) is not None:
            owner.is_scored = True
        if whole := (self._wholes.get(step) if owner is None and step else owner and owner.whole):
            whole.waiting.append((storing, owner))
        elif owner is None:
            storing(step, self._pending.latest)
        else:
            storing(owner.figures.step, owner.outcome.stored)

    def keeping_samples(self, given: Sequence[Any]) -> Figures | None:
        """Return the `Figures` that `given` was computed from, if their step keeps its samples."""
        owner, losses = self._owner_of(given), self._captures.current
        figures = owner.figures if owner else losses and losses.figures
        return figures if figures and figures.outputs else None

    def derive(self, result: Any, given: Sequence[Any]) -> None:
        """Note that a metric has computed `result` from the `given` tensors."""
        if self.others:
            self._tracer.derive([result], given)

    def _owner_of(self, given: Sequence[Any]) -> _Owner | None:
        if not self.others:
            return None
        if (trace := self._tracer.trace_of(given)) is not None:
            return next((one for one in self.others if trace in one.figures.traces), None)
        # Values that were changed in NumPy can only be told by their number of rows.
        running, rows = self._lazy_session.session.steps.running, tensors.first_length(given)
        if running is None or not running.calls or rows in (None, running.calls[0].size):
            return None
        return next((one for one in reversed(self.others) if one.figures.trace.rows == rows), None)

    # Parts of the running step.

    def on_first_call(self) -> None:
        """Stop watching for the first call of a step, which may have to wait for the formula."""
        self._tracer.pause()
        if (losses := self._captures.current) is not None:
            losses.is_awaiting_formula = self.awaits_formula

    def add_call(self, running: OpenStep, arrival: Arrival) -> None:
        """Choose the `Figures` of a further call of the `running` step."""
        if (losses := self._captures.current) is None:
            return
        whole = self._wholes.get(running.step)
        source = self._tracer.trace_of(arrival.inputs[:1]) if arrival.inputs and whole else None
        parts = whole.parts[-_LATEST_PARTS:] if whole else []
        for part in parts[-1:]:
            part.figures.let_go()
        fed_by = next((one for one in parts if source in one.figures.traces), None)
        is_again = bool(parts) and parts[-1].outcome.origin == arrival.origin
        if fed_by is not None and (arrival.in_a_graph or not is_again):  # as a head, by an encoder
            fed_by.sites.add(arrival.origin.site)
            fed_by.outcome.lines, losses.part = len(fed_by.sites), fed_by.figures
            return
        losses.part = None
        if fed_by is None and (source or not running.may_be_apart(arrival)):
            return
        if is_again and not parts[-1].may_be_a_step:
            return  # a loop that scores nothing, as in sampling
        self._lazy_session.session.steps.inspect()
        if whole is None:
            figures = losses.figures_of(running.step, running.outputs)
            whole = self._wholes[running.step] = _Whole(running, figures)
        running.doubted.add(arrival.outer.call)
        outcome = self._pending.part_of(arrival)
        outcome.uncleared = running.group.holders(arrival.outer.network)
        losses.part = losses.begin_part(outcome.step, whole.figures, arrival.has_gradient)
        looks_apart = (is_again and parts[-1].looks_apart) or running.looks_apart(arrival)
        whole.parts.append(_Owner(outcome, losses.part, whole, looks_apart))
        whole.parts[-1].sites.add(arrival.origin.site)
        whole.early += not running.counts.backward
        self._add(whole.parts[-1])

    def on_return(self, running: OpenStep, call: Call) -> None:
        """Go on watching after a call of the `running` step, which has set its `outputs`."""
        losses, whole = self._captures.current, self._wholes.get(running.step)
        if losses and whole and losses.part is None:
            losses.figures_of(running.step, running.outputs)
        elif losses and whole:
            part = next(one for one in reversed(whole.parts) if one.figures is losses.part)
            if call.has_gradient:
                part.outcome.graph = running.marked_outputs()
        if not self._tracer.is_watching:
            self._tracer.resume()

    def _decide(self, whole: _Whole, has_failed: bool) -> None:
        """Make a step of each part that was scored by itself, and return the others to `whole`."""
        running, own = whole.running, whole.figures
        self._tracer.pause()
        formula = own.formula()
        for part in whole.parts:
            self._judge(part, formula)
        used = {part.outcome.origin for part in whole.parts if _is_used(part, whole)}
        apart = [one for one in whole.parts if one.is_scored or one.looks_apart]
        if not running.is_like_training:  # it may evaluate, and then a loader's batch is one step
            is_unfed = running.outcome.fetched is None and running.outcome.reader is None
            if is_unfed and (own.has_number or own.is_scored(formula)):
                apart += [one for one in whole.parts if one.has_number]
            else:
                apart = [one for one in apart if one.looks_apart]
        own_steps = set() if has_failed else {one.outcome.origin for one in apart} - used
        running.settle_calls({part.outcome.origin for part in whole.parts}, used, own_steps)
        for part in whole.parts:
            part.whole, part.is_apart = None, part.outcome.origin in own_steps
            if not part.is_apart:
                self.others = [one for one in self.others if one is not part]
                own.take_in(part.figures)
        for storing, owner in whole.waiting:
            outcome = owner.outcome if owner and owner.is_apart else running.outcome
            storing(outcome.step, outcome.stored)

    def _judge(self, part: _Owner, formula: Formula | None) -> None:
        """Note whether a part is scored so far, and whether against the labels of its whole."""
        if (whole := part.whole) is None or not (figures := part.figures).traces:
            return
        with tensors.no_grad_eager():
            part.is_scored |= bool(figures.step.metrics) or figures.is_scored(formula)
        part.has_number |= figures.has_number
        if (part.is_scored or part.has_number) and part.has_own_labels:
            fetched = whole.running.outcome.fetched
            batch = arrays_of(fetched.batch) if fetched else ()
            part.has_own_labels = not figures.shares_labels(whole.figures, batch)

    # Steps that are interrupted, or that end.

    def set_aside(self, running: OpenStep) -> None:
        """Go on following the outputs of the `running` step, while an evaluation interrupts it."""
        if (losses := self._captures.current) is not None:
            figures, losses.part = losses.figures_of(running.step, running.outputs), None
            self._interrupted = _Owner(running.outcome, figures, self._wholes.get(running.step))
            self.others.append(self._interrupted)
            self._tracer.running = None

    def resume(self) -> None:
        if (owner := self._interrupted) is not None:
            self.others.remove(owner)
            self._interrupted, self._tracer.running = None, owner.figures.trace

    @property
    def awaits_formula(self) -> bool:
        """Whether a training step that is not over is about to show what the loss is."""
        wholes = (whole.figures for whole in self._wholes.values())
        return any(each.teaches for each in (*wholes, *(one.figures for one in self.others)))

    @contextlib.contextmanager
    def ending(self, running: OpenStep, then: Arrival | None, has_failed: bool) -> Iterator[None]:
        """Enclose the end of the `running` step.

        `then` is the call that ends it, if the script may score the step's outputs after that call.
        """
        whole, own = self._wholes.pop(running.step, None), None
        with self._lazy_session.guarded("telling a step's calls apart"):
            if whole is not None:
                self._decide(whole, has_failed)
            may_go_on = (then and then.origin != running.outcome.origin) or self.awaits_formula
            losses = self._captures.current
            if losses and may_go_on and not (has_failed or running.counts.backward):
                own = _Owner(running.outcome, losses.figures_of(running.step, running.outputs))
                own.figures.is_kept = True
        try:
            yield
        finally:
            with self._lazy_session.guarded("reading a step's figures"):
                if own is not None:
                    own.figures.let_go()
                    own.figures.withdraw()
                    self._add(own)
                if whole is not None:
                    self._split(whole)
                self._review(running, then)

    def _split(self, whole: _Whole) -> None:
        """Pass the parts that are apart to `PendingSteps`, now that their step has ended."""
        parts = [part for part in whole.parts if part.is_apart]
        joining.split(whole.running.step, {one.outcome.step: one.figures.calls for one in parts})
        trains = whole.running.is_like_training
        early = {one for one in whole.parts[: whole.early] if trains or one.looks_apart}
        for part in parts:
            if not part.figures.traces:  # it was finished before it was known to be a step
                part.figures.note_lack(self._lazy_session.recorder)
            # An evaluation inside a training step comes before it, as one that interrupts it does.
            is_first = part in early
            self._pending.add_part(part.outcome, whole.running.outcome if is_first else None)

    def _review(self, latest: OpenStep, then: Arrival | None) -> None:
        """Complete the steps that can get no more figures, now that `latest` has ended."""
        ended = [one for one in self.others if one.whole is None and one is not self._interrupted]
        for owner in sorted(ended, key=lambda one: not one.figures.teaches):
            if not self._is_awaited(owner, then, latest):
                self._finish(owner)
            owner.age += 1
        self._tracer.running = None
        self._tracer.resume()

    def _add(self, owner: _Owner) -> None:
        """Add an owner, and complete the oldest ones as far as the limits require."""
        self.others.append(owner)
        owner.outcome.awaits_figures = True
        older = [one for one in self.others[:-1] if not one.figures.teaches]
        older = [one for one in older if one is not self._interrupted]
        for one in older[:-_MOST_FIGURES]:
            self._finish(one)
        older = [one for one in older if one.figures.outputs]
        while sum(one.figures.values for one in older) > _MOST_VALUES:
            self._fill_in(older.pop(0))

    def _is_awaited(self, owner: _Owner, then: Arrival | None, latest: OpenStep) -> bool:
        """Return True if an ended step may yet get a figure, now that `latest` has ended."""
        outcome, figures = owner.outcome, owner.figures
        if outcome.ran_backward or latest.counts.backward:
            return False
        if figures.step.mode == "train" and outcome.graph is not None and outcome.graph.is_alive:
            return True  # its loss may come after an evaluation
        if not figures.has_loss and self.awaits_formula:
            return True
        if then is None or then.origin == outcome.origin or owner.age > _MOST_STEPS_LATER:
            return False
        return self._tracer.is_in_use(figures.trace)

    def _finish_step(self, outcome: ModeEvidence) -> None:
        """Complete the figures of a step that has to be stored now."""
        for owner in [one for one in self.others if one.outcome in (outcome, *outcome.others)]:
            self._finish(owner)

    def _finish(self, owner: _Owner) -> None:
        self.others.remove(owner)
        owner.outcome.awaits_figures = False
        try:
            self._fill_in(owner)
            if owner.whole is None:
                owner.figures.note_lack(self._lazy_session.recorder)
        finally:
            owner.figures.close()

    def _fill_in(self, owner: _Owner) -> None:
        """Give a step the figures that it has so far, and release the values of its outputs."""
        figures, queue = owner.figures, self._lazy_session.recorder.device_queue
        try:
            with self._lazy_session.guarded("reading a step's figures"):
                self._tracer.pause()
                self._judge(owner, owner.whole.figures.formula() if owner.whole else None)
                has_outputs = bool(figures.outputs)
                figures.fill_in()
                if has_outputs and figures.step.per_sample:
                    fill_samples(figures.step, queue)
        finally:
            figures.clear()


def _is_used(part: _Owner, whole: _Whole) -> bool:
    """Return True if a part proves to be on its step's batch, or to lead to that step's loss."""
    trace = part.figures.trace
    if whole.running.counts.backward:
        return part.outcome.is_reached or trace.is_in_a_loss or not part.has_own_labels
    return trace.is_mixed or not part.has_own_labels

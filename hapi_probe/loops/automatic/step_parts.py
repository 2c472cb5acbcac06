"""Find the calls of a running step that are evaluations of other data, though nothing marks them.

Such a call gets `Figures` of its own, which become a step if the script scores them by themselves.
"""

from __future__ import annotations

from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.boundaries import OpenStep
from hapi_probe.loops.automatic.capture import Captures
from hapi_probe.loops.automatic.kept_figures import KeptFigures, Owner, Whole
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.session import joining
from hapi_probe.step import Call, Step

_LATEST_PARTS = 8  # whose outputs a further call may be given


class StepParts:
    """Makes a part of each call that is in doubt, and decides on the parts when their step ends."""

    def __init__(
        self,
        lazy_session: LazySession,
        pending: PendingSteps,
        captures: Captures,
        kept: KeptFigures,
    ) -> None:
        self._lazy_session, self._pending, self._captures = lazy_session, pending, captures
        self._tracer, self._kept = captures.tracer, kept
        self.wholes: dict[Step, Whole] = {}

    def add_call(self, running: OpenStep, arrival: Arrival) -> None:
        """Choose the `Figures` of a further call of the `running` step."""
        if (losses := self._captures.current) is None:
            return
        whole = self.wholes.get(running.step)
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
            whole = self.wholes[running.step] = Whole(running, figures)
        running.doubted.add(arrival.outer.call)
        outcome = self._pending.part_of(arrival)
        outcome.uncleared = running.group.holders(arrival.outer.network)
        losses.part = losses.begin_part(outcome.step, whole.figures, arrival.has_gradient)
        looks_apart = (is_again and parts[-1].looks_apart) or running.looks_apart(arrival)
        whole.parts.append(Owner(outcome, losses.part, whole, looks_apart))
        whole.parts[-1].sites.add(arrival.origin.site)
        whole.early += not running.counts.backward
        self._kept.add(whole.parts[-1])

    def on_return(self, running: OpenStep, call: Call) -> None:
        """Go on watching after a call of the `running` step, which has set its `outputs`."""
        losses, whole = self._captures.current, self.wholes.get(running.step)
        if losses and whole and losses.part is None:
            losses.figures_of(running.step, running.outputs)
        elif losses and whole:
            part = next(one for one in reversed(whole.parts) if one.figures is losses.part)
            if call.has_gradient:
                part.outcome.graph = running.marked_outputs()
        if not self._tracer.is_watching:
            self._tracer.resume()

    def decide(self, whole: Whole, has_failed: bool) -> None:
        """Make a step of each part that was scored by itself, and return the others to `whole`."""
        running, own = whole.running, whole.figures
        self._tracer.pause()
        formula = own.formula()
        for part in whole.parts:
            part.judge(formula)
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
                self._kept.owners[:] = [one for one in self._kept.owners if one is not part]
                own.take_in(part.figures)
        for storing, owner in whole.waiting:
            outcome = owner.outcome if owner and owner.is_apart else running.outcome
            storing(outcome.step, outcome.stored)

    def split(self, whole: Whole) -> None:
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


def _is_used(part: Owner, whole: Whole) -> bool:
    """Return True if a part proves to be on its step's batch, or to lead to that step's loss."""
    trace = part.figures.trace
    if whole.running.counts.backward:
        return part.outcome.is_reached or trace.is_in_a_loss or not part.has_own_labels
    return trace.is_mixed or not part.has_own_labels

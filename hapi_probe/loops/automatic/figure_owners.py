"""Give each figure to the step whose outputs it is computed from, whichever step is running.

A script may call its network on two batches before it scores either. So a step that has ended keeps
its `Figures` while the script may still use its outputs. Steps whose outputs lead to one figure,
as several views of a batch do, become one step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from hapi_probe.bridge import tensors
from hapi_probe.bridge.operations.terms import Trace
from hapi_probe.capture.samples.figures import Figures
from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.boundaries import OpenStep
from hapi_probe.loops.automatic.capture import Captures
from hapi_probe.loops.automatic.evidence import ModeEvidence
from hapi_probe.loops.automatic.kept_figures import KeptFigures, Owner, Storing
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.loaders import Origin
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.loops.automatic.step_parts import StepParts

_MOST_STEPS_LATER = 4  # that may end before a step's outputs are scored
_MOST_VIEWS = 48  # of one batch, each in a round of a loop


class FigureOwners:
    """Decides how long a step's `Figures` are kept, and stores each metric in its own step."""

    def __init__(
        self, lazy_session: LazySession, pending: PendingSteps, captures: Captures
    ) -> None:
        self._lazy_session, self._pending, self._captures = lazy_session, pending, captures
        self._tracer = captures.tracer
        self._kept = KeptFigures(lazy_session, pending, captures)
        self.others = self._kept.owners  # all but the running step itself
        self.parts = StepParts(lazy_session, pending, captures, self._kept)
        self._lone: set[Origin] = set()  # of steps without figures that no later one has used

    def forget(self) -> None:
        self._kept.forget()
        self.parts.wholes.clear()

    # Metrics.

    def store_metric(self, storing: Storing, given: Sequence[Any] = ()) -> None:
        """Call `storing` with the step that `given` was computed from, as soon as that is known."""
        step = self._lazy_session.session.steps.running
        if not self.others:
            return storing(step, self._pending.latest)
        if (owner := self._owner_of(given)) is not None:
            owner.is_scored = True
        if whole := (
            self.parts.wholes.get(step) if owner is None and step else owner and owner.whole
        ):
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

    def _owner_of(self, given: Sequence[Any]) -> Owner | None:
        if not self.others:
            return None
        if (trace := self._tracer.trace_of(given)) is not None:
            return next((one for one in self.others if trace in one.figures.traces), None)
        # Values that were changed in NumPy can only be told by their number of rows.
        running, rows = self._lazy_session.session.steps.running, tensors.first_length(given)
        if running is None or not running.calls or rows in (None, running.calls[0].size):
            return None
        return next((one for one in reversed(self.others) if one.figures.trace.rows == rows), None)

    def on_first_call(self) -> None:
        """Stop watching for the first call of a step, which may have to wait for the formula."""
        self._tracer.pause()
        if (losses := self._captures.current) is not None:
            losses.is_awaiting_formula = self.awaits_formula

    # Steps that are interrupted, or that end.

    def set_aside(self, running: OpenStep) -> None:
        """Go on following the outputs of the `running` step, while an evaluation interrupts it."""
        if (losses := self._captures.current) is not None:
            figures, losses.part = losses.figures_of(running.step, running.outputs), None
            self._kept.interrupted = Owner(
                running.outcome, figures, self.parts.wholes.get(running.step)
            )
            self.others.append(self._kept.interrupted)
            self._tracer.running = None

    def resume(self) -> None:
        if (owner := self._kept.interrupted) is not None:
            self.others.remove(owner)
            self._kept.interrupted, self._tracer.running = None, owner.figures.trace

    @property
    def awaits_formula(self) -> bool:
        """Whether a training step that is not over is about to show what the loss is."""
        wholes = (whole.figures for whole in self.parts.wholes.values())
        return any(each.teaches for each in (*wholes, *(one.figures for one in self.others)))

    @contextlib.contextmanager
    def ending(self, running: OpenStep, then: Arrival | None, has_failed: bool) -> Iterator[None]:
        """Enclose the end of the `running` step.

        `then` is the call that ends it, if the script may score the step's outputs after that call.
        """
        whole, own = self.parts.wholes.pop(running.step, None), None
        uses: set[Trace] = set()
        is_scored = False
        with self._lazy_session.guarded("telling a step's calls apart"):
            if whole is not None:
                self.parts.decide(whole, has_failed)
            may_go_on = (then and then.origin != running.outcome.origin) or self.awaits_formula
            losses = self._captures.current
            uses = {*losses.figures.trace.uses} if losses and losses.figures else set()
            is_scored = bool(uses) and self._captures.has_figure(False)
            is_view = then is not None and self._may_be_a_view(running)
            if losses and (may_go_on or is_view) and not (has_failed or running.counts.backward):
                own = Owner(running.outcome, losses.figures_of(running.step, running.outputs))
                own.figures.is_kept, own.may_be_a_view = True, is_view
        try:
            yield
        finally:
            with self._lazy_session.guarded("reading a step's figures"):
                if is_scored or (uses and running.outcome.has_figures):
                    self._join_views(running.outcome, uses)
                if own is not None:
                    own.figures.let_go()
                    own.figures.withdraw()
                    self._kept.add(own)
                if whole is not None:
                    self.parts.split(whole)
                self._review(running, then)

    def _may_be_a_view(self, running: OpenStep) -> bool:
        """Return True if no loader marks a batch, and `running` has not scored its own outputs."""
        outcome = running.outcome
        if outcome.fetched or outcome.reader or outcome.origin in self._lone:
            return False
        return not (
            running.is_like_training or outcome.has_figures or self._captures.has_figure(True)
        )

    def _join_views(self, latest: ModeEvidence, uses: set[Trace]) -> None:
        """Join to a step with figures those before it in its loop whose outputs it `uses`."""
        views = [one for one in self.others if one.whole is None and one.figures.trace in uses]
        views = [one for one in views if one.is_a_view_for(latest)]
        if views and self._pending.join_scored([*(one.outcome for one in views), latest]):
            for view in views:
                self._kept.drop(view)

    def _review(self, latest: OpenStep, then: Arrival | None) -> None:
        """Complete the steps that can get no more figures, now that `latest` has ended."""
        ended = [
            one for one in self.others if one.whole is None and one is not self._kept.interrupted
        ]
        in_use = self._tracer.in_use() if ended and then else frozenset()
        for owner in sorted(ended, key=lambda one: not one.figures.teaches):
            if not self._is_awaited(owner, then, latest, in_use):
                if owner.age and not owner.figures.has_figure:
                    self._lone.add(owner.outcome.origin)
                self._kept.finish(owner)
            owner.age += 1
        self._tracer.running = None
        self._tracer.resume()

    def _is_awaited(
        self, owner: Owner, then: Arrival | None, latest: OpenStep, in_use: frozenset[Trace]
    ) -> bool:
        """Return True if an ended step may yet get a figure, now that `latest` has ended."""
        outcome, figures = owner.outcome, owner.figures
        if outcome.ran_backward or latest.counts.backward:
            return False
        if figures.step.mode == "train" and outcome.graph is not None and outcome.graph.is_alive:
            return True  # its loss may come after an evaluation
        if not figures.has_loss and self.awaits_formula:
            return True
        if then is None or figures.trace not in in_use:
            return False
        if owner.may_be_a_view and owner.age < _MOST_VIEWS and outcome.origin not in self._lone:
            return True
        return then.origin != outcome.origin and owner.age <= _MOST_STEPS_LATER

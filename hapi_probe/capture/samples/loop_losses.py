"""The loss and the samples of a script's own loop, found by watching its operations."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.operations.term_tracer import TermTracer
from hapi_probe.bridge.operations.terms import ARGMAX
from hapi_probe.capture.samples.figures import INNER_SCORES, Figures, Learned
from hapi_probe.capture.samples.loop_labels import holds_values
from hapi_probe.step import Call, RecorderProtocol, Step

_FEW_CALLS, _MOST_CALLS = 4, 256
_MOST_RETRIES = 8


class LoopLosses:
    """Follows the outputs of steps that keep samples, and learns the loss's `Formula` in a few.

    It never calls the script's code. A step's `Figures` are released when it ends, unless the loop
    has set their `is_kept`.
    """

    def __init__(self, learned: Learned, tracer: TermTracer, recorder: RecorderProtocol) -> None:
        self._learned, self._tracer, self._recorder = learned, tracer, recorder
        self.figures: Figures | None = None  # of the running step
        self.part: Figures | None = None  # if the running call may not be that step's after all
        self.is_awaiting_formula = False  # a step that this one interrupts is about to show it
        self._watched: collections.Counter[str] = collections.Counter()  # steps, by mode
        self._has_changed = False  # the last training step did not compute the learned formula
        self._retries = 0
        # The outputs of the latest evaluation steps, held weakly.
        self._recent: collections.deque[weakref.ref[Any]] = collections.deque(maxlen=2)

    def figures_of(self, step: Step, outputs: Sequence[Any] = ()) -> Figures:
        """Return the running step's `Figures`. If it follows none, follow these `outputs`."""
        if (figures := self.figures) is None:
            trace = self._tracer.new_trace()
            figures = self.figures = Figures(step, trace, self._tracer, self._learned)
        if outputs and not step.keeps_samples:
            own = (each for each in outputs if isinstance(each, paddle.Tensor))
            named = [(None, each) for each in own if self._tracer.trace_of([each]) is None]
            self._tracer.follow(figures.trace, named, step.rows, frozenset())
        return figures

    def begin_part(self, step: Step, running: Figures, has_gradient: bool) -> Figures:
        """Return separate `Figures`, of `step`, for a call that the `running` step is to make."""
        is_of_targets = not has_gradient and running.step.mode == "train"
        family = None if is_of_targets else running.trace
        trace = self._tracer.new_trace(family, is_of_targets=is_of_targets)
        trace.has_unseen_output = running.trace.has_unseen_output
        part = Figures(step, trace, self._tracer, self._learned)
        part.notes_all, trace.is_watched_whole = running.notes_all, True
        return part

    def on_forward(self, step: Step, call: Call) -> None:
        self._tracer.pause()
        figures = self.part or self.figures_of(step)
        figures.calls.append(call)
        if len(step.calls) == 1 and step.keeps_samples:
            count = self._watched[step.mode] = self._watched[step.mode] + 1
            # Every operation is watched in the 1st, 4th, 16th... step: a loss may gain terms.
            is_due = count.bit_count() == count.bit_length() % 2 == 1
            is_unknown = not self._learned.has_trained and count == 1
            is_due |= self._has_changed and self._retries <= _MOST_RETRIES
            figures.learns = is_due if step.mode == "train" else is_unknown
            figures.notes_all = figures.learns or self.is_awaiting_formula
        is_followed = figures.step.keeps_samples and _is_followed(figures.step, call)
        if is_followed and len(figures.calls) <= _FEW_CALLS:
            _, *others = tensors.arrays_in([*call.args, *call.kwargs.values()]) or [None]
            if others:
                on_loss = functools.partial(self._on_inner_loss, figures, call.size, others)
                self._tracer.await_loss(on_loss)

    def _on_inner_loss(
        self, figures: Figures, rows: int, given: list[Any], scores: Any, labels: Any
    ) -> None:
        """Follow the scores of a loss inside `forward`, if its labels were `given` to that call."""
        figures.inner.append(scores.detach())
        if any(tensors.first_length(one) == rows and holds_values(one, labels) for one in given):
            self._follow(figures, {INNER_SCORES: scores}, rows)
            figures.trace.lineage.add(scores)  # they are in the order of the labels

    def _follow(self, figures: Figures, outputs: dict[Any, Any], rows: int) -> None:
        names = None if figures.notes_all else self._learned.operations
        self._tracer.follow(figures.trace, outputs.items(), rows, names)

    def on_return(self, step: Step, call: Call, output: Any) -> None:
        self._tracer.pause()
        figures = self.part or self.figures_of(step)
        if len(figures.calls) > _MOST_CALLS:
            return figures.clear()
        found, formula = {}, self._learned.formula
        if _is_followed(figures.step, call):
            parts = tensors.parts(output, leaf=lambda item: isinstance(item, paddle.Tensor))
            found = {(type(call.layer).__name__, name): tensor for name, tensor in parts}
        figures.outputs |= {key: tensor.detach() for key, tensor in found.items()}
        if found and step.mode != "train" and len(step.calls) == 1:
            self._recent.append(weakref.ref(next(iter(found.values()))))
        is_used = formula is not None and not formula.outputs.isdisjoint(found)
        is_a_cell = len(figures.calls) > _FEW_CALLS and not is_used  # in a loop
        if figures.notes_all or not is_a_cell:
            self._follow(figures, found, call.size)

    def on_before_backward(self, losses: Sequence[paddle.Tensor]) -> None:
        self._tracer.on_before_backward(losses, self.figures.trace if self.figures else None)

    def on_unseen_call(self) -> None:
        """Note that a network has run whose outputs are not followed, and so are no labels."""
        if (figures := self.part or self.figures) is not None and figures.outputs:
            figures.trace.has_unseen_output = True

    def has_figure(self, or_answers: bool) -> bool:
        """Return True if the latest call has led to a number, or was compared with its labels.

        With `or_answers`, an `argmax` is enough, and so is turning a tensor into an array.
        """
        if (figures := self.part or self.figures) is None:
            return False
        terms = figures.trace.terms
        has_left = bool(terms) and self._tracer.has_left
        if or_answers and (has_left or any(term.name == ARGMAX for term in terms)):
            return True
        return figures.has_figure

    def stop(self) -> None:
        figures, self.figures, self.part = self.figures, None, None
        self.is_awaiting_formula = False
        if figures is not None and not figures.is_kept:
            figures.close()

    def on_step_end(self, step: Step) -> None:
        try:
            if (figures := self.figures) is None or not figures.outputs:
                return
            held = {id(each) for reference in self._recent if (each := reference()) is not None}
            figures.is_collected = len(held) == self._recent.maxlen
            figures.fill_in()
            if step.mode == "train":
                self._has_changed = not figures.has_formula and self._learned.formula is not None
                self._retries += self._has_changed
            if not figures.is_kept:
                figures.note_lack(self._recorder)
        finally:
            self.stop()


def _is_followed(step: Step, call: Call) -> bool:
    """Return False for a call that only makes a training step's targets."""
    return call.has_gradient or step.mode != "train"

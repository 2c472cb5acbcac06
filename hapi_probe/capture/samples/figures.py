"""Find a step's loss, accuracy and samples among the terms that were computed from its outputs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.operations.term_tracer import TermTracer
from hapi_probe.bridge.operations.terms import ADDITIONS, Term, Trace
from hapi_probe.capture.samples.loop_labels import (
    Answers,
    LabelPlace,
    answers_in,
    holds_values,
    is_reordered,
)
from hapi_probe.capture.samples.loss_formula import (
    Formula,
    StepLoss,
    cross_entropy_alone,
    paddles_loss,
)
from hapi_probe.common.text import translatable, translated
from hapi_probe.record import Note
from hapi_probe.step import Call, RecorderProtocol, Step

INNER_SCORES = ("", "inner_scores")  # like an output's key, for a loss inside `forward`
_FEWEST_LABELS = 4
NOT_PROVEN = translatable(
    "Some evaluation steps have no loss: they were not seen to compute, just once, the one that "
    "training minimises. To store another, use `with probe.step('eval') as step` and "
    "step.log(loss=...)."
)


@dataclass
class Learned:
    """What the training steps have shown about a script's loss and labels. It holds no tensor."""

    formula: Formula | None = None
    labels: LabelPlace | None = None
    has_trained: bool = False
    operations: frozenset[str] = frozenset()  # the names of those between the outputs and the loss


class Figures:
    """The outputs of some `calls`, and what the script has computed from them, for their `step`."""

    def __init__(self, step: Step, trace: Trace, tracer: TermTracer, learned: Learned) -> None:
        self.step, self._tracer, self._learned = step, tracer, learned
        self.trace, self.traces = trace, [trace]  # its own, and with those that it has taken in
        self.calls: list[Call] = []
        self.outputs: dict[Any, paddle.Tensor] = {}  # by their network's class, and their part
        self.of_metric: list[Answers] = []
        self.inner: list[paddle.Tensor] = []  # the scores of each loss inside `forward`
        self.learns = False  # the step is to show what the script's loss is
        self.notes_all = False  # every operation is noted, although the step may teach nothing
        self.is_kept = False  # it outlives its step, and whoever keeps it calls `close`
        self.is_collected = False  # the script keeps its outputs, as for one loss of a whole pass
        self.has_formula = False  # `fill_in` has found the learned formula
        self.lacks_loss = False  # `fill_in` has found no loss, where the script may have one
        self.has_loss = False  # `fill_in` has found a loss
        self._given: list[str] = []  # the names of the metrics that `fill_in` has set

    @property
    def terms(self) -> list[Term]:
        """The terms that were computed from these outputs alone, or from none, in their order."""
        own = set(self.traces)
        found = (term for trace in self.traces for term in trace.terms if term.traces <= own)
        return sorted(found, key=operator.attrgetter("order"))

    @property
    def teaches(self) -> bool:
        """Whether it is the first to show the loss, if a backward pass makes it a training step."""
        return self.learns and self.step.mode == "train" and not self._learned.has_trained

    @property
    def values(self) -> int:
        return sum(map(tensors.count_of, self.outputs.values()))

    @property
    def has_number(self) -> bool:
        """Whether the script has computed any number from the outputs and some other tensor."""
        numbers = (term for term in self.terms if term.is_number and term.has_output)
        return any(None in each.operands for term in numbers for each in term.below())

    @property
    def has_figure(self) -> bool:
        """Whether the script has computed any number so far, or has compared with labels."""
        terms = self.trace.terms
        return bool(self.of_metric) or any(t.is_number or t.scored or t.compared for t in terms)

    def is_scored(self, formula: Formula | None) -> bool:
        """Return True if the script has compared the outputs with labels, or computed `formula`."""
        terms = self.terms
        if self.of_metric or any(term.scored or term.compared for term in terms if term.traces):
            return True
        rows = self.trace.rows
        return bool(paddles_loss(terms) or (formula and rows and formula.find(terms, rows)))

    def formula(self) -> Formula | None:
        """Return the formula of the step's backward pass so far, or else the learned one."""
        roots = [root for root in self.trace.roots if root is not None and root.has_output]
        if not (self.learns and len(roots) == 1):
            return self._learned.formula
        with tensors.no_grad_eager():
            return Formula(roots[0], self.trace.rows)

    def shares_labels(self, other: Figures, batch: Sequence[Any]) -> bool:
        """Return True if the outputs were scored with labels of `other`, or of its `batch`."""
        own = [each for each in self._labels() if len(each) >= _FEWEST_LABELS]
        own = [each for each in own if (each != each[0]).any()]  # or else they may agree by chance
        known = [*other._labels(), *batch] if own else []
        return any(holds_values(one, theirs) for one in own for theirs in known)

    def _labels(self) -> list[np.ndarray]:
        """Return whatever may be the labels of these calls. One-hot labels also count as ids."""
        found = [*map(tensors.as_numbers, self.trace.labels), *(x.labels for x in self.of_metric)]
        ids = [each.argmax(1) for each in found if each.ndim == 2 and each.shape[1] > 1]
        return [each.ravel() for each in (*found, *ids)]

    def take_in(self, other: Figures) -> None:
        """Add the calls of `other`, which are later ones of the same step."""
        own = {*self.calls, *other.calls}
        self.calls = [call for call in self.step.calls if call in own]
        self.of_metric += other.of_metric
        other.withdraw()
        self.step.metrics.update(other.step.metrics)
        if not other.traces or other.trace.family is not self.trace:
            self.trace.roots += [None for trace in other.traces for _ in trace.roots]
            return other.close()  # they are a training step's targets
        self.traces += other.traces
        self.outputs, self.inner = self.outputs | other.outputs, self.inner + other.inner

    def let_go(self) -> None:
        """Release the outputs themselves, which would keep their autograd graph alive."""
        for trace in self.traces:
            trace.outputs = []

    def clear(self) -> None:
        """Release every value. It stays known which tensors were computed from the outputs."""
        for trace in self.traces:
            trace.clear()
        self.outputs, self.of_metric, self.inner = {}, [], []

    def close(self) -> None:
        for trace in self.traces:
            self._tracer.close(trace)
        self.traces = []
        self.clear()

    def withdraw(self) -> None:
        """Remove from the step what `fill_in` has given it, so that it can be called again."""
        step = self.step
        for name in self._given:
            step.metrics.pop(name, None)
        self._given, step.hits, step.loss_if_evaluated, step.per_sample = [], None, None, {}

    def note_lack(self, recorder: RecorderProtocol) -> None:
        if self.lacks_loss:
            recorder.emit(Note(translated(NOT_PROVEN)))

    def fill_in(self) -> None:
        """Set the step's loss, accuracy and `per_sample`, as far as the terms show them."""
        if self.outputs:
            self._tracer.pause()
            with tensors.no_grad_eager():
                self._fill_in(self.terms, self._rows())

    def _rows(self) -> int:
        """Return the rows of the latest call. Terms with other rows are of no known samples."""
        sizes = {trace.rows for trace in self.traces}
        rows = next((c.size for c in reversed(self.calls) if c.size in sizes), self.trace.rows)
        for trace in self.traces:
            if trace.rows != rows:
                trace.forget_rows()
        return rows

    def _fill_in(self, terms: list[Term], rows: int) -> None:
        step, learned = self.step, self._learned
        roots = [root for trace in self.traces for root in trace.roots]
        if self.learns:
            self._learn(terms, roots, rows)
        of_outputs = self._terms_of_outputs(terms)
        answers = answers_in(of_outputs, self.of_metric, self._as_in_training, self.calls)
        found = None if learned.formula is None or not rows else learned.formula.find(terms, rows)
        self.has_formula, self.lacks_loss = found is not None, False
        if step.mode == "train":
            if not any(roots) and (unused := found or cross_entropy_alone(terms, rows)):
                step.loss_if_evaluated = tensors.number_of(unused.loss)
        elif "loss" not in step.metrics:
            if (found := found or cross_entropy_alone(terms, rows)) is not None:
                self._give("loss", tensors.number_of(found.loss))
            elif not self.learns:
                self.lacks_loss = self.is_collected or any(map(_may_be_a_loss, terms))
        self.has_loss = found is not None or step.loss_if_evaluated is not None
        if answers is not None and "acc" not in step.metrics:
            hits, counted = step.hits = answers.hits()
            if counted:
                self._give("acc", hits / counted)
        scored = [term for term in terms if term.scored is not None]
        is_square = any(trace.has_square_output for trace in self.traces)
        is_unsure = any(term.is_moved for term in scored) or (is_square and not (scored or answers))
        if len(batches := {call.batch for call in self.calls}) == 1 and not is_unsure:
            own = _of_samples(found, answers, rows)
            labels = own.get("label")
            if own and (labels is None or not is_reordered(np.ravel(labels), self.calls[0].batch)):
                step.per_sample[batches.pop()] = own

    def _give(self, name: str, value: Any) -> None:
        self.step.metrics[name] = value
        self._given.append(name)

    def _terms_of_outputs(self, terms: list[Term]) -> list[Term]:
        """Return the terms, without a loss inside `forward` unless it alone scores an output.

        A margin may have been added to its scores, or they may be those of an auxiliary head.
        """
        if not (inner := self.inner) or (
            len(inner) == 1
            and any(tensors.share_memory(inner[0], one) for one in self.outputs.values())
        ):
            return terms
        return [t for t in terms if not any(o.settings == INNER_SCORES for o in t.own_operands)]

    def _learn(self, terms: list[Term], roots: Sequence[Term | None], rows: int) -> None:
        learned = self._learned
        if self.step.mode == "train" and roots:
            learned.has_trained = True
            of_outputs = self._terms_of_outputs(terms)
            learned.labels = LabelPlace.of(of_outputs, self.outputs, self.calls[0].batch)
        elif self.step.mode == "train" or learned.has_trained:
            return
        else:
            roots = [paddles_loss(terms)]
        own = set(self.traces)
        known = [root for root in roots if root and root.has_output and root.traces <= own]
        learned.operations = frozenset(term.name for root in known for term in root.below())
        learned.formula = Formula(known[0], rows) if len(known) == len(roots) == 1 else None

    def _as_in_training(self) -> Answers | None:
        place, calls = self._learned.labels, self.calls
        found = place.read(self.outputs, calls[0].batch) if place and len(calls) == 1 else None
        if self.step.mode != "train":
            self.step.unused_labels = [found and found.labels[found.counts]]
        return found


def _of_samples(found: StepLoss | None, answers: Answers | None, rows: int) -> dict[str, Any]:
    """Return those of "loss", "label" and "prediction" that are one number for each sample."""
    own = {} if found is None or found.of_samples is None else {"loss": found.of_samples}
    below = found.term.below() if own and found else ()
    compared = [t.compared for t in below if t.compared and tensors.count_of(t.compared[0]) == rows]
    if answers is not None and len(answers.labels) == rows:
        own |= {"label": answers.labels, "prediction": answers.predictions}
        if not answers.is_binary:  # or else the score is the prediction, as under `fit`
            return own
    if len(compared) == 1:
        own["prediction"], own["label"] = map(tensors.as_numbers, compared[0])
    return own


def _may_be_a_loss(term: Term) -> bool:
    if not term.has_output:  # an operation that training lacks may have hidden the output
        return term.is_number and term.site is not None and term.site.is_in_a_loss
    return bool(term.is_number or term.scored or term.name in ADDITIONS)

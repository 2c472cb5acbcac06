"""The loss and the samples of a script's own loop, found by watching its operations."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.operations.terms import ADDITIONS, ARGMAX, Term, TermTracer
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

_FEW_CALLS, _MOST_CALLS = 4, 256
_MOST_RETRIES = 8
_INNER_SCORES = ("", "inner_scores")  # like an output's key, for a loss inside `forward`
_NOT_PROVEN = translatable(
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


class LoopLosses:
    """Learns the loss's `Formula` in a few training steps, and finds it in steps that keep samples.

    It never calls the script's code, and holds no tensor after a step has ended.
    """

    def __init__(self, learned: Learned, recorder: RecorderProtocol) -> None:
        self._learned, self._recorder = learned, recorder
        self._tracer = TermTracer(recorder.fault)
        self._outputs: dict[Any, paddle.Tensor] = {}  # by their network's class, and their part
        self._roots: list[Term | None] = []  # what backward was called on
        self._of_metric: list[Answers] = []
        self._inner: list[paddle.Tensor] = []  # the scores of each loss inside `forward`
        self._watched: collections.Counter[str] = collections.Counter()  # steps, by mode
        # `_has_changed` means that the last training step did not compute the learned formula.
        self._learns = self._has_changed = False
        self._retries = 0
        # The outputs of the latest evaluation steps, held weakly.
        self._recent: collections.deque[weakref.ref[Any]] = collections.deque(maxlen=2)

    def on_forward(self, step: Step, call: Call) -> None:
        self._tracer.pause()
        if len(step.calls) == 1 and step.keeps_samples:
            count = self._watched[step.mode] = self._watched[step.mode] + 1
            # Every operation is watched in the 1st, 4th, 16th... step: a loss may gain terms.
            is_due = count.bit_count() == count.bit_length() % 2 == 1
            is_unknown = not self._learned.has_trained and count == 1
            is_due |= self._has_changed and self._retries <= _MOST_RETRIES
            self._learns = is_due if step.mode == "train" else is_unknown
        if step.keeps_samples and _is_followed(step, call) and len(step.calls) <= _FEW_CALLS:
            _, *others = tensors.arrays_in([*call.args, *call.kwargs.values()]) or [None]
            if others:
                self._tracer.await_loss(functools.partial(self._on_inner_loss, call.size, others))

    def _on_inner_loss(self, rows: int, given: list[Any], scores: Any, labels: Any) -> None:
        """Follow the scores of a loss inside `forward`, if its labels were `given` to that call."""
        self._inner.append(scores.detach())
        if any(tensors.first_length(one) == rows and holds_values(one, labels) for one in given):
            self._tracer.follow([(_INNER_SCORES, scores)], rows, self._names)
            self._tracer.add_rows(scores)  # they are in the order of the labels

    @property
    def _names(self) -> frozenset[str] | None:
        return None if self._learns else self._learned.operations

    @property
    def _collects(self) -> bool:
        """Whether the script keeps its outputs, as it does for one loss of a whole pass."""
        outputs = {id(each) for reference in self._recent if (each := reference()) is not None}
        return len(outputs) == self._recent.maxlen

    def on_return(self, step: Step, call: Call, output: Any) -> None:
        self._tracer.pause()
        if len(step.calls) > _MOST_CALLS:
            return self.stop()
        found, formula = {}, self._learned.formula
        if _is_followed(step, call):
            parts = tensors.parts(output, leaf=lambda item: isinstance(item, paddle.Tensor))
            found = {(type(call.layer).__name__, name): tensor for name, tensor in parts}
        self._outputs |= {key: tensor.detach() for key, tensor in found.items()}
        if found and step.mode != "train" and len(step.calls) == 1:
            self._recent.append(weakref.ref(next(iter(found.values()))))
        is_used = formula is not None and not formula.outputs.isdisjoint(found)
        if self._learns or is_used or len(step.calls) <= _FEW_CALLS:  # else it is a cell in a loop
            self._tracer.follow(found.items(), call.size, self._names)

    def on_before_backward(self, losses: Sequence[paddle.Tensor]) -> None:
        self._tracer.pause()
        self._roots += map(self._tracer.term_of, losses)

    def on_unseen_call(self) -> None:
        """Note that a network has run whose outputs are not followed, and so are no labels."""
        self._tracer.has_unseen_output = bool(self._outputs)

    def on_metric(self, answers: Answers) -> None:
        """Keep the labels and predictions that the script has passed to a metric."""
        if self._outputs:
            self._of_metric.append(answers)

    def has_figure(self, or_answers: bool) -> bool:
        """Return True if the running step has computed a number, or compared with its labels.

        With `or_answers`, an `argmax` is enough, and so is turning a tensor into an array.
        """
        terms = self._tracer.terms
        if or_answers and (self._tracer.has_left or any(term.name == ARGMAX for term in terms)):
            return True
        return bool(self._of_metric) or any(t.is_number or t.scored or t.compared for t in terms)

    def stop(self) -> None:
        self._tracer.forget()
        self._outputs, self._roots, self._of_metric, self._learns = {}, [], [], False
        self._inner = []

    def on_step_end(self, step: Step) -> None:
        try:
            self._tracer.pause()
            if self._outputs:
                with tensors.no_grad_eager():
                    self._fill_in(step)
        finally:
            self.stop()

    def _fill_in(self, step: Step) -> None:
        """Set the step's loss, accuracy and `per_sample`, as far as its terms show them."""
        terms, rows, learned = self._tracer.terms, self._tracer.rows, self._learned
        if self._learns:
            self._learn(step)
        as_in_training = functools.partial(self._as_in_training, step)
        answers = answers_in(self._terms_of_outputs(), self._of_metric, as_in_training, step.calls)
        found = None if learned.formula is None or not rows else learned.formula.find(terms, rows)
        if step.mode == "train":
            if not any(self._roots) and (unused := found or cross_entropy_alone(terms, rows)):
                step.loss_if_evaluated = tensors.number_of(unused.loss)
            self._has_changed = found is None and learned.formula is not None
            self._retries += self._has_changed
        elif "loss" not in step.metrics:
            if (found := found or cross_entropy_alone(terms, rows)) is not None:
                step.metrics["loss"] = tensors.number_of(found.loss)
            elif not self._learns and (self._collects or any(map(_may_be_a_loss, terms))):
                self._recorder.emit(Note(translated(_NOT_PROVEN)))
        if answers is not None and "acc" not in step.metrics:
            hits, counted = step.hits = answers.hits()
            step.metrics |= {"acc": hits / counted} if counted else {}
        scored = [term for term in terms if term.scored is not None]
        is_unsure = any(term.is_moved for term in scored) or (
            self._tracer.has_square_output and not (scored or answers)
        )
        if len(batches := {call.batch for call in step.calls}) == 1 and not is_unsure:
            own = _of_samples(found, answers, rows)
            labels = own.get("label")
            if own and (labels is None or not is_reordered(np.ravel(labels), step.calls[0].batch)):
                step.per_sample[batches.pop()] = own

    def _terms_of_outputs(self) -> list[Term]:
        """Return the terms, without a loss inside `forward` unless it alone scores an output.

        A margin may have been added to its scores, or they may be those of an auxiliary head.
        """
        terms, inner = self._tracer.terms, self._inner
        if not inner or (
            len(inner) == 1
            and any(tensors.share_memory(inner[0], one) for one in self._outputs.values())
        ):
            return terms
        return [t for t in terms if not any(o.settings == _INNER_SCORES for o in t.own_operands)]

    def _learn(self, step: Step) -> None:
        learned, terms, rows = self._learned, self._tracer.terms, self._tracer.rows
        if step.mode != "train":
            roots = [paddles_loss(terms)]
        elif roots := self._roots:
            learned.has_trained = True
            learned.labels = LabelPlace.of(
                self._terms_of_outputs(), self._outputs, step.calls[0].batch
            )
        else:
            return
        known = [root for root in roots if root is not None and root.has_output]
        learned.operations = frozenset(term.name for root in known for term in root.below())
        learned.formula = Formula(known[0], rows) if len(known) == len(roots) == 1 else None

    def _as_in_training(self, step: Step) -> Answers | None:
        place, calls = self._learned.labels, step.calls
        found = place.read(self._outputs, calls[0].batch) if place and len(calls) == 1 else None
        if step.mode != "train":
            step.unused_labels = [found and found.labels[found.counts]]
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


def _is_followed(step: Step, call: Call) -> bool:
    """Return False for a call that only makes a training step's targets."""
    return call.has_gradient or step.mode != "train"


def _may_be_a_loss(term: Term) -> bool:
    if not term.has_output:  # an operation that training lacks may have hidden the output
        return term.is_number and term.site is not None and term.site.is_in_a_loss
    return bool(term.is_number or term.scored or term.name in ADDITIONS)

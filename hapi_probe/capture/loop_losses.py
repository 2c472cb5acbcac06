"""The loss and the samples of a loop that tells the Probe nothing, from the script's own calls."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.terms import Term, TermTracer
from hapi_probe.capture.loop_labels import Answers, LabelPlace, answers_of, is_reordered
from hapi_probe.capture.loss_formula import Formula, Found, paddles_loss
from hapi_probe.record import Note
from hapi_probe.step import Call, Reporter, Step

_MOST_CALLS = 4
_NOT_PROVEN = (
    "Some evaluation steps have no loss: they were not seen to compute, just once, the one that "
    "training minimises. To store another, use `with probe.step('eval') as step` and "
    "step.log(loss=...)."
)


@dataclass
class Learned:
    """What training has shown of a script's loss. It holds no tensor."""

    formula: Formula | None = None
    labels: LabelPlace | None = None
    has_trained: bool = False


class LoopLosses:
    """Learns the loss from a few training steps, and finds it in the steps that keep samples.

    Nothing of the script's is called, and nothing is held beyond the step.
    """

    def __init__(self, learned: Learned, reporter: Reporter) -> None:
        self._learned, self._reporter = learned, reporter
        self._tracer = TermTracer(reporter.fault)
        self._outputs: dict[Any, paddle.Tensor] = {}  # by their network's class, call and part
        self._calls: collections.Counter[str] = collections.Counter()
        self._roots: list[Term | None] = []  # what backward was called on
        self._of_metric: list[Answers] = []
        self._watched: collections.Counter[str] = collections.Counter()  # steps, by mode
        self._learns = False

    def on_forward(self, step: Step) -> None:
        self._tracer.pause()
        if len(step.calls) == 1 and step.keeps_samples:
            count = self._watched[step.mode] = self._watched[step.mode] + 1
            # Every operation is watched in the 1st, 4th, 16th... step: a loss may gain terms.
            is_due = count.bit_count() == count.bit_length() % 2 == 1
            is_unknown = not self._learned.has_trained and count == 1
            self._learns = is_due if step.mode == "train" else is_unknown

    def on_return(self, step: Step, call: Call, output: Any) -> None:
        if len(step.calls) > _MOST_CALLS:
            return self.stop()
        found = {}
        if call.has_gradient or step.mode != "train":
            self._calls[kind := type(call.layer).__name__] += 1
            parts = tensors.parts(output, leaf=lambda item: isinstance(item, paddle.Tensor))
            found = {(kind, self._calls[kind], name): tensor for name, tensor in parts}
        self._outputs |= {key: tensor.detach() for key, tensor in found.items()}
        formula = self._learned.formula
        names = None if self._learns else frozenset() if formula is None else formula.names
        self._tracer.follow(found.items(), call.size, names)

    def on_before_backward(self, losses: Sequence[paddle.Tensor]) -> None:
        self._tracer.pause()
        self._roots += map(self._tracer.term_of, losses)

    def on_metric(self, answers: Answers) -> None:
        """The script has given a metric these labels and predictions."""
        if self._outputs:
            self._of_metric.append(answers)

    def stop(self) -> None:
        self._tracer.forget()
        self._outputs, self._roots, self._of_metric, self._learns = {}, [], [], False
        self._calls.clear()

    def on_step_end(self, step: Step) -> None:
        try:
            self._tracer.pause()
            if self._outputs:
                with tensors.no_grad_eager():
                    self._fill_in(step)
        finally:
            self.stop()

    def _fill_in(self, step: Step) -> None:
        terms, rows, learned = self._tracer.terms, self._tracer.rows, self._learned
        scored = [term for term in terms if term.scored is not None and term.has_output]
        answers = answers_of(scored[0].scored) if scored else None  # type: ignore[arg-type]
        if self._learns:
            self._learn(step, scored, answers)
        found = None if learned.formula is None or not rows else learned.formula.find(terms, rows)
        if step.mode != "train" and "loss" not in step.metrics:
            if found is not None:
                step.metrics["loss"] = _number(found.loss)
            elif not self._learns and any(term.is_number and term.has_output for term in terms):
                self._reporter.emit(Note(_NOT_PROVEN))
        in_order = not (scored and scored[0].is_moved)
        if len(scored) != 1:
            answers, in_order = self._other_answers(step), True
        if answers is not None and "acc" not in step.metrics:
            hits, counted = step.hits = answers.hits()
            step.metrics |= {"acc": hits / counted} if counted else {}
        batches = {call.batch for call in step.calls}
        if len(batches) == 1 and in_order:
            own = _of_samples(found, answers, rows)
            labels = own.get("label")
            if own and (labels is None or not is_reordered(np.ravel(labels), step.calls[0].batch)):
                step.per_sample[batches.pop()] = own

    def _learn(self, step: Step, scored: list[Term], answers: Answers | None) -> None:
        learned, rows = self._learned, self._tracer.rows
        if step.mode != "train":
            if (root := paddles_loss(self._tracer.terms)) is not None:
                learned.formula = Formula(root, rows)
        elif self._roots:
            root = self._roots[0] if len(self._roots) == 1 else None
            learned.formula = Formula(root, rows) if root and root.has_output else None
            learned.has_trained, learned.labels = True, None
            given = [term.scored for term in scored if term.scored is not None]
            if answers is not None and all(
                _are_equal(each.labels, given[0].labels) for each in given
            ):
                classes = given[0].scores.shape[given[0].axis]
                learned.labels = LabelPlace.of(answers, classes, self._outputs, step.calls[0].batch)

    def _other_answers(self, step: Step) -> Answers | None:
        """Without one loss over classes, they are at training's place or were given to a metric."""
        place, calls = self._learned.labels, step.calls
        if place and len(calls) == 1 and (found := place.read(self._outputs, calls[0].batch)):
            return found
        given = self._of_metric
        agree = all(_are_equal(each[:2], given[0][:2]) for each in given)
        return given[0] if given and agree else None


def _of_samples(found: Found | None, answers: Answers | None, rows: int) -> dict[str, Any]:
    """Return whichever of loss, label and prediction there is one number of for each sample."""
    own = {} if found is None or found.of_samples is None else {"loss": found.of_samples}
    if answers is not None and len(answers.labels) == rows:
        return own | {"label": answers.labels, "prediction": answers.predictions}
    compared = (
        [term.compared for term in found.term.below() if term.compared] if own and found else []
    )
    if len(compared) == 1:
        own["prediction"], own["label"] = map(tensors.as_numbers, compared[0])
    return own


def _are_equal(one: Any, other: Any) -> bool:
    return np.array_equal(tensors.as_numbers(one), tensors.as_numbers(other))


def _number(tensor: paddle.Tensor) -> Any:
    """Return a float, or the tensor where reading it would wait for the device."""
    return tensors.mean_of(tensor) if tensors.on_host(tensor) else tensor

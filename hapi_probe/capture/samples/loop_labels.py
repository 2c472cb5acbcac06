"""The labels and the predictions of a script's own loop, found by watching its operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.operations.terms import (
    ADDITIONS,
    ARGMAX,
    BINARY_LOSSES,
    OUTPUT,
    PRODUCTS,
    THRESHOLD,
    Term,
)
from hapi_probe.capture.samples.hapi_samples import highest
from hapi_probe.loader.recent import arrays_of
from hapi_probe.step import Call, LoadedBatch

_UNUSED_LABEL = -100  # Paddle's default `ignore_index`
_SELECTIONS = ("getitem", "gather", "index_select", "masked_select", "where")
_ADJUSTMENTS = (*ADDITIONS, "where", "setitem")
_SOFTMAXES = ("softmax", "log_softmax", "logsumexp")


class Answers(NamedTuple):
    """A label and a prediction for each sample, pixel or token, as flat arrays."""

    labels: np.ndarray
    predictions: np.ndarray
    counts: np.ndarray | None = None  # a mask of the labels that count; None if all do
    is_binary: bool = False  # each prediction comes from one score, by a threshold

    def hits(self) -> tuple[int, int]:
        """Return how many of the labels that count were predicted, and how many count."""
        counts = np.ones(len(self.labels), bool) if self.counts is None else self.counts
        return int(((self.labels == self.predictions) & counts).sum()), int(counts.sum())

    def agrees_with(self, other: Answers) -> bool:
        pairs = zip(self[:2], other[:2], strict=True)
        return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def answers_in(
    terms: Sequence[Term],
    of_metrics: Sequence[Answers],
    as_in_training: Callable[[], Answers | None],
    calls: Sequence[Call],
) -> Answers | None:
    """Return a step's labels and predictions, or None if the script's operations contradict them.

    The first choice is what the script gave to a metric or compared itself. The second is the
    arguments of its one classification loss. The last is `as_in_training()`, which reads them where
    training did. If the step calls one network several times, those two are used only if they agree
    with an `argmax` of the script's.
    """
    scored = [term for term in terms if term.scored is not None and term.has_output]
    of_loss = _of_loss(scored[0], terms) if len(scored) == 1 else None
    of_binary = _of_binary_loss(terms)
    compared = [
        Answers(_flat(term.compared[1]), _flat(term.compared[0]), None, term.settings == THRESHOLD)
        for term in terms
        if term.compared and not term.has_output
    ]
    explicit = [*of_metrics, *(each for each in compared if not each.is_binary)]
    if not (explicit or scored):  # or else the threshold is of a second head
        explicit = [each for each in compared if _are_binary_labels(each.labels, of_binary)]
        if _is_masked(terms):  # the script's own count may leave out padding
            explicit = [each for each in explicit if len(each.labels) == calls[-1].size]
    if explicit:
        if not all(explicit[0].agrees_with(other) for other in explicit):
            return None
        # The loss's version also knows which labels are ignored.
        return of_loss if of_loss and of_loss.agrees_with(explicit[0]) else explicit[0]
    picked = [term.value for term in terms if term.name == ARGMAX]
    # A margin or a prior may be added for the loss alone, or for the predictions alone.
    before = (each for term in scored for each in term.below() if each.name != "getitem")
    is_adjusted = any(map(_adjusts, before if scored else terms))
    found = of_loss if len(scored) == 1 else of_binary or as_in_training()
    if found is None:
        return None
    if found.is_binary:
        return _with_own_threshold(found, terms)
    # Each `argmax` of the script's must give the predictions, or else turn one-hot labels into ids.
    own = [_flat(each) for each in picked if tensors.count_of(each) == len(found.labels)]
    agree = [np.array_equal(each, found.predictions) for each in own]
    if any(
        not fits and not np.array_equal(each, found.labels)
        for each, fits in zip(own, agree, strict=True)
    ):
        return None
    is_called_twice = sum(call.layer is calls[-1].layer for call in calls) > 1
    return found if any(agree) or not (is_adjusted or is_called_twice) else None


def _with_own_threshold(found: Answers, terms: Sequence[Term]) -> Answers:
    """Replace a binary classifier's scores with the classes that the script's threshold gives.

    Without exactly one, no label counts: the script may choose any threshold in NumPy.
    """
    picked = (term.value for term in terms if term.name == THRESHOLD)
    own = [_flat(each) for each in picked if tensors.count_of(each) == len(found.labels)]
    if own and all(np.array_equal(own[0], each) for each in own) and np.isin(own[0], (0, 1)).all():
        return found._replace(predictions=own[0])
    return found._replace(counts=np.zeros(len(found.labels), bool))


def _are_binary_labels(labels: np.ndarray, of_loss: Answers | None) -> bool:
    if of_loss is None:
        return bool(np.isin(labels, (0, 1)).all())
    return np.array_equal(labels, of_loss.labels)


def _binary_loss(terms: Sequence[Term]) -> Term | None:
    losses = [term for term in terms if term.name in BINARY_LOSSES and term.has_output]
    return losses[0] if len(losses) == 1 and losses[0].compared else None


def _of_binary_loss(terms: Sequence[Term]) -> Answers | None:
    if (loss := _binary_loss(terms)) is None or loss.compared is None or _is_masked(terms):
        return None
    return _binary(*loss.compared)


def _is_masked(terms: Sequence[Term]) -> bool:
    """Return True if some of a binary loss's labels may not count."""
    later = (term for term in terms if term.name in (*_SELECTIONS, *PRODUCTS))
    return any(each.name in BINARY_LOSSES for term in later for each in term.own_operands)


def _binary(scores: Any, labels: Any) -> Answers | None:
    """Return the answers of one score for each label, or None unless each label is 0 or 1."""
    scores, labels = _flat(scores), _flat(labels)
    if len(scores) != len(labels) or not np.isin(labels, (0, 1)).all():
        return None
    return Answers(labels, scores, np.ones(len(labels), bool), True)


def _adjusts(term: Term) -> bool:
    """Return True if the term adds something else to scores, or picks some of their columns."""
    if term.is_number or len(own := term.own_operands) != 1:
        return False
    if term.name == "getitem":
        return len(term.operands) == 1 and own[0].name == OUTPUT and not term.is_moved
    return term.name in _ADJUSTMENTS and len(term.operands) > 1


def _of_loss(term: Term, terms: Sequence[Term]) -> Answers | None:
    """Return the labels and predictions of a loss, or None if it is unknown which of them count."""
    assert term.scored is not None
    scores, labels, axis, ignored, version = term.scored
    is_selected = any(later.name in _SELECTIONS and term in later.operands for later in terms)
    if is_selected or scores.inplace_version != version:
        return None
    if labels.is_floating_point():
        tops = tensors.as_numbers(labels.max(axis))
        if not (tops.size and tops.min() > 0.5 and np.isclose(tops.min(), tops.max())):
            return None
        labels = labels.argmax(axis)
    counts = (labels := _flat(labels)) != ignored
    counts &= True if term.mask is None else _flat(term.mask) != 0
    return Answers(labels, classes_of(scores, axis), counts)


def classes_of(scores: paddle.Tensor, axis: int) -> np.ndarray:
    """Return the class with the highest score, or NaN where a score is NaN."""
    return _flat(highest(scores, axis))


def is_reordered(labels: np.ndarray, batch: LoadedBatch | None) -> bool:
    """Return True if `labels` holds the values of a field of `batch`, but in another order."""
    fields = [
        _flat(f) for f in (arrays_of(batch) if batch else ()) if tensors.count_of(f) == len(labels)
    ]
    if any(np.array_equal(field, labels) for field in fields):
        return False
    return any(np.array_equal(np.sort(field), np.sort(labels)) for field in fields)


class LabelPlace(NamedTuple):
    """The field of a batch that holds the labels, and the output that holds the class scores."""

    field: str
    fields: tuple[str, ...]  # the names of all fields of the batch
    output: Any  # None if training scored several
    axis: int
    classes: int  # 1 for a binary classifier, whose output is one score
    ignored: int = _UNUSED_LABEL

    @classmethod
    def of(
        cls, terms: Sequence[Term], outputs: dict[Any, Any], batch: LoadedBatch | None
    ) -> LabelPlace | None:
        """Find the field and the output that a training step's loss used, by comparing values."""
        fields = dict(_fields(batch))
        if not (scored := [term for term in terms if term.scored is not None and term.has_output]):
            return cls._of_binary(terms, fields) or cls._of_softmax(terms, outputs, fields)
        first, *others = (_of_loss(term, terms) for term in scored)
        if first is None or not all(
            each and np.array_equal(each.labels, first.labels) for each in others
        ):
            return None
        scores, _, own_axis, ignored, _ = scored[0].scored  # type: ignore[misc]
        classes, size = scores.shape[own_axis], len(first.labels)
        if scored[0].mask is not None and first.counts is not None and ignored == _UNUSED_LABEL:
            # If the loss's mask hides exactly one label value, evaluations ignore that value too.
            hidden = np.unique(first.labels[~first.counts]).tolist()
            if len(hidden) == 1 and hidden[0] not in first.labels[first.counts]:
                ignored = hidden[0]
            elif hidden or batch is None or size != batch.size:
                return None
        equal = _fields_with(first.labels, fields)
        scoring = (
            (key, axis)
            for key, output in outputs.items()
            for axis in (-1, 1)
            if _has_classes(output, axis, classes, size)
            and np.array_equal(classes_of(output, axis), first.predictions)
        )
        if len(equal) != 1 or (found := next(scoring, None)) is None:
            return None
        return cls(
            equal[0], tuple(fields), None if others else found[0], found[1], classes, ignored
        )

    @classmethod
    def _of_binary(cls, terms: Sequence[Term], fields: dict[str, Any]) -> LabelPlace | None:
        """Find the place for a binary loss of an output, or of an output's sigmoid."""
        if (loss := _binary_loss(terms)) is None or (found := _of_binary_loss(terms)) is None:
            return None
        if (scores := loss.own_operands[0]).name == "sigmoid":
            scores = scores.own_operands[0]
        if scores.name != OUTPUT or len(equal := _fields_with(found.labels, fields)) != 1:
            return None
        return cls(equal[0], tuple(fields), scores.settings, -1, 1)

    @classmethod
    def _of_softmax(
        cls, terms: Sequence[Term], outputs: dict[Any, Any], fields: dict[str, Any]
    ) -> LabelPlace | None:
        """Find the place for a handwritten cross-entropy, which takes the softmax of one output."""
        given = (each for term in terms if term.name in _SOFTMAXES for each in term.own_operands)
        keys = {term.settings for term in given if term.name == OUTPUT}
        if len(keys) != 1 or (output := outputs[key := keys.pop()]).ndim != 2:
            return None
        rows, classes = output.shape
        single = [
            name for name, field in list(fields.items())[1:] if tensors.count_of(field) == rows
        ]
        return cls(single[0], tuple(fields), key, -1, classes) if len(single) == 1 else None

    def read(self, outputs: dict[Any, Any], batch: LoadedBatch | None) -> Answers | None:
        """Return another step's `Answers`, or None if its batch or its output has another form."""
        fields = dict(_fields(batch))
        is_by_position = self.field.lstrip(":").isdigit()
        if self.field not in fields or (is_by_position and tuple(fields) != self.fields):
            return None
        labels = _flat(fields[self.field])
        if self.classes == 1:
            scores = outputs.get(self.output)
            return None if scores is None else _binary(scores, labels)
        given = [outputs[self.output]] if self.output in outputs else outputs.values()
        fitting = [
            each for each in given if _has_classes(each, self.axis, self.classes, len(labels))
        ]
        if len(fitting) != 1 or labels.dtype.kind not in "iu":
            return None
        counted = labels[counts := labels != self.ignored]
        if counted.size and not 0 <= counted.min() <= counted.max() < self.classes:
            return None
        return Answers(labels, classes_of(fitting[0], self.axis), counts)


def _fields_with(labels: np.ndarray, fields: dict[str, Any]) -> list[str]:
    return [name for name, field in fields.items() if holds_values(field, labels)]


def holds_values(one: Any, other: Any) -> bool:
    """Return True if two tensors or arrays have the same values in the same order."""
    is_as_long = tensors.count_of(one) == tensors.count_of(other)
    return is_as_long and np.array_equal(_flat(one), _flat(other))


def _has_classes(output: Any, axis: int, classes: int, size: int) -> bool:
    shape = output.shape
    return len(shape) > 1 and shape[axis] == classes and math.prod(shape) == size * classes


def _fields(batch: LoadedBatch | None) -> list[tuple[str, Any]]:
    return [] if batch is None or batch.value is None else tensors.parts(batch.value)


def _flat(values: Any) -> np.ndarray:
    return np.array(tensors.as_numbers(values)).ravel()

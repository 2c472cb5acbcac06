"""The labels and the predictions of a loop that tells the Probe nothing."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.terms import Scored
from hapi_probe.step import LoadedBatch


class Answers(NamedTuple):
    """A label and a prediction for each sample, pixel or token, as flat arrays."""

    labels: np.ndarray
    predictions: np.ndarray
    ignored: int | None = None  # the label that does not count

    def hits(self) -> tuple[int, int]:
        """Return how many of the labels that count were predicted, and how many count."""
        counts = self.labels != self.ignored
        return int(((self.labels == self.predictions) & counts).sum()), int(counts.sum())


def answers_of(scored: Scored) -> Answers | None:
    """Return the classes that a loss compared, unless its soft labels name no one class."""
    scores, labels, axis, ignored = scored
    if labels.is_floating_point():
        tops = tensors.as_numbers(labels.max(axis))
        if not (tops.size and tops.min() > 0.5 and np.isclose(tops.min(), tops.max())):
            return None
        labels = labels.argmax(axis)
    return Answers(_flat(labels), classes_of(scores, axis), ignored)


def classes_of(scores: paddle.Tensor, axis: int) -> np.ndarray:
    """Return the class with the highest score, or NaN where a score is NaN."""
    scores = scores.detach().astype("float32")
    classes = _flat(scores.argmax(axis))
    return np.where(np.isnan(_flat(scores.sum(axis))), math.nan, classes)


def is_reordered(labels: np.ndarray, batch: LoadedBatch | None) -> bool:
    """Return True if these are a field of the batch, in another order."""
    fields = [_flat(f) for _, f in _fields(batch) if tensors.count_of(f) == len(labels)]
    if any(np.array_equal(field, labels) for field in fields):
        return False
    return any(np.array_equal(np.sort(field), np.sort(labels)) for field in fields)


class LabelPlace(NamedTuple):
    """Which field of its batch training took the labels from, and which output it scored."""

    field: str
    fields: tuple[str, ...]  # all that the batch has
    output: Any
    axis: int
    classes: int
    ignored: int | None

    @classmethod
    def of(
        cls, answers: Answers, classes: int, outputs: dict[Any, Any], batch: LoadedBatch | None
    ) -> LabelPlace | None:
        """Find by their values the field and the output that gave a training step's answers."""
        fields, size = dict(_fields(batch)), len(answers.labels)
        equal = [
            name
            for name, field in fields.items()
            if tensors.count_of(field) == size and np.array_equal(_flat(field), answers.labels)
        ]
        scoring = (
            (key, axis)
            for key, output in outputs.items()
            for axis in (-1, 1)
            if _has_classes(output, axis, classes, size)
            and np.array_equal(classes_of(output, axis), answers.predictions)
        )
        if len(equal) != 1 or (found := next(scoring, None)) is None:
            return None
        return cls(equal[0], tuple(fields), *found, classes, answers.ignored)

    def read(self, outputs: dict[Any, Any], batch: LoadedBatch | None) -> Answers | None:
        """Return another step's answers, if its batch and its output are of the same form."""
        fields, output = dict(_fields(batch)), outputs.get(self.output)
        if output is None or self.field not in fields:
            return None
        is_by_position = self.field.lstrip(":").isdigit()
        labels = _flat(fields[self.field])
        if (is_by_position and tuple(fields) != self.fields) or labels.dtype.kind not in "iu":
            return None
        counted = labels[labels != self.ignored]
        if not _has_classes(output, self.axis, self.classes, len(labels)):
            return None
        if counted.size and not 0 <= counted.min() <= counted.max() < self.classes:
            return None
        return Answers(labels, classes_of(output, self.axis), self.ignored)


def _has_classes(output: Any, axis: int, classes: int, size: int) -> bool:
    shape = output.shape
    return len(shape) > 1 and shape[axis] == classes and math.prod(shape) == size * classes


def _fields(batch: LoadedBatch | None) -> list[tuple[str, Any]]:
    return [] if batch is None or batch.value is None else tensors.parts(batch.value)


def _flat(values: Any) -> np.ndarray:
    return np.array(tensors.as_numbers(values)).ravel()

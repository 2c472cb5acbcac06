"""Samples of a run's loss, and how it compares with guessing."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hapi_probe.causes.base import Rule, Training
from hapi_probe.causes.losses import VALUES, SeenLoss
from hapi_probe.step import Step

_SAMPLED_STEPS, _EVAL_STEPS = 64, 32
_MOST_CLASSES = 200_000


class Level(NamedTuple):
    """The mean loss of some steps, and that of always answering with the labels' own shares."""

    loss: float
    chance: float

    @property
    def share(self) -> float:
        return self.loss / self.chance if self.chance > 0 else math.nan


def level_of(losses: Sequence[SeenLoss], known: Sequence[SeenLoss] = ()) -> Level:
    """`known` are calls that show the classes' shares better; `losses` are among them."""
    unknown = Level(math.nan, math.nan)
    if not losses or any(loss.mean is None or loss.width > _MOST_CLASSES for loss in losses):
        return unknown
    sizes = [len(loss.counted()) for loss in losses]
    if sum(sizes) < 32:
        return unknown
    mean = float(np.average([loss.mean_of_counted() for loss in losses], weights=sizes))
    if losses[0].kind == VALUES:
        return Level(mean, float(np.concatenate([loss.labels for loss in losses]).var()))
    own, every = ([loss.classes() for loss in each] for each in (losses, known or losses))
    if any(classes is None or (classes < 0).any() for classes in every):
        return unknown
    labels, counts = _joined(own), np.bincount(_joined(every))
    if len(labels) - np.bincount(labels).max() < 16:  # too few of the rarer classes to tell
        return unknown
    # Each label is left out of its own class's share, and each class is given one.
    shares = counts[labels] / (counts.sum() - 1 + max(losses[0].width, 2))
    return Level(mean, float(-np.log(shares).mean()))


def _joined(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate(arrays)


def beats_guessing(losses: Sequence[SeenLoss]) -> bool:
    """Whether the predictions are right clearly more often than if they were dealt at random."""
    usable = [loss for loss in losses if loss.predictions is not None]
    if not usable:
        return False
    labels = np.concatenate([loss.labels for loss in usable])
    predictions = np.concatenate([loss.predictions for loss in usable])
    made = collections.Counter(predictions.tolist())
    luck = sum(made[label] for label in labels.tolist()) / len(labels) ** 2
    hits = float((labels == predictions).mean())
    return hits - luck > max(4 * math.sqrt(luck * (1 - luck) / len(labels)), 0.15 * (1 - luck))


class Sampling(Rule):
    """Keeps the loss of some training steps, ever further apart, and of one evaluation's start."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.trained: collections.deque[SeenLoss] = collections.deque(maxlen=_SAMPLED_STEPS)
        self.evaluated: list[SeenLoss] = []
        self._eval_mark = -1
        self._eval_steps = 0

    def wants_every_step(self) -> bool:
        return False

    def wants_losses(self, mode: str) -> bool:
        steps = self.training.steps
        if mode == "train":
            return not steps % (4 << max(0, steps.bit_length() - 8))
        if not self.trained or not self.wants_evaluation():
            return False
        if self._eval_mark != steps:
            self._eval_mark, self._eval_steps, self.evaluated = steps, 0, []
        return self._eval_steps < _EVAL_STEPS

    def wants_evaluation(self) -> bool:
        return True

    def on_step_end(self, step: Step) -> None:
        self._eval_steps += step.mode == "eval"

    def on_losses(self, losses: Sequence[SeenLoss]) -> None:
        if losses[0].mode == "train":
            # With several losses, as in a GAN, one may rightly stay at chance.
            self.is_done = len(losses) > 1 or any(
                t.stream != losses[0].stream for t in list(self.trained)[:1]
            )
            self.trained.append(losses[0])
        elif self.trained and self._eval_mark >= 0 and len(self.evaluated) < _EVAL_STEPS:
            self.evaluated += [loss for loss in losses if loss.stream == self.trained[0].stream][:1]

    def recent(self, steps: int) -> Level:
        known = list(self.trained)
        return level_of(known[-steps:], known)

"""An evaluation whose labels stand for other classes than those of training."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from hapi_probe import text
from hapi_probe.causes.base import Cause, Training
from hapi_probe.causes.chance import Sampling, level_of
from hapi_probe.causes.losses import CLASSES, SeenLoss
from hapi_probe.step import Step

_LEARNT_WELL = 0.5  # a share of the loss at chance


class ClassMapsDiffer(Sampling):
    """Once training has gone well, evaluation takes several classes each for one other class."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._has_learnt = False
        self._tries = 0

    def wants_losses(self, mode: str) -> bool:
        return (mode != "train" or not self._has_learnt) and super().wants_losses(mode)

    def wants_evaluation(self) -> bool:
        return self._has_learnt

    def on_losses(self, losses: Sequence[SeenLoss]) -> None:
        super().on_losses(losses)
        if losses[0].mode == "train" and not self.is_done:
            self.is_done = losses[0].kind != CLASSES or losses[0].predictions is None
            if not (self._has_learnt or self.is_done):
                self._has_learnt = level_of(list(self.trained)[-3:]).share < _LEARNT_WELL

    def on_step_end(self, step: Step) -> None:
        super().on_step_end(step)
        self.is_done = not self.trained and self.training.steps > 128

    def on_pass_end(self, mode: str) -> None:
        usable = [loss for loss in self.evaluated if loss.predictions is not None]
        if mode != "eval" or not usable:
            return
        labels = np.concatenate([loss.labels for loss in usable])
        predictions = np.concatenate([loss.predictions for loss in usable])
        taken_for, lost = {}, []
        for label, count in collections.Counter(labels.tolist()).items():
            made = collections.Counter(predictions[labels == label].tolist())
            if count >= 8 and label != usable[0].ignored:
                lost += [label] if made[label] <= 0.1 * count else []
                if (top := made.most_common(1)[0])[1] >= 0.6 * count:
                    taken_for[label] = top[0]
        shifted = sorted(label for label in lost if label in taken_for)
        self._tries += 1
        self.evaluated, self.is_done = [], not lost or self._tries >= 8
        if len(shifted) > 1 and len(set(taken_for.values())) == len(taken_for):
            pairs = text.listing(f"{label} as {taken_for[label]}" for label in shifted)
            self.found = Cause(
                "The splits seem to number their classes differently. Training goes well, and in "
                f"evaluation each of these labels is mostly predicted as one other class: {pairs}.",
                "build the mapping from names to numbers once, and give it to both datasets.",
                mode="eval",
            )

"""A loss that stays at chance, where no other finding says why."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hapi_probe.bridge import gradients
from hapi_probe.causes.base import Cause, Training, WeightSample
from hapi_probe.causes.chance import Level, Sampling, beats_guessing, level_of
from hapi_probe.causes.losses import SeenLoss
from hapi_probe.step import Step

# Shares of the loss at chance.
_LEARNT, _MEMORISED, _AT_CHANCE, _ABOVE_CHANCE = 0.8, 0.9, 0.995, 1.2
_RISEN = 3  # times the first loss, which is that of one batch
_FEWEST_STEPS, _FEWEST_PASSES = 150, 3
_LONG_STEPS, _LONG_PASSES, _ONE_LONG_PASS = 1000, 8, 10_000
_STILL, _WILD = 0.01, 5.0  # a weight's change, as a share of its size


class NotLearning(Sampling):
    """The last resort: late in a run with no other finding, the loss is still that of guessing."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._weights: WeightSample | None = None
        self._rates = 0.0, 0.0  # at the two latest samples
        self._samples, self._first_loss = 0, math.nan
        self._has_loader = False  # else there are no passes to count

    def on_losses(self, losses: Sequence[SeenLoss]) -> None:
        super().on_losses(losses)
        training = self.training
        if losses[0].mode != "train" or self.is_done:
            return
        if not self._samples and losses[0].mean is not None:
            self._first_loss = losses[0].mean_of_counted()
        self._samples += 1
        self._rates = (
            self._rates[1],
            max(gradients.learning_rates(training.optimizers).values(), default=0),
        )
        self.is_done = losses[0].mean is None or (
            not self._samples % 4 and self.recent(4).share < _LEARNT
        )
        if training.steps >= _ONE_LONG_PASS and not self.is_done:
            self._judge()

    def on_step_end(self, step: Step) -> None:
        super().on_step_end(step)
        self._has_loader |= step.batch is not None or bool(self.training.passes)
        if self._weights is None and step.mode == "train" and self.training.optimizers:
            held = gradients.parameters_of(self.training.optimizers[0])
            self._weights = WeightSample(
                [p for p in held if len(p.shape) > 1 and not p.stop_gradient], 8
            )
        self.is_done = not self.trained and self.training.steps > 128  # no loss of Paddle's

    def on_pass_end(self, mode: str) -> None:
        if self.training.passes >= _LONG_PASSES and self.training.steps >= _LONG_STEPS:
            self._judge()

    def close(self) -> None:
        training = self.training
        is_long = training.passes >= _FEWEST_PASSES or training.steps >= _LONG_STEPS
        if (is_long or not self._has_loader) and training.steps >= _FEWEST_STEPS:
            self._judge()

    def _judge(self) -> None:
        training, known = self.training, list(self.trained)
        is_warming_up = self._rates[1] > self._rates[0]
        if len(training.optimizers) != 1 or len(known) < 16 or is_warming_up:
            return
        if training.reporter.found_codes or self._weights is None:
            self.is_done = True
            return
        third = len(known) // 3
        now, before = self.recent(third), level_of(known[-2 * third : -third], known)
        held_out, moved = (
            level_of(self.evaluated, known + self.evaluated),
            self._weights.largest_change(),
        )
        # Labels that mean nothing can be learnt by heart a little, but not for other samples.
        is_flat = now.share >= _AT_CHANCE - 0.01 and before.share - now.share < 0.01
        at_chance = held_out.share >= _AT_CHANCE and now.share >= _MEMORISED
        if moved < _STILL:
            at_chance = is_flat = now.share >= _AT_CHANCE - 0.01
        if not (is_flat if math.isnan(held_out.share) else at_chance) or math.isnan(moved):
            return
        # A loss above that of guessing, and below its start, may only be on its way down.
        is_falling = now.share > 1 and before.share - now.share > 0.02
        has_risen = now.loss > self._first_loss * (1 if moved > _WILD else _RISEN)
        is_falling |= now.share > _ABOVE_CHANCE and not has_risen
        if moved >= _STILL and (is_falling or beats_guessing(self.evaluated or known[-third:])):
            return
        self.found = _weigh(training.steps, now, held_out, moved, self._rates[1])


def _weigh(steps: int, now: Level, held_out: Level, moved: float, rate: float) -> Cause:
    evidence = f"After {steps:,} steps the loss is {now.loss:.3g}"
    if not math.isnan(held_out.loss):
        evidence += f" ({held_out.loss:.3g} in evaluation)"
    evidence += f", no better than chance: guessing from the labels alone gives {now.chance:.3g}."
    if moved < _STILL:
        return Cause(
            f"{evidence} The updates are too small: the weights have moved by {moved:.2g} of "
            f"their size, at a learning rate of {rate:.3g}.",
            "raise the learning rate, and look for whatever shrinks the gradients.",
        )
    if moved > _WILD or now.share > 1.5:
        return Cause(
            f"{evidence} The updates are too large: the weights have moved by {moved:.3g} times "
            f"their size, at a learning rate of {rate:.3g}.",
            "lower the learning rate.",
        )
    return Cause(
        f"{evidence} The updates are of a sound size (the weights have moved by {moved:.0%}), "
        "which suggests that the labels are unrelated to the inputs.",
        "look at some samples beside their labels. Were they shuffled or filtered apart?",
    )

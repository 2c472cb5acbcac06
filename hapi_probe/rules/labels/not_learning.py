"""The rule `not-learning`."""

from __future__ import annotations

import math

from hapi_probe.common.text import sentence
from hapi_probe.record import Finding
from hapi_probe.rules.facts.loop import Progress
from hapi_probe.rules.facts.losses import EvalSample, LossCall, LossSample
from hapi_probe.rules.facts.weights import WeightDrift
from hapi_probe.rules.shared.chance import Level, Sampling, beats_guessing, level_of

# Fractions of the loss of guessing.
_LEARNT, _MEMORISED, _AT_CHANCE, _ABOVE_CHANCE = 0.8, 0.9, 0.995, 1.2
_RISEN = 3  # a multiple of the first loss, which is noisy because it is one batch's
_FEWEST_STEPS, _FEWEST_PASSES, _FEWEST_SAMPLES = 150, 3, 16
_LONG_STEPS, _LONG_PASSES, _ONE_LONG_PASS = 1000, 8, 10_000
_STILL, _WILD = 0.01, 5.0  # a weight's change, relative to its size


class NotLearning(Sampling):
    """Late in a run, the loss is still that of guessing, and no other finding says why.

    The loss is compared with that of always answering with the labels' own frequencies. The finding
    says whether the updates are too small, too large, or of a sound size, which points to the
    labels. A loss that is on its way down, a warm-up, and several losses or optimizers, as in a
    GAN, are not reported.

    Example:
        np.random.shuffle(images)

    Use instead:
        order = np.random.permutation(len(images))
        images, labels = images[order], labels[order]
    """

    code = "not-learning"
    reads: tuple[type, ...] = (LossSample, Progress, WeightDrift)
    is_symptom = True

    def __init__(self) -> None:
        super().__init__()
        self._steps = self._passes = 0  # counted since this instance began
        self._rates = 0.0, 0.0  # the learning rates of the two latest steps
        self._samples, self._first_loss = 0, math.nan

    def check(self, fact: LossSample | EvalSample | Progress | WeightDrift) -> Finding | None:
        is_due = False
        if isinstance(fact, Progress):
            *_, before, now = (*self._rates, *fact.learning_rates)
            self._rates, self._steps = (before, now), self._steps + len(fact.losses)
            self._passes += fact.ended == "train"
            is_due = self._is_due(fact)
        elif not isinstance(fact, WeightDrift):
            self.add(fact)
            if isinstance(fact, LossSample) and fact.calls and not self.is_done:
                self._sampled(fact.calls[0])
        self.reads = (LossSample, Progress, *[EvalSample] * bool(self.trained))
        self.reads += (WeightDrift,) * is_due
        is_answer = isinstance(fact, WeightDrift) and len(self.trained) >= _FEWEST_SAMPLES
        return self._judge(fact.change) if is_answer else None  # type: ignore[union-attr]

    def _sampled(self, loss: LossCall) -> None:
        if len(self.trained) == 1 and loss.mean is not None:
            self._first_loss = loss.mean_of_counted()
        self._samples += 1
        has_learnt = not self._samples % 4 and self.recent(4).share < _LEARNT
        self.is_done = loss.mean is None or has_learnt

    def _is_due(self, now: Progress) -> bool:
        is_warming_up = self._rates[1] > self._rates[0]
        if len(now.optimizers) != 1 or len(self.trained) < _FEWEST_SAMPLES or is_warming_up:
            return False
        if now.ended == "call":
            is_long = self._passes >= _FEWEST_PASSES or self._steps >= _LONG_STEPS
            return (is_long or not now.has_loader) and self._steps >= _FEWEST_STEPS
        if now.ended:
            return self._passes >= _LONG_PASSES and self._steps >= _LONG_STEPS
        return self._steps >= _ONE_LONG_PASS and self._steps % _LONG_STEPS < len(now.losses)

    def _judge(self, moved: float) -> Finding | None:
        """Return a finding if the loss is at chance. `moved` is the `WeightDrift.change`."""
        known = list(self.trained)
        third = len(known) // 3
        now, before = self.recent(third), level_of(known[-2 * third : -third], known)
        held_out = level_of(self.evaluated, known + self.evaluated)
        # Meaningless labels can be memorised a little, but that does not help on other samples.
        is_flat = now.share >= _AT_CHANCE - 0.01 and before.share - now.share < 0.01
        at_chance = held_out.share >= _AT_CHANCE and now.share >= _MEMORISED
        if moved < _STILL:
            at_chance = is_flat = now.share >= _AT_CHANCE - 0.01
        if not (is_flat if math.isnan(held_out.share) else at_chance) or math.isnan(moved):
            return None
        # A loss above that of guessing, and below its start, may only be on its way down.
        is_falling = now.share > 1 and before.share - now.share > 0.02
        has_risen = now.loss > self._first_loss * (1 if moved > _WILD else _RISEN)
        is_falling |= now.share > _ABOVE_CHANCE and not has_risen
        if moved >= _STILL and (is_falling or beats_guessing(self.evaluated or known[-third:])):
            return None
        evidence = sentence(
            "After {steps:,} steps the loss is {loss:.3g}, no better than chance: guessing from "
            "the labels alone gives {chance:.3g}.",
            steps=self._steps,
            loss=now.loss,
            chance=now.chance,
        )
        in_eval = sentence("In evaluation it is {loss:.3g}.", loss=held_out.loss)
        why, fix = _weigh(now, moved, self._rates[1])
        return self.finding([evidence, "" if math.isnan(held_out.loss) else in_eval, why], fix)


def _weigh(now: Level, moved: float, rate: float) -> tuple[str, str]:
    """Return a sentence on the size of the updates, and the fix."""
    if moved < _STILL:
        why = sentence(
            "The updates are too small: the weights have moved by {moved:.2g} of their size, at a "
            "learning rate of {rate:.3g}.",
            moved=moved,
            rate=rate,
        )
        return why, sentence(
            "raise the learning rate, and look for whatever shrinks the gradients."
        )
    if moved > _WILD or now.share > 1.5:
        why = sentence(
            "The updates are too large: the weights have moved by {moved:.3g} times their size, at "
            "a learning rate of {rate:.3g}.",
            moved=moved,
            rate=rate,
        )
        return why, sentence("lower the learning rate.")
    why = sentence(
        "The updates are of a sound size (the weights have moved by {moved:.0%}), which suggests "
        "that the labels are unrelated to the inputs.",
        moved=moved,
    )
    return why, sentence(
        "look at some samples beside their labels. Were they shuffled or filtered apart? If they "
        "match, train for longer: very small initial weights can hold the loss there for a while."
    )

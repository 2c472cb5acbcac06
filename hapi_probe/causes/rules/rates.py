"""A learning rate that is zero, has vanished early, or never follows its schedule."""

from __future__ import annotations

import math

from paddle.optimizer import lr

from hapi_probe.bridge import gradients
from hapi_probe.causes.base import Cause, Rule, Training
from hapi_probe.step import Step

_FEWEST_STEPS, _START = 20, 64
# The share of its peak below which a rate is gone: in the first steps, the first passes, and later.
_GONE_AT_ONCE, _GONE_EARLY, _GONE = 0.101, 0.0101, 1e-4
_CONVERGED = 0.1


class LearningRateGone(Rule):
    """The rate has been gone for twice as long as it was there, and the loss has not converged."""

    needs_dynamic_mode = False

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._peak = 0.0
        self._gone_since: int | None = None
        self._limit = _GONE
        self._first_loss = self._recent_loss = math.nan

    def wants_every_step(self) -> bool:
        return self.training.steps < _START

    def on_step_end(self, step: Step) -> None:
        steps = self.training.steps
        # Past the start, a look at every few steps is as good.
        if step.mode != "train" or (steps > _START and steps % 8):
            return
        if not (rates := gradients.learning_rates(self.training.setup.optimizers)):
            return
        rate, loss = max(rates.values()), step.metrics.get("loss")
        if type(loss) is float:
            self._first_loss = loss if math.isnan(self._first_loss) else self._first_loss
            self._recent_loss = (
                loss if math.isnan(self._recent_loss) else 0.8 * self._recent_loss + 0.2 * loss
            )
        self._peak = max(self._peak, rate)
        if self._gone_since is None:
            early = _GONE_AT_ONCE if steps <= _FEWEST_STEPS else _GONE_EARLY
            self._limit = early if self._is_stepped_per_batch() else _GONE
        if rate > self._limit * self._peak:
            self._gone_since = None
            return
        since = self._gone_since = steps if self._gone_since is None else self._gone_since
        if not self._peak:
            # A warm-up that is set for each epoch may begin with a whole one at zero.
            if self.training.passes >= 1 + bool(self._schedulers()) and steps >= _FEWEST_STEPS:
                self._zero()
        elif steps >= 3 * since + _FEWEST_STEPS:
            self.is_done = True
            if not abs(self._recent_loss) < _CONVERGED * abs(self._first_loss):
                self._vanished(since, rate)

    def close(self) -> None:
        is_long = self.training.steps >= _FEWEST_STEPS and self._gone_since is not None
        if is_long and not self._peak and not self._schedulers():
            self._zero()

    def _schedulers(self) -> list[lr.LRScheduler]:
        return list(filter(None, map(gradients.scheduler_of, self.training.setup.optimizers)))

    def _is_stepped_per_batch(self) -> bool:
        training = self.training
        is_early = training.passes < 2 and (training.passes or training.steps <= 1000)
        return bool(is_early) and any(
            s.last_epoch >= training.steps - 1 > 0 for s in self._schedulers()
        )

    def _zero(self) -> None:
        self.is_done = True
        if all(scheduler.last_epoch for scheduler in self._schedulers()):
            self.found = Cause(
                f"The learning rate has been 0 on each step, {self.training.steps:,} so far, so no "
                "weight moves.",
                "give the optimizer a rate above 0, and look at what computes it.",
            )

    def _vanished(self, since: int, rate: float) -> None:
        evidence = (
            f"The learning rate fell from {self._peak:.3g} to a small part of that by step "
            f"{since:,}, and is now {rate:.3g}."
        )
        fix = "let the schedule decay over the whole run."
        for scheduler in self._schedulers()[:1]:
            if scheduler.last_epoch >= self.training.steps - 1:
                evidence += (
                    f" Its scheduler, {type(scheduler).__name__}, is stepped on every batch."
                )
                fix = "if the schedule counts epochs, call scheduler.step() once in each."
                if self.training.setup.model is not None:
                    fix = (
                        "if the schedule counts epochs, add paddle.callbacks.LRScheduler("
                        "by_step=False, by_epoch=True) to `callbacks`."
                    )
        self.found = Cause(evidence, fix)


class SchedulerNotStepped(Rule):
    """A scheduler that stays where it began. It may be stepped once in an epoch, or in several."""

    needs_dynamic_mode = False

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._starts: dict[int, tuple[lr.LRScheduler, int]] = {}

    def wants_every_step(self) -> bool:
        return self.training.steps < _START

    def on_step_end(self, step: Step) -> None:
        training = self.training
        if step.mode != "train":
            return
        if training.steps == 1:
            found = filter(None, map(gradients.scheduler_of, training.setup.optimizers))
            # One that waits for a plateau has no reason to move.
            fixed = (each for each in found if not isinstance(each, lr.ReduceOnPlateau))
            self._starts = {id(each): (each, each.last_epoch) for each in fixed}
        self._judge(at_the_end=False)

    def close(self) -> None:
        self._judge(at_the_end=True)

    def _judge(self, *, at_the_end: bool) -> None:
        training = self.training
        self._starts = {k: (s, at) for k, (s, at) in self._starts.items() if s.last_epoch == at}
        self.is_done = not self._starts
        if training.steps < _FEWEST_STEPS:
            return
        updating = set(map(id, map(gradients.scheduler_of, training.updating)))
        for key, (scheduler, _) in self._starts.items():
            warm_up = getattr(scheduler, "warmup_steps", 0)
            warms_up = scheduler.last_epoch < warm_up
            # A warm-up that long counts steps, and not epochs.
            counts_steps = (
                warms_up and training.steps >= 100 and warm_up >= (10 if at_the_end else 100)
            )
            is_due = counts_steps or training.passes >= (2 if warms_up or at_the_end else 12)
            if is_due and (training.setup.static or key in updating):
                self.found = Cause(
                    f"The learning rate has stayed at {scheduler():.3g} for {training.steps:,} "
                    f"steps: its scheduler, {type(scheduler).__name__}, was never stepped.",
                    "call scheduler.step() after each optimizer.step(), or once in an epoch if "
                    "the schedule counts epochs.",
                )

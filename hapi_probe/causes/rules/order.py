"""Backward, update and clear in an order that loses gradients, or uses them twice.

The events tell what to suspect. A loop may clear and set gradients by hand, so their values decide.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

import paddle
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from hapi_probe import text
from hapi_probe.bridge import functions, gradients
from hapi_probe.causes.base import Cause, Rule, Training, WeightSample, size_of
from hapi_probe.step import Step

_FIRST_UPDATES = 12
_LAST_STEP = 1100  # no loop accumulates for longer


def _at() -> str:
    """The user's line that the running event comes from."""
    line = functions.line_of(sys._getframe())
    return "" if line is None else f" at {line}"


def _weights_of(owner: Optimizer | Layer) -> list[paddle.Tensor]:
    return owner.parameters() if isinstance(owner, Layer) else gradients.parameters_of(owner)


def _smallest_with_gradient(weights: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
    found = [p for p in weights if not p.stop_gradient and gradients.gradient_of(p) is not None]
    return sorted(found, key=lambda parameter: size_of([parameter]))[:4]


@dataclass
class _SinceUpdate:
    """What has become of one optimizer's gradients since it used them."""

    uncleared: list[paddle.Tensor] = field(default_factory=list)
    backwards: int = 0
    sample: WeightSample | None = None
    survivals: int = 0


class GradientsNotCleared(Rule):
    """Gradients that an update has used are still there at each backward pass before the next."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._states: dict[int, _SinceUpdate] = collections.defaultdict(_SinceUpdate)
        self._updates = 0

    def on_gradients_cleared(self, step: Step | None, owner: Optimizer | Layer) -> None:
        if any(state.uncleared for state in self._states.values()):
            cleared = set(map(id, _weights_of(owner)))
            for state in self._states.values():
                state.uncleared = [p for p in state.uncleared if id(p) not in cleared]

    def on_before_backward(self, step: Step | None, losses: Sequence[paddle.Tensor]) -> None:
        for state in self._states.values():
            state.backwards += 1
            if not gradients.any_gradient(_smallest_with_gradient(state.uncleared)):
                state.uncleared = []

    def on_before_update(self, step: Step | None, optimizer: Optimizer) -> None:
        state, self._updates = self._states[id(optimizer)], self._updates + 1
        if state.backwards and (left := _smallest_with_gradient(state.uncleared)):
            # An optimizer that accumulates by itself is stepped without moving the weights.
            state.survivals += state.sample is not None and state.sample.has_moved()
            state.sample = WeightSample(left)
        else:
            state.sample = None
        if state.survivals >= 2:
            self.found = Cause(
                f"Gradients are not cleared after the update of {type(optimizer).__name__}{_at()}. "
                "Each backward pass adds to those that were already used, so they pile up and the "
                "steps grow.",
                "call optimizer.clear_grad() after each optimizer.step().",
            )
        state.uncleared, state.backwards = list(gradients.parameters_of(optimizer)), 0
        self.is_done = self._updates > _FIRST_UPDATES * min(len(self._states), 8)


class GradientsDiscarded(Rule):
    """Whole steps' gradients are cleared with no update in between, while updates do take place.

    A step that clears its own first backward pass, as for an adversarial example, is no such step.
    """

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._pending: list[int] = []  # the steps whose gradients are neither used nor cleared
        self._lost: set[int] = set()
        self._used: set[int] = set()
        self._had_gradient = self._sees_clearing = False
        self._where = ""
        self._updates = 0

    def on_after_backward(self, step: Step | None) -> None:
        if step is None or step.mode == "train":
            self._pending.append(self.training.steps)
            if self._updates and not self._sees_clearing:
                self._had_gradient = self._any_gradient()

    def on_gradients_cleared(self, step: Step | None, owner: Optimizer | Layer) -> None:
        self._sees_clearing = True
        if self._pending and self._holds_everything(owner):
            self._lost.update(self._pending)
            self._pending, self._where = [], _at()

    def on_before_update(self, step: Step | None, optimizer: Optimizer) -> None:
        self._updates += 1
        if self._pending:
            by_hand = self._had_gradient and not self._sees_clearing and not self._any_gradient()
            if self._updates > 1 or self._sees_clearing:  # else nobody has looked yet
                (self._lost if by_hand else self._used).update(self._pending)
        elif self._lost - self._used and self._any_gradient():  # they were saved, and put back
            self._used |= self._lost
        self._pending, lost = [], self._lost - self._used
        if self._updates >= 4 and len(lost) >= max(3, len(self._used)):
            self.found = self._cause(len(lost))
        self.is_done = self._updates > _FIRST_UPDATES

    def on_step_end(self, step: Step) -> None:
        self.is_done = self.training.steps > _LAST_STEP

    def _holds_everything(self, owner: Optimizer | Layer) -> bool:
        """Of several optimizers, one may clear what another's loss has left with its weights."""
        optimizers = self.training.optimizers
        held = [p for each in optimizers for p in gradients.parameters_of(each)]
        cleared = set(map(id, _weights_of(owner)))
        return bool(held) and all(id(p) in cleared or p.stop_gradient for p in held)

    def _any_gradient(self) -> bool:
        held = [p for each in self.training.optimizers for p in gradients.parameters_of(each)]
        return gradients.any_gradient(reversed(held))

    def _cause(self, lost: int) -> Cause:
        if not self._used:
            return Cause(
                f"Gradients are cleared{self._where} between backward() and the update, which then "
                "has nothing to apply. No weight learns.",
                "keep the order backward(), optimizer.step(), optimizer.clear_grad().",
            )
        return Cause(
            f"Gradients are cleared{self._where} before any update has used them: {lost} of the "
            f"first {lost + len(self._used)} batches taught nothing.",
            "to accumulate, call clear_grad() only after optimizer.step().",
        )


@dataclass
class _Idle:
    """An optimizer that has not been stepped yet."""

    optimizer: Optimizer
    sample: WeightSample | None = None
    clears: int = 0


class OptimizerNotStepped(Rule):
    """Backward passes run for longer than any accumulation would, and the weights stay."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._idle: dict[int, _Idle] = {}
        self._stepped: set[int] = set()
        self._steps = 0  # those with a backward pass
        self._latest = -1

    def on_after_backward(self, step: Step | None) -> None:
        if step is None or step.mode != "train" or self._latest == self.training.steps:
            return
        self._latest, self._steps = self.training.steps, self._steps + 1
        for optimizer in self.training.setup.optimizers:
            if id(optimizer) not in self._stepped:
                idle = self._idle.setdefault(id(optimizer), _Idle(optimizer))
                # On the second step, so that a loop which updates on each one copies nothing.
                if idle.sample is None and self._steps > 1:
                    weights = _smallest_with_gradient(gradients.parameters_of(optimizer))
                    idle.sample = WeightSample(weights) if weights else None

    def on_gradients_cleared(self, step: Step | None, owner: Optimizer | Layer) -> None:
        for idle in self._idle.values():
            idle.clears += idle.optimizer is owner or isinstance(owner, Layer)

    def on_before_update(self, step: Step | None, optimizer: Optimizer) -> None:
        self._stepped.add(id(optimizer))
        self._idle.pop(id(optimizer), None)
        self.is_done = all(id(each) in self._stepped for each in self.training.setup.optimizers)

    def on_step_end(self, step: Step) -> None:
        if self._idle and not self._stepped:
            cleared = min(self._steps, *(idle.clears for idle in self._idle.values()))
            spans_passes = self.training.passes >= 2 and self._steps >= 40
            if cleared >= 33 or spans_passes or self._steps >= _LAST_STEP:
                self._judge(list(self._idle.values()))

    def close(self) -> None:
        """One of several optimizers may be meant for a later stage, so only the end can tell."""
        least = 32 if self._stepped else 8
        self._judge(
            [
                i
                for i in self._idle.values()
                if min(i.clears, self._steps) >= least or self._steps > 128
            ]
        )

    def _judge(self, idle: list[_Idle]) -> None:
        self.is_done = True
        still = [i.optimizer for i in idle if i.sample is not None and not i.sample.has_moved()]
        if still:
            named = self.training.setup.optimizers
            which = "the optimizer"
            if len(named) > 1:
                numbers = [n for n, each in enumerate(named, 1) if each in still]
                which = f"optimizer {text.listing(numbers)} of {len(named)}"
            self.found = Cause(
                f"{self._steps:,} steps ran backward(), and {which} ({type(still[0]).__name__}) "
                "was never stepped. Its weights have not moved.",
                "call optimizer.step() after backward(). A scheduler's step() only sets the rate.",
            )

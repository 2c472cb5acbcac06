"""Decide which steps train, by one rule: those that a backward pass reaches, for an update.

A loop that marks nothing may have ended a step too early, or evaluate before its backward pass. So
the backward pass belongs to the steps that it reaches, whichever is running. If it reaches several,
they become one, and later steps like them stay whole.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from hapi_probe.bridge import gradients, graph, layers, live, tensors, training
from hapi_probe.loops.automatic.boundaries import OpenStep
from hapi_probe.loops.automatic.capture import Captures
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.loaders import Loaders
from hapi_probe.loops.automatic.owner import StepOwner
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.loops.automatic.updates import WatchedWeight, weights_of
from hapi_probe.step import Step, StepListener


class TrainingEvents(StepListener):
    """Gives each backward pass, update and clear to the step that it belongs to.

    It is the session's first listener. `on_inspected` is called as some inspected steps begin.
    """

    def __init__(
        self,
        owner: StepOwner,
        lazy_session: LazySession,
        loaders: Loaders,
        pending: PendingSteps,
        captures: Captures,
        on_inspected: Callable[[], None],
    ) -> None:
        self._owner, self._lazy_session, self._loaders = owner, lazy_session, loaders
        self._pending, self._captures, self._on_inspected = pending, captures, on_inspected
        self.by_hand = WatchedWeight()
        self._may_join = False  # the running backward pass may reach steps that have ended
        self._unowned: list[Any] | None = None  # its losses, until it shows whose they are

    def on_step_begin(self, step: Step) -> None:
        if step.first_of_pass or step.recorded:
            self._on_inspected()

    def on_before_backward(self, step: Step | None, losses: Sequence[paddle.Tensor]) -> None:
        self._owner.end_call()
        running, self._unowned = self._owner.open_step, None
        self._may_join = self._pending.awaits_backward()
        if self._may_join and not (running and graph.comes_from(losses, running.outputs)):
            self._unowned = [*map(tensors.number_of, losses)]
        elif running and (running.has_graph or self._owner.groups.has_optimizer_for(losses)):
            running.ran_backward([*map(tensors.number_of, losses)])

    def on_after_backward(self, step: Step | None) -> None:
        if self._may_join:
            self._join_reached()
        if (running := self._owner.open_step) is not None:
            running.last_event = time.perf_counter()
            if not running.has_working_optimizer:
                own = weights_of(running.group.network) if self.by_hand.watched is None else ()
                moving = [w for w in own if gradients.gradient_of(w) is not None]
                is_in_doubt = bool(running.holders) or not running.outcome.origin.training
                self.by_hand.watch(moving, is_in_doubt=is_in_doubt)

    def on_grad(self, outputs: list[Any], inputs: list[Any], builds_graph: bool) -> None:
        """Note a call of `paddle.grad`, which is the backward pass of a step that has no other."""
        running = self._owner.open_step
        if running is None or not running.has_graph or running.counts.backward:
            return
        asked = {id(each) for each in inputs if each.persistable or not running.step.calls}
        own = [w for w in weights_of(running.group.network) if id(w) in asked] if asked else []
        is_second_order = any(built for _, built in running.differentiated)
        if own and not is_second_order:
            running.differentiated += [(each, builds_graph) for each in outputs]
            if not running.has_working_optimizer:
                self.by_hand.watch(own, is_in_doubt=True)

    def _use_differentiated(self, running: OpenStep) -> None:
        losses = [loss for loss, _ in running.differentiated]
        if (figures := self._captures.current) is not None:
            figures.on_before_backward(losses)
        running.ran_backward([*map(tensors.number_of, losses)])

    def end_without_update(self, running: OpenStep) -> None:
        """Give its losses to a step that ends after `paddle.grad`, as under accumulation."""
        if running.step.mode == "train" and not running.differentiated[-1][1]:
            self._use_differentiated(running)
            running.outcome.has_gradients = not running.group.optimizers  # which cannot see them
        running.differentiated = []

    def _join_reached(self) -> None:
        """Make one step of those that the backward pass has reached, and give it the losses."""
        running, losses, self._unowned = self._owner.open_step, self._unowned, None
        reached = self._pending.reached()
        if running and running.has_graph and losses and (running.outcome.is_reached or not reached):
            running.ran_backward(losses)
            losses = None
        if reached and losses is not None:  # an evaluation came between, and may still be running
            joined = self._pending.join(reached, is_running=False)
            joined.step.metrics.update(self._owner.objectives.of_unknown_optimizer(losses))
        elif reached and running is not None:
            running.outcome = self._pending.join([*reached, running.outcome], is_running=True)

    def on_before_update(self, step: Step | None, optimizer: Optimizer) -> None:
        if (running := self._owner.open_step) is not None and running.differentiated:
            self._use_differentiated(running)
        if running is None or not running.outcome.ran_backward:
            return
        # A new LBFGS begins its update before its first step, while the last one is still open.
        if not (running.counts.updates and self._owner.groups.has_new_optimizer):
            self._trains(running, optimizer)

    def on_after_update(self, step: Step | None, optimizer: Optimizer) -> None:
        self._updated(optimizer)
        if self._owner.open_step is None:
            self._pending.store()

    def on_gradients_cleared(self, step: Step | None, owner: Optimizer | Layer) -> None:
        self.notice_update_by_hand()
        running, is_layer = self._owner.open_step, isinstance(owner, Layer)
        if running is not None and running.losses and not running.counts.updates:
            running.is_searching |= training.is_inside_update()
        groups = self._owner.groups.recent
        if is_layer and groups and not all(_holds(owner, each) for each in groups[0].members):
            return
        self._pending.cleared(None if is_layer else owner, running.outcome if running else None)
        if running is not None and not (running.outcome.mode or running.outcome.has_gradients):
            running.cleared_losses = len(running.losses)  # as in an adversarial attack

    def notice_update_by_hand(self) -> None:
        """Count a change of the watched weight as an update, unless an optimizer may make that."""
        if not (self.by_hand.watched and self.by_hand.has_moved()):
            return
        running = self._owner.open_step
        if self.by_hand.is_in_doubt and (running is None or running.has_left_its_loop()):
            self.by_hand.watched = None  # the script has pruned or loaded the weights
            return
        if running is not None and running.holders:
            running.outcome.moves_weights, self.by_hand.watched = True, None
            return
        if running is not None and running.differentiated:
            self._use_differentiated(running)
        self._updated(None)

    def expect_training(self, running: OpenStep) -> None:
        """Have the listeners treat `running` as a training step from now on."""
        step, fetched = running.step, running.outcome.fetched
        if step.mode != "train":
            self._lazy_session.session.steps.expect_training(step)
            if fetched is not None:
                for one in (fetched, *self._loaders.waiting.of(fetched.source)):
                    one.batch.mode = "train"

    def _trains(self, running: OpenStep, optimizer: Optimizer | None) -> None:
        """Mark `running` as a training step, and add `optimizer` to its group if it is new."""
        group = running.group
        if optimizer is not None and optimizer not in group.optimizers and group.add(optimizer):
            self._lazy_session.found_optimizers(group)
        if running.outcome.mode != "train":
            running.outcome.trains()
        if running.step.mode != "train":
            self.expect_training(running)

    def _updated(self, optimizer: Optimizer | None) -> None:
        running = self._owner.open_step
        is_idle = running is not None and not running.counts.backward
        if running and is_idle and (not running.has_graph or self._pending.has_gradients()):
            running.is_passed_by, running = True, None  # an evaluation came before the update
        if running is not None:
            self._trains(running, optimizer)
            running.updated(optimizer)
        self.by_hand.watched = None
        self._pending.updated(running.outcome if running else None)


def _holds(owner: Layer, network: Layer) -> bool:
    """Return True if `owner` is `network`, or holds all of its weights."""
    others = live.weights_in(network) - live.weights_in(owner)
    return layers.unwrapped(owner) is network or not others

"""Find the steps of a dynamic-mode script from its calls of networks and its loaders."""

from __future__ import annotations

import contextlib
import time
import traceback
from collections.abc import Callable
from typing import Any

import paddle
from paddle.nn import Layer

from hapi_probe.bridge import live, tensors, training
from hapi_probe.bridge.outer_calls import OuterCall, OuterCalls
from hapi_probe.bridge.patch import Patches
from hapi_probe.errors import DataError, ProbeError
from hapi_probe.loader.every import in_reader_thread
from hapi_probe.loops.automatic import newcomers
from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.bare_tensors import BareTensorSteps
from hapi_probe.loops.automatic.boundaries import OpenStep
from hapi_probe.loops.automatic.capture import Captures
from hapi_probe.loops.automatic.dropped import Dropped
from hapi_probe.loops.automatic.failures import Failures
from hapi_probe.loops.automatic.figure_owners import FigureOwners
from hapi_probe.loops.automatic.interruption import Interruption
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.loaders import Fetched, Loaders
from hapi_probe.loops.automatic.metrics import OwnMetrics
from hapi_probe.loops.automatic.networks import Groups
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.loops.automatic.step_metrics import Objectives
from hapi_probe.loops.automatic.training_events import TrainingEvents
from hapi_probe.step import Call

_OUTPUTS_FOLLOWED = 16
_NOTHING = contextlib.nullcontext()


class DynamicSteps:
    """Begins a step at a call of a network, and ends it when the next batch is on its way."""

    def __init__(
        self,
        lazy_session: LazySession,
        loaders: Loaders,
        pending: PendingSteps,
        failures: Failures,
        is_active: Callable[[], bool],
        serve: Callable[..., Any],
    ) -> None:
        self._serve = serve
        self._lazy_session, self._loaders, self._pending = lazy_session, loaders, pending
        self._failures, self._is_active = failures, is_active
        self.open_step: OpenStep | None = None
        self._last: tuple[Any, Fetched | None] = ((), None)  # the latest step's site and batch
        self._captures = Captures(lazy_session)
        self.objectives = Objectives()
        self._bare = BareTensorSteps(self, lazy_session, loaders, failures, pending, is_active)
        self._owners = FigureOwners(lazy_session, pending, self._captures)
        self._interruption = Interruption(
            self, lazy_session, pending, self._captures, self._owners, failures, is_active
        )
        self._metrics = OwnMetrics(lazy_session, pending, is_active, self._owners)
        self.events = TrainingEvents(
            self, lazy_session, loaders, pending, self._captures, self._metrics.watch
        )
        self._calls: OuterCalls | None = None
        self.saw_a_call = False

    def open(self, patches: Patches) -> None:
        optimizers = live.Optimizers(patches, self._optimizer_made)
        self.groups = Groups(optimizers, self._lazy_session.recorder.options.layers)
        self._calls, self._dropped = OuterCalls(self), Dropped(patches, self, self._let_go)
        self._bare.open()
        training.around_work_by_hand(patches, self._on_grad, self._on_weight_set)

    @property
    def is_in_a_call(self) -> bool:
        return self._calls is not None and self._calls.is_inside

    def end_call(self) -> None:
        """Note that the latest call of a network is over, although no hook may have shown it."""
        if self._calls is not None:
            self._calls.end_call()

    def stop(self) -> None:
        self._bare.stop()
        self._interruption.stop()
        self._metrics.close()
        if self._calls is not None:
            self._calls.close()

    def forget(self) -> None:
        """Release the script's networks, weights and batches, because the session is closing."""
        self._owners.forget()
        self._captures.clear()
        self.events.by_hand.watched = None
        self._metrics.close()
        self._bare.forget()
        self.groups.recent, self._last = [], ((), None)

    # The methods that `OuterCalls` and `Loaders` call.

    def follows(self, layer: Layer | None) -> bool:
        """Return True if this thread's calls are recorded. The thread may take over for that."""
        if not self._is_active():
            return False
        lazy_session = self._lazy_session
        if not lazy_session.is_own_thread():
            trains = layer is not None and layer.training and paddle.is_grad_enabled()
            is_free = trains and not self._pending.has_trained and self.open_step is None
            if in_reader_thread() or not (is_free or not lazy_session.thread.is_alive()):
                return False
            lazy_session.take_thread()
        return True

    def serves(self, layer: Layer) -> Callable[..., Any] | None:
        """Return the function that records a `jit.load`ed layer's call as a predict step.

        Return None for a teacher that runs before a step's backward pass: it is part of that step.
        """
        is_teacher = (
            self.open_step and self.open_step.is_midway and self._lazy_session.is_own_thread()
        )
        return None if is_teacher else self._serve

    def is_network(self, layer: Layer) -> bool:
        return self.groups.is_network(layer)

    def network_of(self, layer: Layer) -> Layer | None:
        return self.groups.network_of(layer, layer.training and paddle.is_grad_enabled())

    def on_call(self, outer: OuterCall) -> None:
        lazy_session = self._lazy_session
        clock = lazy_session.session.clock if lazy_session.is_open else contextlib.nullcontext()
        with self._failures, lazy_session.guarded("following a call of the network"), clock:
            if not self.saw_a_call:
                self.saw_a_call = True
                self._bare.on_first_call()
            self.add_call(outer)

    def on_return(self, call: Call, output: Any) -> None:
        if (running := self.open_step) is None or call not in running.step.calls[-1:]:
            return
        step, is_tensor = running.step, type(output) is paddle.Tensor
        call.output = output if (keeps_outputs := step.keeps_outputs) else None
        if is_tensor and call.has_gradient:
            running.outputs = [output]
        if running.may_be_unbatched:
            running.count_rows(call, output)
        if keeps_outputs or not is_tensor or self._owners.others:
            with self._lazy_session.guarded("reading the network's output"), step.clock:
                self._captures.on_return(step, call, output)
                if call.has_gradient and not is_tensor:
                    parts = [each for _, each in tensors.parts(output)][:_OUTPUTS_FOLLOWED]
                    running.outputs = parts
                if self._owners.others:
                    self._owners.parts.on_return(running, call)
        running.last_event = time.perf_counter()

    def on_error(self, error: BaseException) -> None:
        """End the running step with `error`. Raise a `DataError` instead if a sample caused it."""
        if self.open_step is not None and not isinstance(error, ProbeError):
            with self._failures:
                self.end_step(error)

    def on_loose_error(self, error: Exception) -> None:
        if self.open_step is not None:
            self.open_step.error = error

    def before_fetch(self) -> None:
        self._explain_swallowed_error()
        self.end_call()
        if self.open_step is not None and not self.open_step.is_midway:
            with self._lazy_session.guarded("ending a step"):
                self.end_step()

    def on_other_use(self) -> None:
        """End the step as a fetch would, so that its hooks do not capture a utility's call."""
        with self._failures:
            self.before_fetch()

    def on_exhausted(self) -> None:
        if self.open_step is None and self._lazy_session.is_open:
            self._pending.store()

    def _on_grad(self, outputs: list[Any], inputs: list[Any], builds_graph: bool) -> None:
        if self._lazy_session.is_own_thread() and self._is_active() and not self.is_in_a_call:
            if not (self.saw_a_call or builds_graph):
                self._bare.before_grad(outputs)
            with self._lazy_session.guarded("following a backward pass"):
                self.events.on_grad(outputs, inputs, builds_graph)

    def _on_weight_set(self) -> None:
        self._pending.weights_set += self._is_active() and not self.is_in_a_call

    def likely_split(self) -> str:
        members = self.groups.recent[0].members if self.groups.recent else []
        evaluates = members and not any(member.training for member in members)
        is_off = paddle.in_dynamic_mode() and not paddle.is_grad_enabled()
        return "eval" if evaluates or is_off else "train"

    def finish(self, error: BaseException | None = None) -> None:
        """End the running step and any interrupted one. `error` fails a step that it cut short."""
        try:
            self._finish_open(error)
        finally:
            if self._interruption.step is not None:
                self._interruption.resume()
                reason = "The evaluation that interrupted it has failed."  # untranslated
                self.end_step(error and ProbeError(reason))

    def _finish_open(self, error: BaseException | None) -> None:
        if self.open_step is not None and self.open_step.error is not error:
            self._explain_swallowed_error()
        if (running := self.open_step) is None:
            return
        is_fed = running.outcome.fetched is not None and not running.counts.backward
        is_cut = (
            running.is_midway
            or running.error is not None
            or (isinstance(error, Exception) and is_fed)
        )
        self.end_step(error if is_cut else None)

    # Steps.

    def add_call(self, outer: OuterCall) -> None:
        """Add a call to the running step, or end or interrupt that step and begin another."""
        if self.open_step is not None:
            self._explain_swallowed_error()
        self.events.notice_update_by_hand()
        arrival = Arrival.of(outer, self._loaders)
        aside = self._interruption.step
        if aside and aside.goes_on_with(arrival) and arrival.known_mode(self._loaders) != "eval":
            self._interruption.resume()
        running, fetched, begun = self.open_step, arrival.fetched, None
        can_interrupt = self._interruption.step is None
        if running and can_interrupt and running.is_interrupted_by(arrival, self._loaders):
            self._interruption.begin(running)
        elif running is not None and newcomers.is_second_model(running, arrival, self.groups):
            return self._add_unseen(running, outer.network)
        elif running is not None and running.ends_before(arrival, self._loaders):
            fetched = fetched or running.batch_repeated_by(arrival)
            is_over = running.counts.backward or arrival.known_mode(self._loaders) == "train"
            self.end_step(then=None if is_over else arrival)
        elif running is not None and newcomers.follows_teacher(running, arrival, self.groups):
            for member in running.group.members:
                self.groups.join(member)
            fetched, begun = fetched or running.outcome.fetched, running.outcome
            self._discard(running)
        elif running is not None and outer.network not in running.group:
            return self._add_unseen(running, outer.network)
        if (running := self.open_step or self.begin_step(arrival, fetched)) is None:
            return
        if begun is not None:  # the step did begin with the teacher's call
            running.outcome.origin, running.outcome.epoch = begun.origin, begun.epoch
        if arrival.fetched is not None and arrival.fetched is not running.outcome.fetched:
            self._add_batch(running, arrival.fetched)
        outcome = running.outcome
        if arrival.looks_like_training and outcome.origin not in outcome.feed.modes:
            self.events.expect_training(running)
        if running.outputs and outcome.graph is None and self._pending.awaits_backward():
            running.mark_outputs()  # the loss may use them, and leave out this call
        if running.step.calls:
            self._owners.parts.add_call(running, arrival)
        elif self._owners.others:
            self._owners.on_first_call()
        running.called(arrival)
        self._lazy_session.session.on_call(running.step, outer.call)

    def _add_unseen(self, running: OpenStep, network: Layer) -> None:
        """Let a call be a part of the running step, and record its `network` from the next one."""
        running.has_unseen_call = True
        self._captures.on_unseen_call()
        self.groups.join(network)

    def begin_step(self, arrival: Arrival, fetched: Fetched | None) -> OpenStep | None:
        """Begin a step with `arrival`. Return None if the step is not to be recorded."""
        lazy_session, loaders, outer = self._lazy_session, self._loaders, arrival.outer
        site, before = self._last
        going_on = before.source if before is not None and site == outer.site else None
        fetched = fetched or loaders.next_in_line(arrival.rows, going_on)
        if fetched and fetched.source.is_dropped and self._is_a_trial(arrival, fetched):
            fetched = None
        trains = arrival.has_gradient and arrival.training
        trains = trains and (lazy_session.is_open or self.groups.is_trained(outer.network))
        if not lazy_session.takes(is_incidental=fetched is None and not trains):
            return None
        group = self.groups.group_for(outer.network)
        feed = loaders.unfed if fetched is None else fetched.source.feed
        known = feed.modes.get(arrival.origin)
        mode = known or arrival.likely_mode(group, fetched, self._pending.has_trained)
        if fetched is not None:
            fetched.batch.mode = mode
            # A loader that is new after other steps, and does not shuffle, may only validate.
            is_doubtful = self._last[0] and mode == "train" and not fetched.source.shuffles
            if known or not (is_doubtful or arrival.is_ambiguous(group)):
                loaders.confirm(fetched, mode)
        interrupted = aside.group if (aside := self._interruption.step) else None
        lazy_session.follow(*self._captures.of(group, self.groups.recent, interrupted))
        outcome = self._pending.begin(
            mode, fetched, arrival.origin, known is not None, arrival=arrival
        )
        self.open_step = OpenStep(
            outcome, group, self.objectives, self._captures, self._pending.loops.position
        )
        self._last = outer.site, fetched
        return self.open_step

    def _is_a_trial(self, arrival: Arrival, fetched: Fetched) -> bool:
        """Return True if a call before training may be on toy input, and not on `fetched`."""
        is_early = not (self._pending.has_trained or self.groups.is_trained(arrival.outer.network))
        has_its_rows = not (arrival.rows or 0) % (fetched.batch.size or 1)  # or several views
        return is_early and arrival.fetched is None and not has_its_rows

    def _add_batch(self, running: OpenStep, fetched: Fetched) -> None:
        fetched.batch.mode, self._loaders.fresh = running.step.mode, None
        self._loaders.confirm(fetched, running.step.mode)
        self._lazy_session.found([fetched.source.feed.description])
        self._lazy_session.session.steps.hand_over(fetched.batch)
        if running.outcome.fetched is None:
            running.outcome.fetched = fetched
            running.outcome.epoch = self._loaders.epoch_of(fetched.source)

    def _optimizer_made(self) -> None:
        self.groups.has_new_optimizer, self.objectives = True, Objectives()
        running = (
            self.open_step if self._lazy_session.is_own_thread() and not self.is_in_a_call else None
        )
        if running is not None and not (running.counts.backward or running.outcome.fetched):
            with self._failures:
                self.end_step()  # that was a quick test of the network, before training
        self._lazy_session.resubscribe()  # its class may be new

    def _let_go(self) -> None:
        """End the steps of the networks and optimizers that the script has dropped."""
        lazy_session, groups = self._lazy_session, self.groups
        if not (lazy_session.is_open and lazy_session.is_own_thread() and self._is_active()):
            return
        if self.is_in_a_call or lazy_session.session.clock.is_in_probe or training.here.running:
            return
        with self._failures, lazy_session.guarded("letting go of a network"):
            if gone := set(map(id, self._dropped.among(groups.held(), lazy_session.steps))):
                groups.drop(gone)
                if self.open_step is not None and self.open_step.group not in groups.recent:
                    self.finish()
                self.events.by_hand.watched = None
                self._captures.keep_only(groups.recent)

    def _explain_swallowed_error(self) -> None:
        """End a step whose error the script has caught. A `DataError` is printed, not raised."""
        if self.open_step is not None and (error := self.open_step.error) is not None:
            with contextlib.suppress(DataError), self._failures:
                self.end_step(error)

    def _discard(self, running: OpenStep) -> None:
        self.open_step, steps = None, self._lazy_session.session.steps
        with self._owners.ending(running, None, has_failed=True):
            steps.end(ProbeError("The step begins again."))  # untranslated
        self.groups.recent = [each for each in self.groups.recent if each is not running.group]

    def end_step(self, error: BaseException | None = None, then: Arrival | None = None) -> None:
        """End any running step, and pass it to `PendingSteps`. `then` is as in `FigureOwners`."""
        self.events.notice_update_by_hand()
        if (running := self.open_step) is None:
            return
        if running.differentiated:
            self.events.end_without_update(running)
        self.open_step = None
        if error is not None:
            failed = {frame for frame, _ in traceback.walk_tb(error.__traceback__)}
            for call in running.step.calls[-1:]:
                call.frame = call.frame if call.frame in failed else None
        else:
            self.end_call()
        steps, is_alone = self._lazy_session.session.steps, not (then or self._owners.others)
        try:
            with _NOTHING if is_alone else self._owners.ending(running, then, error is not None):
                try:
                    with self._lazy_session.guarded("reading the loss"):
                        running.step.metrics.update(running.loss_columns())
                finally:
                    try:
                        steps.end(error)
                    finally:
                        if running.step in steps.unsettled:
                            self._pending.add(running.concluded())
        finally:
            self._pending.store()

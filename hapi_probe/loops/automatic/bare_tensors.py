"""Find the steps of a script that trains plain tensors, and calls no layer."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from hapi_probe.bridge import graph, live, training
from hapi_probe.bridge.operations import lineage
from hapi_probe.bridge.outer_calls import OuterCall, running_site
from hapi_probe.bridge.watcher import Watcher
from hapi_probe.common.lines import users_frame
from hapi_probe.common.text import translatable, translated
from hapi_probe.loops.automatic import script_loops
from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.epochs import is_once_an_epoch
from hapi_probe.loops.automatic.failures import Failures
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.loaders import Loaders
from hapi_probe.loops.automatic.networks import BareTensors
from hapi_probe.loops.automatic.owner import StepOwner
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.record import Note
from hapi_probe.step import Call

# The operations with which a model of plain tensors may begin.
_FIRST_OPERATIONS = frozenset(("matmul", "linear", "linear_v2", "conv2d", "embedding"))
_MOST_SEARCHES = 4
_MOST_DEMONSTRATIONS = 4  # of a gradient, each with new tensors
_NO_VALIDATION = translatable(
    "No validation was seen. Where a model has no layer with weights, one is seen only under "
    "paddle.no_grad(), and if the weights are updated in place."
)


class BareTensorSteps:
    """Finds steps without a network, until the script calls one.

    A training step begins at its backward pass. An evaluation begins where a batch meets the first
    of the weights under `no_grad`, and that product stands for the network's output.
    """

    def __init__(
        self,
        owner: StepOwner,
        lazy_session: LazySession,
        loaders: Loaders,
        failures: Failures,
        pending: PendingSteps,
        is_active: Callable[[], bool],
    ) -> None:
        self._owner, self._lazy_session, self._loaders = owner, lazy_session, loaders
        self._failures, self._pending, self._is_active = failures, pending, is_active
        self._watcher = Watcher(self._install, lasting=True)
        self._network: BareTensors | None = None  # set at the first training step
        self._first: weakref.ref[Any] | None = None  # the weight that a batch meets first
        self._trained: weakref.ref[Any] | None = None  # the latest batch to meet it for a gradient
        self._searches = self._steps = 0
        self._uses = 0  # of the first weight with gradients on, less the steps that explain them

    def open(self) -> None:
        training.preparers.append(self._before_event)

    def stop(self) -> None:
        training.preparers[:] = [each for each in training.preparers if each != self._before_event]
        self._watcher.stop()

    def forget(self) -> None:
        self._watcher.stop()
        recorder, is_bare = self._lazy_session.recorder, not self._owner.saw_a_call
        may_miss = self._steps > 1 and (self._first is None or self._uses > 0)
        if is_bare and may_miss and not recorder.next_step["eval"]:
            recorder.emit(Note(translated(_NO_VALIDATION)))
        self._network = self._first = self._trained = None
        self._searches = self._steps = self._uses = 0

    def on_first_call(self) -> None:
        """Stop, and end any step of bare tensors, now that the script has called a network."""
        self.stop()
        if self._network is not None:
            self._owner.end_step()
            self._pending.drop_undecided()  # those only demonstrated a gradient
            self._owner.groups.recent = []

    def before_grad(self, losses: Sequence[Any]) -> None:
        """Take `paddle.grad` for a backward pass, unless an optimizer trains the weights."""
        groups = self._owner.groups
        if not (any(each.optimizers for each in groups.recent) or groups.has_optimizer_for(losses)):
            self._before_event("backward", losses)

    def _before_event(self, event: str, losses: Sequence[Any]) -> None:
        running = self._owner.open_step
        is_due = running is None or not (running.counts.backward and running.outcome.fetched)
        if not (losses and is_due and self._lazy_session.is_own_thread() and self._is_active()):
            return
        with self._failures, self._lazy_session.guarded("following a backward pass"):
            if (network := self._network or self._find_network(losses)) is None:
                return
            self._owner.end_step()
            self._steps, self._uses = self._steps + 1, self._uses - (self._first is not None)
            is_replaced = any(weight() is None for weight in network.weights)
            if is_replaced and self._steps > _MOST_DEMONSTRATIONS:  # `w = w - rate * w.grad`
                self._pending.updated(None)
            outer = OuterCall(network, Call(network, (), {}), ())
            if begun := self._owner.begin_step(arrival := Arrival.of(outer, self._loaders), None):
                begun.called(arrival)

    def _find_network(self, losses: Sequence[Any]) -> BareTensors | None:
        """Return a placeholder for the weights of `losses`, if an optimizer or a loop has them."""
        has_optimizer = self._owner.groups.has_optimizer_for(losses)
        if not has_optimizer:
            stack = script_loops.running_stack()
            own = [place for place in stack if place[0].co_filename == stack[0][0].co_filename]
            if self._searches >= _MOST_SEARCHES or script_loops.innermost_loop(own) is None:
                return None
        self._searches += 1
        near = live.trainable_near(sys._getframe())
        weights = [each for each in near if graph.comes_from(losses, [each])]
        if weights or has_optimizer:
            self._network = BareTensors(weights)
            self._watcher.start()
        return self._network

    def _install(self, watcher: Watcher) -> None:
        for owner, attribute in lineage.operations():
            if attribute.strip("_") in _FIRST_OPERATIONS:
                watcher.wrap(owner, attribute, self._operate)

    def _operate(self, operation: Any, /, *args: Any, **named: Any) -> Any:
        call = None
        with self._failures, self._lazy_session.guarded("following plain tensors"):
            call = self._begin_call(lineage.tensor_arguments(args, named))
        output = operation(*args, **named)
        if call is not None:
            self._owner.on_return(call, output)
        return output

    def _begin_call(self, given: Sequence[Any]) -> Call | None:
        """Report a call of the model, if an operation's second tensor is its first weight."""
        if (network := self._network) is None or len(given) < 2 or not self._is_active():
            return None
        if self._first is None and given[0].stop_gradient:
            self._first = next((each for each in network.weights if each() is given[1]), None)
        if self._first is None or self._first() is not given[1]:
            return None
        if paddle.is_grad_enabled():
            self._trained, self._uses = weakref.ref(given[0]), self._uses + 1
        if paddle.is_grad_enabled() or self._is_just_trained(given[0]):
            return None
        call, site = Call(network, (given[0],), {}), running_site(users_frame(sys._getframe()))
        self._owner.add_call(OuterCall(network, call, site or ()))
        return call

    def _is_just_trained(self, batch: Any) -> bool:
        """Return True if `batch` may be that of the running training step, once more."""
        running = self._owner.open_step
        if running is None or not running.outcome.ran_backward or self._loaders.fresh:
            return False
        if (fetched := running.outcome.fetched) is not None:
            return bool(batch.shape[:1] == [fetched.batch.size])
        return not is_once_an_epoch() and (self._trained is None or self._trained() is batch)

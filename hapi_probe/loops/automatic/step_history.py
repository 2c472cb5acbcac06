"""Track what has happened in the running step of a loop that does not mark its steps."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from paddle.nn import Layer

from hapi_probe.bridge import tensors, training
from hapi_probe.bridge.memory import GraphMark
from hapi_probe.bridge.outer_calls import Site
from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.capture import Captures
from hapi_probe.loops.automatic.evidence import ModeEvidence
from hapi_probe.loops.automatic.loaders import Origin
from hapi_probe.loops.automatic.networks import BareTensors, Group
from hapi_probe.loops.automatic.positions import Position
from hapi_probe.loops.automatic.step_metrics import Objectives
from hapi_probe.step import Call

_MOST_DOUBTS = 8  # the steps in which a call may yet be scored, and prove to be an evaluation
_CALLS_COMPARED, _OUTPUTS_COMPARED = 8, 32


class Counts(NamedTuple):
    """How many backward passes and updates a step has had."""

    backward: int = 0
    updates: int = 0


class Manner(NamedTuple):
    """The mode, gradient setting and batch size of a network's latest call in a step."""

    training: bool
    has_gradient: bool
    rows: int | None
    counts: Counts


class StepHistory:
    """The calls, backward passes and updates that the running step has had so far."""

    def __init__(
        self,
        outcome: ModeEvidence,
        group: Group,
        objectives: Objectives,
        captures: Captures,
        position: Callable[[], Position],
    ) -> None:
        self.outcome, self.group, self.step = outcome, group, outcome.step
        self._objectives, self._captures, self._position = objectives, captures, position
        self.counts = Counts()
        self.has_graph = False  # one of its calls had gradients on
        self.outputs: Sequence[Any] = ()  # of its latest call, until a backward pass
        self.losses: list[Any] = []
        # What `paddle.grad` has differentiated by the weights, each with whether it built a graph.
        self.differentiated: list[tuple[Any, bool]] = []
        self._minimised_by: list[int] = []  # for each loss, its optimizer's role in `group`
        self.cleared_losses = 0  # how many of the first losses were cleared before any update
        self.is_searching = False  # an update calls its closure again, with other weights
        self.has_unseen_call = False  # of a network that joins the group from the next step on
        self.doubted: set[Call] = set()  # the calls that may prove to be steps of their own
        self.is_passed_by = False  # an update has used the gradients of earlier steps alone
        self.may_be_unbatched = False  # its first call, which is running, has one vector of floats
        self.error: Exception | None = None  # an error that the script may have caught
        self.last_event = time.perf_counter()
        self._awaits_backward = False
        self._is_closure = False  # it runs inside an update, which may have other such steps
        self._differentiates = False  # a call in train mode asked for its input's gradient
        self._updated: set[int] = set()
        self._sites: dict[Site, Counts] = {}
        self._networks: dict[int, Layer] = {}
        self._manners: dict[int, Manner] = {}
        self._earlier_outputs: list[weakref.ref[Any]] = []  # of the calls before the latest

    def called(self, arrival: Arrival) -> None:
        if not self._sites and self.outcome.fetched is None and len(arrival.inputs) == 1:
            given = arrival.inputs[0]
            self.may_be_unbatched = given.ndim == 1 and "float" in tensors.dtype_name(given)
        if self.outputs:
            earlier = [*self._earlier_outputs, *map(weakref.ref, self.outputs)]
            self._earlier_outputs = earlier[-_OUTPUTS_COMPARED:]
        self._sites[arrival.outer.site] = self.counts
        self.outcome.sizes.add(arrival.rows)
        manner = Manner(arrival.training, arrival.has_gradient, arrival.rows, self.counts)
        self._manners[id(arrival.outer.network)] = manner
        self.has_graph |= arrival.has_gradient
        self._networks[id(arrival.outer.network)] = arrival.outer.network
        self._awaits_backward |= arrival.has_gradient
        self._differentiates |= arrival.training and arrival.asks_input_gradient

    def count_rows(self, call: Call, output: Any) -> None:
        """Count the call's vector as one sample, if no output has a row for each of its values."""
        self.may_be_unbatched = False
        # A policy may return a distribution, which holds its scores.
        found = tensors.arrays_in(output) or tensors.arrays_in(getattr(output, "__dict__", ()))
        shapes = [each.shape for each in found]
        if shapes and all(
            shape[0] != call.size and 1 in (len(shape), shape[0]) for shape in shapes
        ):
            self.step.batch_size = 1

    def ran_backward(self, losses: Sequence[Any]) -> None:
        """Note that a backward pass from these `losses` is this step's."""
        outcome = self.outcome
        outcome.has_gradients = outcome.ran_backward = self.has_graph = True
        outcome.uncleared = self.holders
        self._is_closure |= bool(training.here.running)
        self.losses += () if self.is_searching else losses
        self.counts = Counts(self.counts.backward + 1, self.counts.updates)
        self._awaits_backward, self.outputs, self.differentiated = False, (), []
        self.error = None  # the script has recovered from it
        self.last_event = time.perf_counter()

    def updated(self, optimizer: object) -> None:
        self.counts = Counts(self.counts.backward, self.counts.updates + 1)
        self._updated.add(id(optimizer))
        self.group.updates += 1
        self.group.used.add(id(optimizer))
        if optimizer in self.group.optimizers and not self._is_closure:
            number = self.group.roles[id(optimizer)]
            self._minimised_by += [number] * (len(self.losses) - len(self._minimised_by))
        self._awaits_backward = False
        self.last_event = time.perf_counter()

    def loss_columns(self) -> dict[str, Any]:
        """Return the losses whose gradients were not discarded, by column name."""
        first = self.cleared_losses if self.cleared_losses < len(self.losses) else 0
        terms, by = self.losses[first:], self._minimised_by[first:]
        is_partial = bool(by) and len(self._updated) < len(self.group.optimizers)
        return self._objectives.columns(terms, by, self.outcome.epoch, is_partial)

    def marked_outputs(self) -> GraphMark:
        """Return a `GraphMark` on `outputs`, which shows if a backward pass reaches them."""
        with_graph = (each for each in self.outputs if not getattr(each, "stop_gradient", True))
        return GraphMark(each for each in with_graph if not each.is_leaf)

    def mark_outputs(self) -> None:
        if self.outputs:
            self.outcome.graph = self.marked_outputs()

    def let_go_of_outputs(self) -> None:
        self.mark_outputs()
        self.outputs = ()

    def concluded(self) -> ModeEvidence:
        """Complete and return the ended step's `ModeEvidence`, with its times and its graph."""
        outcome, clock = self.outcome, self.step.clock
        # Where no loader marks it, the time since the step's last event went into the next batch.
        idle = 0.0 if outcome.fetched else time.perf_counter() - self.last_event
        data, compute, probe = clock.lap()
        idle = min(idle, compute)
        outcome.add_seconds((data, compute - idle, probe))
        outcome.lines += len(self._sites)
        clock.data, clock.lap_start = idle, clock.lap_start - idle
        if outcome.mode is None and outcome.ran_backward and training.is_inside_update():
            outcome.trains()  # a closure's gradients are used at once
        is_open = outcome.mode is None and not outcome.ran_backward and self.group.optimizers
        if is_open and (outcome.origin.training or self._known_mode != "eval"):
            self.let_go_of_outputs()
            outcome.uncleared = self.holders
        return outcome

    @property
    def _known_mode(self) -> str | None:
        return self.outcome.feed.modes.get(self.outcome.origin)

    @property
    def is_like_training(self) -> bool:
        """Whether this step has had a backward pass, or began as a training step has."""
        return bool(self.counts.backward) or self._known_mode == "train"

    @property
    def is_midway(self) -> bool:
        """Whether this training step still awaits its backward pass, so a fetch does not end it."""
        return self._awaits_backward and self.step.mode == "train" and not self.is_passed_by

    @property
    def has_working_optimizer(self) -> bool:
        """Whether the step's weights have an optimizer that is known to be in use."""
        if isinstance(self.group.network, BareTensors):
            return bool(self.group.optimizers)
        return not self.group.used.isdisjoint(self.holders)

    @property
    def first_network(self) -> Layer:
        return next(iter(self._networks.values()))

    @property
    def holders(self) -> set[int]:
        """The ids of the optimizers that hold weights of the networks that this step called."""
        return set().union(*map(self.group.holders, self._networks.values()))

    def has_left_its_loop(self) -> bool:
        """Return True if no loader feeds this step, and the run of the loop around it is over."""
        its_pass = None if self.outcome.fetched else self.outcome.its_pass
        return its_pass is not None and its_pass not in self._position().passes

    def shares_inputs(self, arrival: Arrival, but: Container[Call] = ()) -> bool:
        """Return True if `arrival` has an input that a recent call of this step took or gave."""
        recent = [call for call in self.step.calls[-_CALLS_COMPARED:] if call not in but]
        held = [
            *self.outputs,
            *(reference() for reference in self._earlier_outputs),
            *(x for c in recent for x in (*c.args, *c.kwargs.values(), c.output)),
        ]
        return not set(map(id, arrival.inputs)).isdisjoint(map(id, tensors.arrays_in(held)))

    def is_own_call(self, arrival: Arrival) -> bool:
        """Return True if earlier steps like this one have shown such a call to be no evaluation."""
        return self.outcome.feed.kept[self.outcome.origin, arrival.origin] >= _MOST_DOUBTS

    def settle_calls(self, doubted: set[Origin], used: set[Origin], apart: set[Origin]) -> None:
        """Note which of the `doubted` calls this step has `used`, and which are steps `apart`."""
        for origin in doubted - apart:
            self.outcome.feed.kept[self.outcome.origin, origin] += (
                _MOST_DOUBTS if origin in used else 1
            )
        gone = {origin.site for origin in apart}
        self._sites = {site: then for site, then in self._sites.items() if site not in gone}

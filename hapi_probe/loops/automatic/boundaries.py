"""Decide where one step ends and the next begins, in a loop that does not mark its steps.

Each call of a network is an `Arrival`, and `OpenStep` decides whether it belongs to the running
step. In doubt it ends the step, since `TrainingEvents` joins those that prove to share a loss.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paddle.nn import Layer

from hapi_probe.bridge import tensors, training
from hapi_probe.bridge.memory import GraphMark
from hapi_probe.bridge.outer_calls import Site
from hapi_probe.loader.recent import arrays_of
from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.epochs import is_once_an_epoch
from hapi_probe.loops.automatic.evidence import ModeEvidence
from hapi_probe.loops.automatic.loaders import Fetched, LoaderPass, Loaders
from hapi_probe.loops.automatic.metrics import Objectives
from hapi_probe.loops.automatic.networks import BareTensors, Group
from hapi_probe.loops.automatic.script_loops import collects_outputs
from hapi_probe.step import Call

_CALLS_COMPARED = 8


class _Counts(NamedTuple):
    """How many backward passes and updates a step has had."""

    backward: int = 0
    updates: int = 0


class _Manner(NamedTuple):
    """The mode, gradient setting and batch size of a network's latest call in a step."""

    training: bool
    has_gradient: bool
    rows: int | None
    counts: _Counts


class OpenStep:
    """The running step. It tracks what has happened, to decide whether a call belongs to it."""

    def __init__(
        self,
        outcome: ModeEvidence,
        group: Group,
        objectives: Objectives,
        has_figure: Callable[[bool], bool],
    ) -> None:
        self.outcome, self.group, self.step = outcome, group, outcome.step
        self._objectives, self._has_figure = objectives, has_figure
        self.counts = _Counts()
        self.has_graph = False  # one of its calls had gradients on
        self.outputs: Sequence[Any] = ()  # of its latest call, until a backward pass
        self.losses: list[Any] = []
        self._minimised_by: list[int] = []  # for each loss, its optimizer's role in `group`
        self.cleared_losses = 0  # how many of the first losses were cleared before any update
        self.is_searching = False  # an update calls its closure again, with other weights
        self.has_unseen_call = False  # of a network that joins the group from the next step on
        self.is_passed_by = False  # an update has used the gradients of earlier steps alone
        self.may_be_unbatched = False  # its first call, which is running, has one vector of floats
        self.error: Exception | None = None  # an error that the script may have caught
        self.last_event = time.perf_counter()
        self._awaits_backward = False
        self._is_closure = False  # it runs inside an update, which may have other such steps
        self._differentiates = False  # a call in train mode asked for its input's gradient
        self._updated: set[int] = set()
        self._sites: dict[Site, _Counts] = {}
        self._networks: dict[int, Layer] = {}
        self._manners: dict[int, _Manner] = {}

    def called(self, arrival: Arrival) -> None:
        if not self._sites and self.outcome.fetched is None and len(arrival.inputs) == 1:
            given = arrival.inputs[0]
            self.may_be_unbatched = given.ndim == 1 and "float" in tensors.dtype_name(given)
        self._sites[arrival.outer.site] = self.counts
        self.outcome.sizes.add(arrival.rows)
        manner = _Manner(arrival.training, arrival.has_gradient, arrival.rows, self.counts)
        self._manners[id(arrival.outer.network)] = manner
        self.has_graph |= arrival.has_gradient
        self._networks[id(arrival.outer.network)] = arrival.outer.network
        self._awaits_backward |= arrival.has_gradient
        self._differentiates |= arrival.training and arrival.asks_input_gradient

    def count_rows(self, call: Call, output: Any) -> None:
        """Count the call's vector as one sample, if no output has a row for each of its values."""
        self.may_be_unbatched = False
        shapes = [each.shape for each in tensors.arrays_in(output)]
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
        self.counts = _Counts(self.counts.backward + 1, self.counts.updates)
        self._awaits_backward, self.outputs = False, ()
        self.error = None  # the script has recovered from it
        self.last_event = time.perf_counter()

    def updated(self, optimizer: object) -> None:
        self.counts = _Counts(self.counts.backward, self.counts.updates + 1)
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

    def mark_outputs(self) -> None:
        """Put a `GraphMark` on `outputs`, which shows if a backward pass reaches them."""
        if self.outputs:
            self.outcome.graph = GraphMark(
                each
                for each in self.outputs
                if not (getattr(each, "stop_gradient", True) or each.is_leaf)
            )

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
    def is_midway(self) -> bool:
        """Whether this training step still awaits its backward pass, so a fetch does not end it."""
        return self._awaits_backward and self.step.mode == "train" and not self.is_passed_by

    @property
    def is_bare_with_optimizer(self) -> bool:
        return bool(self.group.optimizers) and isinstance(self.group.network, BareTensors)

    @property
    def first_network(self) -> Layer:
        return next(iter(self._networks.values()))

    @property
    def holders(self) -> set[int]:
        """The ids of the optimizers that hold weights of the networks that this step called."""
        return set().union(*map(self.group.holders, self._networks.values()))

    def shares_inputs(self, arrival: Arrival) -> bool:
        """Return True if `arrival` has an input that a recent call of this step took or gave."""
        recent = self.step.calls[-_CALLS_COMPARED:]
        held = [
            *self.outputs,
            *(x for c in recent for x in (*c.args, *c.kwargs.values(), c.output)),
        ]
        return not set(map(id, arrival.inputs)).isdisjoint(map(id, tensors.arrays_in(held)))

    def batch_repeated_by(self, arrival: Arrival) -> Fetched | None:
        """Return this step's batch if `arrival` is given it once more, and not a GAN's noise."""
        if (fetched := self.outcome.fetched) is None or not self.shares_inputs(arrival):
            return None
        is_own = not set(map(id, arrival.inputs)).isdisjoint(map(id, arrays_of(fetched.batch)))
        return fetched if is_own or arrival.outer.network is self.first_network else None

    def is_interrupted_by(self, arrival: Arrival, loaders: Loaders) -> bool:
        """Return True if `arrival` begins an evaluation before this step's backward pass."""
        earlier = self._manners.get(id(arrival.outer.network))
        if earlier is None or not (self.is_midway and self.holders):
            return False
        if self._known_mode == "train" and arrival.known_mode(loaders) == "eval":
            return True
        has_acted = self.outcome.fetched is None and earlier.rows == 1 != arrival.rows
        if self.goes_on_with(arrival) or (has_acted and loaders.fresh is None):
            return False
        other = loaders.fresh if arrival.fetched is None else arrival.fetched.source
        source = self.outcome.source
        if other is not None:  # a step may take a batch of a second loader, to guess its labels
            is_own = source is not None and source.feed is other.feed
            return (self._is_new(other) or other.feed.split == "eval") and not is_own
        is_switched = earlier.training and not arrival.training
        if is_switched and (source is None or arrival.rows != earlier.rows):
            return True
        if arrival.has_gradient or not earlier.has_gradient or loaders.waiting.has_running_pass():
            return False
        return not self.shares_inputs(arrival) if is_switched else self._has_new_rows(arrival)

    def _is_new(self, other: LoaderPass) -> bool:
        """Return True if the pass began during this step, over data that has fed no step."""
        return other.number > self.outcome.passes and other.feed.split is None

    def goes_on_with(self, arrival: Arrival) -> bool:
        """Return True if `arrival` has gradients on, and no switch from train to eval mode.

        A network in eval mode counts only if this step has already called it in that mode.
        """
        earlier = self._manners.get(id(arrival.outer.network))
        return arrival.has_gradient and (
            arrival.training or not (earlier is None or earlier.training)
        )

    def ends_before(self, arrival: Arrival, loaders: Loaders) -> bool:
        """Return True if this step is over, so that `arrival` begins the next one."""
        source, earlier = self.outcome.source, self._manners.get(id(arrival.outer.network))
        if self.is_passed_by:
            return True
        is_unfinished = self._awaits_backward or not self.has_graph
        if is_unfinished and (self.outcome.origin, arrival.origin) in self.outcome.feed.joined:
            return False
        if not self.counts.backward and self._is_followed_by_training(arrival, loaders):
            return True
        if arrival.fetched is not None or loaders.fresh is not None:  # the script has fetched
            if source is None:  # as when a GAN draws its fakes first
                return earlier is not None or bool(self.counts.updates) or not self.has_graph
            if self._has_guessed_labels_for(arrival, earlier):
                return False
            if not self.is_midway or source.is_exhausted:
                return not (arrival.in_a_graph and arrival.outer.site not in self._sites)
            if arrival.fetched is not None:  # two loaders may feed one loss
                other = arrival.fetched.source
                return other.feed is source.feed or (self._is_new(other) and earlier is not None)
        has_loader = source is not None and not (self.outcome.epoch or source).is_dropped
        if self.is_searching and not has_loader:  # one update may be all of the training
            return True
        if self._updated and not has_loader and training.is_inside_update():
            return True  # the first call of another optimizer's closure
        if (then := self._sites.get(arrival.outer.site)) is not None:
            return self._is_next_batch(arrival, then, has_loader, loaders)
        if arrival.in_a_graph:
            return False
        if earlier is not None and self._begins_to_evaluate(arrival, earlier, has_loader):
            return True
        if self._updated and self._updated >= self.holders | self.group.holders(
            arrival.outer.network
        ):
            return arrival.has_gradient or earlier is None or not self.shares_inputs(arrival)
        return not has_loader and self._has_other_data(arrival, earlier)

    def _is_followed_by_training(self, arrival: Arrival, loaders: Loaders) -> bool:
        """Return True if training steps have begun like `arrival`, and none like this step."""
        if self._known_mode == "train" or arrival.known_mode(loaders) != "train":
            return False
        return self.has_graph or not self.shares_inputs(arrival)  # or else a teacher has joined in

    def _has_guessed_labels_for(self, arrival: Arrival, earlier: _Manner | None) -> bool:
        """Return True if this step ran in train mode without gradients, beside `arrival`'s batch.

        Semi-supervised training takes a batch of two loaders, and first labels one of them.
        """
        source, fetched = self.outcome.source, arrival.fetched
        if self.has_graph or earlier is None or source is None or fetched is None:
            return False
        is_beside = fetched.source.feed is not source.feed and not source.is_exhausted
        is_training = earlier.training and arrival.looks_like_training
        return is_beside and is_training and source.feed.split != "eval"

    def _is_next_batch(
        self, arrival: Arrival, then: _Counts, has_loader: bool, loaders: Loaders
    ) -> bool:
        """Return True if a repeated call from one line is the next batch, not an inner loop.

        `then` is what `counts` was at that line's previous call.
        """
        if self.counts.updates > then.updates:  # unless the next of several models has the batch
            network = arrival.outer.network
            is_next_model = network in self.group and id(network) not in self._networks
            return not (is_next_model and self.shares_inputs(arrival))
        is_first = arrival.outer.site == self.outcome.origin.site
        had_backward = self.counts.backward > then.backward
        if arrival.in_a_graph and not had_backward and self.shares_inputs(arrival):
            return False  # a recurrent cell, given its state
        if has_loader:
            return is_first and bool(loaders.waiting.of(self.outcome.source))
        if had_backward or not is_first:
            return had_backward
        return not (self.is_midway and self.holders and collects_outputs())

    def _begins_to_evaluate(self, arrival: Arrival, earlier: _Manner, has_loader: bool) -> bool:
        """Return True if a switch to eval mode or to `no_grad` marks the start of a new step."""
        if earlier.training and not arrival.training:
            return bool(self.counts.backward) or not has_loader
        stops_gradients = earlier.has_gradient and not arrival.has_gradient
        is_alone = len(self._networks) == 1  # a GAN makes its fakes without gradients
        if not (stops_gradients and is_alone and self.counts.backward):
            return False
        # A graph network has one step an epoch, and validates on the tensor that it trains on.
        is_whole_epoch = bool(self._updated and self.outcome.counters) and is_once_an_epoch()
        return is_whole_epoch or not self.shares_inputs(arrival)

    def _has_other_data(self, arrival: Arrival, earlier: _Manner | None) -> bool:
        """Return True if `arrival` seems to be given a different batch from this step's.

        This is used without a loader, for a call from a line that the step has not run yet.
        """
        rows = next(iter(self._manners.values())).rows
        if not self.has_graph and self._needs(arrival, rows, earlier):
            return False
        if earlier is None:
            return self._is_apart(arrival, rows) and not self.shares_inputs(arrival)
        is_one_loss = self._awaits_backward and earlier.training and self.goes_on_with(arrival)
        if is_one_loss and (self._differentiates or arrival.asks_input_gradient):
            return False  # a physics-informed loss has a call for each set of points
        if self.step.mode != "train":
            is_like_before = self.has_graph and len(self._sites) < self.outcome.usual_lines
            if is_like_before and self._known_mode == "eval" and self.shares_inputs(arrival):
                return False  # as an agent's `value(x)` and `policy(x)`, with gradients left on
            return arrival.outer.call.layer is self.step.calls[0].layer or arrival.has_gradient
        is_alone = len(self._networks) == 1
        has_moved_on = is_alone and self.counts.backward > earlier.counts.backward
        return self._has_new_rows(arrival) or (has_moved_on and not self.shares_inputs(arrival))

    def _is_apart(self, arrival: Arrival, rows: int | None) -> bool:
        """Return True if `arrival`, of a network that this step has not called, is none of its."""
        if self._known_mode == "eval":
            return arrival.has_gradient or len(self._sites) >= self.outcome.usual_lines
        if self._updated and not arrival.has_gradient and _is_acting(arrival.rows, rows):
            return True
        if arrival.outer.network not in self.group:
            return not self._awaits_backward
        return arrival.has_gradient and not self.has_graph and _is_acting(rows, arrival.rows)

    def _needs(self, arrival: Arrival, rows: int | None, earlier: _Manner | None) -> bool:
        """Return True if this step, which ran without gradients, has yet to use its outputs.

        An evaluation makes as many calls as training does before it has a figure, as for a triplet
        loss. Targets are computed on as many `rows` as are trained on, by a network that is in
        train mode or is never trained.
        """
        is_trained = not self.has_unseen_call and all(
            map(self.group.holders, self._networks.values())
        )
        if self._known_mode != "train" and (self.step.metrics or self._has_figure(is_trained)):
            return False
        fits = self.outcome.may_mix_sizes or rows == arrival.rows
        if fits and not arrival.has_gradient and len(self._sites) < self.outcome.usual_lines:
            return True
        if self._known_mode == "eval" or rows == 1 or rows != arrival.rows:
            return False
        if not is_trained:
            return arrival.looks_like_training or earlier is None
        if earlier is None:
            return not (arrival.has_gradient or self.group.holders(arrival.outer.network))
        return earlier.training and arrival.looks_like_training and not self.shares_inputs(arrival)

    def _has_new_rows(self, arrival: Arrival) -> bool:
        """Return True if no network's latest call in this step had the batch size of `arrival`."""
        return all(arrival.rows != each.rows for each in self._manners.values())


def _is_acting(rows: int | None, trained_rows: int | None) -> bool:
    """Return True if a call has far fewer rows than are trained on, as when an agent acts."""
    return 0 < 3 * (rows or 0) < (trained_rows or 0)

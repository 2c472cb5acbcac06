"""Decide where one step ends and the next begins, in a loop that does not mark its steps.

Each call of a network is an `Arrival`, and `OpenStep` decides whether it belongs to the running
step. In doubt it ends the step, since `TrainingEvents` joins those that prove to share a loss.
"""

from __future__ import annotations

from hapi_probe.bridge import tensors, training
from hapi_probe.loader.recent import arrays_of
from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.epochs import is_once_an_epoch
from hapi_probe.loops.automatic.loaders import Fetched, LoaderPass, Loaders
from hapi_probe.loops.automatic.script_loops import collects_outputs
from hapi_probe.loops.automatic.step_history import Counts, Manner, StepHistory


class OpenStep(StepHistory):
    """The running step, which decides from its history whether a call belongs to it."""

    def batch_repeated_by(self, arrival: Arrival) -> Fetched | None:
        """Return this step's batch if `arrival` is given it once more, and not a GAN's noise."""
        if (fetched := self.outcome.fetched) is None or not self.shares_inputs(arrival):
            return None
        is_first = arrival.outer.network is self.first_network
        return fetched if is_first or _is_given(arrival, fetched) else None

    def may_be_apart(self, arrival: Arrival) -> bool:
        """Return True if a call that this step takes may be an evaluation of other data."""
        outcome = self.outcome
        if arrival.origin == outcome.origin or self.is_own_call(arrival):
            return False
        if self.step.mode != "train" and (outcome.fetched or outcome.reader):
            return False  # an evaluation's batch is one step
        if arrival.looks_like_training and len(self.group.optimizers) > 1:
            return False  # a GAN may compute a loss in each step, and use it in some
        if arrival.fetched or arrival.in_a_graph or id(arrival.outer.network) not in self._networks:
            return False
        is_given_batch = outcome.fetched is not None and _is_given(arrival, outcome.fetched)
        is_shared = is_given_batch or self.shares_inputs(arrival, but=self.doubted)
        return bool(arrival.inputs) and not is_shared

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
        if is_switched:
            return not self.shares_inputs(arrival)
        return self._has_new_rows(arrival) and not self._may_guess_labels(arrival, loaders)

    def looks_apart(self, arrival: Arrival) -> bool:
        """Return True if a call before the backward pass has no gradients, and other rows."""
        return self.is_midway and not arrival.has_gradient and self._has_new_rows(arrival)

    def _may_guess_labels(self, arrival: Arrival, loaders: Loaders) -> bool:
        """Return True if the step is to take a call that `looks_apart`, as its loss may use it."""
        if not (self.looks_apart(arrival) and arrival.training and self.holders):
            return False
        if any(each.rows == 1 for each in self._manners.values()):
            return False  # an agent has acted with gradients left on
        if self.is_own_call(arrival):
            return True
        # Labels are guessed in every step, so a call that the first one lacked is a validation.
        is_first = self._known_mode is None and arrival.known_mode(loaders) is None
        return is_first and self.may_be_apart(arrival)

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
        has_gradients = self.counts.backward and not (is_unfinished or self._is_closure)
        if has_gradients and arrival.known_mode(loaders) == "eval":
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
        if arrival.in_a_graph or (has_loader and self._is_next_objective(arrival)):
            return False
        if self._may_guess_labels(arrival, loaders):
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

    def _has_guessed_labels_for(self, arrival: Arrival, earlier: Manner | None) -> bool:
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
        self, arrival: Arrival, then: Counts, has_loader: bool, loaders: Loaders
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
            self.outcome.has_cell = True
            return False  # a recurrent cell, given its state
        if has_loader:
            return is_first and bool(loaders.waiting.of(self.outcome.source))
        if had_backward or not is_first:
            return had_backward
        if self.outcome.may_have_cell and not self.has_graph and self._is_next_state(arrival):
            return False
        return not (self.is_midway and self.holders and collects_outputs())

    def _is_next_state(self, arrival: Arrival) -> bool:
        """Return True if a loop that adds up its losses gives `arrival` the latest one's output."""
        given = set(map(id, arrival.inputs))
        if given.isdisjoint(map(id, tensors.arrays_in([self.step.calls[-1].output]))):
            return False
        return self._captures.has_total() and not self.has_left_its_loop()

    def _is_next_objective(self, arrival: Arrival) -> bool:
        """Return True if `arrival` has this batch again, while an optimizer has yet to update."""
        if not (self._updated and arrival.has_gradient):
            return False
        is_partial = not self._updated.issuperset(map(id, self.group.optimizers))
        may_be_partial = self.group.has_spare and self._known_mode is None  # in the first step
        return (is_partial or may_be_partial) and self.shares_inputs(arrival)

    def _begins_to_evaluate(self, arrival: Arrival, earlier: Manner, has_loader: bool) -> bool:
        """Return True if a switch to eval mode or to `no_grad` marks the start of a new step."""
        if earlier.training and not arrival.training:
            return bool(self.counts.backward) or not has_loader
        stops_gradients = earlier.has_gradient and not arrival.has_gradient
        is_alone = len(self._networks) == 1  # a GAN makes its fakes without gradients
        if (
            not (stops_gradients and is_alone and self.counts.backward)
            or training.is_inside_update()
        ):
            return False
        # A graph network has one step an epoch, and validates on the tensor that it trains on.
        is_whole_epoch = bool(self._updated and self.outcome.counters) and is_once_an_epoch()
        return is_whole_epoch or not self.shares_inputs(arrival)

    def _has_other_data(self, arrival: Arrival, earlier: Manner | None) -> bool:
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
        if self._known_mode is None and self._captures.has_figure(False):
            has_moved_on = has_moved_on or self.has_left_its_loop()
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

    def _needs(self, arrival: Arrival, rows: int | None, earlier: Manner | None) -> bool:
        """Return True if this step, which ran without gradients, has yet to use its outputs.

        An evaluation makes as many calls as training does before it has a figure, as for a triplet
        loss. Targets are computed on as many `rows` as are trained on, by a network that is in
        train mode or is never trained.
        """
        is_trained = not self.has_unseen_call and all(
            map(self.group.holders, self._networks.values())
        )
        if self._known_mode != "train" and (
            self.step.metrics or self._captures.has_figure(is_trained)
        ):
            return False
        fits = self.outcome.may_mix_sizes or rows == arrival.rows
        has_room = len(self._sites) < self.outcome.usual_lines or bool(self.doubted)
        if fits and has_room and not arrival.has_gradient:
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


def _is_given(arrival: Arrival, fetched: Fetched) -> bool:
    return not set(map(id, arrival.inputs)).isdisjoint(map(id, arrays_of(fetched.batch)))


def _is_acting(rows: int | None, trained_rows: int | None) -> bool:
    """Return True if a call has far fewer rows than are trained on, as when an agent acts."""
    return 0 < 3 * (rows or 0) < (trained_rows or 0)

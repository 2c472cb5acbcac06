"""Hold the steps that have ended until it is known whether they fed an update.

Whether to record a step is decided as it begins, from the network's mode, the gradient mode and its
loader's earlier steps. If those leave the mode open, the step is recorded when either mode's
schedule would record it. It is always stored in its true mode. A step that repeats a training step
from the same lines, as a skipped or left-over batch does, is training even without an update.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hapi_probe.loops.automatic.acting import Acting
from hapi_probe.loops.automatic.arrivals import Arrival
from hapi_probe.loops.automatic.epoch_starts import EpochStarts
from hapi_probe.loops.automatic.epochs import Readers
from hapi_probe.loops.automatic.evidence import ModeEvidence, Stored
from hapi_probe.loops.automatic.failures import Failures
from hapi_probe.loops.automatic.lazy_session import LazySession
from hapi_probe.loops.automatic.loaders import Feed, Fetched, LoaderPass, Loaders, Origin
from hapi_probe.loops.automatic.positions import NOWHERE, Position, ScriptLoops
from hapi_probe.loops.automatic.turns import Turns
from hapi_probe.session import joining
from hapi_probe.session.steps import Guess
from hapi_probe.step import Step

_MOST_HELD, _MOST_SKIPPED, _DOUBTED_PASSES = 1000, 64, 32


class PendingSteps:
    """Stores the session's steps in order, each once its mode and its epoch are known."""

    def __init__(
        self, lazy_session: LazySession, loaders: Loaders, readers: Readers, failures: Failures
    ) -> None:
        self._lazy_session, self._loaders, self._failures = lazy_session, loaders, failures
        self._readers = readers
        self._recorder = lazy_session.recorder
        self._held: collections.deque[ModeEvidence] = collections.deque()
        self._bytes = 0
        self._epochs = EpochStarts(lazy_session, loaders)
        self._acting, self._turns = Acting(), Turns(self._recorder)
        self.loops = ScriptLoops(loaders.unfed)
        self._unfed_evaluations = 0
        self._interrupting: Step | None = None  # it runs, and is to come before the last held step
        self._lines = 0  # from which the latest training step called a network
        self._mixes_sizes = self._has_cell = False  # of that step, as in `ModeEvidence`
        self._trained_in: Sequence[LoaderPass] = ()  # the script's loops around that step
        self.weights_set = 0  # how often the script has set a weight
        self._reader: LoaderPass | None = None  # the latest to feed a training step
        self.has_trained = False
        self.latest = Stored()  # the running step, or the one that ran last
        self.interrupted: ModeEvidence | None = None  # the step that waits for an evaluation to end
        self.finish_figures: Callable[[ModeEvidence], None] = lambda outcome: None

    def begin(
        self,
        mode: str,
        fetched: Fetched | None,
        origin: Origin,
        is_sure: bool,
        inputs: Sequence[Any] = (),
        batch_size: int = 0,
        arrival: Arrival | None = None,
    ) -> ModeEvidence:
        """Begin a step of the session. `mode` is only a guess unless `is_sure` is True."""
        steps, source = self._lazy_session.session.steps, fetched and fetched.source
        if fetched is not None:
            if not fetched.source.steps:
                self._lazy_session.found([fetched.source.feed.description])
            steps.hand_over(fetched.batch)
        reader, samples = self._readers.take()
        epoch = self._loaders.epoch_of(source) or reader
        if mode == "train" and reader is not None:
            self._reader = reader
        elif mode == "train" and epoch is None and self._reader and not self._reader.is_over:
            epoch = self._reader  # its batch is split over several steps
        position = self.loops.position() if source is None or epoch is None else NOWHERE
        feed = self._loaders.unfed if source is None else source.feed
        if is_sure and position.passes and _may_serve_both_modes(origin, position, feed):
            is_sure = False
        if source is None:
            given = () if arrival is None or (is_sure and mode == "train") else arrival.inputs
            self._acting.begins(origin, given, steps.next_training_number())
        if source is None and is_sure and mode == "train" and not (self._held or self.interrupted):
            # Enter it now, so that the previous epoch ends before this step begins.
            self.store_waiting()
            self._epochs.enter(mode, epoch, () if epoch else position.counters)
        place = self._unfed_evaluations if source is None else source.steps["eval"]
        length = None if source is None else source.length
        caller = arrival.caller if arrival and source is None else None
        site = (origin.site, position.split) if position.split else origin.site
        guess = Guess(fetched and fetched.batch, place, is_sure, site, length, caller)
        can_be_plain = is_sure and bool(origin.network)
        step = steps.begin(mode, inputs, (), batch_size, can_be_plain=can_be_plain, guess=guess)
        self.latest = Stored()
        outcome = ModeEvidence(step, fetched, feed, origin, reader, self.latest, position)
        outcome.epoch, outcome.weights_set = epoch, self.weights_set
        if not (is_sure and mode == "train"):
            outcome.running_passes = self._turns.running_with(source) if source else position.passes
        outcome.passes, outcome.samples = self._loaders.passes, samples
        outcome.usual_lines = feed.lines.get(origin, self._lines)
        outcome.may_mix_sizes, outcome.may_have_cell = self._mixes_sizes, self._has_cell
        return outcome

    def part_of(self, arrival: Arrival) -> ModeEvidence:
        """Return the step that a call of the running step is to be, if it proves apart."""
        position, site = self.loops.position(), arrival.origin.site
        site = (site, position.split) if position.split else site
        guess = Guess(None, 0, False, site, None, arrival.caller)
        step = self._lazy_session.session.steps.make_part(guess, arrival.rows or 0)
        part = ModeEvidence(step, None, self._loaders.unfed, arrival.origin, lines=1)
        part.position, part.running_passes = position, position.passes
        part.weights_set = self.weights_set
        return part

    def add_part(self, part: ModeEvidence, before: ModeEvidence | None) -> None:
        """Hold a step from `part_of`. It comes `before` that held step, or else last."""
        part.step.place = self._unfed_evaluations
        self._lazy_session.session.steps.count_as(part.step, "eval")
        self.add(part)
        if before is not None and before in self._held:
            self._held.insert(self._held.index(before), self._held.pop())

    def set_totals(
        self, first: Stored, last: Stored, counts: tuple[int, int], values: dict[str, Any]
    ) -> None:
        """Make a metric's `values` those of a pass, if it was updated with exactly that pass.

        `first` and `last` are the steps of its first and last update; `counts` is (steps, rows).
        """
        last.totals[tuple(values)] = first, counts, values
        self._give_totals(last)

    def _give_totals(self, stored: Stored) -> None:
        if (its_pass := stored.its_pass) is None:
            return
        while stored.totals:
            first, (steps, rows), values = stored.totals.popitem()[1]
            if first.its_pass is its_pass and (
                steps == its_pass.steps or 0 < rows == its_pass.samples
            ):
                self._lazy_session.session.passes.set_metrics(its_pass, values)
            else:
                its_pass.metrics = dict.fromkeys(values) | its_pass.metrics

    def add(self, outcome: ModeEvidence) -> None:
        """Hold a step that has ended, until `store` finds its mode decided."""
        mode, source = outcome.mode or outcome.step.mode, outcome.source
        is_open = source is None and not (outcome.mode or outcome.ran_backward)
        if is_open and outcome.feed.modes.get(outcome.origin) != "train":
            # It is an evaluation or a part of a later step, so it takes no training step's number.
            self._lazy_session.session.steps.count_as(outcome.step, mode := "eval")
        if source is not None:
            source.steps[mode] += 1
        elif mode == "eval":
            self._unfed_evaluations += 1
        if mode == "train":
            self._unfed_evaluations = 0
        if outcome.step is self._interrupting and self._held:
            self._held.insert(-1, outcome)
        else:
            self._held.append(outcome)
        self._interrupting = None
        if outcome.step.entries:
            outcome.nbytes = sum(entry.nbytes for entry in outcome.step.entries)
            self._bytes += outcome.nbytes
        self._failures.step_ended()

    def awaits_backward(self) -> bool:
        """Return True if a backward pass may still reach a step that has ended."""
        held = self._held
        return bool(held) and any(one.graph and one.graph.is_alive for one in held if not one.mode)

    def has_gradients(self) -> bool:
        """Return True if a step that has ended has gradients that no update has used."""
        return any(one.mode is None and one.could_train for one in self._held)

    def reached(self) -> list[ModeEvidence]:
        """Return the held steps that a backward pass has reached after they had ended."""
        return [one for one in self._held if one.is_reached and not one.mode]

    def join(self, parts: Sequence[ModeEvidence], *, is_running: bool) -> ModeEvidence:
        """Make one step of the `parts` that a backward pass has reached, and return it.

        Several batches stay apart, and the last one has the loss. If the last part `is_running`,
        the result is to be passed to `add` when it ends.
        """
        for one in parts:
            one.has_gradients, one.graph = True, None
        steps = self._lazy_session.session.steps
        parts = parts if _are_one_batch(parts) else parts[-1:]
        for one in parts[:-1]:
            steps.count_as(one.step, None)
        for one in parts[:-1] if is_running else parts[1:]:
            self._release(one)
        joined, *others = parts
        for one in others:
            joined.take_in(one)
            joined.feed.joined.add((joined.origin, one.origin))  # the next such steps stay whole
        joined.ran_backward = True
        if not is_running:
            steps.count_as(joined.step, "train")
            self._held.remove(joined)  # it ends after the evaluation, as an interrupted step does
            self._held.append(joined)
            self._interrupting = steps.running
        return joined

    def join_scored(self, parts: Sequence[ModeEvidence]) -> bool:
        """Make one step of `parts` that led to the last one's figures, unless any may train."""
        joined, *others = parts
        if not all(one in self._held and not (one.mode or one.ran_backward) for one in parts):
            return False
        for one in others:
            self._lazy_session.session.steps.count_as(joined.step, None)
            self._held.remove(one)
            joined.nbytes += one.nbytes
            joined.take_in(one)
        return True

    def updated(self, by: ModeEvidence | None) -> None:
        """Decide the mode of each held step after an update, which ran in the step `by`, if any.

        Gradients that an evaluation left behind do not make that evaluation a training step.
        """
        undecided = [one for one in self._held if one.mode is None] if self._held else ()
        last = by or (undecided[-1] if undecided else None)
        for outcome in undecided:
            is_like = last and (outcome.feed, outcome.origin) == (last.feed, last.origin)
            if outcome.could_train and (is_like or outcome.step.mode == "train"):
                outcome.trains()
        for outcome in undecided:
            outcome.mode = outcome.mode or outcome.mode_without_update

    def cleared(self, optimizer: object | None, running: ModeEvidence | None) -> None:
        """Note that the gradients of `optimizer` were cleared, or all gradients if it is None."""
        for outcome in (*self._held, *filter(None, [running])):
            if outcome.mode is None and outcome.could_train:
                outcome.uncleared.discard(id(optimizer))
                if optimizer is None or not outcome.uncleared:
                    outcome.has_gradients, outcome.graph = False, None

    def drop_undecided(self) -> None:
        """Remove the held steps that have no mode yet, as if they had never run."""
        for outcome in [one for one in self._held if one.mode is None]:
            self._release(outcome)
            self._lazy_session.session.steps.count_as(outcome.step, None)

    def _release(self, outcome: ModeEvidence) -> None:
        self._held.remove(outcome)
        self._bytes, outcome.nbytes = self._bytes - outcome.nbytes, 0

    def store(self, *, everything: bool = False) -> None:
        """Store the oldest steps whose mode is decided, or `everything`. Call it between steps."""
        while self._held:
            outcome = self._held[0]
            mode = outcome.mode or self._forced_mode(outcome, everything)
            if mode is None or (outcome.awaits_figures and not (everything or self._is_full)):
                return self._epochs.notify_end(self._held[-1].step.mode, self._held[-1].source)
            if outcome.awaits_figures or outcome.others:
                self.finish_figures(outcome)
            self._held.popleft()
            self._bytes -= outcome.nbytes
            self._learn(outcome, mode)
            if mode != "train":
                self._store_each(self._turns.add(outcome, self._trained_in))
                continue
            if self._turns.leader:
                self.store_waiting()
            self._store(outcome, mode)
        if self._turns.waiting and (everything or self._turns.is_over(self._loaders)):
            self.store_waiting()
        if everything:
            self._epochs.forget()
        self._epochs.end_exhausted(but=self.interrupted.source if self.interrupted else None)

    def store_waiting(self) -> None:
        """Store the evaluation steps that only wait for the end of another one's pass."""
        self._store_each(self._turns.release())

    def _forced_mode(self, outcome: ModeEvidence, is_last_chance: bool) -> str | None:
        """Return the mode to store an undecided step in, or None if it can wait longer."""
        may_yet = outcome.could_train or (outcome.graph is not None and outcome.graph.is_alive)
        can_wait = len(self._held) <= _MOST_SKIPPED and not is_last_chance
        if outcome.moves_weights and (not can_wait or outcome.mode_without_update == "train"):
            outcome.trains()  # the optimizer stays idle
            return "train"
        may_yet = may_yet or (can_wait and (outcome.moves_weights or outcome.may_be_skipped))
        if is_last_chance or not may_yet:
            return outcome.mode_without_update
        if len(self._held) > _MOST_HELD:
            return "train" if outcome.feed.modes.get(outcome.origin) == "train" else "eval"
        if self._is_full:
            return outcome.step.mode if outcome.could_train else "eval"
        return None

    @property
    def _is_full(self) -> bool:
        return self._bytes > max(self._recorder.room, 0) and len(self._held) > 1

    def _learn(self, outcome: ModeEvidence, mode: str) -> None:
        """Expect of the next steps like this one what it has shown."""
        # A presumed training step with a backward pass and no update may be a bug for the rules.
        in_doubt = mode != outcome.step.mode == "train" and outcome.ran_backward
        feed, origin = outcome.feed, outcome.origin
        if mode != "train" and not outcome.ran_backward and origin in dict(feed.trained):
            feed.mixed[origin] = _DOUBTED_PASSES
        feed.modes[origin] = None if in_doubt else mode
        feed.lines[origin] = outcome.lines
        if mode == "train":
            self.has_trained, self._lines = True, outcome.lines
            self._mixes_sizes, self._has_cell = len(outcome.sizes) > 1, outcome.has_cell
            self._trained_in = outcome.position.passes

    def _store_each(self, evaluations: Iterable[ModeEvidence]) -> None:
        for outcome in evaluations:
            self._store(outcome, "eval")

    def _store(self, outcome: ModeEvidence, mode: str) -> None:
        step, session = outcome.step, self._lazy_session.session
        source = outcome.epoch if mode == "train" else outcome.source or outcome.reader
        self._epochs.enter(mode, source, () if source else outcome.counters)
        if outcome.fetched is None:
            acts = self._acting.is_shown_by(outcome, mode)
            if mode != "train":
                self._epochs.enter_unfed_evaluation(outcome, acts)
        self._lazy_session.before_storing(is_incidental=mode != "train" and outcome.fetched is None)
        if outcome.earlier:
            joining.join(
                outcome.earlier, step, is_scored=mode != "train" and not outcome.ran_backward
            )
        # The input may have been flattened into tokens, or be an object without rows.
        if samples := outcome.samples or (0 if outcome.fetched else outcome.scored_rows(mode)):
            step.batch_size = min(samples, step.batch_size or samples)
        session.steps.settle(step, mode, outcome.seconds)
        its_pass = session.passes.running[mode]
        if its_pass.metrics:
            its_pass.metrics = dict.fromkeys(its_pass.metrics)  # they lack this step
        for one in (outcome, *outcome.others):
            one.stored.its_pass = its_pass
            if one.stored.totals:
                self._give_totals(one.stored)
            if one.fetched is not None and one.feed.split is None:
                self._loaders.confirm(one.fetched, mode)


def _may_serve_both_modes(origin: Origin, position: Position, feed: Feed) -> bool:
    """Return True if a line that trains may be evaluating, in this run of its loop."""
    kind = origin, position.split
    is_new_split = position.split and kind not in feed.trained and feed.modes.get(origin) == "train"
    return bool(is_new_split or feed.mixed[origin] > 0) and kind not in position.passes[-1].trained


def _are_one_batch(parts: Sequence[ModeEvidence]) -> bool:
    """Return False if the loop has come round among `parts`: to its first call, or a next batch."""
    feeds = {one.fetched.batch: one.feed for one in parts if one.fetched is not None}
    is_repeated = any(one.origin == parts[0].origin or one.reader for one in parts[1:])
    return not is_repeated and len(feeds) == len(set(feeds.values()))

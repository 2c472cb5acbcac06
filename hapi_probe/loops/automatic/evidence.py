"""What is known of a step's mode and place, from its beginning until it is stored."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hapi_probe.bridge.memory import GraphMark
from hapi_probe.loops.automatic.loaders import Feed, Fetched, LoaderPass, Origin
from hapi_probe.loops.automatic.positions import NOWHERE, Position
from hapi_probe.record import is_learning_rate
from hapi_probe.session.passes import Pass
from hapi_probe.step import Step


@dataclass(eq=False)
class Stored:
    """A handle for a step that has begun. `its_pass` is set once the step has been stored."""

    its_pass: Pass | None = None
    # For each metric: the first step of its updates, their steps and rows, and its values.
    totals: dict[Any, tuple[Stored, tuple[int, int], dict[str, Any]]] = field(default_factory=dict)
    metrics: dict[str, int] = field(default_factory=dict)  # the `id` of each column's metric
    rows: set[int] = field(default_factory=set)  # that the script has given to its metrics
    accuracies: dict[str, list[Any]] = field(default_factory=dict)  # of `paddle.metric.accuracy`


@dataclass(eq=False)
class ModeEvidence:
    """The evidence that decides a step's mode. `step.mode` is a guess until the step is stored."""

    step: Step
    fetched: Fetched | None
    feed: Feed
    origin: Origin  # of its first call
    reader: LoaderPass | None = None  # the `paddle.batch` pass that feeds it, if any
    stored: Stored = field(default_factory=Stored)
    position: Position = NOWHERE  # in the script's loops, if no loader feeds it
    running_passes: Sequence[LoaderPass] = ()  # those that it runs inside, with its own
    weights_set: int = 0  # how often the script had set weights by then, as by loading some
    epoch: LoaderPass | None = None  # the pass that is its epoch, if it trains
    passes: int = 0  # how many passes over loaders began before it
    usual_lines: int = 0  # the `lines` of the latest step like it, or else of a training step
    may_mix_sizes: bool = False  # the latest training step had calls of several batch sizes
    may_have_cell: bool = False  # that step gave a call's output to the same line again
    has_cell: bool = False
    samples: int = 0  # how many its `reader` gave
    lines: int = 0  # from how many places it has called a network
    sizes: set[int | None] = field(default_factory=set)  # the rows of its calls
    mode: str | None = None
    has_gradients: bool = False  # of a backward pass, neither used nor cleared so far
    ran_backward: bool = False
    moves_weights: bool = False  # by hand, although they have an optimizer that may yet be used
    awaits_figures: bool = False  # it has ended, but the script may still score its outputs
    graph: GraphMark | None = None  # if a later step's backward pass may include this one
    uncleared: set[int] = field(default_factory=set)  # the ids of the optimizers of its weights
    seconds: tuple[float, float, float] = (0.0, 0.0, 0.0)
    nbytes: int = 0  # of its entries, once it has ended
    # If several steps were joined: those before `step`, and the evidence of those after the first.
    earlier: list[Step] = field(default_factory=list)
    others: list[ModeEvidence] = field(default_factory=list)

    @property
    def source(self) -> LoaderPass | None:
        return None if self.fetched is None else self.fetched.source

    @property
    def counters(self) -> Sequence[int]:
        """The script's epoch counters, unless a pass over a loader or a reader is the epoch."""
        return () if self.epoch else self.position.counters

    @property
    def its_pass(self) -> LoaderPass | None:
        """The pass that feeds the step: of its loader, or else of the nearest loop around it."""
        passes = self.position.passes
        return self.fetched.source if self.fetched else passes[-1] if passes else None

    @property
    def conditions(self) -> Hashable:
        """What the steps of one evaluation have in common, where no loader shows them."""
        settings = self.position.settings if self.has_figures else ()  # sampling has a schedule
        return self.origin.network, self.weights_set, settings

    @property
    def has_figures(self) -> bool:
        """Whether the step has any loss or metric so far."""
        step = self.step
        return step.loss_if_evaluated is not None or not all(map(is_learning_rate, step.metrics))

    def scored_rows(self, mode: str) -> int:
        """Return how many rows the script has scored, or 0. A graph's other nodes do not count."""
        step, rows = self.step, self.stored.rows
        # Few training steps show whether the loss is of the same rows as a metric.
        if step.batch_size and (mode == "train" or step.samples is not None):
            return 0
        rows = rows or set(step.hits[1:] if step.hits and mode != "train" else ())
        return min(rows) if len(rows) == 1 else 0

    @property
    def could_train(self) -> bool:
        """Whether the step has gradients that an update could still use."""
        return self.has_gradients or self.is_reached

    @property
    def is_reached(self) -> bool:
        """Whether a backward pass has reached the outputs that the step let go of."""
        return self.graph is not None and self.graph.is_reached

    @property
    def mode_without_update(self) -> str:
        """The mode to store if no update follows the step.

        It is "train" if the step repeats one that fed an update, as a skipped batch does, or one
        that is left over from gradient accumulation.
        """
        kind, its_pass = (self.origin, self.position.split), self.its_pass
        in_its_pass = its_pass is not None and kind in its_pass.trained
        repeats = in_its_pass or (self.ran_backward and kind in self.feed.trained)
        return "train" if repeats else "eval"

    @property
    def may_be_skipped(self) -> bool:
        """Whether a later step of its pass may still be the first like it to feed an update."""
        origin, its_pass = self.origin, self.its_pass
        if its_pass is None or its_pass.is_over or self.mode_without_update == "train":
            return False
        is_new = origin.training and origin.has_gradient and origin not in self.feed.modes
        return is_new or (origin, self.position.split) in self.feed.trained

    def take_in(self, later: ModeEvidence) -> None:
        """Stand for the `later` step too."""
        self.earlier, self.step = [*self.earlier, self.step, *later.earlier], later.step
        self.epoch = self.epoch or later.epoch
        self.others += [later, *later.others]
        self.uncleared, self.lines = self.uncleared | later.uncleared, self.lines + later.lines
        self.sizes |= later.sizes
        self.add_seconds(later.seconds)

    def trains(self) -> None:
        """Mark the step as a training step, because it has fed an update."""
        self.mode, kind = "train", (self.origin, self.position.split)
        self.feed.trained.add(kind)
        for its_pass in [self.fetched.source] if self.fetched else self.position.passes[-1:]:
            if self.feed.mixed and kind not in its_pass.trained:
                self.feed.mixed[self.origin] -= 1
            its_pass.trained.add(kind)

    def add_seconds(self, seconds: tuple[float, float, float]) -> None:
        data, compute, probe = self.seconds
        self.seconds = data + seconds[0], compute + seconds[1], probe + seconds[2]

"""What is known of a step's mode and place, from its beginning until it is stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hapi_probe.bridge.memory import GraphMark
from hapi_probe.loops.automatic.loaders import Feed, Fetched, LoaderPass, Origin
from hapi_probe.session.passes import Pass
from hapi_probe.step import Step


@dataclass(eq=False)
class Stored:
    """A handle for a step that has begun. `its_pass` is set once the step has been stored."""

    its_pass: Pass | None = None
    # For each metric: the first step of its updates, their steps and rows, and its values.
    totals: dict[Any, tuple[Stored, tuple[int, int], dict[str, Any]]] = field(default_factory=dict)
    metrics: dict[str, int] = field(default_factory=dict)  # the `id` of each column's metric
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
    counters: Sequence[int] = ()  # the script's epoch counters, if it has no loader or reader
    epoch: LoaderPass | None = None  # the pass that is its epoch, if it trains
    passes: int = 0  # how many passes over loaders began before it
    usual_lines: int = 0  # the `lines` of the latest step like it, or else of a training step
    may_mix_sizes: bool = False  # the latest training step had calls of several batch sizes
    samples: int = 0  # how many its `reader` gave
    lines: int = 0  # from how many places it has called a network
    sizes: set[int | None] = field(default_factory=set)  # the rows of its calls
    mode: str | None = None
    has_gradients: bool = False  # of a backward pass, neither used nor cleared so far
    ran_backward: bool = False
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

        It is "train" if the step repeats one that fed an update, as the last batches of an epoch do
        under gradient accumulation.
        """
        in_its_pass = self.source is not None and self.origin in self.source.trained
        repeats = in_its_pass or (self.ran_backward and self.origin in self.feed.trained)
        return "train" if repeats else "eval"

    def take_in(self, later: ModeEvidence) -> None:
        """Stand for the `later` step too, and expect its first call in the next steps like this."""
        self.feed.joined.add((self.origin, later.origin))
        self.earlier, self.step = [*self.earlier, self.step, *later.earlier], later.step
        self.epoch = self.epoch or later.epoch
        self.others += [later, *later.others]
        self.uncleared, self.lines = self.uncleared | later.uncleared, self.lines + later.lines
        self.sizes |= later.sizes
        self.add_seconds(later.seconds)

    def trains(self) -> None:
        """Mark the step as a training step, because it has fed an update."""
        self.mode = "train"
        self.feed.trained.add(self.origin)
        if self.fetched is not None:
            self.fetched.source.trained.add(self.origin)

    def add_seconds(self, seconds: tuple[float, float, float]) -> None:
        data, compute, probe = self.seconds
        self.seconds = data + seconds[0], compute + seconds[1], probe + seconds[2]

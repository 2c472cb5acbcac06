"""What a training rule is given, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from hapi_probe import text
from hapi_probe.bridge import gradients, layers, tensors
from hapi_probe.options import Options
from hapi_probe.step import Reporter, StepListener, TrainingSetup

if TYPE_CHECKING:
    from hapi_probe.causes.examiner import SeenStep
    from hapi_probe.causes.losses import SeenLoss

_VALUES_KEPT = 4096


class Cause(NamedTuple):
    """What a rule found."""

    evidence: str  # what was seen, and where
    fix: str
    layer: str | None = None
    mode: str = "train"


@dataclass
class Training:
    """The training that the rules judge, and how far it has come in this session."""

    setup: TrainingSetup
    options: Options
    reporter: Reporter
    steps: int = 0  # training steps that have ended
    passes: int = 0  # training passes that have ended
    eval_passes: int = 0
    updating: list[Optimizer] = field(default_factory=list)  # those that were seen to update
    names: dict[int, str] = field(default_factory=dict)  # of the layers, by their ids

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that were named, and the others that update."""
        return list({id(each): each for each in (*self.setup.optimizers, *self.updating)}.values())

    def held(self) -> set[int]:
        """The ids of the weights that some optimizer holds."""
        return {id(p) for each in self.optimizers for p in gradients.parameters_of(each)}

    def name_of(self, layer: Layer | None) -> str | None:
        name = self.names.get(id(layer))
        return layers.ROOT_NAME if name == "" else name

    def described(self, layer: Layer) -> str:
        name, kind = self.name_of(layer), text.printable(type(layer).__name__)
        return f"a {kind}" if name is None else f"'{text.printable(name)}' ({kind})"

    def listed(self, found: Sequence[Layer]) -> str:
        return text.listing(map(self.described, found), 4)


class Rule(StepListener):
    """Looks for one fault. It gets the events that it overrides until it is done or has `found` it.

    Beside a listener's events there are the two below, on the steps that some rule asks for.
    """

    needs_dynamic_mode = True

    def __init__(self, training: Training) -> None:
        self.training = training
        self.found: Cause | None = None
        self.is_done = False

    def on_examined(self, seen: SeenStep) -> None:
        """A step has ended whose layers and functions were watched."""

    def wants_every_step(self) -> bool:
        """If no rule does, some training steps are left out: it hears of every fourth's end."""
        return True

    def wants_losses(self, mode: str) -> bool:
        """Whether the next step's calls of Paddle's losses are to be watched."""
        return False

    def on_losses(self, losses: Sequence[SeenLoss]) -> None:
        """One step's calls of Paddle's losses. On a device they come some steps late."""


class WeightSample:
    """Some values of a few weights, to tell later how far they have moved."""

    def __init__(self, parameters: Iterable[paddle.Tensor], most: int = 4) -> None:
        usable = [p for p in parameters if tensors.has_values(p) and size_of([p])]
        chosen = usable[:: max(1, math.ceil(len(usable) / most))]
        self._pairs = [(p, tensors.thinned(p, _VALUES_KEPT)) for p in chosen]

    def has_moved(self) -> bool:
        return any(not np.array_equal(before, now) for before, now in self._values())

    def largest_change(self) -> float:
        """As a share of the weight's own size. Weights that began at zero are left out."""
        with np.errstate(all="ignore"):
            changes = [
                np.linalg.norm(now - before) / np.linalg.norm(before)
                for before, now in self._values()
                if before.any()
            ]
        return float(max(changes, default=math.nan))

    def _values(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        for parameter, before in self._pairs:
            now = tensors.thinned(parameter, _VALUES_KEPT)
            yield tensors.to_numpy(before).astype(float), tensors.to_numpy(now).astype(float)


def trainable(layer: Layer) -> list[paddle.Tensor]:
    """The layer's own weights that are not frozen."""
    return [p for p in layers.own_parameters(layer) if not p.stop_gradient]


def size_of(parameters: Iterable[paddle.Tensor]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)

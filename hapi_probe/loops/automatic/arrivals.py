"""Describe a call of a network that is about to run, and guess the mode of its step."""

from __future__ import annotations

from dataclasses import dataclass
from types import FrameType
from typing import Any

import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.outer_calls import OuterCall
from hapi_probe.loops.automatic.loaders import Fetched, Loaders, Origin
from hapi_probe.loops.automatic.networks import Group


@dataclass(slots=True)
class Arrival:
    """A call of a network that is about to run, with what is known of its mode and inputs."""

    outer: OuterCall
    inputs: list[Any]
    rows: int | None
    training: bool  # the network's mode
    has_gradient: bool
    in_a_graph: bool  # an input was computed, with gradients, from something else
    asks_input_gradient: bool
    fetched: Fetched | None  # the waiting batch that holds one of the input tensors
    origin: Origin

    @classmethod
    def of(cls, outer: OuterCall, loaders: Loaders) -> Arrival:
        inputs = tensors.arrays_in([*outer.call.args, *outer.call.kwargs.values()])
        leaves = {one.is_leaf for one in inputs if not getattr(one, "stop_gradient", True)}
        # A container of networks is often left in its first mode.
        training = (outer.network if outer.call.partial else outer.call.layer).training  # type: ignore[union-attr]
        has_gradient = paddle.is_grad_enabled()
        return cls(
            outer,
            inputs,
            tensors.first_length(inputs),
            training,
            has_gradient,
            False in leaves,
            True in leaves,
            loaders.holding(inputs),
            Origin(id(outer.network), training, has_gradient, True in leaves, outer.site),
        )

    def known_mode(self, loaders: Loaders) -> str | None:
        """Return the mode of the latest step that began with a call like this one, if any did."""
        return loaders.feed_of(self.fetched).modes.get(self.origin)

    @property
    def caller(self) -> FrameType | None:
        """The frame that called `forward` directly, if that is running already."""
        frame = self.outer.call.frame
        return frame.f_back if frame is not None and frame.f_code.co_name == "forward" else None

    @property
    def looks_like_training(self) -> bool:
        return self.training and self.has_gradient and not self.asks_input_gradient

    def likely_mode(self, group: Group, fetched: Fetched | None, has_trained: bool) -> str:
        """Guess the mode of a step that begins with this call, when no earlier step shows it.

        Only the listeners use the guess. `PendingSteps` decides the mode that is stored.
        """
        if self.looks_like_training:
            return "train"
        is_trainable = self.has_gradient and group.holders(self.outer.network)
        is_first = is_trainable and not has_trained and not self.asks_input_gradient
        return "train" if is_first and fetched is not None and fetched.source.shuffles else "eval"

    def is_ambiguous(self, group: Group) -> bool:
        """Return True if the guess of `likely_mode` may well be wrong for this call."""
        if self.has_gradient:
            return bool(group.optimizers) and not self.looks_like_training
        return any(each.training and group.holders(each) for each in group.members)

"""A backward pass through an LSTM, a GRU or a SimpleRNN that is frozen or in eval mode."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from paddle.nn import Layer
from paddle.nn.layer.rnn import RNNBase

from hapi_probe.bridge.patch import Patches


@contextlib.contextmanager
def differentiable(inside: Iterable[Layer]) -> Iterator[list[Any]]:
    """Gives the recurrent layers' weights, which `paddle.grad` has to be asked for.

    Paddle's fused kernel has a gradient only in training mode, and along with that of its weights.
    """
    weights = []
    with contextlib.ExitStack() as stack:
        stack.callback((patches := Patches()).remove)
        for layer in inside:
            if isinstance(layer, RNNBase):
                patches.wrap(layer, "_cudnn_impl", functools.partial(_without_dropout, layer))
                weights += layer.parameters()
        for weight in weights:
            stack.callback(setattr, weight, "stop_gradient", weight.stop_gradient)
            weight.stop_gradient = False
        yield weights


def _without_dropout(layer: Layer, run: Any, *args: Any, **kwargs: Any) -> Any:
    """Training mode without dropout computes what eval mode does."""
    before = layer.training, layer.dropout
    try:
        layer.training, layer.dropout = True, 0.0
        return run(*args, **kwargs)
    finally:
        layer.training, layer.dropout = before

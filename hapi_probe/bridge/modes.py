"""The layers that act differently in train mode and in eval mode."""

from __future__ import annotations

from paddle import nn
from paddle.nn.layer.norm import _BatchNormBase
from paddle.nn.layer.rnn import RNNBase


def is_batch_norm(layer: nn.Layer) -> bool:
    return isinstance(layer, _BatchNormBase | nn.BatchNorm)


def follows_the_mode(layer: nn.Layer) -> bool:
    """Whether it is a BatchNorm that trains on the batch's statistics, or an RNN with dropout."""
    if isinstance(layer, RNNBase):
        return bool(layer.dropout) and layer.num_layers > 1
    if not is_batch_norm(layer) or getattr(layer, "_is_test", False):
        return False
    return not layer._use_global_stats


def momentum_of(batch_norm: nn.Layer) -> float:
    return float(batch_norm._momentum)

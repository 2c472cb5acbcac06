"""Run a network on the side, and leave no trace of it."""

from __future__ import annotations

import collections
import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle

_SMALL_BYTES = 1 << 24
_CONTAINERS = (list, dict, set, collections.OrderedDict, collections.deque)


class RandomState(NamedTuple):
    """The global generators of Python, NumPy and Paddle.

    Restoring them is only safe while no loader thread is reading samples.
    """

    python: Any
    numpy: Any
    paddle_cpu: Any
    paddle_device: Any

    @classmethod
    def capture(cls) -> RandomState:
        device = None if paddle.get_device() == "cpu" else paddle.get_rng_state()
        cpu = paddle.base.core.default_cpu_generator().get_state()
        return cls(random.getstate(), np.random.get_state(), cpu, device)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        paddle.base.core.default_cpu_generator().set_state(self.paddle_cpu)
        if self.paddle_device is not None:
            paddle.set_rng_state(self.paddle_device)


class Statistics:
    """What a forward pass may write in place: buffers, and parameters that are not trained."""

    def __init__(self, network: paddle.nn.Layer) -> None:
        tensors = [p for p in network.parameters() if p.stop_gradient] + network.buffers()
        with paddle.no_grad():
            self._saved = [(t, t.detach().clone()) for t in tensors if t._is_initialized()]

    def restore(self) -> None:
        for tensor, saved in self._saved:
            # Below autograd, so that a graph which holds the tensor stays valid.
            tensor.value().get_tensor()._copy_from(saved.value().get_tensor(), tensor.place)


def _restorer(value: Any) -> Callable[[], None] | None:
    """For an attribute that changes in place: a generator of the layer's own, or a small array."""
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _SMALL_BYTES:
        return functools.partial(np.copyto, value, value.copy())
    return None


@contextlib.contextmanager
def untouched(network: paddle.nn.Layer | None = None, *, hooks: bool = False) -> Iterator[None]:
    """Restore the random generators, and the network's statistics, mode and attributes.

    Unless `hooks` is set, forward post-hooks are taken off meanwhile: they are how users watch a
    network, and they should not see a pass that is no part of training.
    """
    generators = RandomState.capture()
    layers = [] if network is None else network.sublayers(include_self=True)
    # Building a static program computes nothing, so it changes no statistics.
    statistics = None if network is None or not paddle.in_dynamic_mode() else Statistics(network)
    attributes = [(vars(layer), dict(vars(layer))) for layer in layers]
    contents = [
        (value, value.copy())
        for _, saved in attributes
        for value in saved.values()
        if type(value) in _CONTAINERS
    ]
    own = [_restorer(value) for _, saved in attributes for value in saved.values()]
    try:
        if not hooks:
            for layer in layers:
                layer._forward_post_hooks.clear()
        yield
    finally:
        for container, saved in [*attributes, *contents]:
            container.clear()
            (container.update if hasattr(container, "update") else container.extend)(saved)
        for restore in filter(None, own):
            restore()
        if statistics is not None:
            statistics.restore()
        generators.restore()

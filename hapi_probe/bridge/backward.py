"""Follow the backward passes and optimizer steps of a loop that somebody else wrote."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle.amp.grad_scaler import AmpScaler

from hapi_probe.bridge import tensors
from hapi_probe.bridge.patch import Patches


class BackwardWatch:
    """Until `remove`, knows AMP's loss scale and which parameters have been updated."""

    def __init__(self, optimizers: Sequence[Any], after_backward: Callable[[], None]) -> None:
        self.scale: Any = None  # a tensor, where gradients are scaled
        self.updated: set[int] = set()
        self._after_backward = after_backward
        self._depth = 0
        self._patches = Patches()
        self._patches.wrap(paddle.Tensor, "backward", self._backward)
        self._patches.wrap(paddle.autograd, "backward", self._backward)
        self._patches.wrap(AmpScaler, "scale", self._scale)
        around_updates(self._patches, optimizers, self._update)

    def remove(self) -> None:
        self._patches.remove()

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1  # recompute runs a backward pass inside the backward pass
        try:
            returned = backward(*args, **kwargs)
        finally:
            self._depth -= 1
        if not self._depth:
            self._after_backward()
        return returned

    def _scale(self, scale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = scale(scaler, *args, **kwargs)
        if scaler._enable:
            self.scale = tensors.snapshot(scaler._scale)  # the update changes it in place
        return scaled

    def _update(self, optimizer: Any, update: Any, *args: Any, **kwargs: Any) -> Any:
        self.updated.update(map(id, parameters_of(optimizer)))
        return update(*args, **kwargs)


def around_updates(patches: Patches, optimizers: Sequence[Any], around: Callable[..., Any]) -> None:
    """`around(optimizer, update, *args, **kwargs)` gets each update; hapi calls only `minimize`."""
    for optimizer in optimizers:
        for method in ("step", "minimize"):
            patches.wrap(optimizer, method, functools.partial(around, optimizer))


def before_backward(patches: Patches, action: Callable[[], None]) -> None:
    def around(backward: Any, *args: Any, **kwargs: Any) -> Any:
        action()
        return backward(*args, **kwargs)

    patches.wrap(paddle.Tensor, "backward", around)


def parameters_of(optimizer: Any) -> Iterable[Any]:
    for item in getattr(optimizer, "_parameter_list", None) or ():
        yield from item["params"] if isinstance(item, dict) else [item]


def gradient_of(parameter: Any) -> Any:
    """The parameter's gradient, or None."""
    gradient = getattr(parameter, "main_grad", None)
    gradient = parameter._grad_ivar() if gradient is None else gradient
    return gradient if tensors.has_values(gradient) else None


def learning_rates(optimizers: Sequence[Any]) -> dict[str, float]:
    """`lr` for the first optimizer, `lr_1` for the second, and so on."""
    rates = {}
    for number, optimizer in enumerate(optimizers):
        rate = getattr(optimizer, "_learning_rate", None)
        if isinstance(rate, paddle.optimizer.lr.LRScheduler):
            rate = rate()
        if isinstance(rate, float | int):
            rates[f"lr_{number}" if number else "lr"] = float(rate)
    return rates

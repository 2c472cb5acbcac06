"""The parts of `paddle.Model` that a callback is not given."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import paddle
from paddle.hapi.callbacks import CallbackList

from hapi_probe.bridge.patch import Patches
from hapi_probe.bridge.tensors import from_bfloat16

_LOADERS = {
    "fit": {"train": "train_loader", "eval": "eval_loader"},
    "evaluate": {"eval": "eval_loader"},
    "predict": {"predict": "test_loader"},
}


@dataclass
class HapiCall:
    """A running `fit`, `evaluate` or `predict`."""

    method: str
    callbacks: Any
    loaders: dict[str, Any]
    eval_freq: int

    @property
    def mode(self) -> str:
        return next(iter(_LOADERS[self.method]))

    @property
    def params(self) -> dict[str, Any]:
        """`epochs`, `steps` and `verbose`, as hapi gave them to the callbacks."""
        return next(c.params for c in self.callbacks if "verbose" in getattr(c, "params", ()))

    def around_callbacks(self, patches: Patches, around: Callable[..., None]) -> None:
        """`around(call, event, *args)` gets each event before any callback does."""
        patches.wrap(self.callbacks, "_call", around)


def running_call(model: Any) -> HapiCall | None:
    """The call that is setting up its callbacks, found among the callers of `set_model`."""
    callbacks = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_name
        if name == "set_model" and isinstance(frame.f_locals.get("self"), CallbackList):
            callbacks = frame.f_locals["self"]
        elif name in _LOADERS and callbacks is not None and frame.f_locals.get("self") is model:
            found = {mode: frame.f_locals.get(local) for mode, local in _LOADERS[name].items()}
            loaders = {mode: loader for mode, loader in found.items() if loader is not None}
            return HapiCall(name, callbacks, loaders, frame.f_locals.get("eval_freq", 1))
        frame = frame.f_back
    return None


def around_passes(patches: Patches, model: Any, around: Callable[..., Any]) -> None:
    """`around(run, loader, callbacks, mode)` gets each pass over the data."""
    patches.wrap(model, "_run_one_epoch", around)


def is_static(model: Any) -> bool:
    return not isinstance(model._adapter, paddle.hapi.model.DynamicGraphAdapter)


def loss_of(model: Any) -> Any:
    return model._loss


def metrics_of(model: Any) -> list[Any]:
    return list(getattr(model, "_metrics", ()))


def optimizers_of(model: Any) -> list[Any]:
    return [] if model._optimizer is None else [model._optimizer]


def batch_losses(model: Any, returned: Any) -> dict[str, float]:
    """From what `train_batch` or `eval_batch` returned: `loss`, the sum, and its several terms."""
    if not model._loss:
        return {}
    losses = returned[0] if isinstance(returned, tuple) else returned
    return named_losses([_mean(loss) for loss in losses])


def named_losses(terms: list[float]) -> dict[str, float]:
    if len(terms) == 1:
        return {"loss": terms[0]}
    return {"loss": sum(terms), **{f"loss_{number}": term for number, term in enumerate(terms)}}


def _mean(loss: Any) -> float:
    loss = np.asarray(loss)
    if loss.dtype == np.uint16:  # bfloat16's raw bits
        loss = from_bfloat16(loss)
    return float(loss.item() if loss.size == 1 else loss.mean(dtype=np.float64))

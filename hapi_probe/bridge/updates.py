"""Look at losses and gradients on their way to the optimizer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.amp.grad_scaler import AmpScaler

from hapi_probe.bridge import tensors
from hapi_probe.bridge.backward import around_updates, gradient_of, parameters_of
from hapi_probe.bridge.patch import Patches

# Of a larger matrix, a glance reads the first row and the first column.
GLANCE_VALUES = 65_536
_PLAIN_FLOATS = (paddle.float32, paddle.float64)


class UpdateWatch:
    """Until `remove`, calls `on_loss(loss)` before a backward pass and `on_update(optimizer)`.

    The loss is the one before AMP's scaling; `scaled` says that a scaler is at work.
    """

    def __init__(
        self,
        optimizers: Sequence[Any],
        on_loss: Callable[[Any], None],
        on_update: Callable[[Any], None],
    ) -> None:
        self.scaled = False
        self._on_loss, self._on_update = on_loss, on_update
        self._patches = Patches()
        self._patches.wrap(paddle.Tensor, "backward", self._backward)
        self._patches.wrap(AmpScaler, "scale", self._scale)
        around_updates(self._patches, optimizers, self._update)

    def remove(self) -> None:
        self._patches.remove()

    def _backward(self, backward: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.scaled:
            self._on_loss(loss)
        return backward(loss, *args, **kwargs)

    def _scale(self, scale: Any, scaler: Any, var: Any) -> Any:
        scaled = scale(scaler, var)
        if scaler._enable and isinstance(var, paddle.Tensor):
            self.scaled = True
            self._on_loss(var)
        return scaled

    def _update(self, optimizer: Any, update: Any, *args: Any, **kwargs: Any) -> Any:
        self._on_update(optimizer)
        return update(*args, **kwargs)


def will_skip(optimizer: Any) -> bool:
    """Whether a scaler has told the optimizer to leave this update out."""
    found = getattr(optimizer, "_auxiliary_vars", {}).get("found_inf")
    return found is not None and bool(found)


def mean_of(loss: Any) -> float:
    if not loss.ndim:
        return float(loss.item())
    with np.errstate(all="ignore"):
        return float(tensors.to_numpy(loss).mean(dtype=np.float64))


def trained_by(optimizer: Any) -> list[Any]:
    listed = getattr(optimizer, "_parameter_list", None) or []
    return list(parameters_of(optimizer)) if listed and type(listed[0]) is dict else listed


def first_gradient_is_finite(parameters: Sequence[Any]) -> bool:
    """A cheap look on the CPU, at the first gradient alone: a NaN flows back as far as that.

    A matrix's gradient is an outer product, so one NaN in either factor fills a whole row or
    column of it, and crosses the first column or row.
    """
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None or not gradient._is_initialized():
            continue
        if not gradient.is_dense():
            values = _stored_values(gradient)
        elif math.prod(shape := gradient.shape) >= GLANCE_VALUES and len(shape) > 1:
            matrix = tensors.peek(gradient).reshape(shape[0], -1)
            values = np.append(matrix[0], matrix[:, 0])
        elif (values := gradient.numpy()).dtype.kind == "u":
            values = tensors.from_bfloat16(values)
        return _are_finite(values)
    return True


def all_finite(losses: Sequence[Any], parameters: Sequence[Any]) -> bool:
    """An exact look at the losses and every gradient, with one read from a device."""
    gradients = [g for p in parameters if (g := gradient_of(p)) is not None]
    flags: list[Any] = []
    for tensor in (*losses, *gradients):
        if not tensor.is_dense():
            tensor = _stored_values(tensor)
        if not tensors.on_host(tensor):
            flags.append(paddle.isfinite(tensor.detach().astype(_wide(tensor))).all())
        elif not _are_finite(tensors.peek(tensor)):
            return False
    return not flags or bool(paddle.stack(flags).all())


def _are_finite(values: np.ndarray) -> bool:
    return b"\0" not in np.isfinite(values).tobytes()  # far quicker than `all`


def _wide(tensor: Any) -> Any:
    return tensor.dtype if tensor.dtype in _PLAIN_FLOATS else paddle.float32


def _stored_values(gradient: Any) -> np.ndarray:
    if gradient.is_selected_rows():
        return np.array(gradient.get_selected_rows().get_tensor())
    return tensors.to_numpy(gradient.values())

"""Read and check gradients, and read the private state of optimizers and AMP scalers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.optimizer import Optimizer

from hapi_probe.bridge import tensors

# From this size on, `first_gradient_is_finite` reads only a matrix's first row and first column.
_SMALL_GRADIENT = 65_536
_MOST_AT_ONCE = 1 << 21


def parameters_of(optimizer: Optimizer) -> list[paddle.Tensor]:
    """Return the parameters of an optimizer, from all of its parameter groups."""
    if isinstance(optimizer, Optimizer):
        listed = optimizer._parameter_list or []
    else:  # the user's own class, or a wrapper whose inner optimizer has its own event
        listed = getattr(optimizer, "_parameter_list", None) or []
    if listed and type(listed[0]) is dict:
        return [parameter for group in listed for parameter in group["params"]]
    return listed


def learning_rates(
    optimizers: Sequence[Optimizer], only: Any = None, but: Container[str] = ()
) -> dict[str, float]:
    """Return the learning rates by name: `lr` for the first optimizer, then `lr_1` and so on.

    With `only`, return just that optimizer's. The names in `but` are left out.
    """
    rates = {}
    for number, optimizer in enumerate(optimizers):
        name = f"lr_{number}" if number else "lr"
        if name in but or not (only is None or only is optimizer):
            continue
        # LookAhead's own is its `alpha`, and that of LBFGS is always 1.
        owner = getattr(optimizer, "inner_optimizer", optimizer)
        is_lbfgs = isinstance(owner, paddle.optimizer.LBFGS)
        rate = getattr(owner, "learning_rate" if is_lbfgs else "_learning_rate", None)
        if isinstance(rate, paddle.optimizer.lr.LRScheduler):
            rate = rate()
        if isinstance(rate, float | int):
            rates[name] = float(rate)
    return rates


def will_skip(optimizer: Optimizer) -> bool:
    """Return True if an AMP scaler found an inf or a NaN, so the optimizer skips this update."""
    found = getattr(optimizer, "_auxiliary_vars", {}).get("found_inf")
    return found is not None and bool(found)


def restorer(optimizer: Optimizer) -> Callable[[], None]:
    """Return a function that restores the current weights, and the history of an LBFGS."""
    history = vars(optimizer).get("state", {})
    # LBFGS changes its lists and its last gradient in place, but not the tensors in its lists.
    saved = {k: list(v) if isinstance(v, list) else v for k, v in history.items()}
    copies = tensors.copies([*parameters_of(optimizer), *filter(tensors.is_tensor, saved.values())])

    def go_back() -> None:
        tensors.put(copies)
        history.clear()
        history.update(saved)

    return go_back


def loss_scale(scaler: paddle.amp.GradScaler) -> paddle.Tensor:
    return scaler._scale


def gradient_of(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """Return the parameter's gradient (its `main_grad` if it has one), or None if it is empty."""
    gradient = getattr(parameter, "main_grad", None)
    gradient = parameter._grad_ivar() if gradient is None else gradient
    return gradient if tensors.has_values(gradient) else None


def gradients_for(loss: paddle.Tensor, parameters: Sequence[paddle.Tensor]) -> list[Any]:
    """Return the gradient of `loss` for each parameter, or None. `.grad` is not changed."""
    with gradients_kept(parameters):
        found = list(paddle.grad([loss], list(parameters), allow_unused=True))
        for n, parameter in enumerate(parameters):
            added = gradient_of(parameter)
            if not tensors.has_values(found[n]) and added is not None and added.is_dense():
                found[n] = tensors.snapshot(added)
        return [gradient if tensors.has_values(gradient) else None for gradient in found]


@contextlib.contextmanager
def gradients_kept(parameters: Sequence[paddle.Tensor]) -> Iterator[None]:
    """Run a block in which each `.grad` starts from zero, and restore the gradients afterwards."""
    # Recompute runs a real backward pass even inside `paddle.grad`, which adds to `.grad`.
    saved = [_copy_of(gradient_of(parameter)) for parameter in parameters]
    try:
        zero_gradients(parameters)
        yield
    finally:
        for parameter, copy in zip(parameters, saved, strict=True):
            if copy is None:
                parameter.clear_gradient(False)
            # After a `clear_grad`, backward puts a new tensor in the gradient's place.
            elif copy.is_dense() and (gradient := gradient_of(parameter)) is not None:
                tensors.put([(gradient, copy)])
            else:
                parameter.grad = copy


def _copy_of(gradient: paddle.Tensor | None) -> paddle.Tensor | None:
    if gradient is None:
        return None
    if gradient.is_dense():
        return tensors.snapshot(gradient)
    copy = paddle.Tensor()
    copy.copy_(gradient, True)
    return copy


def zero_gradients(parameters: Iterable[paddle.Tensor]) -> None:
    """Fill the gradients with zeros.

    Dense ones avoid `clear_gradient`: after that, backward would overwrite a restored gradient.
    """
    for parameter in parameters:
        if (gradient := gradient_of(parameter)) is not None and gradient.is_dense():
            tensors.put([(gradient, paddle.zeros_like(gradient))])
        elif gradient is not None:
            parameter.clear_gradient()


def first_gradient_is_finite(parameters: Sequence[paddle.Tensor]) -> bool:
    """Return True if the first gradient is finite. This is a cheap check for the CPU.

    One gradient is enough, because a NaN flows back to the first layer. For a large matrix, the
    first row and column are enough: its gradient is an outer product, so one NaN in either factor
    fills a whole row or column.
    """
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None or not gradient._is_initialized():
            continue
        if not gradient.is_dense():
            values = _stored_values(gradient)
        elif (count := math.prod(shape := gradient.shape)) >= _SMALL_GRADIENT and len(shape) > 1:
            matrix = tensors.peek(gradient).reshape(shape[0], -1)
            values = np.append(matrix[0], matrix[:, 0])
        elif gradient.is_contiguous() and tensors.is_surely_finite(gradient, count):
            return True
        else:
            values = tensors.to_numpy(gradient)
        return _are_finite(values)
    return True


def all_finite(values: Sequence[Any], parameters: Sequence[paddle.Tensor] = ()) -> bool:
    """Return True if `values` and all gradients are finite. This waits for a device only once."""
    gradients = [g for p in parameters if (g := gradient_of(p)) is not None]
    flags: list[Any] = []
    for tensor in (*values, *gradients):
        if not tensor.is_dense():
            tensor = _stored_values(tensor)
        if not tensors.on_host(tensor):
            wide = "float64" if tensor.dtype == paddle.float64 else "float32"
            flags.append(paddle.isfinite(tensor.detach().astype(wide)).all())
        elif not _are_finite(tensors.peek(tensor)):
            return False
    return not flags or bool(paddle.stack(flags).all())


def _are_finite(values: np.ndarray) -> bool:
    if values.size > _MOST_AT_ONCE:
        return all(
            map(_are_finite, np.array_split(values.reshape(-1), values.size // _MOST_AT_ONCE + 1))
        )
    return b"\0" not in np.isfinite(values).tobytes()  # far quicker than `all`


def _stored_values(gradient: Any) -> np.ndarray:
    """Return the values that a sparse gradient or tensor stores, without its implicit zeros."""
    if gradient.is_selected_rows():
        return np.array(gradient.get_selected_rows().get_tensor())
    return tensors.to_numpy(gradient.values())


def scheduler_of(optimizer: Optimizer) -> paddle.optimizer.lr.LRScheduler | None:
    rate = getattr(optimizer, "_learning_rate", None)
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def descent_of(scheduler: paddle.optimizer.lr.LRScheduler) -> int:
    """Return the `T_max` of a `CosineAnnealingDecay`, also behind a warm-up; or else 0."""
    schedules = paddle.optimizer.lr
    inner = scheduler.learning_rate if type(scheduler) is schedules.LinearWarmup else scheduler
    return inner.T_max if type(inner) is schedules.CosineAnnealingDecay else 0


def any_gradient(parameters: Iterable[paddle.Tensor]) -> bool:
    """Return True if any parameter has a non-zero gradient. This waits for the device."""
    with tensors.no_grad_eager():
        for gradient in map(gradient_of, parameters):
            if gradient is None:
                continue
            values: Any = gradient if gradient.is_dense() else _stored_values(gradient)
            if (tensors.peek(values) if tensors.on_host(values) else values.astype("bool")).any():
                return True
    return False

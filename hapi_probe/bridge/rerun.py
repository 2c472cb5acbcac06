"""What it takes to run a step again, and to keep that from the training around it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import paddle

from hapi_probe import taps
from hapi_probe.bridge import layers, state, tensors
from hapi_probe.bridge.backward import gradient_of

_tracer = paddle.base.framework._dygraph_tracer
_NO_AMP = paddle.base.core.AmpLevel.O0


def current_amp() -> dict[str, Any] | None:
    """The arguments of the `auto_cast` block that we are in."""
    tracer = _tracer()
    if tracer._amp_level == _NO_AMP:
        return None
    return {"level": tracer._amp_level.name, "dtype": tracer._amp_dtype}


def model_amp(model: Any) -> dict[str, Any] | None:
    """The arguments of the `auto_cast` block that hapi trains in."""
    adapter = model._adapter
    if adapter._amp_level == "O0":
        return None
    lists = {key: sorted(names) for key, names in adapter._amp_custom_lists.items() if names}
    return {"level": adapter._amp_level, **lists}


def own_parameters(layer: Any) -> list[Any]:
    return [parameter for parameter in layer._parameters.values() if parameter is not None]


def running_statistics(network: Any) -> list[Any]:
    """The means and variances that normalising layers update in their forward pass."""
    return [
        tensor
        for layer in layers.named_layers(network).values()
        for key in ("_mean", "_variance")
        if tensors.has_values(tensor := layer._parameters.get(key))
    ]


def named_state(network: Any) -> dict[str, Any]:
    """Every parameter and buffer that has values."""
    found = layers.named_parameters(network)
    for name, layer in layers.named_layers(network).items():
        found |= {f"{name}.{key}" if name else key: b for key, b in layer._buffers.items()}
    return {name: t for name, t in found.items() if tensors.has_values(t) and 0 not in t.shape}


def copies(given: Iterable[Any]) -> list[tuple[Any, Any]]:
    return [(tensor, tensor.detach().clone()) for tensor in given]


def put(pairs: Iterable[tuple[Any, Any]]) -> None:
    """Give each tensor its partner's values, below autograd, so that a live graph stays valid."""
    for tensor, values in pairs:
        tensor.value().get_tensor()._copy_from(values.value().get_tensor(), tensor.place)


@contextlib.contextmanager
def unobserved(network: Any) -> Iterator[None]:
    """An eager pass that the Probe does not record and that leaves no trace in the network.

    The user's own hooks stay: they may be part of what went wrong.
    """
    eager, listeners = layers.EagerMode(), taps.listeners[:]
    taps.listeners.clear()
    try:
        with state.untouched(network, hooks=True):
            for layer in network.sublayers(include_self=True):
                for hooks in (layer._forward_pre_hooks, layer._forward_post_hooks):
                    for key in [k for k, hook in hooks.items() if isinstance(hook, layers._Hook)]:
                        del hooks[key]
            yield
    finally:
        taps.listeners[:] = listeners
        eager.restore()


def gradients_aside(loss: Any, parameters: Sequence[Any]) -> list[Any]:
    """The parameters' gradients of `loss`, None where there is none; `.grad` stays as it is."""
    # Recompute runs a real backward pass even inside `paddle.grad`, which adds to `.grad`.
    before = [gradient_of(parameter) for parameter in parameters]
    saved = copies(g for g in before if g is not None and g.is_dense())
    put((gradient, paddle.zeros_like(gradient)) for gradient, _ in saved)
    try:
        found = list(paddle.grad([loss], list(parameters), allow_unused=True))
        for n, parameter in enumerate(parameters):
            added = gradient_of(parameter)
            if not tensors.has_values(found[n]) and added is not None and added.is_dense():
                found[n] = tensors.snapshot(added)
        return [gradient if tensors.has_values(gradient) else None for gradient in found]
    finally:
        put(saved)
        for parameter, gradient in zip(parameters, before, strict=True):
            if gradient is None:
                parameter.clear_gradient(False)

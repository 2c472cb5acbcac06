"""The gradients of one recorded step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hapi_probe.bridge import tensors
from hapi_probe.bridge.backward import BackwardWatch, gradient_of
from hapi_probe.bridge.layers import backward_call
from hapi_probe.step import Step


class Gradients:
    """Collects unscaled gradients of outputs and of `parameters`, until `remove`."""

    def __init__(
        self,
        step: Step,
        optimizers: Sequence[Any],
        parameters: dict[str, Any],
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        self._step, self._parameters, self._on_fault = step, parameters, on_fault
        self._classes: dict[str, str] = {}
        self._of_outputs: dict[str, Any] = {}
        self._of_weights: dict[str, Any] = {}
        self._leaf_hooks: list[Any] = []
        self._open = True
        self._watch = BackwardWatch(optimizers, self._after_backward)

    def follow(self, name: str, kind: str, output: Any, layer_class: str) -> None:
        self._classes.setdefault(name, layer_class)
        if not getattr(output, "stop_gradient", True):
            handle = output.register_hook(functools.partial(self._arrived, name))
            # Any other hook goes with the graph. Removing it after an in-place operation would
            # take a hook off the wrong node.
            if output.is_leaf:
                self._leaf_hooks.append(handle)

    def of_outputs(self) -> Iterator[tuple[str, Any, str]]:
        """In the order of the forward pass; the gradient is None where none arrived."""
        return ((name, self._of_outputs.get(name), cls) for name, cls in self._classes.items())

    def of_weights(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._of_weights.get(name)) for name in self._parameters)

    def remove(self) -> None:
        self._open = False
        self._watch.remove()
        self._of_outputs, self._of_weights = {}, {}
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def _arrived(self, name: str, gradient: Any) -> None:
        # `paddle.grad`, as in a gradient penalty, is part of computing the loss.
        if self._open and tensors.has_values(gradient) and backward_call() != "grad":
            try:
                with self._step.in_hook(), tensors.no_grad_eager():
                    unscaled = self._unscaled(gradient)
                    earlier = self._of_outputs.get(name)
                    self._of_outputs[name] = unscaled if earlier is None else earlier + unscaled
            except Exception as error:
                self._on_fault(f"recording the gradient of {name!r}", error)

    def _after_backward(self) -> None:
        try:
            with self._step.in_hook(), tensors.no_grad_eager():
                for name, parameter in self._parameters.items():
                    # After its update, as in a GAN's second half, a gradient is only a by-product.
                    if id(parameter) in self._watch.updated and name in self._of_weights:
                        continue
                    if (
                        not parameter.stop_gradient
                        and (found := gradient_of(parameter)) is not None
                    ):
                        self._of_weights[name] = self._unscaled(found)
        except Exception as error:
            self._on_fault("recording the weights' gradients", error)

    def _unscaled(self, gradient: Any) -> Any:
        gradient, scale = tensors.dense(gradient), self._watch.scale
        if scale is None:
            return tensors.snapshot(gradient)
        if isinstance(gradient, np.ndarray):
            return gradient / scale.item()
        wide = "float64" if tensors.dtype_name(gradient) == "float64" else "float32"
        return gradient.detach().astype(wide) / scale.astype(wide).reshape([])

"""How hapi feeds a batch to a model, and how to do the same on the side."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import paddle

from hapi_probe.bridge.state import untouched


@dataclasses.dataclass
class ModelInputs:
    """The first `inputs` fields of a batch go to the network, and the rest to the loss."""

    network: Any
    inputs: int
    loss: Any = None
    metrics: list[Any] = dataclasses.field(default_factory=list)
    amp: dict[str, Any] = dataclasses.field(default_factory=lambda: {"enable": False})
    specs: list[Any] | None = None  # of a static program, which cannot be run on the side

    @classmethod
    def of(cls, model: Any) -> ModelInputs:
        if isinstance(model, paddle.nn.Layer):
            network = _unwrapped(model)
            return cls(network, _required_arguments(network.forward))
        inputs = list(model._inputs or ())
        feed = cls(_unwrapped(model.network), len(inputs), model._loss)
        if type(model._adapter).__name__ != "DynamicGraphAdapter":
            feed.specs = inputs + list(model._labels or ())
            return feed
        feed.metrics = list(getattr(model, "_metrics", ()))
        if (level := model._adapter._amp_level) != "O0":
            feed.amp = {"enable": True, "level": level, **model._adapter._amp_custom_lists}
        return feed

    @property
    def runs(self) -> bool:
        """Whether the network can run by itself, without waiting for another rank."""
        if self.specs is not None:
            return False
        if paddle.distributed.get_world_size() == 1:
            return True
        return not any(
            isinstance(layer, paddle.nn.SyncBatchNorm)
            or type(layer).__module__.startswith("paddle.distributed")
            for layer in self.network.sublayers(include_self=True)
        )

    @property
    def on_the_cpu(self) -> bool:
        parameters = self.network.parameters()
        return paddle.get_device() == "cpu" and all(p.place.is_cpu_place() for p in parameters[:1])

    @contextlib.contextmanager
    def on_the_side(self, *, forked: bool) -> Iterator[None]:
        """Run eagerly, and afterwards be as before. A fork has nothing to put back."""
        with contextlib.ExitStack() as stack:
            translator = paddle.jit.dy2static.program_translator.ProgramTranslator()
            stack.callback(paddle.jit.enable_to_static, translator.enable_to_static)
            paddle.jit.enable_to_static(False)
            if not forked:
                for layer in (self.network, self.loss):
                    if isinstance(layer, paddle.nn.Layer):
                        stack.enter_context(untouched(layer))
            yield

    def gradients(self, loss: Any, *, forked: bool) -> list[Any]:
        """Run the backward pass. Outside a fork, no parameter's `grad` is touched."""
        parameters = [p for p in self.network.parameters() if not p.stop_gradient]
        if forked:
            for parameter in parameters:
                parameter.clear_gradient(False)
            loss.backward()
            found = [parameter.grad for parameter in parameters]
        elif parameters and not loss.stop_gradient and not _has_python_backward(loss):
            found = paddle.grad(loss, parameters, allow_unused=True)
        else:
            found = []
        return [grad for grad in found if grad is not None and grad.is_dense()]


def _has_python_backward(loss: Any) -> bool:
    """A PyLayer, such as recompute, may call `backward()` itself and so write gradients."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is None or node.node_ptr() in seen:
            continue
        seen.add(node.node_ptr())
        if "PyLayer" in node.name():
            return True
        nodes += node.next_functions
    return False


def _unwrapped(network: Any) -> Any:
    return network._layers if isinstance(network, paddle.DataParallel) else network


def _required_arguments(function: Any) -> int:
    parameters = inspect.signature(function).parameters.values()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return max(1, sum(p.kind in positional and p.default is p.empty for p in parameters))


def vocabulary(layer: Any) -> int | None:
    """How many ids an embedding layer takes."""
    plain = type(layer).forward is paddle.nn.Embedding.forward
    return int(layer.weight.shape[0]) if plain else None

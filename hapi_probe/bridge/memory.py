"""Read how much memory Paddle's tensors take, and what keeps an autograd graph alive."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Iterable
from typing import Any

import paddle
from paddle.base import core

from hapi_probe.bridge import tensors
from hapi_probe.bridge.graph import node_of

# The operations by which a total, an average or a concatenation is built up.
_ACCUMULATING = re.compile("(AddN?|Subtract|(Div)?Scale|Multiply|Divide|Concat|Cast|Assign)Grad")
_OF_ANY_LAYER = ("_parameters", "_buffers", "_sub_layers")
_MOST_NODES = 100_000


def device_number() -> int | None:
    """Return the number of the device that Paddle is set to, or None for the CPU."""
    number = paddle.get_device().partition(":")[2]
    return int(number) if number.isdigit() else None


def tensor_bytes(device: int | None) -> int:
    """Return the bytes in live tensors on a device, or on the host if `device` is None.

    This does not wait for the device. Memory that the allocator only reserves is not counted.
    """
    if device is None:
        return core.host_memory_stat_current_value("Allocated", 0)
    return core.device_memory_stat_current_value("Allocated", device)


def bytes_of(tensor: Any) -> int:
    """Return the size of an array's or a tensor's values."""
    if not isinstance(tensor, paddle.Tensor):
        return tensor.nbytes
    is_plain = tensor._is_initialized() and tensor.is_dense()
    return math.prod(tensor.shape) * tensor.element_size() if is_plain else 0


def has_graph(tensor: Any) -> bool:
    return isinstance(tensor, paddle.Tensor) and not (tensor.stop_gradient or tensor.is_leaf)


def accumulated_operations(tensor: paddle.Tensor) -> int:
    """Count the additions and similar operations that lead directly to `tensor`.

    The count grows with each step for a running total such as `total += loss`.
    """
    found: set[Any] = set()
    waiting = [node_of(tensor)]
    while waiting and len(found) < _MOST_NODES:
        node = waiting.pop()
        if node is not None and node not in found and _ACCUMULATING.match(node.name()):
            found.add(node)
            waiting += node.next_functions
    return len(found)


def attributes_of_layer(own: dict[str, Any], is_paddles: bool) -> dict[str, Any]:
    """Return the sublayers in a layer's `__dict__`, and what a user's layer has stored there."""
    stored = {} if is_paddles else own | own.get("_buffers", {})
    stored = {name: item for name, item in stored.items() if name not in _OF_ANY_LAYER}
    return stored | own.get("_sub_layers", {})


class GraphMark:
    """Records whether a backward pass reached some outputs, and whether their graph is alive."""

    def __init__(self, outputs: Iterable[Any]) -> None:
        self.is_reached = False
        own = weakref.ref(self)

        def reached(gradient: Any) -> None:
            if (mark := own()) is not None:
                mark.is_reached = True

        # Paddle frees a hook along with the graph, and a hook keeps no graph alive.
        self._hook = weakref.ref(reached)
        with tensors.no_grad_eager():  # an export in the middle of a step is in static mode
            for output in outputs:
                output.register_hook(reached)

    @property
    def is_alive(self) -> bool:
        return self._hook() is not None

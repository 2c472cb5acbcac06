"""Find the networks and optimizers that a script has made, whenever it made them."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from paddle.nn import Layer
from paddle.optimizer import Optimizer

from hapi_probe.bridge import layers
from hapi_probe.bridge.patch import Patches, subclasses


def instances_of(kind: type) -> list[Any]:
    """Every live object of a class. It reads the whole heap."""
    # Not `isinstance`, which would run the `__class__` property of every proxy.
    is_wanted = set(subclasses(kind)).__contains__
    # A thread that is building a tuple fails if `heap` holds that too. So `heap` is filled, read
    # and emptied by one call of `list`, in which no Python code runs and no thread gets a turn.
    heap: list[Any] = []
    fill = map(heap.extend, itertools.starmap(gc.get_objects, [()]))
    found = itertools.compress(heap, map(is_wanted, map(type, heap)))
    return list(itertools.chain(fill, found, itertools.starmap(heap.clear, [()])))[1:-1]


def is_parallel_wrapper(layer: Layer) -> bool:
    """Whether the layer only spreads the network inside it over the ranks."""
    module = type(layer).__module__
    return module.startswith("paddle.distributed") and "_layers" in layer._sub_layers


def weights_in(layer: Layer) -> set[int]:
    return set(map(id, layers.named_parameters(layer).values()))


def outermost_networks(leave_out: type) -> list[Layer]:
    """The live layers with weights that are part of no other layer."""
    alive = [
        layer
        for layer in instances_of(Layer)
        if "_sub_layers" in vars(layer)  # it may be half made
        and not (isinstance(layer, leave_out) or is_parallel_wrapper(layer))
    ]
    inner = {id(child) for layer in alive for _, child in layers.children(layer)}
    return [layer for layer in alive if id(layer) not in inner and weights_in(layer)]


class Optimizers:
    """The optimizers that are alive: those made earlier, and then each as it is made."""

    def __init__(self, patches: Patches, on_made: Callable[[], None]) -> None:
        self._known = [weakref.ref(optimizer) for optimizer in instances_of(Optimizer)]
        self._on_made = on_made
        # AdamW's `__init__` does not call that of its base, but both end with this.
        last = "_create_master_grad_states"
        patches.wrap(Optimizer, last if hasattr(Optimizer, last) else "__init__", self._made)

    def alive(self) -> list[Optimizer]:
        self._known = [reference for reference in self._known if reference() is not None]
        found = (reference() for reference in self._known)
        return [optimizer for optimizer in found if hasattr(optimizer, "_parameter_list")]

    def _made(self, make: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        self._known.append(weakref.ref(optimizer))
        self._on_made()

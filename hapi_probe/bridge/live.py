"""Find the networks and optimizers that a script has created, even before the Probe existed."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.nn import Layer
from paddle.optimizer import Optimizer

from hapi_probe.bridge import layers
from hapi_probe.bridge.patch import Patches, subclasses
from hapi_probe.common.interrupts import signals_held
from hapi_probe.common.lines import is_users, variables_of

_PASSED = (
    dict,
    list,
    tuple,
    set,
    collections.deque,
    functools.partial,
    types.MethodType,
    Layer,
    Optimizer,
    StaticFunction,
)
_NOT_HOLDERS = (type, types.ModuleType, types.FunctionType, Tensor)
_NEAR, _MOST_HOLDERS, _MOST_HELD = 4, 10_000, 256


def instances_of(kind: type) -> list[Any]:
    """Return every live instance of `kind` and its subclasses. This scans the whole heap."""
    # Not `isinstance`, which would run the `__class__` property of every proxy.
    is_wanted = set(subclasses(kind)).__contains__
    # A thread that is building a tuple fails if `heap` holds that too. So `heap` is filled, read
    # and emptied by one call of `list`, in which no Python code runs and no thread gets a turn.
    heap: list[Any] = []
    fill = map(heap.extend, itertools.starmap(gc.get_objects, [()]))
    found = itertools.compress(heap, map(is_wanted, map(type, heap)))
    return list(itertools.chain(fill, found, itertools.starmap(heap.clear, [()])))[1:-1]


def collect_garbage() -> None:
    with signals_held():  # Python drops what is raised in a finalizer
        gc.collect()


def held_only_by(holder: object, watched: Sequence[weakref.ref[Any]]) -> list[Any]:
    """Return the objects in `watched` that only `holder` keeps alive.

    References are followed from `holder` through hapi_probe's own objects, and through the layers,
    optimizers and containers inside them.
    """
    counts = _references_from(holder, {id(each()) for each in watched})
    # The argument of `getrefcount` is a reference too.
    return [each() for each in watched if sys.getrefcount(each()) - 1 == counts[id(each())]]


def _references_from(holder: object, wanted: set[int]) -> collections.Counter[int]:
    counts: collections.Counter[int] = collections.Counter()
    seen, waiting = {id(holder)}, [holder]
    while waiting:
        inside = gc.get_referents(*waiting)
        counts.update(filter(wanted.__contains__, map(id, inside)))
        new = {id(each): each for each in inside if id(each) not in seen and _is_passed(type(each))}
        seen.update(new)
        waiting = list(new.values())
    return counts


def _is_passed(kind: type) -> bool:
    return issubclass(kind, _PASSED) or str(kind.__module__).startswith("hapi_probe.")


def trainable_near(frame: types.FrameType | None) -> list[Tensor]:
    """Return the leaves that want a gradient, in or just below the user's running variables."""
    waiting: list[Any] = []
    while frame is not None:
        if is_users(frame):
            waiting += (*variables_of(frame).values(), *list(frame.f_globals.values()))
        frame = frame.f_back
    found: dict[int, Tensor] = {}
    for _ in range(_NEAR):
        found |= {id(each): each for each in waiting if issubclass(type(each), Tensor)}
        holders = (each for each in waiting if not issubclass(type(each), _NOT_HOLDERS))
        inside = (gc.get_referents(each) for each in itertools.islice(holders, _MOST_HOLDERS))
        waiting = [each for group in inside if len(group) <= _MOST_HELD for each in group]
    return [each for each in found.values() if each.is_leaf and not each.stop_gradient]


def is_parallel_wrapper(layer: Layer) -> bool:
    """Return True for a wrapper, such as DataParallel, that only distributes its inner network."""
    module = type(layer).__module__
    return module.startswith("paddle.distributed") and "_layers" in layer._sub_layers


def weights_in(layer: Layer) -> set[int]:
    """Return the `id` of each parameter of `layer` and its sublayers."""
    return set(map(id, layers.named_parameters(layer).values()))


def outermost_networks() -> list[Layer]:
    """Return the live layers that have weights and no parent, except the Probe's own."""
    alive = [
        layer
        for layer in instances_of(Layer)
        if "_sub_layers" in vars(layer)  # its `__init__` may not have run yet
        and not (isinstance(layer, layers.Networks) or is_parallel_wrapper(layer))
    ]
    inner = {id(child) for layer in alive for _, child in layers.children(layer)}
    return [layer for layer in alive if id(layer) not in inner and weights_in(layer)]


class Optimizers:
    """Tracks the live optimizers: those that already exist, and each one that is created later."""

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

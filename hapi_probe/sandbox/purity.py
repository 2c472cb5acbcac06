"""Find out, in a fork, whether the user's loss or metric can be called again without harm."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import paddle
import psutil

from hapi_probe.bridge.loader.source import on_the_cpu
from hapi_probe.bridge.rng import RngState
from hapi_probe.bridge.state import isolated_run
from hapi_probe.errors import best_effort
from hapi_probe.sandbox import process, reachable

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def is_pure(call: Callable[[], object], *owners: Any) -> bool:
    """Whether `call` draws no number, writes nothing, and changes nothing that `owners` reach.

    False where that cannot be shown, as without a fork.
    """
    objects = reachable.reachable(owners, whole=True)
    if len(objects) >= reachable.MOST_OBJECTS or not process.can_fork():
        return False
    if reachable.find_shared_state(objects) or reachable.find_live_resource(objects):
        return False

    def changes_nothing() -> bool:
        with (
            on_the_cpu(),
            isolated_run(forked=True),
            paddle.no_grad(),
            best_effort("trying a loss or a metric", expected=True),
        ):
            before = _state(objects)
            call()
            return _state(objects) == before
        return False

    with contextlib.suppress(process.ChildFailed):
        return process.call_forked(changes_nothing)
    return False


def _state(objects: list[Any]) -> list[Any]:
    sys.stdout.flush()
    drawn = [array.tobytes() for array in RngState.now().to_arrays().values()]
    return [drawn, psutil.Process().io_counters().write_chars, *map(_content, objects)]


def _content(value: Any) -> Any:
    """The objects are kept alive meanwhile, so an id that is unchanged is the same object."""
    kind = type(value)
    if issubclass(kind, paddle.Tensor | np.ndarray):
        return zlib.crc32(np.array(value).tobytes())
    if issubclass(kind, _GENERATORS) or kind is bytearray:
        return pickle.dumps(value)
    if kind is itertools.count:
        return repr(value)
    size = (
        len(value)
        if kind.__module__ in ("builtins", "collections") and isinstance(value, Sized)
        else 0
    )
    return size, [id(part) for part in reachable.parts_of(value, whole=True)]

"""Find out whether the user's network, loss or metric can be called again without harm."""

from __future__ import annotations

import array
import contextlib
import io
import itertools
import logging
import operator
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
import paddle
import psutil

from hapi_probe.bridge import engine
from hapi_probe.bridge.layers import hooks_of, is_paddles, own_attributes
from hapi_probe.bridge.loader.source import on_the_cpu
from hapi_probe.bridge.patch import Patches
from hapi_probe.bridge.rng import RngState
from hapi_probe.bridge.state import isolated_run
from hapi_probe.errors import best_effort
from hapi_probe.sandbox import process, reachable
from hapi_probe.sandbox.writes import refuse_outside_effects

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def reason_not_to_try(*owners: Any) -> str | None:
    """Why a trial of these would be felt outside it, even from a fork."""
    roots: list[Any] = []
    for owner in owners:
        inside = owner.sublayers(include_self=True) if isinstance(owner, paddle.nn.Layer) else []
        roots.append(owner)
        for layer in inside:
            roots += [*hooks_of(layer), *own_attributes(layer)]
            roots += [] if is_paddles(layer) else [type(layer)]
    objects = reachable.reachable({id(root): root for root in roots}.values())
    found = reachable.find_shared_state(objects)
    return found and f"it holds {found}, which a trial could change"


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
            logged: list[logging.LogRecord] = []
            logging.disable(logging.NOTSET)
            Patches().wrap(logging.Logger, "handle", lambda _, __, record: logged.append(record))
            refuse_outside_effects()
            before = _state(objects)
            call()
            return _state(objects) == before and not logged
        return False

    with contextlib.suppress(process.ChildFailed):
        return process.call_forked(changes_nothing)
    return False


def _state(objects: list[Any]) -> list[Any]:
    sys.stdout.flush()
    generators = RngState.now()
    if engine.read(generators.cpu) is None:
        raise process.CannotIsolate("a draw from Paddle's generator would not be seen")
    drawn = [array.tobytes() for array in generators.to_arrays().values()]
    return [drawn, psutil.Process().io_counters().write_chars, *map(_content, objects)]


def _content(value: Any) -> Any:
    """The objects are kept alive meanwhile, so an id that is unchanged is the same object."""
    kind = type(value)
    if issubclass(kind, paddle.Tensor | np.ndarray):
        return zlib.crc32(np.array(value).tobytes())
    if issubclass(kind, _GENERATORS) or kind in (bytearray, array.array, io.StringIO, io.BytesIO):
        return pickle.dumps(value)
    if kind is itertools.count:
        return repr(value)
    if not reachable.is_users(kind.__module__) and hasattr(kind, "__length_hint__"):
        return operator.length_hint(value, -1)  # an iterator's place
    size = (
        len(value)
        if kind.__module__ in ("builtins", "collections") and isinstance(value, Sized)
        else 0
    )
    return size, [id(part) for part in reachable.parts_of(value, whole=True)]

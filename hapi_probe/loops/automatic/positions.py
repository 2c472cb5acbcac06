"""Follow the script's own loops, which stand in for a loader in the steps that have none."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from hapi_probe.common.lines import variables_of
from hapi_probe.loops.automatic.epochs import counters_around, running_epochs
from hapi_probe.loops.automatic.loaders import Feed, LoaderPass
from hapi_probe.loops.automatic.script_loops import loops_around, users_frames

_SPLIT = re.compile(r"(train|dev|test|e?val(id)?(u?ation)?)(ing)?([ _-]?(set|data))?", re.I)
_PLAIN = (int, float, str)
_DATA = (list, tuple, dict, np.ndarray, paddle.Tensor)


class Position(NamedTuple):
    """Where in its loops the script is."""

    passes: Sequence[LoaderPass] = ()  # the present run of each loop, outermost first
    counters: Sequence[int] = ()  # of the loops over epochs
    split: str = ""  # as in `for phase in ("train", "val")`
    settings: tuple[float, ...] = ()  # of the outer loops, as in `for noise in (0.1, 0.2)`


NOWHERE = Position()


class ScriptLoops:
    """Gives each run of a `for` or `while` loop a `LoaderPass`.

    A run is over once the script is seen outside the loop, or in another round of an outer one.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._running: dict[Hashable, LoaderPass] = {}

    def position(self) -> Position:
        """Return where the calling code is, and mark the runs that it has left as over."""
        earlier, self._running = self._running, {}
        path: list[Hashable] = []  # the calls and the rounds that lead to a loop
        counters: list[tuple[Any, bool]] = []
        settings: list[float] = []
        split, outer = "", 0  # how many of the settings are of outer loops
        has_batch = False  # a loop further out goes through the data
        for frame in reversed(users_frames()):
            place = frame.f_code, frame.f_lasti
            if loops := loops_around(*place):
                variables = variables_of(frame)
                counters += [(variables.get(n), sure) for n, sure, _ in counters_around(*place)]
            for loop in loops:
                key: Hashable = (*path, loop.offsets.start)
                self._running[key] = earlier.get(key) or LoaderPass(self._feed, "train")
                outer = len(settings)
                values = [variables.get(name) for name in loop.variables]
                path += (value if isinstance(value, _PLAIN) else id(value) for value in values)
                if loop.is_for:  # a `while` loop's variables may be left over from its last round
                    split = next(filter(None, map(_split_named, loop.variables, values)), split)
                    has_batch = has_batch or any(isinstance(value, _DATA) for value in values)
                    settings += (v for v in values if isinstance(v, float) and not has_batch)
            path += id(frame.f_code), frame.f_lineno
        for left in earlier.keys() - self._running.keys():
            earlier[left].is_dropped = True
        return Position(
            [*self._running.values()], running_epochs(counters), split, (*settings[:outer],)
        )


def _split_named(name: str, value: Any) -> str:
    """Return the split that a loop's variable names, or "" if it names none."""
    if isinstance(value, bool) and _SPLIT.fullmatch(name.removeprefix("is_")):
        return "train" if value == ("train" in name) else "eval"
    return value if isinstance(value, str) and _SPLIT.fullmatch(value) else ""

"""Follow the script's own loops, which stand in for a loader in the steps that have none."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from hapi_probe.common.lines import variables_of
from hapi_probe.loops.automatic.epochs import counters_around, running_epochs
from hapi_probe.loops.automatic.loaders import Feed, LoaderPass
from hapi_probe.loops.automatic.script_loops import loops_around, users_frames

_SPLIT = re.compile(r"(train|dev|test|e?val(id)?(u?ation)?)(ing)?([ _-]?(set|data))?", re.I)
_PLAIN = (int, float, str)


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
        for frame in reversed(users_frames()):
            place = frame.f_code, frame.f_lasti
            if loops := loops_around(*place):
                variables = variables_of(frame)
                counters += [(variables.get(n), sure) for n, sure, _ in counters_around(*place)]
            for loop in loops:
                key: Hashable = (*path, loop.offsets.start)
                self._running[key] = earlier.get(key) or LoaderPass(self._feed, "train")
                outer = len(settings)
                for name in loop.variables:
                    value = variables.get(name)
                    path.append(value if isinstance(value, _PLAIN) else id(value))
                    split = _split_named(name, value) or split
                    settings += [value] if isinstance(value, float) else []
            path += id(frame.f_code), frame.f_lineno
        for left in earlier.keys() - self._running.keys():
            earlier[left].is_dropped = True
        return Position(
            [*self._running.values()], running_epochs(counters), split, (*settings[:outer],)
        )


def _split_named(name: str, value: Any) -> str:
    """Return the split that a loop's variable names, or "" if it names none."""
    if isinstance(value, bool) and "train" in name:
        return "train" if value else "eval"
    return value if isinstance(value, str) and _SPLIT.fullmatch(value) else ""

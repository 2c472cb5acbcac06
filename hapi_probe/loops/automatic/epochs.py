"""Find the epochs of a loop that has no DataLoader.

`Readers` follows the passes over a `paddle.batch` reader. Without a reader, `counters_around` finds
the counters of the script's own `for` loops over epochs.
"""

from __future__ import annotations

import dis
import functools
import itertools
import numbers
import re
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import paddle

from hapi_probe.bridge.patch import Patches
from hapi_probe.common.lines import stored_names
from hapi_probe.loops.automatic.loaders import Feed, LoaderPass
from hapi_probe.loops.automatic.script_loops import innermost_loop, running_stack

_EPOCH = re.compile(r"(?!.*(step|iter|batch|size|len|per_))(.*epoch.*|epo?|pass_(id|num))", re.I)
_PRODUCTS = ("*", "/", "//", "BINARY_MULTIPLY", "BINARY_TRUE_DIVIDE", "BINARY_FLOOR_DIVIDE")

Reader = Callable[[], Iterator[Any]]


def running_epochs(counters: Sequence[tuple[Any, bool]]) -> list[Any]:
    """Return the epochs among the values of `counters_around`, each given with whether it is sure.

    The others count only if none is sure: `e` may also count the episodes of an epoch.
    """
    whole = [(value, is_sure) for value, is_sure in counters if isinstance(value, numbers.Integral)]
    return [value for value, is_sure in whole if is_sure] or [value for value, _ in whole]


def is_once_an_epoch() -> bool:
    """Return True if the innermost loop around the calling code is one over epochs."""
    if (loop := innermost_loop(running_stack())) is None:
        return False
    return any(
        offset in loop.offsets for *_, offset in counters_around(loop.code, loop.offsets[-1])
    )


@functools.lru_cache(maxsize=1024)
def counters_around(code: CodeType, offset: int) -> list[tuple[str, bool, int]]:
    """Return the variables of the `for` loops over epochs that surround this instruction.

    Each comes with whether its name, or that of its range, leaves no doubt, and its offset.
    """
    known = (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
    if not ("e" in known or any(map(_EPOCH.fullmatch, known))):
        return []
    names, all_of_it = [], list(dis.get_instructions(code))
    for place, loop in enumerate(all_of_it):
        if loop.opname == "FOR_ITER" and loop.offset < offset < loop.argval:
            body = [each for each in all_of_it[place:] if each.offset < loop.argval]
            counter, *others = stored_names(body) or [""]
            if _EPOCH.fullmatch(str(counter)) or (
                counter not in others and _ranges_over_epochs(all_of_it[:place])
            ):
                names.append((counter, True, loop.offset))
            elif counter == "e":
                names.append((counter, False, loop.offset))
    return names


def _ranges_over_epochs(before: Sequence[dis.Instruction]) -> bool:
    """Return True if the line that ends with these instructions is like `range(num_epochs)`."""
    count = len(list(itertools.takewhile(lambda each: not each.starts_line, reversed(before))))
    words = [word for each in before[-count - 1 :] for word in (each.argrepr, each.opname)]
    is_range = any(word.removesuffix(" + NULL").endswith("range") for word in words)
    return is_range and any(map(_EPOCH.fullmatch, words)) and set(words).isdisjoint(_PRODUCTS)


class Readers:
    """Wraps `paddle.batch`, to know which pass gave the latest batch. Batches are not changed."""

    def __init__(self, is_followed: Callable[[], bool]) -> None:
        self._is_followed = is_followed
        self._latest: LoaderPass | None = None
        self._samples = 0

    def open(self, patches: Patches) -> None:
        patches.wrap(paddle, "batch", self._batch)

    def take(self) -> tuple[LoaderPass | None, int]:
        """Return the running pass that gave samples since the last step began, and how many."""
        latest, samples, self._latest, self._samples = self._latest, self._samples, None, 0
        return (None, 0) if latest is None or latest.is_over else (latest, samples)

    def _batch(self, batch: Callable[..., Reader], *args: Any, **kwargs: Any) -> Reader:
        reader, feed = batch(*args, **kwargs), Feed()

        def batch_reader() -> Iterator[Any]:
            this_pass = LoaderPass(feed, "train")
            try:
                for rows in reader():
                    if self._is_followed():
                        self._latest, self._samples = this_pass, self._samples + len(rows)
                    yield rows
            finally:
                # Not `is_exhausted`, which ends the epoch: a buffer may still hold its batches.
                this_pass.is_dropped = True

        return batch_reader

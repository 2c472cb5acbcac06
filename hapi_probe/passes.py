"""A pass over the data, and the time spent waiting for its batches."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hapi_probe.bridge import tensors
from hapi_probe.clock import Clock
from hapi_probe.options import Schedule


@dataclass
class Pass:
    """An epoch of one mode."""

    schedule: Schedule
    loader: Any = None  # a WatchedLoader
    epoch: int | None = None  # given with its first step
    steps: int = 0
    recorded: bool = False
    batch_size: int = 0  # of the batch last handed out
    waited: float = 0.0
    seconds: float = 0.0


@dataclass
class TimedLoader:
    """The pass's loader, with the waiting added to the clock.

    Under a second Probe, `given` is the first one's TimedLoader, whose clock is served too.
    """

    this_pass: Pass
    clock: Clock
    given: Any = field(default=None, repr=False)

    @staticmethod
    def untimed(loader: Any) -> Any:
        return loader.this_pass.loader if isinstance(loader, TimedLoader) else loader

    def __len__(self) -> int:
        return len(self.this_pass.loader)

    def __iter__(self) -> Iterator[Any]:
        iterator = None
        try:
            while True:
                started, batch = time.perf_counter(), None
                try:
                    iterator = iter(self.this_pass.loader) if iterator is None else iterator
                    batch = next(iterator)
                except StopIteration:
                    return
                finally:
                    self._note(time.perf_counter() - started, tensors.first_length(batch) or 0)
                yield batch
        finally:
            del iterator  # ends its reader now, and not when a traceback lets go of this frame

    def _note(self, seconds: float, batch_size: int) -> None:
        self.clock.data += seconds
        self.this_pass.batch_size = batch_size
        if isinstance(self.given, TimedLoader):
            self.given._note(seconds, batch_size)

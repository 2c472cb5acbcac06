"""A pass over the data, and the time spent waiting for its batches."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hapi_probe.bridge import tensors
from hapi_probe.options import Schedule
from hapi_probe.session.clock import Clock
from hapi_probe.step import Step


@dataclass
class Pass:
    """An epoch of one mode."""

    schedule: Schedule
    loader: Any = None  # a WatchedLoader
    epoch: int | None = None  # given with its first step
    steps: int = 0
    recorded: bool = False
    waited: float = 0.0
    seconds: float = 0.0
    batch_size: int = 0  # of the batch last handed out
    batch_pending: bool = False  # no step has taken that batch yet
    # The pass that this one displaced while it was still running, as in `zip` of two loaders.
    interleaved_with: Pass | None = None
    on_batch: Callable[[Pass], None] = lambda this_pass: None

    def give_batch(self, step: Step) -> None:
        """Tell the step what is known of the batch last handed out."""
        interleaved_with, loader = self.interleaved_with, self.loader
        contested = (
            interleaved_with is not None
            and interleaved_with.batch_pending
            and interleaved_with.loader is not loader
        )
        self.batch_pending = False
        if interleaved_with is not None:
            interleaved_with.batch_pending, interleaved_with.interleaved_with = False, None
        step.loader, step.indices, step.padding = loader, None, None
        step.batch_size = 0 if contested else self.batch_size
        if loader is not None and not contested:
            step.indices = loader.indices
            # In training the repeated samples are trained on, so they stay.
            step.padding = None if step.mode == "train" else loader.padding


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
                started = time.perf_counter()
                try:
                    iterator = iter(self.this_pass.loader) if iterator is None else iterator
                    batch = next(iterator)
                except StopIteration:
                    return
                finally:
                    self._waited(time.perf_counter() - started)
                self._arrived(tensors.first_length(batch) or 0)
                yield batch
        finally:
            del iterator  # ends its reader now, and not when a traceback lets go of this frame

    def _waited(self, seconds: float) -> None:
        self.clock.data += seconds
        if isinstance(self.given, TimedLoader):
            self.given._waited(seconds)

    def _arrived(self, batch_size: int) -> None:
        self.this_pass.batch_size, self.this_pass.batch_pending = batch_size, True
        self.this_pass.on_batch(self.this_pass)
        if isinstance(self.given, TimedLoader):
            self.given._arrived(batch_size)

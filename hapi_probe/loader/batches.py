"""Work out which of the watched loaders' batches each call of the network was given."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

from hapi_probe.bridge import tensors
from hapi_probe.common.text import translatable, translated
from hapi_probe.loader.recent import RecentBatches, made_from
from hapi_probe.loader.waiting import FetchedBatch, WaitingBatches
from hapi_probe.record import Note
from hapi_probe.step import Call, LoadedBatch, RecorderProtocol, Step, StepListener

_UNTRACED = translatable(
    "Some sample indices are -1: the network's input could not be shown to hold the rows of one "
    "watched batch, in their order. Its rows may be mixed, sorted or augmented in the loop."
)
_UNCOLLATED = translatable(
    "Some sample indices are -1: the samples could not be followed through collate_fn by their "
    "values. To keep them, have it pass on a number that differs between samples, such as an id."
)


class BatchTracker(StepListener):
    """Fills in the `batch` of each call, and the `batch`, `batches` and `batch_size` of each step.

    A call belongs to a batch if its input holds one of the batch's tensors, or values computed from
    them. Comparing values takes time, so it is done only where something is stored or explained.

    A loop that marks nothing passes each batch to `remember`, and looks it up in `waiting`.
    """

    def __init__(self, recorder: RecorderProtocol, may_change: bool) -> None:
        self._recorder = recorder
        self._recent = RecentBatches(may_change)
        self._arrived: collections.deque[LoadedBatch] = collections.deque(
            maxlen=self._recent.maxlen
        )
        self.waiting: WaitingBatches[Any] = WaitingBatches()
        self._hears_early = False
        self._reads_ahead: set[str] = set()  # the modes whose pass has fetched more than it used

    def remember(self, fetched: FetchedBatch) -> None:
        """Record a batch before it can be changed. `on_batch` follows later, or not at all."""
        self._hears_early = True
        self._recent.append(fetched.batch)
        self.waiting.add(fetched)

    def on_batch(self, step: Step | None, batch: LoadedBatch) -> None:
        if self._hears_early:
            self.waiting.take(batch)
        else:
            self._recent.append(batch)
        self._arrived.append(batch)
        if step is not None and not step.inputs:
            step.batch = None if step.calls else self._likely(step)

    def on_step_begin(self, step: Step) -> None:
        step.batch = self._likely(step)
        if not step.inputs:
            step.match_batches = functools.partial(self._match_batches, step)
            return
        step.match_batches = functools.partial(self._match_inputs, step, True)
        step.batch_size = step.batch_size or tensors.first_length(step.inputs) or 0
        self._match_inputs(step, self._matters(step))

    def on_forward(self, step: Step, call: Call) -> None:
        if not step.inputs:
            call.size = tensors.first_length([*call.args, call.kwargs]) or 0
            self._trace_call(step, call, self._matters(step))
        else:
            call.size, call.batch = step.batch_size, step.batch if call is step.calls[0] else None

    def on_step_end(self, step: Step) -> None:
        arrived = [batch for batch in self._arrived if batch.mode == step.mode]
        self._arrived.clear()
        if len(arrived) > 1:
            self._reads_ahead.add(step.mode)
        if step.batch is not None and not step.batches:  # no call was seen
            step.batches = [step.batch]
        step.batch_size = step.batch_size or _size(step, arrived, step.mode in self._reads_ahead)
        is_untraced = not step.batches and any(b.indices is not None for b in arrived)
        if step.recorded and (is_untraced or any(b.has_lost_rows for b in arrived)):
            self._recorder.emit(Note(translated(_UNTRACED)))
        if step.recorded and any(b.indices is not None and -1 in b.indices for b in step.batches):
            self._recorder.emit(Note(translated(_UNCOLLATED)))

    def set_aside(self) -> Callable[[], None]:
        """Remove the running step's batches, and return a function that restores them."""
        arrived = list(self._arrived)
        self._arrived.clear()
        return functools.partial(self._arrived.extend, arrived)

    def end_plain_step(self, rows: int) -> bool:
        """End a plain step of `rows` samples. Return False, and change nothing, if that is unsure.

        It is unsure if `rows` is 0, if several batches arrived, or if the batch has another size.
        """
        arrived = self._arrived
        if not rows or len(arrived) > 1 or (arrived and arrived[0].size != rows):
            return False
        arrived.clear()
        return True

    def on_step_error(self, step: Step, error: BaseException) -> None:
        self._arrived.clear()

    def on_pass_end(self, mode: str) -> None:
        self._reads_ahead.discard(mode)

    def _matters(self, step: Step) -> bool:
        """Return True if it is worth comparing values to find the batches of `step`."""
        return step.recorded or any(batch.padding is not None for batch in self._arrived)

    def _likely(self, step: Step) -> LoadedBatch | None:
        """Return the step's batch if the loop takes exactly one batch per step; otherwise None."""
        if len(self._arrived) != 1 or step.mode in self._reads_ahead:
            return None
        return self._arrived[0] if self._arrived[0].mode == step.mode else None

    def _find(self, step: Step, given: list[Any], by_value: bool) -> LoadedBatch | None:
        loaders = {id(batch.source) for batch in self._arrived if batch.mode == step.mode}
        if not self._recent or len(loaders) > 1:  # an index would not say of which dataset
            return None
        found = self._recent.by_identity(given)
        if found is not None and not self._recent.agrees(given, found, by_value):
            return None
        if found is None and by_value:
            found = self._recent.by_value(given, self._likely(step))
        return found if found is not None and found.mode == step.mode else None

    def _match_inputs(self, step: Step, by_value: bool) -> None:
        if not step.batches:
            step.batch = self._find(step, tensors.arrays_in(step.inputs), by_value)
            step.batches = [] if step.batch is None else [step.batch]
            for call in step.calls[:1]:
                call.batch = step.batch

    def _match_batches(self, step: Step) -> None:
        for call in step.calls:
            if call.batch is None:
                self._trace_call(step, call, True)

    def _trace_call(self, step: Step, call: Call, by_value: bool) -> None:
        given = tensors.arrays_in([*call.args, *call.kwargs.values()])
        # If one input is a batch's own tensor, `by_value` also compares the other inputs.
        is_held = by_value and self._recent.by_identity(given) is not None
        batch = self._find(step, given, is_held)
        for earlier in step.calls[-8:-1] if batch is None else ():
            # One network may feed another, as an encoder feeds a head.
            outputs = tensors.arrays_in(earlier.output) if earlier.batch is not None else []
            if any(one is output for one in given for output in outputs) or (
                outputs and made_from(list(map(tensors.as_numbers, given)), outputs, earlier.size)
            ):
                batch = earlier.batch
        call.batch = batch = batch or (
            self._find(step, given, True) if by_value and not is_held else None
        )
        if batch is not None:
            call.size = batch.size
            step.batches += [] if batch in step.batches else [batch]
        is_alone = step.batches == [self._likely(step)]
        step.batch = batch if is_alone and all(c.batch is batch for c in step.calls) else None


def _size(step: Step, arrived: list[LoadedBatch], reads_ahead: bool) -> int:
    """Return the number of samples in a step, even if some calls were matched to no batch."""
    sizes = [call.size for call in step.calls]
    if len({id(batch.source) for batch in (*arrived, *step.batches)}) > 1:
        return next(filter(None, sizes), 0)
    if len(step.batches) < len(arrived) == len(sizes) > 1:  # gradients are accumulated
        return sum(batch.size for batch in arrived)
    if step.batches:
        return sum(batch.size for batch in step.batches)
    if len(arrived) == 1 and not reads_ahead:
        return arrived[0].size
    return next(filter(None, sizes), 0)

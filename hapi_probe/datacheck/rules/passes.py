"""Passes over a loader that give too few batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hapi_probe import text
from hapi_probe.bridge.loader.source import Source, length_of
from hapi_probe.datacheck.problem import Problem


class EndedPass(NamedTuple):
    """A pass over a loader that ended without an error."""

    source: Source
    split: str
    batches: int
    rows: float | None = None  # infinite if they cannot be counted; None if nobody is to judge them
    gave_batches_before: bool = False


def early_end(ended: EndedPass) -> Iterator[Problem]:
    """A sampler's length is often a guess, so only a pass of under half the data counts."""
    source, batches, rows = ended.source, ended.batches, ended.rows
    if not batches or rows is None or source.overrides_iter or source.sampler is None:
        return
    promised, size = length_of(source.sampler) or 0, length_of(source.dataset) or 0
    if 2 * batches < promised and 2 * rows < size and promised != rows:
        what = f"ended after {batches:,} of the {promised:,} batches that its sampler announced."
        yield Problem(
            what, [f"Fix: check __iter__ and __len__ of {type(source.sampler).__name__}."]
        )


def empty_epoch(ended: EndedPass) -> Iterator[Problem]:
    """An error where nothing would ever be trained, and otherwise a warning."""
    if ended.batches:
        return
    source = ended.source
    size, rows = length_of(source.dataset), getattr(source.sampler, "batch_size", None)
    drops = source.drop_last or getattr(source.sampler, "drop_last", False)
    if ended.gave_batches_before:
        lines = [
            "It gave batches before.",
            "Fix: make __iter__ start afresh; a generator is used up.",
        ]
    elif drops and size and rows:
        lines = [
            f"With drop_last=True, {text.counted(size, 'sample')} never fill a batch of {rows}."
        ]
        lines.append("Fix: use a smaller batch_size, or drop_last=False.")
    elif size == 0:
        lines = [
            "It is empty: its __len__ is 0.",
            "Fix: check the path and the filter that fill it.",
        ]
    elif drops and rows:
        lines = [f"With drop_last=True, fewer than {rows} samples make no batch."]
    else:
        lines = [f"The {'stream' if source.stream else 'sampler'} is empty, or was used up before."]
    fatal = ended.split == "train" and not ended.gave_batches_before
    yield Problem("gives no batch, so the epoch is empty.", lines, fatal=fatal)

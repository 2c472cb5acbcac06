"""Facts from the data check and the loaders' guard. Some come from trial reads and runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hapi_probe.common.lines import Line
from hapi_probe.common.text import sentence

Path = tuple[Any, ...]  # the indices and keys that lead to a field in a sample
_FEWEST_ROWS = 4
_INDICES_SHOWN = 100


def field_name(path: Path) -> str:
    """Return a field's name for messages, such as "field 0['image']"."""
    head, *rest = path or (0,)
    return sentence("field {name}", name=repr(head) + "".join(f"[{key!r}]" for key in rest))


class Where(NamedTuple):
    """A split, a sample or a sample's field. Its `str` is the subject of a message."""

    split: str
    index: int | None = None  # type: ignore[assignment]
    file: str | None = None
    path: Path | None = None
    key: str | None = None  # the sample's key, if that is not an index

    def __str__(self) -> str:
        words = sentence("{split} sample {index}", split=self.split, index=self.index)
        if self.index is None:
            words = sentence("{split} data", split=self.split)
        words += "" if self.file is None else f" ({self.file})"
        if self.path is not None:
            words = sentence("{data}, {field}", data=words, field=field_name(self.path))
        return (
            words if self.key is None else sentence("{data} at key {key}", data=words, key=self.key)
        )


class Found(NamedTuple):
    """The samples that share one fault. If they are many, `indices` holds only some of them."""

    total: int = 1
    indices: Sequence[int] = ()
    looked_at: int = 0

    def __str__(self) -> str:
        if self.total < 2 or not self.indices:
            return ""
        if self.total == self.looked_at:
            return sentence(
                "All {total:,} samples that were tried have this fault.", total=self.total
            )
        shown = ", ".join(map(str, self.indices[:_INDICES_SHOWN]))
        if rest := self.total - min(len(self.indices), _INDICES_SHOWN):
            shown = sentence("{indices} and {rest:,} more", indices=shown, rest=rest)
        if self.looked_at < self.total:
            return sentence(
                "Found in {total:,} samples so far: {shown}.", total=self.total, shown=shown
            )
        return sentence(
            "Found in {total:,} of the {looked_at:,} samples that were looked at: {shown}.",
            total=self.total,
            looked_at=self.looked_at,
            shown=shown,
        )


@dataclass(frozen=True)
class SampleFact:
    """The base class of facts about a sample. `found` merges those of one class and field."""

    where: Where
    found: Found = field(default=Found(), kw_only=True)


@dataclass(frozen=True)
class SharedBuffer(SampleFact):
    """A sample changed while later ones were read, or all hold one array under different labels."""

    is_overwritten: bool


@dataclass(frozen=True)
class ChangedByReading(SampleFact):
    """Reading the sample again changed what the dataset stores."""


@dataclass(frozen=True)
class ReadStopped(SampleFact):
    """A read raised StopIteration at `line`, or a `collate_fn` of this name returned None."""

    line: Line | None = None
    collate_fn: str | None = None
    batch: str | None = None  # the batch's samples, if no single one causes it


@dataclass(frozen=True)
class NonFiniteSample(SampleFact):
    """A sample makes the loss or a gradient non-finite. `value` is None if the sample is finite."""

    row: int | None = None  # in its batch, where its index is not known
    value: float | None = None
    position: list[int] | None = None
    is_from_step: bool = False  # found in a real step, not in the trial


@dataclass(frozen=True)
class OutOfRange(SampleFact):
    """A sample has a label, or an id for the embedding `table`, outside 0 to `size` - 1."""

    value: int
    size: int
    table: str | None  # the embedding's description; None for a label


@dataclass(frozen=True)
class LossShapes(SampleFact):
    """The loss took a prediction and a target of different shapes, by broadcasting them."""

    loss: str
    prediction: list[int]
    target: list[int]
    joint: list[int]  # the broadcast shape
    # The loss compares value by value: it is a known Paddle loss, or the trial has shown it.
    is_elementwise: bool


class EndedPass(NamedTuple):
    """A pass over a loader that ended without an error."""

    split: str
    batches: int
    rows: float | None  # infinite if they cannot be counted; None if they are not to be checked
    gave_batches_before: bool
    size: int | None  # of the dataset
    is_stream: bool
    sampler: str | None  # its class; None if there is none or the loader overrides `__iter__`
    announced: int  # the sampler's number of batches, or 0
    full_batch: int | None  # the batch size, if shorter batches are dropped


class WorkerMarks(NamedTuple):
    """The fingerprints of the first samples that each worker read: `batches[worker][batch]`."""

    split: str
    batches: dict[int, list[list[bytes]]]
    workers: int
    is_stream: bool


class Draws(NamedTuple):
    """The use of random numbers in reading the training data, over its first one or two passes."""

    # By (pass, worker): the starting state of each generator that its first batch drew from.
    starts: dict[tuple[int, int], dict[str, int]]
    repeats: list[bool]  # for each sample that was read in both passes, whether it was the same
    random_steps: list[str]  # the transforms that would change some of a few dozen images
    generators: list[str]  # the generators used in reading, if the dataset stores its samples


class FailedRead(NamedTuple):
    """A read during which the user's code caught an exception."""

    where: Where
    error: str
    is_replaced: bool  # the dataset then returned the sample of another index
    first_field: bytes | None  # a fingerprint of the first field, if reading a file failed


class FailedReads(NamedTuple):
    """The failed reads among those that the data check made."""

    failed: list[FailedRead]
    reads: int
    is_full: bool  # it was a full check, not a quick one


class Stall(NamedTuple):
    """A wait for a batch, or in the trial for a sample, has lasted longer than `patience`."""

    where: Where
    seconds: float
    worker: int | None
    in_trial: bool
    stack: list[str]  # the reader's calls, from where it enters the user's code


class Resumed(NamedTuple):
    """The batch that a `Stall` waited for has arrived."""


class ClassMaps(NamedTuple):
    """The {class name: number} dicts of two datasets of the same type, by attribute name."""

    train: dict[str, dict[str, int]]
    other: dict[str, dict[str, int]]


class SharedSamples(NamedTuple):
    """The samples that an evaluation split shares with the training split, after whole passes."""

    first: Where  # the first shared sample
    twins: dict[int, int]  # evaluation index -> index of the same sample in training
    evaluated: int
    unseen: int  # training samples that were dropped, or are another rank's
    # It is the only evaluation, is small beside the training set, and is no Subset of that.
    looks_held_out: bool


@dataclass
class Scale:
    """Statistics of the values of one floating-point input field."""

    shape: tuple[int, ...]
    rows: np.ndarray  # for each sample: the minimum, maximum, mean and standard deviation
    channels: np.ndarray  # for each channel: some of its values

    def median(self, column: int) -> float:
        """Return the median of a column of `rows`: 0 is min, 1 is max, 2 is mean and 3 is std."""
        return float(np.median(self.rows[:, column]))

    @property
    def peaks(self) -> np.ndarray:
        """The largest magnitude in each sample."""
        return np.abs(self.rows[:, :2]).max(1)

    @property
    def is_image(self) -> bool:
        return channel_axis(self.shape) is not None

    @property
    def span(self) -> str:
        return sentence(
            "from {low:.4g} to {high:.4g}", low=self.rows[:, 0].min(), high=self.rows[:, 1].max()
        )


@dataclass
class Scales:
    """The `Scale` of each input of one split, and the (mean, std) of its Normalize transforms."""

    split: str = "train"
    normalize: list[tuple[Any, Any]] | None = None
    fields: dict[Path, Scale] = field(default_factory=dict)

    def with_enough_rows(self) -> dict[Path, Scale]:
        return {path: each for path, each in self.fields.items() if len(each.rows) >= _FEWEST_ROWS}


class TwoScales(NamedTuple):
    """The scales of the training data and of another split."""

    train: Scales
    other: Scales
    are_inputs: bool = False  # they are of what the network was given, and not of the datasets


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the channel axis of one image's `shape`, or None if it does not look like an image."""
    if len(shape) == 3:
        for axis, sides in ((0, shape[1:]), (2, shape[:2])):
            if shape[axis] in (1, 3, 4) and min(sides) >= 6:
                return axis
    return None

"""The records that a session stores, in plain Python and NumPy, so that readers need no Paddle.

`Event` lists every record that `Recorder.emit` accepts. The main one is `FinishedStep`, which holds
an `Entry` for each captured tensor. The constants name the modes, kinds and columns of a run.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hapi_probe.common.text import listing

MODES = ("train", "eval", "predict")
KINDS = ("outputs", "inputs", "gradients", "weights", "weight_gradients")
# These kinds are the same on every rank, so only rank 0 records them.
WEIGHT_KINDS = ("weights", "weight_gradients")
GRADIENTS = ("gradients", "weight_gradients")
# A kind that the Probe adds by itself. Its two series are "batch" and "weights".
FINGERPRINTS = "fingerprints"
TIMES = ("data_seconds", "compute_seconds", "probe_seconds")
STEP_COLUMNS = ("step", "epoch", "segment", "batch_size", "train_step")
EPOCH_COLUMNS = ("seconds", "samples_per_second")
# These are the same for all steps of a pass, and a reader adds them to each table.
PASS_COLUMNS = ("dataset", "train_epoch")
# The process's resident memory, and that of the tensors on its device. Few steps have them.
MEMORY = ("host_memory_bytes", "device_memory_bytes")
# A metric may also have one of these names. Readers then add the suffix "_metric" to it.
SHARED_NAMES = frozenset((*PASS_COLUMNS, *MEMORY))
# Every column of a table of steps or epochs that is not in here is a metric.
RESERVED_COLUMNS = frozenset((*STEP_COLUMNS, *SHARED_NAMES, *TIMES, *EPOCH_COLUMNS))
# The names of the sets of previews, apart from each mode's `hardest_set`.
ORDINARY, NAMED, SUSPECTS = "ordinary", "named", "suspects"
NON_FINITE = "non-finite"  # the code of the finding for a NaN or an infinity
# A scalar's name is the folder of its VisualDL log (or `PROBE_LOG`), and its tag.
ScalarName = tuple[str, str]
PROBE_LOG = ""
# A run's hyperparameters, by names such as "optimizer.beta1". Each value is plain JSON.
Settings = dict[str, Any]
SCALAR_ROW = np.dtype([("series", np.int32), ("step", np.int64), ("value", np.float64)])
HARDEST_KEPT = 24  # the number of samples with the highest losses that get previews
CLASSES = "classes"  # the `dtype` of an excerpt that holds the classes with the highest scores
BINS = 64  # of a histogram
MAX_DIMENSIONS = 9  # Paddle's own limit
# `ABSENT` is a NaN with a special payload, and marks a metric that was not logged. An average skips
# it, while a metric that was logged as NaN makes the average NaN.
_ABSENT_BITS = 0x7FF8_0000_0000_0001
ABSENT = float(np.array(_ABSENT_BITS, np.int64).view(np.float64))
# An array that comes from Paddle takes a page of memory more than its values.
_OVERHEAD_BYTES = 4096
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # holds the bits, since NumPy has no bfloat16


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    """Return the float32 values of an array of bfloat16 bit patterns."""
    wide = bits.astype(np.uint32)
    wide <<= np.uint32(16)
    return wide.view(np.float32)


def is_absent(column: np.ndarray) -> np.ndarray:
    """Return a mask of the values that are `ABSENT`, as opposed to any other NaN."""
    return column.view(np.int64) == _ABSENT_BITS


def hardest_set(mode: str) -> str:
    """Return the name of the set of previews of the samples with the highest losses in `mode`."""
    return f"hardest_{mode}"


def is_learning_rate(metric: str) -> bool:
    """Return True for `lr`, the first optimizer's learning rate, and for `lr_1`, `lr_2`..."""
    return re.fullmatch(r"lr(_\d+)?", metric) is not None


_SPLIT_WORDS = {"train", "val", "valid", "eval", "evaluate", "dev", "test"}
_SCORE_WORDS = {"acc", "accuracy", "precision", "recall", "auc", "f1", "iou", "miou", "dice"}
_SCORE_ENDINGS = {"top", "score", "macro", "micro", "mean", "coef", "roc"}


def better_direction(metric: str) -> int:
    """Return 1 if a higher value is better, -1 if a lower one is, and 0 if that is not known."""
    words = re.findall(r"f1|[a-z]+", metric.lower())
    if "loss" in words:  # also in `dice_loss`
        return -1
    named = [word for word in words if word not in _SPLIT_WORDS]
    return int(bool(named) and named[0] in _SCORE_WORDS and set(named[1:]) <= _SCORE_ENDINGS)


def is_mean_over_samples(metric: str) -> bool:
    """Return True if a pass's value is its batches' mean: a loss, accuracy or learning rate."""
    return re.fullmatch(r"(loss|acc)(_\w+)?", metric) is not None or is_learning_rate(metric)


class Summary(NamedTuple):
    """A tensor's statistics. `min` to `std` cover its finite values, and are NaN if it has none."""

    count: float  # type: ignore[assignment]
    min: float
    max: float
    mean: float
    abs_mean: float
    std: float
    zero_share: float
    nonfinite: float


class Digest(NamedTuple):
    """The statistics that are stored for a tensor, whether or not its values are stored too."""

    summary: Summary
    histogram: np.ndarray  # BINS counts, between the summary's min and max
    active: np.ndarray | None = None  # for an activation layer: how often each unit was active


@dataclass(slots=True)
class Entry:
    """One captured tensor of one step: a layer's output, a gradient, a weight or a tap.

    The entries of one mode, `name` and `kind` form a series. Tensors on the host are copied to
    `whole`, from which the writer thread computes `digest`.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    dtype: str  # Paddle's dtype; bfloat16 values are held as float32
    layer_class: str = ""
    whole: np.ndarray | None = None  # the tensor, until it is summarised
    kept: np.ndarray | None = None  # the values to store, after `reduce` and `max_rows`
    digest: Digest | None = None
    batch_first: bool = False  # the rows of `kept`, or else of the tensor, are the samples
    first_sample: int = 0  # the row of its batch in the step's `samples`; -1 if not known
    call: int = 0  # the `id` of the `Call` that gave it, if any did
    unit_axis: int = -1  # the axis of the layer's units or channels
    trainable: bool = False
    # For fingerprints: each row of `kept` that the writer has to compute, with its array.
    unread: Sequence[tuple[int, np.ndarray]] = ()

    @property
    def activation(self) -> str:
        """The layer's class if this entry is a layer's output, or else ""."""
        return self.layer_class if self.kind == "outputs" else ""

    @property
    def nbytes(self) -> int:
        arrays = [self.whole, None if self.kept is self.whole else self.kept]
        arrays += [array for _, array in self.unread]
        return _OVERHEAD_BYTES + sum(a.nbytes + _OVERHEAD_BYTES for a in arrays if a is not None)


@dataclass(slots=True)
class Samples:
    """A value for each sample of a step's batches. A value that is not known is -1 or NaN."""

    index: np.ndarray
    loss: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    source: np.ndarray | None = None  # if recorded: the index in the dataset behind any Subset


@dataclass(slots=True)
class FinishedStep:
    """The record of a step that has ended, which the writer thread stores.

    `Passes.add` makes it from the running `Step`. Every step has metrics and times. Only a recorded
    step has `entries`, and only a recorded step or an evaluation step has `samples`.
    """

    mode: str
    step: int
    epoch: int
    train_step: int  # the number of training steps before this one
    batch_size: int
    metrics: dict[str, float]
    seconds: tuple[float, float, float] = (0.0, 0.0, 0.0)  # as in TIMES
    entries: list[Entry] = field(default_factory=list)
    samples: Samples | None = None
    dataset: int = -1  # the number of its pass's dataset, once that is known
    rules: Any = None  # the `RuleSet` that is to read its summaries
    memory: tuple[float, float] | None = None  # as in MEMORY, if it was sampled


@dataclass(slots=True)
class PassEnd:
    """The record of the end of a pass, which is one epoch of one mode.

    `seconds` is the time after the pass's last step, split as in TIMES. `metrics` holds what each
    metric's own `accumulate` returned for the whole pass. If the loop calls `accumulate` later, the
    values follow in another PassEnd of the same epoch.
    """

    mode: str
    epoch: int
    seconds: tuple[float, float, float] = (0.0, 0.0, 0.0)
    metrics: dict[str, float] = field(default_factory=dict)
    dataset: int = -1


@dataclass(frozen=True)
class Finding:
    """Something that went wrong in a run."""

    code: str
    message: str
    layer: str | None = None
    step: int | None = None
    samples: list[int] = field(default_factory=list)
    mode: str = "train"
    fix: str | None = None  # what to do about it, which `message` also says
    line: str | None = None  # the user's file, line number and code, where that is known

    @property
    def evidence(self) -> list[str]:
        """The lines of `message`, without the one that gives the fix."""
        lines = filter(None, map(str.strip, self.message.split("\n")))
        return [line for line in lines if not (self.fix and line.endswith(self.fix))]

    @property
    def key(self) -> str:
        """A short hash by which a `Preview` refers to this finding."""
        text = f"{self.mode} {self.code} {self.message}".encode("utf-8", "backslashreplace")
        return hashlib.sha256(text).hexdigest()[:12]


@dataclass(slots=True)
class Note:
    """A message for `run.notes`, which says what was asked for and is not in the run."""

    text: str
    marks_incomplete: bool = False
    explains_losses: bool = False  # it says why single samples have no loss, for `Run.hardest`


@dataclass(frozen=True)
class Lack:
    """A note that some `names` have no series of these `kinds`, in `mode` or else in any mode.

    A later call of `fit` may record them. So a reader puts only the names that are still missing in
    place of the `{}` in `text`.
    """

    text: str
    names: Sequence[str]
    kinds: Sequence[str] = KINDS
    mode: str | None = None

    def __str__(self) -> str:
        return self.text.replace("{}", listing(map(repr, self.names), 50), 1)


@dataclass(slots=True)
class MarkerField:
    """A new value for one field of this rank's `Marker`, such as the error that ended the run."""

    name: str
    value: Any


@dataclass(slots=True)
class Scalars:
    """Points that the script has sent to VisualDL or to `probe.log`, in the order of sending."""

    rows: np.ndarray  # of SCALAR_ROW
    names: dict[int, ScalarName]  # by the numbers in the column `series`


@dataclass(slots=True)
class Bundle:
    """Named arrays and JSON attributes that are stored once, such as a step to replay."""

    name: str
    arrays: dict[str, np.ndarray]
    attributes: dict[str, Any]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes + _OVERHEAD_BYTES for array in self.arrays.values())


@dataclass(slots=True)
class Trace:
    """A profiler's trace, as a file for the dashboard's folder."""

    file_name: str
    content: bytes

    @property
    def nbytes(self) -> int:
        return len(self.content)


@dataclass(slots=True)
class Excerpt:
    """A small part of one field of a sample: a downsampled image, or the field's first values."""

    role: str  # "input", "label" or "prediction"
    shape: tuple[int, ...]  # of the whole field
    dtype: str
    values: Any  # an image is [channels, height, width]
    is_image: bool = False
    changed_in_place: bool = False  # the tensor was modified after the network got it


@dataclass(slots=True, eq=False)
class Preview:
    """Excerpts and the file name of one sample, for display. An unknown `step` or `index` is -1."""

    mode: str
    step: int
    index: int
    excerpts: list[Excerpt]
    file: str | None = None
    loss: float = math.nan
    finding: str | None = None  # the `key` of the finding that names this sample
    normalised_by: tuple[np.ndarray, np.ndarray] | None = None  # the dataset's mean and std
    classes: dict[int, str] = field(default_factory=dict)
    words_of: Callable[[list[int]], list[str] | None] = lambda ids: None  # decodes token ids
    stored: dict[str, Any] | None = None  # its JSON form, once the writer has encoded it


@dataclass(slots=True)
class Previews:
    """A named set of previews. It replaces the last set of that name, unless that is `NAMED`."""

    name: str
    step: int  # a step of the pass that they come from
    samples: list[Preview]
    classes: dict[int, str] = field(default_factory=dict)


SUSPECT_ROW = np.dtype(
    [(name, "i4") for name in ("index", "label", "suggested")]
    + [(name, "f4") for name in ("margin", "weight", "votes")]
)


@dataclass(slots=True)
class SuspectRows:
    """The ranking of likely wrong labels: a SUSPECT_ROW for each training sample seen so far.

    `is_new` means that the rows start a new ranking, as for another dataset.
    """

    rows: np.ndarray
    is_new: bool

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes


@dataclass(slots=True)
class SuspectFiles:
    """The file names of the ranked dataset's next samples, in the order of their indices."""

    names: list[str]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.names)) + len(self.names)


Event = (
    FinishedStep
    | PassEnd
    | Finding
    | Note
    | Lack
    | MarkerField
    | Bundle
    | Trace
    | SuspectRows
    | SuspectFiles
    | Previews
    | Scalars
)

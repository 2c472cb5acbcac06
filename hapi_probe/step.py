"""A running step, and the interfaces of the objects that follow it.

A `Step` is the live state of one batch, with Paddle's tensors in it. While it runs, the session
sends its events to each `StepListener`, and the listeners fill it in. When it ends, the session
turns it into a `record.FinishedStep`, which is what gets stored. Listeners report anything else,
such as a note or a fault, through `RecorderProtocol`.

Only *inspected* steps go to the listeners. Most training steps are *plain*: they are only checked
for a NaN, and add a row of metrics. `schedule.py` decides which is which.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from hapi_probe.record import Entry, Event, Finding, Lack, Samples, Settings

if TYPE_CHECKING:
    from paddle import Model, Tensor
    from paddle.amp import GradScaler
    from paddle.nn import Layer
    from paddle.optimizer import Optimizer

    from hapi_probe.bridge.transfer import DeviceQueue
    from hapi_probe.rules.runner import RuleSet, Runner

_CALLS_KEPT = 10
_VALUES_KEPT = 1 << 23  # the most input values to keep of a step's earlier calls


@dataclass
class TrainingSetup:
    """What is being trained. `model` is None outside hapi, and `network` for a bare program."""

    network: Layer
    optimizers: Sequence[Optimizer] = ()
    model: Model = None
    loss: Callable[..., Any] | None = None
    static: bool = False

    @property
    def in_train_mode(self) -> bool:
        """Whether the next training step will run in train mode.

        hapi sets the mode inside the step, so this is always True for a `Model`.
        """
        return self.model is not None or self.static or bool(self.network.training)


@dataclass(eq=False)
class TrainedParts:
    """The layers that a training step trained, held weakly, and the settings that it used."""

    layers: weakref.WeakSet[Layer]  # the layers that have trainable weights of their own
    has_layers: bool  # `layers` was not empty, even if the script has dropped them since
    optimizers: list[Settings]
    settings: Settings  # of the network and the batch


@dataclass(eq=False, slots=True)
class LoadedBatch:
    """A batch from a watched loader, and what is known of its rows.

    A watched loader is our wrapper around the user's loader; see `loader/watched.py`.
    """

    value: Any  # the batch itself, or None once it is released
    size: int
    source: Any  # a `Source`, which identifies the loader without keeping its dataset alive
    mode: str
    indices: np.ndarray | None = None  # each row's index in the dataset, or -1
    positions: np.ndarray | None = None  # `indices`, or the rows' positions in a stream
    padding: np.ndarray | None = None  # a mask of the rows that only pad this rank's data
    has_nonfinite: bool = False  # the reader found a NaN or an infinity, if it checked
    # Of each field of ids, if the reader computed them.
    extremes: dict[Any, np.ndarray] | None = None
    has_lost_rows: bool = False  # a generator built it from batches whose indices were known
    first_sample: bytes | None = None  # a hash of the dataset's sample 0, if it is in this batch
    arrays: list[Any] | None = None  # the arrays in `value`, cached on first use
    # The `inplace_version` of each tensor on arrival, by `id`, if the loop may change them.
    versions: dict[int, int] | None = None
    remains: Sequence[Callable[[], Any]] = ()  # weak references to its tensors, once released

    @property
    def real_rows(self) -> np.ndarray | None:
        """The rows that are not padding, or None if all rows count, as they do in training."""
        if self.padding is None or self.mode == "train":
            return None
        return np.flatnonzero(~self.padding)


@dataclass(eq=False, slots=True)
class Call:
    """One call of the network during a step.

    A `partial` call fired no hook of the network, as with `network.encode(x)`. It was detected by a
    sublayer or by a `to_static` function.
    """

    layer: Layer | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    partial: bool = False
    has_gradient: bool = True
    size: int = 0  # its number of rows
    values_so_far: int = 0  # the number of input values in the step's second call up to this one
    batch: LoadedBatch | None = None  # set only if the inputs are known to be that batch's rows
    output: Any = None  # kept only if `Step.keeps_outputs`
    frame: FrameType | None = None  # a frame that is on the stack while the call runs


class Clock:
    """Splits wall time into waiting for data, computing, and the Probe's own work.

    Time inside `with clock:` is the Probe's. Waits are added to `data`, and the rest is computing.
    """

    def __init__(self) -> None:
        self.data = self.probe = self._entered = 0.0
        self._depth = 0
        self.lap_start = time.perf_counter()

    def __enter__(self) -> None:
        if not self._depth:
            self._entered = time.perf_counter()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.probe += time.perf_counter() - self._entered

    @property
    def is_in_probe(self) -> bool:
        """Whether the code that runs now is the Probe's own."""
        return self._depth > 0

    def lap(self) -> tuple[float, float, float]:
        """Return the seconds of data, computing and the Probe since the last call of `lap`."""
        now = time.perf_counter()
        probe = self.probe + (now - self._entered if self._depth else 0.0)
        split = self.data, max(now - self.lap_start - self.data - probe, 0.0), probe
        self.data = self.probe = 0.0
        self.lap_start = self._entered = now
        return split


@dataclass(eq=False, slots=True)
class Step:
    """The state of one running step: a `train_batch`, a `probe.step()` block or an `executor.run`.

    `Steps.begin` creates it, and the loop and the listeners fill it in. After it has ended,
    `Passes.add` copies what is to be stored into a `FinishedStep`.
    """

    mode: str
    number: int  # counted from 0 in each mode, over the whole run
    recorded: bool  # its layers' summaries or tensors are kept
    first_of_pass: bool  # no step of this pass has been recorded yet
    clock: Clock
    # The arguments of `train_batch` and the like, or a program's feed. Both are empty if the script
    # calls the network itself.
    inputs: Sequence[Any] = ()
    labels: Sequence[Any] = ()
    batch_size: int = 0
    outputs: Sequence[Any] = ()  # of a step that has `inputs`, if it `keeps_outputs`
    data: Any = None  # the `Identity` of the dataset that feeds it
    # Set only for a step that began with a `Guess`: its position among its pass's eval steps.
    place: int | None = None
    pass_length: int | None = None  # with `place`: the DataLoader's length, or 0 if not known
    calls: list[Call] = field(default_factory=list)
    batches: list[LoadedBatch] = field(default_factory=list)  # all that are known to have fed it
    batch: LoadedBatch | None = None  # the batch of the whole step, if there is just one
    # Finds the batch of each call that has none yet, by comparing values. This is slow.
    match_batches: Callable[[], None] = lambda: None
    scaler: GradScaler | None = None  # if one has scaled this step's loss
    # Floats, or one-element tensors if reading them now would wait for a device.
    metrics: dict[str, Any] = field(default_factory=dict)
    logged: frozenset[str] = frozenset()  # the names of those that the script has given
    # The loss that a presumed training step has if it proves to be an evaluation.
    loss_if_evaluated: Any = None
    # For each batch, a value for each sample under "loss", "label" and "prediction".
    per_sample: dict[LoadedBatch | None, dict[str, Any]] = field(default_factory=dict)
    # (correct, total), if `acc` may be of other things than the samples, such as tokens.
    hits: tuple[Any, int] | None = None
    # Labels that the script never used, if they were looked for. The list holds one array, or None
    # if no field could be the labels.
    unused_labels: Sequence[np.ndarray | None] = ()
    entries: list[Entry] = field(default_factory=list)  # the captured tensors of a recorded step
    samples: Samples | None = None
    rules: RuleSet | None = None  # the rules that are to read its summaries
    memory: tuple[float, float] | None = None  # as in `record.MEMORY`, if it was sampled
    networks: Sequence[weakref.ref[Layer]] = ()  # that an inspected step has called
    trained: TrainedParts | None = None  # of an inspected training step

    def call_to_forget(self) -> Call | None:
        """Return an earlier call whose tensors should be released now, or None.

        In a long sampling loop, nothing else may hold those tensors. Calls with gradients are kept
        while their inputs are small, because a NaN in accumulated gradients is traced through them.
        """
        if len(self.calls) <= _CALLS_KEPT:
            return None
        old = self.calls[-_CALLS_KEPT]
        return None if old.has_gradient and old.values_so_far <= _VALUES_KEPT else old

    def forget_calls(self) -> None:
        """Release the calls' tensors, since a cycle through a gradient hook is never freed."""
        for call in self.calls:
            call.args, call.kwargs, call.output, call.frame = (), {}, None, None
        self.calls, self.outputs, self.match_batches = [], (), lambda: None

    @property
    def keeps_samples(self) -> bool:
        """Whether the index, loss, label and prediction of each sample are kept."""
        return self.recorded or self.mode == "eval"

    @property
    def keeps_outputs(self) -> bool:
        """Whether the network's outputs are needed: for the samples, or to leave out padding."""
        return self.keeps_samples or (self.batch is not None and self.batch.padding is not None)

    @property
    def rows(self) -> int:
        """The number of rows in the batch that is going through the network."""
        if self.calls and not self.inputs:
            return self.calls[-1].size
        return self.batch_size or (0 if self.batch is None else self.batch.size)


class StepListener:
    """The base class of every feature that follows the inspected steps of a session.

    `Session._listeners_for` lists the listeners, and the `Dispatcher` calls the methods that each
    one overrides, in that order. A typical training step sends these events:

        on_batch, on_step_begin, on_forward, on_before_backward, on_after_backward,
        on_before_update, on_after_update, on_gradients_cleared, on_step_end

    A listener may raise a `ProbeError` to stop training. Other exceptions become notes in the run.
    `step` is None for an event outside an inspected step. A plain step that goes wrong is inspected
    from then on, so its `on_step_begin` and `on_forward` come late.
    """

    def on_batch(self, step: Step | None, batch: LoadedBatch) -> None:
        """Handle a batch that a watched loader has just given to the loop."""

    def on_plain_steps(
        self, metrics: Sequence[dict[str, Any]], updates: Sequence[Optimizer]
    ) -> None:
        """Handle the plain steps that have ended since the last report.

        `metrics` has a dict for each step, and `updates` the optimizer of each update.
        """

    def on_step_begin(self, step: Step) -> None: ...

    def on_forward(self, step: Step, call: Call) -> None:
        """Handle a call of the network, just before it runs."""

    def on_before_backward(self, step: Step | None, losses: Sequence[Tensor]) -> None:
        """Handle the start of a backward pass. `losses` are as they were before AMP's scaling."""

    def on_after_backward(self, step: Step | None) -> None: ...

    def on_before_update(self, step: Step | None, optimizer: Optimizer) -> None: ...

    def on_after_update(self, step: Step | None, optimizer: Optimizer) -> None: ...

    def on_gradients_cleared(self, step: Step | None, owner: Optimizer | Layer) -> None: ...

    def on_step_error(self, step: Step, error: BaseException) -> None:
        """Clean up after a step that raised, and is dropped.

        A step that a `HealthError` stopped gets `on_step_end` instead.
        """

    def on_step_end(self, step: Step) -> None:
        """Add to `step` for the last time: its metrics are set, and it is about to be stored."""

    def on_pass_end(self, mode: str) -> None:
        """Handle the end of a pass, which is one epoch of `mode`."""

    def close(self) -> None:
        """Clean up when no more events will come. This may happen in the middle of a step."""


class Capture(StepListener):
    """The listener that fills in `entries` and `samples` of a recorded step."""

    chosen: Sequence[str] = ()  # the names of the series to record, for the console's first line
    layer_classes: dict[str, str]
    has_recorded = False  # at least one recorded step has ended with this capture

    @property
    def has_unknown_names(self) -> bool:
        """Whether the `layers` option has a name that matches no layer, but may yet be a tap's."""
        return False

    def missing_outputs(self) -> list[str | Lack]:
        """Return a message for each chosen name that never gave a tensor. Called at the end."""
        return []


class RecorderProtocol(Protocol):
    """The part of `Recorder` that listeners use to add to the run and to warn the user.

    It is a protocol so that packages below `session/` need not import that one.
    """

    findings: list[Finding]  # the findings that this run has so far
    runner: Runner  # reports the findings of the rules
    device_queue: DeviceQueue  # values that wait on a device for the next transfer

    @property
    def rank(self) -> int | None:
        """This process's rank, or None if the job has only one process."""

    @property
    def keeps_tensors(self) -> bool:
        """Whether whole tensors can be stored, which stops near `max_bytes`."""

    @property
    def room(self) -> int:
        """The number of bytes of copied tensors that may still be queued for the writer."""

    def emit(self, event: Event) -> None:
        """Add `event`, such as a `Note` or a `Bundle`, to the run."""

    def check_summaries(self) -> None:
        """Wait for the summaries of all finished steps, and give them to the rules."""

    def fault(self, doing: str, error: BaseException) -> None:
        """Report that recording failed: add a note, and mark the run as incomplete.

        Only the first such fault gives a warning, or with `strict=True` a `RecordingError`.
        """

    def check_fault(self, doing: str, error: BaseException) -> None:
        """Report that a check or the dashboard failed. As `fault`, but the run stays complete."""

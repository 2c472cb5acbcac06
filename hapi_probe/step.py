"""A running step, and what may follow one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from hapi_probe.record import Entry, Event, Samples


class Call(NamedTuple):
    """A call of the network."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(slots=True)
class Step:
    """What is known of the running step; the loop fills it in as the step goes."""

    mode: str
    number: int
    recorded: bool
    first_of_pass: bool  # no step of this pass has been recorded yet
    # The watched loader that gave the batch, and what it knows of the batch's rows.
    loader: Any = None
    indices: np.ndarray | None = None
    padding: np.ndarray | None = None
    batch_size: int = 0
    # As given to hapi's `train_batch` and its kin; empty in other loops.
    inputs: Sequence[Any] = ()
    labels: Sequence[Any] = ()
    # Under hapi only on a recorded step; in a plain loop on every step.
    calls: list[Call] = field(default_factory=list)
    outputs: Any = None
    # Floats, or one-element tensors where reading them now would synchronise a device.
    metrics: dict[str, Any] = field(default_factory=dict)
    # Those of earlier steps that are still on a device, to be fetched along with this step.
    held_metrics: Sequence[dict[str, Any]] = ()
    # Tensors or arrays with a value for each sample, under "loss", "label" and "prediction".
    per_sample: dict[str, Any] = field(default_factory=dict)
    # Spent in the Probe's hooks, while the network ran.
    hook_seconds: float = 0.0

    @contextlib.contextmanager
    def in_hook(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.hook_seconds += time.perf_counter() - started


@dataclass
class TrainingSetup:
    """What is being trained: `model` under hapi, and no `network` for a bare static program."""

    network: Any
    optimizers: Sequence[Any] = ()
    model: Any = None
    loss: Any = None
    static: bool = False


class Reporter(Protocol):
    """How the parts on Paddle's side speak to the run and its user."""

    @property
    def rank(self) -> int | None:
        """This process's rank, if there are several."""

    @property
    def keeps_tensors(self) -> bool: ...

    def emit(self, event: Event) -> None:
        """Add a finding, a note, a bundle or a trace to the run."""

    def fault(self, doing: str, error: BaseException) -> None:
        """The Probe itself failed: warn once and mark the run incomplete, or raise if strict."""


class Backend(Protocol):
    """Takes the tensors of recorded steps; it is not called on any other."""

    @property
    def chosen(self) -> Sequence[str]:
        """The names of what is recorded, for the opening line."""

    def layer_classes(self) -> dict[str, str]: ...

    def begin(self, step: Step) -> None: ...

    def finish(self, step: Step) -> tuple[list[Entry], Samples | None]: ...

    def confirm(self) -> None:
        """After a recorded step, raise if it has shown a name in `layers` to be wrong."""

    def release(self) -> None:
        """Undo `begin`, however the step ended."""

    def missing_outputs(self) -> list[str]:
        """At the end, a sentence for whatever was chosen and never gave a tensor."""


class Observer(Protocol):
    """Follows every step, recorded or not."""

    def begin(self, step: Step) -> None: ...

    def end(self, step: Step) -> None:
        """The step ran through, and its metrics are set."""

    def close(self) -> None:
        """The call is over, perhaps in the middle of a step."""

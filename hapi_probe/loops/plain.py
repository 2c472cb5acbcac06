"""Record a loop in which the user marks each step: `with probe.step() as step`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from hapi_probe.bridge import tensors
from hapi_probe.capture.dynamic import DynamicCapture
from hapi_probe.capture.samples.hapi_samples import highest, row_means
from hapi_probe.common.text import sentence
from hapi_probe.errors import OptionError, UnsupportedError
from hapi_probe.loops.attached import Attachment
from hapi_probe.loops.logged import as_number
from hapi_probe.record import RESERVED_COLUMNS, SHARED_NAMES
from hapi_probe.session.recorder import Recorder
from hapi_probe.session.session import Session
from hapi_probe.step import LoadedBatch, Step, TrainingSetup


def attach_network(
    recorder: Recorder,
    network: paddle.nn.Layer,
    optimizers: Sequence[paddle.optimizer.Optimizer],
    verbose: bool,
) -> Attachment:
    """Open a session for `probe.attach(network, *optimizers)`."""
    if not paddle.in_dynamic_mode():
        raise UnsupportedError(
            sentence(
                "In static mode a Layer only builds a program. Use probe.attach(executor, program)."
            )
        )
    for optimizer in optimizers:
        if not (hasattr(optimizer, "step") and hasattr(optimizer, "minimize")):
            raise OptionError(
                sentence(
                    "attach takes one network and then its optimizers, not a {kind}. Put several "
                    "networks in a paddle.nn.LayerDict.",
                    kind=type(optimizer).__name__,
                )
            )
    setup = TrainingSetup(network, optimizers)
    session = Session(recorder, setup, DynamicCapture(setup, recorder.options, recorder), verbose)
    return Attachment(
        session, sentence("Put each inside `with probe.step():`."), has_plain_steps=True
    )


class PlainStep:
    """The context manager that `probe.step()` returns. Its block is one step."""

    def __init__(self, session: Session, mode: str) -> None:
        self._session, self._mode = session, mode
        self._step: Step | None = None

    @property
    def number(self) -> int:
        """This step's number among the steps of its mode."""
        return self._running().number

    @property
    def recorded(self) -> bool:
        """Whether this step is recorded, that is, keeps summaries or tensors."""
        return self._running().recorded

    def __enter__(self) -> PlainStep:
        self._step = self._session.steps.begin(self._mode, can_be_plain=True)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        step, self._step = self._step, None
        if step is self._session.steps.running:
            self._session.steps.end(error)

    def log(self, **values: Any) -> None:
        """Keep numbers or one-element tensors as this step's metrics, such as `loss=loss`.

        `batch_size=n` is not a metric: it overrides the size taken from the network's first input.
        """
        step = self._running()
        step.logged = step.logged.union(values)
        with step.clock:
            for name, value in values.items():
                if name == "batch_size":
                    step.batch_size = int(value)
                elif name in RESERVED_COLUMNS and name not in SHARED_NAMES:  # a reader renames it
                    raise OptionError(
                        sentence(
                            "{name!r} is a column of the Probe's own. Log it by another name.",
                            name=name,
                        )
                    )
                else:
                    step.metrics[name] = as_number("step.log", name, value)

    def samples(self, *, loss: Any = None, label: Any = None, prediction: Any = None) -> None:
        """Keep each sample's own loss, label and prediction, for `run.hardest`.

        Each argument has the batch as its first axis. If a sample has several losses, their mean is
        kept; if it has several scores, the index of the highest. This does nothing on a training or
        prediction step that is not recorded.
        """
        step = self._running()
        for name, given in {"loss": loss, "label": label, "prediction": prediction}.items():
            if given is None or not step.keeps_samples:
                continue
            values = given if tensors.is_tensor(given) else np.asarray(given)
            slices = _batch_slices(step, values.shape[0] if len(values.shape) else -1)
            if not (slices or step.recorded) and len(values.shape):  # a plain step tracks no calls
                slices = [(None, slice(None))]
            if not slices:
                raise OptionError(
                    sentence(
                        "`{name}` has the shape {shape}, and step.samples needs a row for each of "
                        "the batch's {count} samples.",
                        name=name,
                        shape=list(values.shape),
                        count=step.rows,
                    )
                )
            with step.clock, tensors.no_grad_eager():
                if name == "loss":
                    values = row_means(values)
                elif math.prod(values.shape[1:]) > 1:
                    values = highest(values.reshape([step.rows, -1]))
                for batch, rows in slices:
                    own = values if len(slices) == 1 else values[rows]
                    step.per_sample.setdefault(batch, {})[name] = tensors.snapshot(own)

    def _running(self) -> Step:
        if self._step is None:
            raise OptionError(
                sentence("This step is not running. Use it as `with probe.step() as step:`.")
            )
        return self._step


def _batch_slices(step: Step, rows: int) -> list[tuple[LoadedBatch | None, slice]]:
    """Return the batches that an array of `rows` rows describes, each with its slice of the rows.

    They are the latest call's batch, or all of the step's. The list is empty if nothing fits.
    """
    if rows == step.rows:
        return [(step.calls[-1].batch if step.calls else step.batch, slice(None))]
    ends = np.cumsum([0, *(batch.size for batch in step.batches)]).tolist()
    if rows == ends[-1]:
        return [(batch, slice(*ends[n : n + 2])) for n, batch in enumerate(step.batches)]
    return [(None, slice(None))] if rows == step.batch_size else []

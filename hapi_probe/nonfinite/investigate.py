"""From a step that went wrong to a finding and a saved step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import paddle

from hapi_probe.bridge import layers, rerun, tensors
from hapi_probe.bridge.backward import gradient_of
from hapi_probe.bridge.rng import RngState
from hapi_probe.nonfinite import bundles, messages, origin
from hapi_probe.nonfinite.origin import Origin
from hapi_probe.nonfinite.saved_step import SavedCall, SavedStep, has_nonfinite
from hapi_probe.nonfinite.traced_pass import TracedPass
from hapi_probe.record import Bundle, Finding
from hapi_probe.step import Call, Reporter, Step, TrainingSetup
from hapi_probe.text import printable

CODE = "non-finite"
AFTER_UPDATE = (
    "This was traced after the update, which may itself have spoiled the weights: "
    'health="stop" traces before it.'
)


class Calls(list[Call]):
    """A plain step's calls, which notes what each of them starts from."""

    def __init__(self, rng: Callable[[], RngState]) -> None:
        self._rng = rng
        self.noted: list[SavedCall] = []

    def append(self, call: Call) -> None:
        self.noted.append(SavedCall(*call, self._rng(), rerun.current_amp()))
        super().append(call)


@dataclass(slots=True)
class StepState:
    """What is kept of a running step, in case it goes wrong."""

    step: Step
    rng: RngState | None  # under hapi; a plain loop's are in its `Calls`
    statistics: list[tuple[Any, Any]]  # as the step found them
    losses: list[Any] = field(default_factory=list)  # not yet looked at
    loss: float | None = None
    updated: bool = False
    diagnosis: Diagnosis | None = None


@dataclass
class Diagnosis:
    finding: Finding
    kind: str
    bundle: Bundle | None = None
    elsewhere: bool = False  # another rank holds the cause


def untraced(mode: str, number: int, loss: float | None, reason: str) -> Diagnosis:
    message = messages.joined([messages.headline(mode, number, loss, False), reason])
    return Diagnosis(Finding(CODE, message, step=number, mode=mode), "unknown")


def investigate(
    setup: TrainingSetup, state: StepState, reporter: Reporter, *, of_gradient: bool, late: bool
) -> Diagnosis:
    """Trace the step. This never raises, and leaves training as it finds it."""
    step = state.step
    lines = [messages.headline(step.mode, step.number, state.loss, of_gradient)]
    remarks = [AFTER_UPDATE] if late else []
    found, samples, bundle = Origin("unknown"), [], None
    try:
        saved = _saved_step(setup, state)
        pause = contextlib.nullcontext() if step.loader is None else step.loader.paused()
        with pause, rerun.unobserved(saved.network):
            rerun.put(state.statistics)
            bundle = _bundle(saved, setup, step, of_gradient, remarks, reporter)
            found = _origin(saved, of_gradient)
        samples = saved.samples(found.rows)
        lines += messages.explanation(found, saved)
    except Exception as error:
        lines.append(f"It could not be traced: {type(error).__name__}: {printable(error)[:300]}")
    # Gradients and weights are shared, so every rank sees them go bad.
    elsewhere = reporter.rank is not None and (
        (of_gradient and found.kind == "unknown") or (found.kind == "weight" and reporter.rank > 0)
    )
    if elsewhere:
        lines[1:] = ["This rank's batch does not cause it: it probably came from another rank."]
    elif bundle is not None:
        remarks = [*remarks, "replay(run, network, loss) runs this step again."]
    message = messages.joined(lines + remarks)
    finding = Finding(CODE, message, messages.layer_of(found), step.number, samples, step.mode)
    return Diagnosis(finding, found.kind, bundle, elsewhere)


def _origin(saved: SavedStep, of_gradient: bool) -> Origin:
    if not of_gradient:
        return origin.of_loss(TracedPass(saved).run())
    named = layers.named_parameters(saved.network)
    seen = [name for name, parameter in named.items() if has_nonfinite(gradient_of(parameter))]
    return origin.of_gradient(TracedPass(saved, backward=True).run(), seen)


def _saved_step(setup: TrainingSetup, state: StepState) -> SavedStep:
    step, network = state.step, layers.unwrapped(setup.network)
    if state.rng is not None:
        amp = rerun.model_amp(setup.model) if step.mode == "train" else None
        inputs = tuple(paddle.to_tensor(given) for given in step.inputs)
        calls = [SavedCall(network, inputs, {}, state.rng, amp)]
        labels = [paddle.to_tensor(given) for given in step.labels]
    else:
        calls = step.calls.noted if isinstance(step.calls, Calls) else []
        if not calls:
            raise LookupError("the step made no call of the form `network(x)`.")
        labels = _watched_labels(step, calls[0])
    known = step.indices is not None and len(step.indices) == step.batch_size
    indices = step.indices.tolist() if known and step.indices is not None else None
    return SavedStep(network, calls, labels, setup.loss, step.batch_size, indices)


def _watched_labels(step: Step, call: SavedCall) -> list[Any]:
    """The fields of the watched batch that the network was not given."""
    batch = None if step.loader is None else step.loader.latest.batch
    fields = [tensor for _, tensor in tensors.parts(batch)]
    given = {id(tensor) for _, tensor in tensors.parts([call.args, call.kwargs])}
    rest = [tensor for tensor in fields if id(tensor) not in given]
    # If the loop changed the inputs on their way, they are taken to be the first fields.
    rest = rest if len(rest) < len(fields) else fields[len(given) :]
    return [paddle.to_tensor(tensor) for tensor in rest]


def _bundle(
    saved: SavedStep,
    setup: TrainingSetup,
    step: Step,
    of_gradient: bool,
    remarks: list[str],
    reporter: Reporter,
) -> Bundle | None:
    facts = {
        "mode": step.mode,
        "step": step.number,
        "of_gradient": of_gradient,
        "labels_known": setup.model is not None or bool(saved.labels),
        "remarks": remarks,
    }
    try:
        return bundles.to_bundle(saved, facts)
    except Exception as error:
        reporter.fault("saving the step to replay", error)
        return None

"""From a step that went wrong to a finding and a saved step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import paddle

from hapi_probe.bridge import layers, rerun, tensors
from hapi_probe.bridge.backward import gradient_of
from hapi_probe.bridge.generators import Draws
from hapi_probe.capture.step import Call, Reporter, Step, Subject
from hapi_probe.diagnose import origin, saved, wording
from hapi_probe.diagnose.origin import Origin
from hapi_probe.diagnose.scene import Scene, SceneCall, is_spoiled
from hapi_probe.diagnose.trial import Trial
from hapi_probe.record import Bundle, Finding
from hapi_probe.text import printable

CODE = "non-finite"
AFTER_UPDATE = (
    "This was traced after the update, which may itself have spoiled the weights: "
    'health="stop" traces before it.'
)


class Calls(list[Call]):
    """A plain step's calls, which notes what each of them starts from."""

    def __init__(self, draws: Callable[[], Draws]) -> None:
        self._draws = draws
        self.noted: list[SceneCall] = []

    def append(self, call: Call) -> None:
        self.noted.append(SceneCall(*call, self._draws(), rerun.current_amp()))
        super().append(call)


@dataclass(slots=True)
class Evidence:
    """What is kept of a running step, in case it goes wrong."""

    step: Step
    draws: Draws | None  # under hapi; a plain loop's are in its `Calls`
    statistics: list[tuple[Any, Any]]  # as the step found them
    losses: list[Any] = field(default_factory=list)  # not yet looked at
    loss: float | None = None
    updated: bool = False
    verdict: Verdict | None = None


@dataclass
class Verdict:
    finding: Finding
    kind: str
    bundle: Bundle | None = None
    elsewhere: bool = False  # another rank holds the cause


def untraced(mode: str, number: int, loss: float | None, reason: str) -> Verdict:
    message = wording.joined([wording.headline(mode, number, loss, False), reason])
    return Verdict(Finding(CODE, message, step=number, mode=mode), "unknown")


def investigate(
    subject: Subject, evidence: Evidence, reporter: Reporter, *, of_gradient: bool, late: bool
) -> Verdict:
    """Trace the step. This never raises, and leaves training as it finds it."""
    step = evidence.step
    lines = [wording.headline(step.mode, step.number, evidence.loss, of_gradient)]
    remarks = [AFTER_UPDATE] if late else []
    found, samples, bundle = Origin("unknown"), [], None
    try:
        scene = _scene(subject, evidence)
        pause = contextlib.nullcontext() if step.loader is None else step.loader.paused()
        with pause, rerun.unobserved(scene.network):
            rerun.put(evidence.statistics)
            bundle = _bundle(scene, subject, step, of_gradient, remarks, reporter)
            found = _origin(scene, of_gradient)
        samples = scene.samples(found.rows)
        lines += wording.explanation(found, scene)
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
    message = wording.joined(lines + remarks)
    finding = Finding(CODE, message, wording.layer_of(found), step.number, samples, step.mode)
    return Verdict(finding, found.kind, bundle, elsewhere)


def _origin(scene: Scene, of_gradient: bool) -> Origin:
    if not of_gradient:
        return origin.of_loss(Trial(scene).run())
    named = layers.named_parameters(scene.network)
    seen = [name for name, parameter in named.items() if is_spoiled(gradient_of(parameter))]
    return origin.of_gradient(Trial(scene, backward=True).run(), seen)


def _scene(subject: Subject, evidence: Evidence) -> Scene:
    step, network = evidence.step, layers.unwrapped(subject.network)
    if evidence.draws is not None:
        amp = rerun.model_amp(subject.model) if step.mode == "train" else None
        inputs = tuple(paddle.to_tensor(given) for given in step.inputs)
        calls = [SceneCall(network, inputs, {}, evidence.draws, amp)]
        labels = [paddle.to_tensor(given) for given in step.labels]
    else:
        calls = step.calls.noted if isinstance(step.calls, Calls) else []
        if not calls:
            raise LookupError("the step made no call of the form `network(x)`.")
        labels = _watched_labels(step, calls[0])
    known = step.indices is not None and len(step.indices) == step.batch_size
    indices = step.indices.tolist() if known and step.indices is not None else None
    return Scene(network, calls, labels, subject.loss, step.batch_size, indices)


def _watched_labels(step: Step, call: SceneCall) -> list[Any]:
    """The fields of the watched batch that the network was not given."""
    batch = None if step.loader is None else step.loader.latest.batch
    fields = [tensor for _, tensor in tensors.parts(batch)]
    given = {id(tensor) for _, tensor in tensors.parts([call.args, call.kwargs])}
    rest = [tensor for tensor in fields if id(tensor) not in given]
    # If the loop changed the inputs on their way, they are taken to be the first fields.
    rest = rest if len(rest) < len(fields) else fields[len(given) :]
    return [paddle.to_tensor(tensor) for tensor in rest]


def _bundle(
    scene: Scene,
    subject: Subject,
    step: Step,
    of_gradient: bool,
    remarks: list[str],
    reporter: Reporter,
) -> Bundle | None:
    facts = {
        "mode": step.mode,
        "step": step.number,
        "of_gradient": of_gradient,
        "labels_known": subject.model is not None or bool(scene.labels),
        "remarks": remarks,
    }
    try:
        return saved.to_bundle(scene, facts)
    except Exception as error:
        reporter.fault("saving the step to replay", error)
        return None

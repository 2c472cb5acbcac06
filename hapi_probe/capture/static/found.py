"""The loss, the accuracy and the samples of a static program that was found automatically."""

from __future__ import annotations

import collections
import math
import re
from typing import Any, NamedTuple

import numpy as np

from hapi_probe.bridge.static import ir
from hapi_probe.capture.samples.hapi_samples import highest
from hapi_probe.capture.samples.loop_labels import Answers, is_reordered
from hapi_probe.capture.static.fetched import Values
from hapi_probe.capture.static.program import ProgramCapture
from hapi_probe.options import Options
from hapi_probe.step import RecorderProtocol, Step

_CROSS_ENTROPY = ("softmax_with_cross_entropy", "cross_entropy_with_softmax")
_REDUCTION = re.compile("mean|sum")


def forms_of(graph: ir.ProgramGraph) -> dict[str, int]:
    """Return each variable's form: a hash of the operations between the last weights and it.

    A number in an evaluation program is the training loss if the two have the same form.
    """
    forms: dict[str, int] = {}
    for op in (op for op in graph.ops if op.forward):
        if any(graph.variables[key].role is ir.Role.STORED for key in op.inputs):
            forms |= dict.fromkeys(op.outputs, 0)
        elif earlier := tuple(forms[key] for key in op.inputs if key in forms):
            forms |= {key: hash((op.type, slot, earlier)) for key, slot in op.outputs.items()}
    return forms


class LossForm(NamedTuple):
    """The form of a training loss, and those of the variables that it is computed from."""

    whole: int | None
    parts: frozenset[int]

    @classmethod
    def of(cls, graph: ir.ProgramGraph, loss: ir.Variable) -> LossForm:
        forms, needed = forms_of(graph), graph.needed_for([loss.key])
        return cls(forms.get(loss.key), frozenset(forms[key] for key in forms.keys() & needed))


def loss_like(graph: ir.ProgramGraph, form: LossForm | None) -> ir.Variable | None:
    """Return the variable of this `form`, if there is exactly one and it is a single number.

    With no `form`, as before any training, it is the number in which a cross-entropy ends. So it is
    if training adds terms to that number, and this program has no other that may be a loss.
    """
    forms, keys = forms_of(graph), _ends_of_loss(graph)
    if form is not None:
        is_alone = possible_losses(graph) <= {*keys, *graph.needed_for(keys)}
        parts = [key for key in keys if is_alone and forms.get(key) in form.parts]
        keys = [key for key, own in forms.items() if form.whole and own == form.whole] or parts
    alike = [graph.variables[key] for key in keys]
    return alike[0] if len(alike) == 1 and _is_number(alike[0]) else None


def possible_losses(graph: ir.ProgramGraph) -> set[str]:
    """Return the means and sums that are computed from the weights, except counts of hits."""
    made = (key for op in graph.ops if _REDUCTION.search(op.type) for key in op.outputs)
    hits = {key for op in graph.ops if op.type == "equal" for key in op.outputs}
    numbers = (key for key in forms_of(graph).keys() & made if _is_number(graph.variables[key]))
    return {key for key in numbers if hits.isdisjoint(graph.needed_for([key]))}


def _ends_of_loss(graph: ir.ProgramGraph) -> list[str]:
    """Return the numbers that are computed from the program's one cross-entropy, and not used."""
    losses = [op for op in graph.ops if op.type in _CROSS_ENTROPY]
    if len(losses) != 1:
        return []
    found = {key for key, slot in losses[0].outputs.items() if slot in ("Loss 0", "1")}
    for op in graph.ops:
        if op.outputs and not found.isdisjoint(op.inputs):
            found = found.difference(op.inputs).union(op.outputs)
    return [key for key in found if _is_number(graph.variables[key])]


class FoundProgramCapture(ProgramCapture):
    """A `ProgramCapture` that also fetches the accuracies, and the samples of a cross-entropy.

    `is_whole` is False if a run may compute only part of the program. No accuracy is fetched then.
    """

    def __init__(
        self,
        graph: ir.ProgramGraph,
        loss: ir.Variable | None,
        options: Options,
        recorder: RecorderProtocol,
        is_whole: bool,
    ) -> None:
        found = {} if loss is None else {"loss": loss}
        found |= _accuracies(graph) if is_whole else {}
        metrics = {name: variable.handle for name, variable in found.items()}
        super().__init__(graph.program, metrics, options, recorder)
        self.of_samples = [] if loss is None else _of_cross_entropy(graph, loss)

    def take_samples(self, step: Step, values: Values) -> None:
        softmax, losses, labels = (values[mark] for mark in self.of_samples)
        if softmax is None or losses is None or labels is None or losses.size != labels.size:
            return
        own: dict[str, Any] = {}
        if losses.size == len(losses) == step.batch_size:
            own = {"label": labels, "prediction": highest(softmax.reshape(len(losses), -1))}
            is_whole = math.isclose(losses.mean(), step.metrics["loss"], rel_tol=1e-4)
            own |= {"loss": losses} if is_whole else {}
        if own and not is_reordered(labels.ravel(), step.batch):
            step.per_sample[step.batch] = own
        has_classes = np.isin(labels, range(softmax.shape[-1])).all()
        if own and has_classes and "acc" not in step.metrics:
            hits, counted = step.hits = Answers(labels.ravel(), own["prediction"]).hits()
            step.metrics["acc"] = hits / counted


def _is_number(variable: ir.Variable) -> bool:
    return not variable.obstacle and all(length == 1 for length in variable.shape)


def _accuracies(graph: ir.ProgramGraph) -> dict[str, ir.Variable]:
    """Return the results of the program's `accuracy` operations, named "acc" or "acc_topK"."""
    found = collections.defaultdict(list)
    for op in (op for op in graph.ops if op.type == "accuracy"):
        scores = (graph.variables[key] for key in op.inputs)
        top = next(each.shape[-1] for each in scores if "float" in each.dtype)
        results = (key for key, slot in op.outputs.items() if slot in ("Accuracy 0", "0"))
        found["acc" if top == 1 else f"acc_top{top}"].append(graph.variables[next(results)])
    return {name: own[0] for name, own in found.items() if len(own) == 1 and _is_number(own[0])}


def _of_cross_entropy(graph: ir.ProgramGraph, loss: ir.Variable) -> list[ir.Mark]:
    """Return the probabilities, losses and labels of the one cross-entropy behind the loss."""
    needed = graph.needed_for([loss.key])
    ops = [op for op in graph.ops if op.type in _CROSS_ENTROPY and needed & op.outputs.keys()]
    if len(ops) != 1:
        return []
    slots = {slot: key for key, slot in ops[0].outputs.items()}
    keys = [slots.get("Softmax 0", slots.get("0")), slots.get("Loss 0", slots.get("1"))]
    keys += [key for key in ops[0].inputs if "int" in graph.variables[key].dtype]
    marks = [ir.Mark(key) for key in keys if key is not None]
    return marks if len(marks) == 3 and not any(map(graph.obstacle, marks)) else []

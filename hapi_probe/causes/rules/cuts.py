"""Weights that an optimizer holds, and that no gradient reaches."""

from __future__ import annotations

import paddle
from paddle.optimizer import Optimizer

from hapi_probe.bridge import gradients, graph, layers
from hapi_probe.causes.base import Cause, Rule, Training, WeightSample, trainable
from hapi_probe.causes.examiner import CUTS, LayerRun, SeenCall, SeenStep
from hapi_probe.step import Step

# A generator may get its gradient only every few steps.
_UPDATES = 8
_CUTS_FOLLOWED = 16
_STAY_IN_PADDLE = (
    "keep that computation in Paddle operations on the tensor itself: NumPy, item(), to_tensor(), "
    "argmax and detach() all drop the gradient. If the weights are meant to stay, set their "
    "`stop_gradient`."
)


class GraphCut(Rule):
    """Layers whose values go on while their gradient does not come back.

    A branch that nothing uses, such as a pooler, is no cut; nor is a part that runs under `no_grad`
    or in eval mode, or whose weights move by other means, as a teacher's do.
    """

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._weights: list[paddle.Tensor] = []
        self._sample = WeightSample(())
        self._cause: Cause | None = None
        self._updates = 0

    def on_examined(self, seen: SeenStep) -> None:
        if self._cause is not None or not seen.is_whole or seen.step.mode != "train":
            return
        held = self.training.held()
        runs = [
            run
            for key, run in seen.runs.items()
            if key not in seen.learning
            and not held.isdisjoint(map(id, layers.own_parameters(run.layer)))
        ]
        if seen.learning:
            runs = [r for r in runs if r.has_gradient and True in r.modes and trainable(r.layer)]
            runs, self._cause = self._part_is_cut(seen, runs) if runs else ([], None)
        elif runs:
            self._cause = self._all_is_cut(seen, runs)
        if self._cause is not None:
            weights = (p for run in runs for p in layers.own_parameters(run.layer))
            self._weights = [p for p in weights if id(p) in held and len(p.shape)]
            if not seen.learning:  # whatever else it holds must get no gradient either
                optimizers = self.training.optimizers
                self._weights = [p for each in optimizers for p in gradients.parameters_of(each)]
            self._sample = WeightSample(p for p in self._weights if not p.stop_gradient)
            self._updates = 0

    def wants_every_step(self) -> bool:
        return self._cause is not None

    def on_before_update(self, step: Step | None, optimizer: Optimizer) -> None:
        if self._cause is None:
            return
        held = set(map(id, gradients.parameters_of(optimizer)))
        if not (own := [p for p in self._weights if id(p) in held]):
            return
        self._updates += 1
        if gradients.any_gradient(own):
            self._cause = None
        elif self._updates >= _UPDATES:
            # Weight decay moves a weight whose gradient is zero, and none that has no gradient.
            decays = any(gradients.gradient_of(p) is not None for p in own)
            self.found = self._cause if decays or not self._sample.has_moved() else None
            self.is_done = True

    def _all_is_cut(self, seen: SeenStep, runs: list[LayerRun]) -> Cause:
        start = "No gradient reaches any weight, so nothing is trained."
        if not seen.backwards:
            fix = "call loss.backward() before optimizer.step()."
            return Cause(f"{start} The optimizer is stepped, and backward() is never called.", fix)
        if not any(run.has_gradient for run in runs):
            fix = "run the training step outside paddle.no_grad()."
            return Cause(f"{start} The network runs with gradients switched off.", fix)
        if not any(trainable(run.layer) for run in runs):
            fix = "set `stop_gradient = False` on the weights that are to learn."
            return Cause(f"{start} Every weight that the optimizer holds is frozen.", fix)
        last = runs[-1].layer
        ends = _ends(seen, _cut_after(seen, runs, len(seen.runs)))
        if any(seen.outputs):
            where = f"The graph ends between the network's output and the loss{ends}."
        else:
            where = f"The graph ends after {self.training.described(last)}, before the loss{ends}."
        return Cause(f"{start} {where}", _STAY_IN_PADDLE, self.training.name_of(last))

    def _part_is_cut(
        self, seen: SeenStep, runs: list[LayerRun]
    ) -> tuple[list[LayerRun], Cause | None]:
        order = list(seen.runs.values())
        later = order[order.index(runs[0]) :]
        takers = [r for r in later if id(r.layer) in seen.learning and not r.input_has_graph]
        cut = _cut_after(seen, runs, order.index(takers[0]) if takers else len(order))
        cut = cut or _cut_after(seen, runs, len(order))
        # What is cut off begins at the input, where a branch that nothing uses does not.
        from_input = any(not run.input_has_graph for run in runs)
        fed = next((run for run in takers if run.input_is_new), None)
        if cut is not None and _goes_on(seen, cut, from_input):
            behind = graph.upstream([cut.source]) or set()
            runs = [run for run in runs if not behind.isdisjoint(run.nodes)]
            fed = next((run for run in takers if order.index(run) >= cut.layers_before), None)
        elif not (seen.flat and _behind_flat(seen, runs)):
            runs = [run for run in runs if fed is not None and order.index(run) < order.index(fed)]
            if not (from_input and runs):
                return [], None
        training = self.training
        between = f"after {training.described(runs[-1].layer)}"
        between += "" if fed is None else f" and before {training.described(fed.layer)}"
        evidence = (
            f"No gradient reaches {training.listed([run.layer for run in runs])}, which the "
            f"optimizer holds. The graph ends {between}{_ends(seen, cut)}."
        )
        return runs, Cause(evidence, _STAY_IN_PADDLE, training.name_of(runs[-1].layer))


def _cut_after(seen: SeenStep, runs: list[LayerRun], layers_before: int) -> SeenCall | None:
    """The latest call, by the time that so many layers had run, that took these layers' values."""
    nodes = {node for run in runs for node in run.nodes}
    cuts = [
        c
        for c in seen.calls
        if c.name in CUTS.split() and c.source and c.layers_before <= layers_before
    ]
    for call in reversed(cuts[-_CUTS_FOLLOWED:]):
        if not nodes.isdisjoint(graph.upstream([call.source]) or ()):
            return call
    return None


def _goes_on(seen: SeenStep, cut: SeenCall, from_input: bool) -> bool:
    """Whether the values are used further, and were not only taken to be logged."""
    if cut.name == "to_tensor":
        return True
    if cut.name in ("detach", "argmax", "argmin"):
        later = [
            r for key, r in list(seen.runs.items())[cut.layers_before :] if key in seen.learning
        ]
        return cut.layer is not None and any(from_input or run.input_is_new for run in later)
    after = seen.calls[[id(call) for call in seen.calls].index(id(cut)) :]
    return any(call.name == "to_tensor" and call.layer is cut.layer for call in after)


def _behind_flat(seen: SeenStep, runs: list[LayerRun]) -> bool:
    behind = graph.upstream(n for n in seen.reached if graph.kind(n) in graph.FLAT) or set()
    return all(not behind.isdisjoint(run.nodes) for run in runs)


def _ends(seen: SeenStep, cut: SeenCall | None) -> str:
    if cut is not None:
        name = "NumPy's array" if cut.name == "__array__" else cut.name
        return f", in {name}() at {cut.line}"
    return f", in {min(seen.flat).lower()}(), whose gradient is zero" if seen.flat else ""

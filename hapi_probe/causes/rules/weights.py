"""Weights that take part in the loss, and that no optimizer can train."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle
from paddle import nn
from paddle.optimizer import Optimizer

from hapi_probe import text
from hapi_probe.bridge import gradients, graph, layers, nested, tensors
from hapi_probe.bridge.functions import Line
from hapi_probe.causes.base import Cause, Rule, Training, WeightSample, size_of, trainable
from hapi_probe.causes.examiner import LayerRun, MadeWeight, SeenStep
from hapi_probe.step import Step

# Another optimizer, or the loop itself, may yet move the weights: so many updates are waited for.
_UPDATES = 8
_LONGEST_CONTAINER = 1000


class _Suspect(NamedTuple):
    """Weights that seem to be left out, and the finding if they stay as they are."""

    weights: list[paddle.Tensor]
    sample: WeightSample
    cause: Cause


class _LeftOut(Rule):
    """Suspects weights on an examined step, and names them if some updates pass them by."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._suspect: _Suspect | None = None
        self._updates = 0

    def suspect(self, weights: list[paddle.Tensor], cause: Cause) -> None:
        self._suspect = _Suspect(weights, WeightSample(weights), cause)

    def on_before_update(self, step: Step | None, optimizer: Optimizer) -> None:
        if (suspect := self._suspect) is None:
            self.is_done = self.training.steps > 100
            return
        self._updates += 1
        if self._updates >= _UPDATES:
            is_held = not self.training.held().isdisjoint(map(id, suspect.weights))
            self.found = None if is_held or suspect.sample.has_moved() else suspect.cause
            self.is_done = True


class UnregisteredLayer(_LeftOut):
    """A layer in a plain container gets gradients. One that is hidden on purpose gets none."""

    def on_after_backward(self, step: Step | None) -> None:
        if self._suspect is not None or self.training.steps > 2:
            return
        network, held = self.training.setup.network, self.training.held()
        held |= set(map(id, layers.named_parameters(network).values()))
        found = {
            name: (container, weights)
            for name, container, hidden in _hidden(network)
            if (weights := [p for p in hidden if id(p) not in held and _has_gradient(p)])
        }
        if found:
            name, (container, _) = next(iter(found.items()))
            weights = [p for _, own in found.values() for p in own]
            kind = "dict" if isinstance(container, dict) else type(container).__name__
            better = "nn.LayerDict" if isinstance(container, dict) else "nn.LayerList"
            evidence = (
                f"{text.listing(map(repr, found), 4)}: {size_of(weights):,} weights run and get "
                f"gradients, but sit in a plain {kind}, so they are not registered. They are "
                "missing from parameters() and state_dict(), and are neither trained nor saved."
            )
            fix = f"hold the layers in {better} (bare weights in nn.ParameterList)."
            self.suspect(weights, Cause(evidence, fix, name))


def _has_gradient(parameter: paddle.Tensor) -> bool:
    return not parameter.stop_gradient and gradients.gradient_of(parameter) is not None


def _hidden(network: nn.Layer) -> Iterator[tuple[str, Any, list[paddle.Tensor]]]:
    """Each plain container in an attribute of a layer, with the weights inside it."""
    for name, layer in layers.named_layers(network).items():
        for key, container in vars(layer).items():
            is_paddles = key in ("_sub_layers", "_parameters", "_buffers")
            if isinstance(container, list | tuple | dict) and not is_paddles:
                yield f"{name}.{key}" if name else key, container, list(_weights_in(container, 3))


def _weights_in(value: Any, depth: int) -> Iterator[paddle.Tensor]:
    if isinstance(value, nn.Layer):
        yield from value.parameters() if value.training else ()  # a teacher is kept in eval mode
    elif isinstance(value, paddle.Tensor) and hasattr(value, "trainable"):
        yield value
    elif depth and isinstance(value, list | tuple | dict) and len(value) <= _LONGEST_CONTAINER:
        for item in (nested.items(value) or {}).values():
            yield from _weights_in(item, depth - 1)


class LayerMadeInForward(Rule):
    """The same line makes weights on a second step. A layer that is built late does so once."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._earlier: dict[Line, paddle.Tensor] = {}

    def on_examined(self, seen: SeenStep) -> None:
        if not seen.backwards:
            return
        kept = self.training.held()
        first = {made.line: made for made in reversed(seen.made) if _has_gradient(made.parameter)}
        for line, made in first.items():
            sample = tensors.thinned(made.parameter, 256)
            earlier = self._earlier.setdefault(line, sample)
            is_again = earlier is not sample and id(made.parameter) not in kept
            if is_again and not _is_fixed_filter(made, earlier, sample):
                self.found = self._cause(made)

    def _cause(self, made: MadeWeight) -> Cause:
        what = "A weight" if made.owner is None else f"A {type(made.owner).__name__}"
        return Cause(
            f"{what} is made anew on each call of {self.training.described(made.maker)}, at "
            f"{made.line}. It starts from new weights every time, and no optimizer holds them.",
            "make it once in __init__, and only call it in forward.",
            self.training.name_of(made.maker),
        )


def _is_fixed_filter(made: MadeWeight, earlier: paddle.Tensor, now: paddle.Tensor) -> bool:
    """Such as a blur: a layer that would start at random, and is always given the same values."""
    starts_constant = "Norm" in type(made.owner).__name__ or isinstance(made.owner, nn.PReLU)
    before, after = tensors.to_numpy(earlier), tensors.to_numpy(now)
    return not starts_constant and before.shape == after.shape and bool((before == after).all())


class NotInOptimizer(_LeftOut):
    """Layers that get gradients, are in no optimizer, and were plainly meant to learn.

    To leave out the first layers, or most of a network, is how a head or an adapter is trained.
    """

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._plain: dict[str, paddle.Tensor] = {}

    def on_examined(self, seen: SeenStep) -> None:
        training = self.training
        if self._suspect is not None or not (seen.is_whole and seen.backwards):
            return
        held = training.held()
        runs = [run for key, run in seen.runs.items() if key in seen.learning]
        runs = [run for run in runs if trainable(run.layer) and True in run.modes]
        left = [run for run in runs if held.isdisjoint(map(id, trainable(run.layer)))]
        trained = [run for run in runs if run not in left]
        if not held:  # an optimizer of the user's own may not show its weights
            return
        if not left:
            return self._look_for_plain_tensors(held)
        strangers = self._strangers()
        shapes = {tuple(parameter.shape) for parameter in strangers}
        if strangers and not trained and len(strangers) == len(self._trainable_held()):
            why = "The optimizer holds other weights, which get no gradient: another network's."
        elif any(len(shape) > 1 for shape in shapes) and (replaced := _replaced(left, shapes)):
            left = replaced
            why = "The optimizer holds weights that are no longer in the network."
        elif (after := _after(left, trained)) and _are_few(left, trained):
            left, why = after, "The layers before are trained."
        else:
            return
        names = training.listed([run.layer for run in left])
        evidence = f"{names}: trainable and given gradients, but in no optimizer. {why}"
        fix = (
            "make the optimizer from network.parameters(), once the network is complete. If the "
            "weights are meant to stay, set their `stop_gradient`."
        )
        weights = [p for run in left for p in trainable(run.layer)]
        self.suspect(weights, Cause(evidence, fix, training.name_of(left[0].layer)))

    def _look_for_plain_tensors(self, held: set[int]) -> None:
        """Those that need a gradient and are no parameters. A kept input changes with each step."""
        earlier, state = self._plain, layers.named_state(self.training.setup.network)
        self._plain = {
            name: tensor
            for name, tensor in state.items()
            if not hasattr(tensor, "trainable") and tensor.is_leaf and id(tensor) not in held
            if _has_gradient(tensor)
        }
        if found := {name: t for name, t in self._plain.items() if earlier.get(name) is t}:
            evidence = (
                f"{text.listing(map(repr, found), 4)}: given gradients, but a plain tensor, so "
                "parameters() leaves it out and it is in no optimizer."
            )
            fix = "make it with self.create_parameter(...)."
            self.suspect(list(found.values()), Cause(evidence, fix, next(iter(found))))

    def _trainable_held(self) -> list[paddle.Tensor]:
        held = (p for each in self.training.optimizers for p in gradients.parameters_of(each))
        return [p for p in held if not p.stop_gradient]

    def _strangers(self) -> list[paddle.Tensor]:
        """The optimizers' weights that are not the network's, and take no part in the loss."""
        own = set(map(id, layers.named_parameters(self.training.setup.network).values()))
        return [p for p in self._trainable_held() if id(p) not in own and not _has_gradient(p)]


def _replaced(left: list[LayerRun], shapes: set[tuple[int, ...]]) -> list[LayerRun]:
    """The layers with a matrix that differs from a stranger's in one length at most."""
    return [
        run
        for run in left
        if any(
            len(p.shape) == len(shape) > 1
            and sum(a != b for a, b in zip(p.shape, shape, strict=True)) < 2
            for p in trainable(run.layer)
            for shape in shapes
        )
    ]


def _after(left: list[LayerRun], trained: list[LayerRun]) -> list[LayerRun]:
    """Those that work on a trained layer's output. Normalisation is often frozen on purpose."""
    nodes = {node for run in trained for node in run.nodes}
    matrices = [run for run in left if any(len(p.shape) > 1 for p in trainable(run.layer))]
    return [run for run in matrices[-8:] if not nodes.isdisjoint(graph.upstream(run.nodes) or ())]


def _are_few(left: list[LayerRun], trained: list[LayerRun]) -> bool:
    sizes = [size_of(p for run in runs for p in trainable(run.layer)) for runs in (left, trained)]
    return sizes[0] < 2 * sizes[1] or 2 * len(left) < len(trained) or len(left) == 1 < len(trained)

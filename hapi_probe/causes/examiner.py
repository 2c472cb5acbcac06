"""Watch one step closely: the layers that run, the functions called, and the graph of the loss."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import metric
from paddle.nn import Layer, functional

from hapi_probe.bridge import functions, gradients, graph, hapi, layers, modes, tensors
from hapi_probe.bridge.functions import FunctionCall, Line, targets
from hapi_probe.bridge.graph import Node
from hapi_probe.causes.base import Training, trainable
from hapi_probe.causes.losses import LossReader, watched_losses
from hapi_probe.errors import OnFault, best_effort
from hapi_probe.record import Note
from hapi_probe.step import Step

DROPOUTS = (
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout "
    "scaled_dot_product_attention"
)
# Each gives values that have no gradient.
CUTS = "numpy detach item tolist __array__ argmax argmin to_tensor"
_WATCHED = [
    *targets(functional, f"{DROPOUTS} sigmoid normalize"),
    *targets(paddle, f"{CUTS} sigmoid create_parameter"),
    *targets(paddle.Tensor, f"{CUTS} sigmoid"),
    (Layer, "create_parameter"),
    (metric, "accuracy"),
]
_COUNTING = (metric.Precision, metric.Recall, metric.Auc)
_COMPILED = (
    "The rules that look at layers and at the graph are off inside `to_static` code, which stays "
    "compiled. To have them, run a few steps after paddle.jit.enable_to_static(False)."
)
_MOST_CALLS = 5000
_NODES_OF_A_LAYER = 64


@dataclass(eq=False)
class LayerRun:
    """A layer that ran. All but `nodes` and `modes` are of its first call."""

    layer: Layer
    has_gradient: bool
    network_training: bool  # the mode of the network that was called
    input_has_graph: bool
    input_is_new: bool  # floats that were neither given to the network nor to an earlier layer
    modes: set[bool] = field(default_factory=set)  # the values of `training`
    nodes: list[Node] = field(default_factory=list)  # of its outputs


class SeenCall(NamedTuple):
    """A call of a function, without its tensors."""

    name: str
    shape: tuple[int, ...]  # of the first argument
    given: dict[str, Any]  # the arguments that are plain values
    source: Node | None  # of the first argument
    node: Node | None  # of the result
    layer: Layer | None  # the innermost that was running
    line: Line | None  # if the user's code called it directly
    network_training: bool
    layers_before: int  # how many had run by then
    rows: int  # of the batch


class MadeWeight(NamedTuple):
    """A weight that was made while a layer's `forward` was running."""

    owner: Layer | None
    parameter: paddle.Tensor
    maker: Layer
    line: Line


class MetricInput(NamedTuple):
    """The predictions that one of Paddle's metrics was given."""

    metric: Any
    shape: tuple[int, ...]
    values: np.ndarray | None  # if they were on the host already
    line: Line | None


@dataclass(eq=False)
class SeenStep:
    """What was seen of one step."""

    step: Step
    runs: dict[int, LayerRun] = field(default_factory=dict)  # by the layer's id, in order
    calls: list[SeenCall] = field(default_factory=list)
    made: list[MadeWeight] = field(default_factory=list)
    metrics: list[MetricInput] = field(default_factory=list)
    outputs: list[Node | None] = field(default_factory=list)  # of the network's float outputs
    output_rows: set[int] = field(default_factory=set)
    backwards: int = 0
    reached: set[Node] = field(default_factory=set)  # all that a gradient flows back to
    flat: set[str] = field(default_factory=set)  # operations on the way that have no gradient
    learning: set[int] = field(default_factory=set)  # the ids of the layers that got a gradient
    is_whole: bool = True  # no part was compiled, or too large to follow

    def layer_behind(
        self, node: Node | None, through: frozenset[str] = graph.MOVING
    ) -> Layer | None:
        """The layer with weights whose output this is, apart from such operations."""
        trail = set(graph.trail(node, through))
        return next((r.layer for r in self.runs.values() if not trail.isdisjoint(r.nodes)), None)


class Examiner:
    """Fills in a `SeenStep`, or on a cheaper step only passes the losses to their reader."""

    def __init__(self, training: Training, losses: LossReader, on_fault: OnFault) -> None:
        self._training, self._losses, self._on_fault = training, losses, on_fault
        self._hooks = layers.Hooks()
        self._functions = functions.FunctionCalls(self._on_call, self._around_compiled, on_fault)
        self._watched: list[tuple[Any, str, str]] = []
        self._watched_losses: list[tuple[Any, str, str]] = []
        self._layers: list[Layer] = []
        self._inputs: list[Any] = []
        self._step: Step | None = None
        self._in_backward = False
        self.seen: SeenStep | None = None

    def start(self, step: Step, *, closely: bool) -> None:
        self._step, self._in_backward = step, False
        if closely or not self._watched_losses:
            self._look_at_network()
        self.seen = SeenStep(step) if closely else None
        self._attach()

    def stop(self) -> SeenStep | None:
        seen, self.seen, self._inputs = self.seen, None, []
        if self._step is not None:
            self._step = None
            self._detach()
        return seen

    def before_backward(self, losses: Sequence[paddle.Tensor]) -> None:
        self._in_backward = True
        if (seen := self.seen) is not None:
            reached = graph.upstream(map(graph.node_of, losses), graph.FLAT)
            seen.backwards += 1
            seen.is_whole &= reached is not None
            seen.reached |= reached or set()
            seen.flat |= graph.FLAT.intersection(map(graph.kind, reached or ()))

    def after_backward(self) -> None:
        self._in_backward = False
        if (seen := self.seen) is not None and seen.is_whole:
            for key, run in seen.runs.items():
                # A weight may be tied, or sit in a segment that is recomputed.
                if not seen.reached.isdisjoint(run.nodes) or (
                    run.has_gradient and gradients.any_gradient(trainable(run.layer))
                ):
                    seen.learning.add(key)

    def _look_at_network(self) -> None:
        setup = self._training.setup
        named = layers.named_layers(setup.network)
        self._training.names = {id(layer): name for name, layer in named.items()}
        self._layers = [
            layer
            for layer in named.values()
            if layers.own_parameters(layer) or modes.follows_the_mode(layer)
        ]
        owners = {getattr(each, "__module__", None) for each in (*named.values(), setup.loss)}
        owners |= {f.f_globals.get("__name__") for f in layers.frames() if functions.is_users(f)}
        users = (name for name in owners if not str(name).startswith("paddle."))
        modules = [sys.modules[name] for name in users if name in sys.modules]
        own = [] if setup.model is None else hapi.metrics_of(setup.model)
        counting = [(m, "update") for m in own if isinstance(m, _COUNTING)]
        metrics = [(metric.Accuracy, "compute"), *counting]
        metrics += [] if own else [(kind, "update") for kind in _COUNTING]
        self._watched_losses = watched_losses(modules)
        self._watched = functions.with_imports(_WATCHED, modules)
        self._watched += functions.operations("softmax log_softmax")
        self._watched += [(owner, name, name) for owner, name in metrics]

    def _attach(self) -> None:
        self._functions.start(self._watched_losses + (self._watched if self.seen else []))
        if self.seen is not None:
            for layer in self._layers:
                self._hooks.after(layer, self._on_layer)
            for layer in layers.entry_points(self._training.setup.network):
                self._hooks.after(layer, self._on_output)

    def _detach(self) -> None:
        self._functions.stop()
        self._hooks.remove()

    def _around_compiled(self, run: Callable[[], Any]) -> Any:
        if self.seen is not None:
            self.seen.is_whole = False
            self._training.reporter.emit(Note(_COMPILED))
        self._detach()
        try:
            return run()
        finally:
            self._attach()

    def _network_training(self, step: Step) -> bool:
        call = step.calls[-1] if step.calls else None
        if call is not None and call.layer is not None and not call.partial:
            return bool(call.layer.training)
        return any(each.training for each in layers.entry_points(self._training.setup.network))

    def _on_layer(self, layer: Layer, inputs: tuple[Any, ...], output: Any) -> None:
        if (seen := self.seen) is None or self._in_backward:
            return
        with seen.step.clock, best_effort("watching a layer", self._on_fault):
            if (run := seen.runs.get(id(layer))) is None:
                run = seen.runs[id(layer)] = self._first_run(seen, layer, inputs)
            run.modes.add(bool(layer.training))
            if seen.step.mode == "train" and len(run.nodes) < _NODES_OF_A_LAYER:
                run.nodes += filter(None, (graph.node_of(t) for _, t in tensors.parts(output)))

    def _first_run(self, seen: SeenStep, layer: Layer, inputs: tuple[Any, ...]) -> LayerRun:
        given = [t for _, t in tensors.parts(inputs) if isinstance(t, paddle.Tensor)]
        has_graph = any(not tensor.stop_gradient for tensor in given)
        fed = [
            t for call in seen.step.calls[-8:] for t in tensors.arrays_in([call.args, call.kwargs])
        ]
        is_new = not has_graph and any(
            tensor.is_floating_point()
            and not any(tensors.share_memory(tensor, old) for old in (*fed, *self._inputs))
            for tensor in given
        )
        if is_new and paddle.is_grad_enabled() and len(self._inputs) < 4:
            self._inputs += given[:1]
        training = self._network_training(seen.step)
        return LayerRun(layer, paddle.is_grad_enabled(), training, has_graph, is_new)

    def _on_output(self, layer: Layer, inputs: tuple[Any, ...], output: Any) -> None:
        if (seen := self.seen) is not None and len(seen.outputs) < _NODES_OF_A_LAYER:
            with seen.step.clock, best_effort("watching the network", self._on_fault):
                found = [t for _, t in tensors.parts(output) if "float" in tensors.dtype_name(t)]
                seen.output_rows.update(tensor.shape[0] for tensor in found[:1] if tensor.ndim)
                seen.outputs += map(graph.node_of, found if seen.step.mode == "train" else ())

    def _on_call(self, call: FunctionCall) -> None:
        if (step := self._step) is None or self._in_backward:
            return
        with step.clock:
            if self._losses.reads(call):
                self._losses.add(step, call, self._has_own_head(call))
            if (seen := self.seen) is None or len(seen.calls) + len(seen.made) >= _MOST_CALLS:
                return
            if call.name == "create_parameter":
                self._note_weight(seen, call)
            elif call.name in ("accuracy", "compute", "update"):
                self._note_metric(seen, call)
            elif isinstance(call.first, paddle.Tensor | Layer) or call.name == "to_tensor":
                self._note_call(seen, call)

    def _has_own_head(self, call: FunctionCall) -> bool:
        """Whether a loss is given the output of a layer that is being trained."""
        if self.seen is None or self.seen.step.mode != "train":
            return False
        through = graph.MOVING | {"Softmax", "LogSoftmax", "Sigmoid"}
        head = self.seen.layer_behind(graph.node_of(call.first), through)
        return head is not None and not self._training.held().isdisjoint(map(id, trainable(head)))

    def _note_call(self, seen: SeenStep, call: FunctionCall) -> None:
        line = functions.line_of(call.caller, direct=True)
        if line is None and call.name in CUTS.split():
            return
        trains = seen.step.mode == "train"
        plain = {k: v for k, v in call.given.items() if isinstance(v, int | float | str)}
        seen.calls.append(
            SeenCall(
                call.name,
                tuple(call.first.shape) if isinstance(call.first, paddle.Tensor) else (),
                plain,
                graph.node_of(call.first) if trains else None,
                graph.node_of(call.result) if trains else None,
                functions.layer_of(call.caller),
                line,
                self._network_training(seen.step),
                len(seen.runs),
                seen.step.rows,
            )
        )

    def _note_weight(self, seen: SeenStep, call: FunctionCall) -> None:
        frame: Any = call.caller
        while frame is not None and (
            frame.f_code.co_name == "__init__" or not functions.is_users(frame)
        ):
            frame = frame.f_back
        maker, line = functions.layer_of(frame), functions.line_of(frame)
        if maker is not None and line is not None and call.result is not None:
            owner = call.first if isinstance(call.first, Layer) else None
            seen.made.append(MadeWeight(owner, call.result, maker, line))

    def _note_metric(self, seen: SeenStep, call: FunctionCall) -> None:
        given = call.given.get("pred", call.given.get("preds", call.first))
        if tensors.is_tensor(given):
            values = (
                tensors.to_numpy(given)
                if call.name == "update" and tensors.on_host(given)
                else None
            )
            line = functions.line_of(call.caller, direct=True)
            seen.metrics.append(
                MetricInput(call.given.get("self"), tuple(given.shape), values, line)
            )

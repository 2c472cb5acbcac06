"""Which axis of a tensor is the batch, and which holds a layer's units."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle import nn

from hapi_probe import taps
from hapi_probe.bridge import tensors
from hapi_probe.bridge.state import untouched
from hapi_probe.capture.collector import reduced, reducer_for
from hapi_probe.capture.selection import Selection
from hapi_probe.capture.tracer import Tracer
from hapi_probe.options import Options
from hapi_probe.record import WEIGHT_KINDS, Entry
from hapi_probe.step import Step

Shape = tuple[int, ...]


class BatchAxes:
    """Tells whether a series' first axis is the batch.

    Its length can match by chance, as when an LSTM has as many layers as the batch has samples.
    So the network is run once more, leaving no trace, on a batch of another size.
    """

    def __init__(self, selection: Selection, options: Options) -> None:
        self._selection, self._options = selection, options
        self._verdicts: dict[tuple[str, bool], tuple[bool, bool]] = {}
        self._tried: set[tuple[str, bool]] = set()

    def for_step(
        self, step: Step, shapes: Sequence[tuple[Entry, Shape]]
    ) -> Callable[[Entry, Shape], tuple[bool, bool]]:
        batch = (step.batch_size,)
        matters = step.indices is not None or self._options.max_rows is not None
        untried = [
            (entry, kept)
            for entry, kept in shapes
            if _key(entry.name, entry.kind) not in self._tried
            and entry.kind not in WEIGHT_KINDS
            and batch in (entry.shape[:1], kept[:1])
        ]
        if untried and matters and step.calls and self._is_worth_a_trial(step, untried):
            self._tried.update(_key(entry.name, entry.kind) for entry, _ in untried)
            self._try_another_size(step)

        def judge(entry: Entry, kept: Shape) -> tuple[bool, bool]:
            by_trial = self._verdicts.get(_key(entry.name, entry.kind), (True, True))
            return by_trial[0] and entry.shape[:1] == batch, by_trial[1] and kept[:1] == batch

        return judge

    def _is_worth_a_trial(self, step: Step, untried: Sequence[tuple[Entry, Shape]]) -> bool:
        """With `check=False` the user expects no extra pass, so only where lengths coincide."""
        if self._options.check and self._options.tensors:
            return True
        shapes = [entry.shape for entry, _ in untried]
        shapes += [
            t.shape for call in step.calls for _, t in tensors.parts([call.args, call.kwargs])
        ]
        return any(step.batch_size in shape[1:] for shape in shapes)

    def _try_another_size(self, step: Step) -> None:
        size = 3 if step.batch_size == 2 else 2
        verdicts = {}

        def note(name: str, kind: str, tensor: Any, layer_class: str) -> None:
            kept = tensor
            if self._options.tensors and (reducer := reducer_for(self._options, name, kind)):
                with contextlib.suppress(Exception):  # the real step reports it
                    kept = reduced(reducer, tensor)
            verdicts[_key(name, kind)] = (
                tuple(tensor.shape[:1]) == (size,),
                tuple(kept.shape[:1]) == (size,),
            )

        def resized(value: Any) -> Any:
            if not isinstance(value, paddle.Tensor):
                return value
            if value.shape[:1] != [step.batch_size]:
                return value.clone()
            return paddle.concat([value[:size]] * size)[:size]

        tracer = Tracer(self._selection, note, inputs="inputs" in self._options.capture)
        listeners, taps.listeners[:] = taps.listeners[:], []
        paused = contextlib.nullcontext() if step.loader is None else step.loader.paused()
        try:
            with paused, untouched(self._selection.network), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for layer in self._selection.named.values():
                    layer.training = False  # or a synchronised BatchNorm would call other ranks
                # A network that takes one batch size only is judged by the lengths alone.
                with (
                    contextlib.suppress(Exception),
                    tensors.no_grad_eager(),
                    contextlib.ExitStack() as stack,
                ):
                    stack.callback(tracer.stop)
                    tracer.start()
                    for layer, args, kwargs in step.calls:
                        args, kwargs = paddle.utils.map_structure(resized, (args, kwargs))
                        layer(*args, **kwargs)
        finally:
            taps.listeners[:] = listeners
        self._verdicts |= verdicts


def _key(name: str, kind: str) -> tuple[str, bool]:
    return name, kind == "inputs"  # a gradient has the shape of its output


def unit_axis_finder(layers: Iterable[Any]) -> Callable[[Shape], int]:
    """Axis 1 where its length is the width of a channels-first convolution, else the last."""
    channels: set[int] = set()
    widths: set[int] = set()
    for layer in layers:
        if isinstance(layer, nn.layer.conv._ConvNd):
            first = layer._data_format.startswith("NC")
            (channels if first else widths).add(layer._out_channels)
        elif isinstance(layer, nn.Linear):
            widths.add(layer.weight.shape[-1])

    def unit_axis(shape: Shape) -> int:
        if len(shape) < 3:
            return -1
        if len(shape) == 3:
            return 1 if shape[1] in channels and shape[-1] not in widths else -1
        return -1 if shape[1] not in channels and shape[-1] in widths else 1

    return unit_axis

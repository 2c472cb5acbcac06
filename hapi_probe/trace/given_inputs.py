"""Keep a profile of what each network is trained and evaluated on, to judge its exports by."""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from hapi_probe.bridge import layers, tensors
from hapi_probe.bridge.checkpoints import ExportCall
from hapi_probe.bridge.static import ir
from hapi_probe.bridge.static.parameters import stored_variables
from hapi_probe.bridge.transfer import DeviceQueue, Transfer
from hapi_probe.common.lines import line_of
from hapi_probe.common.privacy import relative
from hapi_probe.record import MarkerField
from hapi_probe.rules.facts.serving import Declared, Exported
from hapi_probe.stats.input_profile import InputSampler, NetworkInputs, thinning
from hapi_probe.step import Call, RecorderProtocol, Step, StepListener, TrainingSetup

_MOST_PROFILES, _MOST_INPUTS, _MOST_CALLS, _MOST_EXPORTS = 16, 8, 4, 64
_OWN_LAYERS = 64
_SMALLEST, _LARGEST = 0.2, 1.25  # an export's weights, as a part of its network's
_HEADER = 48  # the most bytes that a file of weights adds to each array


class NetworkKey(NamedTuple):
    """What a network shares with a copy of it that another process has built."""

    kind: str
    weight_bytes: int
    arrays: int


def key_of(source: Any) -> NetworkKey:
    """Return the key of a layer, or of a static program."""
    if isinstance(source, Layer):
        weights = layers.named_parameters(source).values()
        kind = type(layers.unwrapped(source)).__name__
    else:
        weights, kind = stored_variables(source)[0].values(), ""
    return NetworkKey(kind, sum(4 * tensors.count_of(each) for each in weights), len(weights))


class GivenInputs:
    """The profiles of one Probe's networks, and of those of a run that trained them earlier."""

    def __init__(self, recorder: RecorderProtocol) -> None:
        self._recorder = recorder
        self._samplers: dict[tuple[NetworkKey, str], InputSampler] = {}
        self._with_loader: set[tuple[NetworkKey, str]] = set()
        self._exports: dict[str, list[NetworkKey]] = {}  # by the path without a suffix
        self.trained: Sequence[NetworkInputs] = ()
        self.has_news = False

    def sampler(self, key: NetworkKey, mode: str, has_loader: bool) -> InputSampler | None:
        if (key, mode) not in self._samplers and len(self._samplers) < _MOST_PROFILES:
            self._samplers[key, mode] = InputSampler()
        if has_loader:
            self._with_loader.add((key, mode))
        return self._samplers.get((key, mode))

    def store(self) -> None:
        """Put the profiles into the run, if they have changed."""
        if self.has_news:
            self.has_news = False
            self._recorder.emit(MarkerField("inputs", [*map(dataclasses.asdict, self._own())]))

    def exported(self, call: ExportCall) -> list[Exported]:
        """Note which network a file holds, and return the fact for the rules."""
        sources = [call.source]  # a Sequential that only adds a softmax takes the same inputs
        while type(sources[-1]) is paddle.nn.Sequential and len(sources[-1]):
            sources.append(next(layers.children(sources[-1]))[1])
        if call.path is None:
            return []
        self._exports = dict([*self._exports.items()][-_MOST_EXPORTS:])
        self._exports[call.path] = [*map(key_of, sources)]
        declared = [
            Declared(repr(name) if name else str(n), dtype, shape)
            for n, (name, dtype, shape) in enumerate(call.inputs)
        ]
        known = self.of_export(call.path, 0)
        return [Exported(relative(call.path), line_of(sys._getframe()), declared, known)]

    def of_export(self, path: str | None, weight_bytes: int) -> list[NetworkInputs]:
        """Return the profiles of the network that a file is known to hold, or has the size of."""
        for source in (self._own(), self.trained):
            by_key = collections.defaultdict(list)
            for each in source:
                by_key[NetworkKey(each.network, each.weight_bytes, each.arrays)].append(each)
            fitting = (
                k for k in by_key if 0 <= weight_bytes - k.weight_bytes <= _HEADER * k.arrays
            )
            keys = self._exports.get(path or "") or list(fitting)
            if found := next((by_key[key] for key in keys if key in by_key), None):
                return found
        return []

    def of_only_network(self, weight_bytes: int) -> list[NetworkInputs]:
        """Return the earlier run's profiles, if it trained one network that a file may hold.

        Quantising, or leaving out an auxiliary head, changes the size. 0 is an unknown size.
        """
        keys = {(e.network, e.weight_bytes) for e in self.trained if e.mode == "train"}
        keys = keys or {(each.network, each.weight_bytes) for each in self.trained}
        found = [each for each in self.trained if (each.network, each.weight_bytes) in keys]
        sizes = ((each.weight_bytes, each.weight_bytes + _HEADER * each.arrays) for each in found)
        fits = any(_SMALLEST * least <= weight_bytes <= _LARGEST * most for least, most in sizes)
        return found if len(keys) == 1 and (fits or not weight_bytes) else []

    def _own(self) -> list[NetworkInputs]:
        return [
            NetworkInputs(*key, mode, (key, mode) in self._with_loader, profiles)
            for (key, mode), sampler in list(self._samplers.items())
            if (profiles := sampler.profiles())
        ]


class InputSteps(StepListener):
    """Adds the inputs of each inspected step to the `InputSampler` of the network that got them."""

    def __init__(
        self,
        given: GivenInputs,
        setup: TrainingSetup,
        graph: ir.ProgramGraph | None,
        recorder: RecorderProtocol,
    ) -> None:
        self._given, self._queue = given, recorder.device_queue
        self._is_static, self._owner = (
            setup.static,
            setup.network if graph is None else graph.program,
        )
        self._keys: dict[int, NetworkKey] = {}

    def on_step_begin(self, step: Step) -> None:
        if self._is_static and self._owner is not None:
            self._take(step, self._owner, step.inputs)

    def on_forward(self, step: Step, call: Call) -> None:
        if not (self._is_static or call.partial or len(step.calls) > _MOST_CALLS):
            self._take(step, call.layer or self._owner, [*call.args, *call.kwargs.values()])

    def on_pass_end(self, mode: str) -> None:
        self._given.store()

    def close(self) -> None:
        self._given.store()

    def _take(self, step: Step, owner: Any, value: Any) -> None:
        given = [
            each if tensors.is_tensor(each) else tensors.as_array(each)
            for each in tensors.arrays_in(value)[:_MOST_INPUTS]
        ]
        if step.mode == "predict" or not given:
            return
        if id(owner) not in self._keys and len(self._keys) < _OWN_LAYERS:
            self._keys[id(owner)] = key_of(owner)
        key, has_loader = self._keys.get(id(owner)), step.batch is not None
        if key is None or (sampler := self._given.sampler(key, step.mode, has_loader)) is None:
            return
        sampler.note([(tensors.dtype_name(each), each.shape) for each in given])
        # A device is waited for only on a recorded step.
        if not (step.recorded or all(map(tensors.on_host, given))):
            return
        if (slot := sampler.slot_for(given[0].shape[0])) is None:
            return
        self._given.has_news = True
        for position, tensor in enumerate(given):
            if is_readable(tensor):
                add = functools.partial(sampler.add, slot, position, tuple(tensor.shape))
                read_thinned(tensor, self._queue, add)


def read_thinned(tensor: Any, queue: DeviceQueue, deliver: Callable[[np.ndarray], None]) -> None:
    """Pass a few of a batch's values to `deliver`: now, or from a device with the next transfer."""
    if tensors.on_host(tensor):
        deliver(tensors.peek(tensor)[thinning(tensor.shape)])
    elif "float" in tensors.dtype_name(tensor) or tensor.dtype == paddle.int64:
        with tensors.no_grad_eager():
            some = tensors.snapshot(tensor[thinning(tensor.shape)])
        queue.waiting.append(functools.partial(Transfer.add, tensor=some, deliver=deliver))


def is_readable(tensor: Any) -> bool:
    """Return True for a dense tensor or an array that holds some numbers."""
    is_dense = isinstance(tensor, np.ndarray) or tensor.is_dense()
    return is_dense and 0 not in tensor.shape and tensors.has_values(tensor)

"""Tell whether a tensor's first axis is the batch. Its length alone can match by chance."""

from __future__ import annotations

import weakref
import zlib
from typing import Any

import numpy as np
import paddle
from paddle import nn

from hapi_probe.bridge import layers, tensors
from hapi_probe.bridge.loader.matching import same_rows
from hapi_probe.record import Entry
from hapi_probe.step import Call, Step

# A series by its name and whether it is an input. A gradient has the shape of its output.
Key = tuple[str, bool]
# Paddle's layers in these modules make each row of their output from that row of their input.
_ROW_BY_ROW = {
    f"paddle.nn.layer.{name}"
    for name in ("activation", "common", "conv", "norm", "pooling", "transformer", "vision")
}
_STEPS_FOLLOWED = 3


class BatchAxes:
    """Knows the batch axis of each series: from the trial, or else from watching the steps.

    A length that nothing else in sight has is the batch's. Where another axis has it too, the rows
    are followed from the network's input through Paddle's own layers, as far as these reach.
    """

    def __init__(self, inside: list[nn.Layer]) -> None:
        self.by_trial: dict[Key, tuple[bool | None, bool | None]] = {}
        self.in_doubt: dict[Key, None] = {}
        self._followed = [layer for layer in inside if _keeps_rows(layer)]
        self._table_lengths = {
            length
            for layer in inside
            if not layers.is_paddles(layer) or isinstance(layer, nn.Embedding)
            for table in (*layers.own_parameters(layer), *layer.buffers(False))
            for length in table.shape[:1]
        }
        self._watched: dict[Key, int] = {}
        self._first_values: dict[Key, tuple[int, bytes] | None] = {}
        self._constant: set[Key] = set()
        self._axes: dict[int, tuple[weakref.ref[Any], int]] = {}  # of this step's tensors, by id
        self._other_lengths: set[int] = set()
        self._indices, self._rows, self._steps = b"", 0, 0

    def on_step_begin(self, hooks: layers.Hooks) -> None:
        self._axes, self._other_lengths, self._indices = {}, set(), b""
        self._steps += 1
        if self._steps == 1 or (self.in_doubt and self._steps <= _STEPS_FOLLOWED):
            for layer in self._followed:
                hooks.after(layer, self._follow)

    def on_forward(self, step: Step, call: Call) -> None:
        given, self._rows = tensors.arrays_in([call.args, call.kwargs]), call.size
        self._other_lengths = {length for tensor in given for length in tensor.shape[1:]}
        known = call.batch is not None and call.batch.indices is not None
        self._indices = call.batch.indices.tobytes() if known else b""  # type: ignore[union-attr]
        for tensor in given:
            if tensor.shape[0] == call.size:
                self._axes[id(tensor)] = weakref.ref(tensor), 0

    def first_axes(self, entry: Entry, tensor: Any, kept: Any, rows: int) -> tuple[bool, bool]:
        """Whether the first axis of the tensor, and of what is kept of it, is the batch."""
        key = entry.name, entry.kind == "inputs"
        tried = self.by_trial.get(key, (None, None))
        axis = 0 if tried[0] else self.axis_of(key, tensor, rows)
        whole = entry.shape[:1] == (rows,) and axis == 0 and tried[0] is not False
        if whole and tried[0] is None and kept is not None and entry.kind != "gradients":
            whole = not self._is_constant(key, tensor)
        if kept is None or kept is tensor or tuple(kept.shape[:1]) != (rows,):
            return whole, whole and (kept is None or kept is tensor)
        if tried[1] is not None:
            return whole, tried[1]
        if axis is None or (axis == 0 and not whole):
            return whole, False
        if entry.shape.count(rows) == 1 and rows not in kept.shape[1:]:
            return whole, True
        # `reduce` may have moved the batch, or another axis of its length, to the front.
        return whole, same_rows(
            tensors.as_array(kept), np.moveaxis(tensors.as_array(tensor), axis, 0)
        )

    def axis_of(self, key: Key, tensor: Any, rows: int) -> int | None:
        """The batch axis as far as watching shows it."""
        shape = tuple(tensor.shape)
        axis = self._watched.get(key) if key in self._watched else self._visible_axis(tensor, rows)
        if axis is not None and shape[axis : axis + 1] == (rows,):
            if rows > 1:
                self._watched[key] = axis
            self.in_doubt.pop(key, None)
            return axis
        if axis is None and shape[:1] == (rows,) and self._indices and key not in self.by_trial:
            self.in_doubt[key] = None
        return None

    def _visible_axis(self, tensor: Any, rows: int) -> int | None:
        shape = tuple(tensor.shape)
        if (known := self._axes.get(id(tensor))) is not None and known[0]() is tensor:
            return known[1]
        if rows == 1:
            return 0 if shape[:1] == (1,) else None
        unique = shape.count(rows) == 1 and rows not in self._other_lengths | self._table_lengths
        return shape.index(rows) if unique else None

    def _follow(self, layer: nn.Layer, inputs: tuple[Any, ...], output: Any) -> None:
        given = next(iter(tensors.arrays_in(inputs)), None)
        if given is None or self._visible_axis(given, self._rows) != 0:
            return
        for number, tensor in enumerate(tensors.arrays_in(output)):
            # A recurrent layer's states come after its output, with the layers' axis first.
            axis = int(number > 0 and isinstance(layer, nn.LSTM | nn.GRU | nn.SimpleRNN))
            if tensor.shape[axis : axis + 1] == [self._rows]:
                self._axes[id(tensor)] = weakref.ref(tensor), axis

    def _is_constant(self, key: Key, tensor: Any) -> bool:
        """Whether two different batches gave the same values, as a table of positions does."""
        first = self._first_values.get(key, ())
        if first is not None and self._indices and tensors.on_host(tensor):
            values = tensors.peek(tensor)
            now = zlib.crc32(values.tobytes()), self._indices
            if not first or first[1] == now[1]:
                self._first_values[key] = now
            else:
                self._first_values[key] = None
                if first[0] == now[0] and values.any():
                    self._constant.add(key)
        return key in self._constant


def _keeps_rows(layer: paddle.nn.Layer) -> bool:
    if type(layer) in (nn.LSTM, nn.GRU, nn.SimpleRNN):
        return not layer.time_major
    return type(layer).forward.__module__ in _ROW_BY_ROW

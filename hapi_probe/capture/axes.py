"""Tell whether a tensor's first axis is the batch. Its length alone can match by chance."""

from __future__ import annotations

import weakref
import zlib
from typing import Any

import numpy as np
import paddle
from paddle import nn

from hapi_probe.bridge import graph, layers, tensors
from hapi_probe.bridge.loader.matching import moves_rows, proves_rows, same_rows
from hapi_probe.bridge.row_moves import watch_row_moves, watch_tables
from hapi_probe.bridge.watcher import Watcher
from hapi_probe.capture.call_inputs import goes_by_position, per_sample_inputs
from hapi_probe.errors import best_effort
from hapi_probe.record import Entry
from hapi_probe.step import Call, Clock, Step
from hapi_probe.text import listing

# A series by its name and whether it is an input. A gradient has the shape of its output.
Key = tuple[str, bool]
# Paddle's layers in these modules make each row of their output from that row of their input.
_ROW_BY_ROW = {
    f"paddle.nn.layer.{name}"
    for name in ("activation", "common", "conv", "norm", "pooling", "transformer", "vision")
}
_STEPS_FOLLOWED = 3
_MOST_COMPARED = 6  # tensors of one call; on a device each is a transfer
_WIDE_ROW = 32
_NO_AXIS = -1
_MOVED = "the network reorders, cuts or mixes the rows of its batch"
_NOT_FIRST = "the first axis was not shown to be the batch, in its order"
_AMBIGUOUS = "another axis or a table is as long as the batch, and no trial told them apart"


class BatchAxes:
    """Knows the batch axis of each series: from the trial, or else from watching the steps.

    A length that nothing else in sight has is the batch's. Where another axis has it too, the rows
    are followed from the network's input through Paddle's own layers, as far as these reach. In a
    network that is seen to reorder its rows, a length proves nothing. What comes after an
    operation that can move rows has the batch first only if the trial has shown that. After the
    network has made a table with as many rows, a tensor's graph must lead back to the batch.
    """

    def __init__(self, inside: list[nn.Layer]) -> None:
        self.by_trial: dict[Key, tuple[bool | None, bool | None]] = {}
        self._without_indices: dict[Key, None] = {}
        self._in_doubt: dict[Key, bool] = {}  # for each, whether rows were seen to move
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
        # Of this step's tensors, by id. A table has no batch axis.
        self._axes: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._nodes: set[graph.Node] = set()  # of the tensors that were followed
        self._has_table = False
        self._other_lengths: set[int] = set()
        self._indices, self._rows, self._steps = b"", 0, 0
        self._inputs: list[weakref.ref[Any]] = []  # of the latest call
        self._is_following = self._in_training = False
        self._reorders = self._has_started_again = False
        self._comparisons_left = 0
        self._watcher, self._clock = Watcher(self._install), Clock()
        self._table_watcher = Watcher(self._watch_tables)
        self.moves_in_trial = self._moves = 0  # the operations of a call that can move its rows
        self._moves_before: dict[Key, int] = {}  # for each of this step's series

    def start(self, step: Step) -> None:
        self._clock, self._moves_before, self._moves, self._rows = step.clock, {}, 0, 0
        self._axes, self._other_lengths, self._indices = {}, set(), b""
        self._steps += 1
        is_unsure = self._in_doubt or self._has_started_again
        self._is_following = self._steps <= (_STEPS_FOLLOWED if is_unsure else 1)
        self._watcher.start()
        self._table_watcher.start()

    def stop(self) -> None:
        self._table_watcher.stop()
        self._watcher.stop()
        self._nodes = set()

    def _install(self, watcher: Watcher) -> None:
        for layer in self._followed if self._is_following else ():
            watcher.hooks.after(layer, self._follow)
        watch_row_moves(watcher, self._rows_to_watch, self._moved)

    def _watch_tables(self, watcher: Watcher) -> None:
        watch_tables(watcher, self._rows_to_watch, self._table_made)

    def _rows_to_watch(self) -> int:
        return 0 if self._clock.is_probes_turn else self._rows

    def _table_made(self, table: Any, rows_differ: bool) -> None:
        self._axes[id(table)] = weakref.ref(table), _NO_AXIS
        self._has_table |= rows_differ

    def _moved(self) -> None:
        self._moves += 1

    def on_forward(self, step: Step, call: Call) -> None:
        given, self._rows = tensors.arrays_in([call.args, call.kwargs]), call.size
        self._other_lengths = {length for tensor in given for length in tensor.shape[1:]}
        self._moves, self._has_table = 0, False
        known = call.batch is not None and call.batch.indices is not None
        self._indices = call.batch.indices.tobytes() if known else b""  # type: ignore[union-attr]
        self._in_training = call.layer is not None and call.layer.training
        self._inputs = list(map(weakref.ref, per_sample_inputs(call)))
        self._axes.update((id(held()), (held, 0)) for held in self._inputs)
        self._comparisons_left = _MOST_COMPARED if known and self._is_following else 0

    def on_copy(self, original: Any, copy: Any) -> None:
        """A layer's input is recorded from a copy, which has the same rows."""
        self._compare_with_inputs(original)
        if (axis := self._known_axis(original)) is not None:
            self._axes[id(copy)] = weakref.ref(copy), axis

    def doubts(self) -> str | None:
        """A note on the series that got no sample indices, though their batch had some."""
        names: dict[str, list[str]] = {}
        for key in self._without_indices:
            reason = _AMBIGUOUS if key in self._in_doubt else _NOT_FIRST
            reason = _MOVED if self._in_doubt.get(key) or self._reorders else reason
            name, is_input = key
            names.setdefault(reason, []).append(repr(name) + " (input)" * is_input)
        said = (f"{listing(some, 20)} got no sample indices: {why}." for why, some in names.items())
        return " ".join(said) or None

    def first_axes(self, entry: Entry, tensor: Any, kept: Any, rows: int) -> tuple[bool, bool]:
        """Whether the first axis of the tensor, and of what is kept of it, is the batch."""
        key = entry.name, entry.kind == "inputs"
        whole, of_kept = self._first_axes(key, entry, tensor, kept, rows)
        if self._indices and kept is not None and kept.ndim and not of_kept:
            self._without_indices[key] = None
        return whole, of_kept

    def _first_axes(
        self, key: Key, entry: Entry, tensor: Any, kept: Any, rows: int
    ) -> tuple[bool, bool]:
        tried = self._tried(key)
        axis = self.axis_of(key, tensor, rows)
        whole = entry.shape[:1] == (rows,) and axis == 0 and tried[0] is not False
        if whole and tried[0] is None and kept is not None and entry.kind != "gradients":
            self._compare_with_first(key, tensor)
        whole = whole and key not in self._constant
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
        """The batch axis as far as the trial or watching shows it."""
        if tried := self._tried(key)[0]:
            return 0
        shape = tuple(tensor.shape)
        axis = self._watched.get(key) if key in self._watched else self._visible_axis(tensor, rows)
        if has_moved := axis is not None and self._moves_before[key] > 0:
            axis = None
        if axis is not None and shape[axis : axis + 1] == (rows,):
            if rows > 1:
                self._watched[key] = axis
            return axis
        if axis is None and shape[:1] == (rows,) and self._indices and tried is None:
            self._in_doubt[key] = has_moved
        return None

    def _tried(self, key: Key) -> tuple[bool | None, bool | None]:
        """The trial ran in eval mode, and a network may shuffle or mix in training alone."""
        moves = self._moves_before.setdefault(key, self._moves)
        is_valid = not (self._reorders and self._in_training) and moves <= self.moves_in_trial
        return self.by_trial.get(key, (None, None)) if is_valid else (None, None)

    def _known_axis(self, tensor: Any) -> int | None:
        known = self._axes.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else None

    def _visible_axis(self, tensor: Any, rows: int) -> int | None:
        shape = tuple(tensor.shape)
        if (known := self._known_axis(tensor)) is not None:
            return None if known == _NO_AXIS else known
        if self._has_table and not graph.reaches(graph.node_of(tensor), self._nodes):
            return None
        if rows == 1:
            return 0 if shape[:1] == (1,) else None
        unique = shape.count(rows) == 1 and rows not in self._other_lengths | self._table_lengths
        return shape.index(rows) if unique and not self._reorders else None

    def _follow(self, layer: nn.Layer, inputs: tuple[Any, ...], output: Any) -> None:
        given = next(iter(tensors.arrays_in(inputs)), None)
        if given is None:
            return
        self._compare_with_inputs(given)
        if isinstance(layer, nn.Embedding) and self._indices:
            self._note_sequence(given)
        if self._visible_axis(given, self._rows) != 0:
            return
        for number, tensor in enumerate(tensors.arrays_in(output)):
            # A recurrent layer's states come after its output, with the layers' axis first.
            axis = int(number > 0 and isinstance(layer, nn.LSTM | nn.GRU | nn.SimpleRNN))
            if tensor.shape[axis : axis + 1] == [self._rows]:
                self._axes[id(tensor)] = weakref.ref(tensor), axis
                self._nodes |= {graph.node_of(tensor)} - {None}

    def _note_sequence(self, ids: Any) -> None:
        """A network may cut or patch its input into a sequence that is as long as the batch."""
        rows = self._rows
        if rows < 2 or rows in self._other_lengths | self._table_lengths:
            return
        are_made_here = tuple(ids.shape) == (rows,) and self._known_axis(ids) != 0
        is_square = ids.shape[0] in (1, rows) and rows in ids.shape[1:]
        if is_square or (are_made_here and goes_by_position(tensors.as_array(ids))):
            self._table_lengths.add(rows)
            self._start_again()

    def _compare_with_inputs(self, tensor: Any) -> None:
        """What the network makes of an input ahead of its layers still shows the input's rows."""
        if not self._comparisons_left or self._rows < 2 or self._known_axis(tensor) in (0, 1):
            return
        inputs = (held() for held in self._inputs)
        if not (alike := [one for one in inputs if one is not None and _is_like(tensor, one)]):
            return
        self._comparisons_left -= 1
        with best_effort("comparing a layer's input with the network's"):
            values, sources = tensors.as_numbers(tensor), list(map(tensors.as_numbers, alike))
            if any(proves_rows(values, source) for source in sources):
                self._axes[id(tensor)] = weakref.ref(tensor), 0
            elif not self._reorders and any(_are_reordered(values, source) for source in sources):
                self._reorders = True
                self._start_again()

    def _start_again(self) -> None:
        """What was concluded from lengths may be wrong, and the next steps are followed too."""
        self._watched, self._has_started_again = {}, True

    def _compare_with_first(self, key: Key, tensor: Any) -> None:
        """Note if two different batches gave the same values, as a table of positions does."""
        first = self._first_values.get(key, ())
        if first is not None and self._indices and tensors.on_host(tensor):
            values = tensors.peek(tensor)
            now = zlib.crc32(values.tobytes()), self._indices
            if not first or first[1] == now[1]:
                self._first_values[key] = now
            else:
                self._first_values[key] = None
                if first[0] == now[0] and (values != values[:1]).any():
                    self._constant.add(key)


def _is_like(tensor: Any, source: Any) -> bool:
    """Of the same shape and type, though integers may have been trimmed, padded or cast."""
    shape, other, dtype = tuple(tensor.shape), tuple(source.shape), tensors.dtype_name(source)
    if tensors.dtype_name(tensor) != dtype:
        return shape == other and "int" in dtype
    is_trimmed = "int" in dtype and len(shape) == len(other) == 2 and shape[0] == other[0]
    return shape == other or is_trimmed


def _are_reordered(values: np.ndarray, source: np.ndarray) -> bool:
    """Small rows count only if they are the very same: a little noise makes them look mixed."""
    width = min(values[0].size, source[0].size)
    if len(values) > 3 and width >= _WIDE_ROW:
        return moves_rows(values, source)
    after, before = ([row.flat[:width].tobytes() for row in each] for each in (values, source))
    return after != before and sorted(after) == sorted(before)


def _keeps_rows(layer: paddle.nn.Layer) -> bool:
    if type(layer) in (nn.LSTM, nn.GRU, nn.SimpleRNN):
        return not layer.time_major
    return type(layer).forward.__module__ in _ROW_BY_ROW

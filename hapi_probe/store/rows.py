"""A series' rows end to end, read when they are sliced."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hapi_probe.store.blocks import Blocks

_ITERATION_BYTES = 8 * 1024 * 1024


class Rows:
    """A series' rows as a lazy, read-only array of shape `[rows, ...]`.

    Each axis is as long as in the longest row. `fill` stands where a shorter row has no value.
    """

    def __init__(
        self, blocks: Blocks, like: Blocks, chosen: np.ndarray | None, fill: complex | None = None
    ) -> None:
        # `like` gives the shape and dtype, which an empty selection has too.
        self._blocks, self._chosen, self._fill = blocks, chosen, fill
        self._starts = np.append(0, blocks.row_counts.cumsum())
        count = int(self._starts[-1]) if chosen is None else len(chosen)
        self.shape = (count, *like.row_shapes.max(axis=0).tolist())
        self.dtype = like.dtype()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<Rows {self.dtype} {list(self.shape)}, read when sliced>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __iter__(self) -> Iterator[np.ndarray]:
        for piece in self.pieces():
            yield from piece

    def pieces(self) -> Iterator[np.ndarray]:
        """All rows in order, a few megabytes at a time."""
        count = self._rows_a_piece()
        for start in range(0, len(self), count):
            yield self[start : start + count]

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) and key else (key,)
        if first is Ellipsis or first is None or isinstance(first, tuple):
            return self[:][key]
        if isinstance(first, slice):
            positions = np.arange(*first.indices(len(self)))
            if not all(part is Ellipsis or isinstance(part, int | slice) for part in rest):
                within = (slice(None), *rest)
                return self._read(positions)[within]
            return self._read(positions, (slice(None), *rest))
        wanted = np.asarray(first)
        if wanted.dtype == bool:
            if wanted.shape != self.shape[:1]:
                return self[:][key]
            wanted = np.flatnonzero(wanted)
        if wanted.size and wanted.dtype.kind not in "iu":
            raise IndexError(f"Rows are chosen by integers, slices or a mask, not by {first!r}.")
        wanted = wanted.astype(np.int64)
        if ((wanted < -len(self)) | (wanted >= len(self))).any():
            raise IndexError(f"Row {first!r} is out of range: there are {len(self)} rows.")
        positions, inverse = np.unique(wanted % max(len(self), 1), return_inverse=True)
        arranged = (inverse.reshape(wanted.shape), *rest)
        return self._read(positions)[arranged]

    def _rows_a_piece(self) -> int:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return max(1, _ITERATION_BYTES // max(row_bytes, 8))

    def _read(self, positions: np.ndarray, keep: tuple[Any, ...] = ()) -> np.ndarray:
        """Piece by piece, so that `values[:, 0]` needs memory only for its result."""
        self._blocks.follow()
        if self._chosen is not None:
            positions = self._chosen[positions]
        kept_shape = np.empty((0, *self.shape[1:]), bool)[keep].shape[1:]
        result = np.empty((len(positions), *kept_shape), self.dtype)
        count = self._rows_a_piece()
        stored_order = np.argsort(positions, kind="stable")  # so that each chunk is read once
        for start in range(0, len(positions), count):
            places = stored_order[start : start + count]
            some = positions[places]
            blocks = np.searchsorted(self._starts, some, side="right") - 1
            piece = np.empty((len(some), *self.shape[1:]), self.dtype)
            if self._fill is not None:
                piece.fill(self._fill)
            self._blocks.rows(blocks, some - self._starts[blocks], piece)
            result[places] = piece[keep]
        return result

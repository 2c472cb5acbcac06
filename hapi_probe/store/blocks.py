"""A series' index over all ranks: where each step's block of rows is stored."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from hapi_probe.record import BINS, Digest, Summary
from hapi_probe.store import layout, schema
from hapi_probe.store.arrays import ArrayReader, groups_of
from hapi_probe.store.marker import Marker
from hapi_probe.store.snapshot import RunSource

# For each rank, its marker and the series' entry in that.
Parts = dict[int, tuple[Marker, dict[str, Any]]]


class Blocks:
    """A series' index: a block for each recorded step and rank, sorted by step, then rank."""

    def __init__(self, source: RunSource, parts: Parts, horizon: float) -> None:
        self._source, self._parts = source, parts
        self._readers: dict[str, ArrayReader] = {}
        self._columns: dict[str, list[str]] = {}
        tables = [self._index(rank) for rank in parts]
        self.index = np.concatenate(tables)
        self.rank = np.repeat(list(parts), [len(table) for table in tables])
        self.record = np.concatenate([np.arange(len(table)) for table in tables])
        if len(parts) > 1:
            order = np.argsort(self.steps, kind="stable")
            self._narrow(order[self.steps[order] < horizon])

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: np.ndarray | slice) -> Blocks:
        narrower = copy.copy(self)
        narrower._narrow(which)
        return narrower

    def _narrow(self, which: np.ndarray | slice) -> None:
        self.index, self.rank, self.record = self.index[which], self.rank[which], self.record[which]

    @property
    def steps(self) -> np.ndarray:
        return self.index[:, layout.STEP]

    @property
    def epochs(self) -> np.ndarray:
        return self.index[:, layout.EPOCH]

    @property
    def has_tensor(self) -> np.ndarray:
        return self.index[:, layout.ARRAY] >= 0

    @property
    def row_counts(self) -> np.ndarray:
        return np.where(self.index[:, layout.NDIM] == 0, 1, self.index[:, layout.SHAPE])

    def shape(self, block: int) -> tuple[int, ...]:
        cells = self.index[block].tolist()
        return tuple(cells[layout.SHAPE : layout.SHAPE + cells[layout.NDIM]])

    @property
    def row_shapes(self) -> np.ndarray:
        """For each block, the shape of a row; -1 for an axis that only other blocks have."""
        axes = int(self.index[:, layout.NDIM].max(initial=1))
        return self.index[:, layout.SHAPE + 1 : layout.SHAPE + axes]

    def first_unlike(self) -> int | None:
        """The first block whose rows differ in shape from those of block 0."""
        row_shapes = self.row_shapes
        unlike = np.flatnonzero((row_shapes != row_shapes[:1]).any(axis=1))
        return int(unlike[0]) if len(unlike) else None

    def dtype(self) -> np.dtype:
        firsts = [group[0] for group in groups_of(self._array_ids())]
        return np.result_type(*(self._tensors(block).spec.dtype for block in firsts))

    def were_to_hold_tensors(self) -> bool:
        return bool(self.has_tensor.any() or self._source.root().get("options", {}).get("tensors"))

    def follow(self) -> None:
        """Find the run again before a read: it may have been renamed to make way for a new one."""
        self._source.root()

    def tensor(self, block: int) -> np.ndarray:
        shape, reader = self.shape(block), self._tensors(block)
        start = int(self.index[block, layout.OFFSET])
        lengths = shape[:1] if reader.spec.row_shape else shape
        return reader.read(start, start + int(np.prod(lengths))).reshape(shape)

    def rows(self, blocks: np.ndarray, within: np.ndarray, into: np.ndarray) -> None:
        """Put row `within[i]` of block `blocks[i]` at the start of each axis of `into[i]`."""
        for group in groups_of(self._array_ids()[blocks]):
            reader = self._tensors(blocks[group[0]])
            if reader.spec.row_shape == into.shape[1:]:
                into[group] = reader.take(self.index[blocks[group], layout.OFFSET] + within[group])
                continue
            for same_block in groups_of(blocks[group]):
                chosen = group[same_block]
                rows = self.tensor(blocks[chosen[0]])[within[chosen]]
                corner = (chosen, *map(slice, rows.shape[1:]))
                into[corner] = rows

    def samples(self) -> np.ndarray:
        """The dataset index of every row, or -1."""
        counts = self.row_counts
        samples = np.full(counts.sum(), -1, np.int64)
        if not all(series["batch_first"] for _, series in self._parts.values()):
            return samples
        block = np.repeat(np.arange(len(self)), counts)
        offset = self.index[block, layout.SAMPLE_OFFSET]
        position = offset + np.arange(len(block)) - (counts.cumsum() - counts)[block]
        for rank, (marker, series) in self._parts.items():
            known = (self.rank[block] == rank) & (offset >= 0)
            if known.any():
                path = f"{layout.rank_key(rank)}/{series['mode']}/samples/index"
                samples[known] = marker.reader(self._source.folder, path).take(position[known])
        return samples

    def summaries(self) -> np.ndarray:
        """A row for each block, with the columns of `Summary`; NaN where the run lacks one."""
        rows = np.empty((len(self), len(Summary._fields)))
        for group in groups_of(self.rank):
            rows[group] = self._summaries(self.rank[group[0]], self.record[group])
        return rows

    def digests(self) -> list[Digest]:
        digests = []
        histograms = np.empty((len(self), BINS), np.int64)
        for group in groups_of(self.rank):
            rank, records = self.rank[group[0]], self.record[group]
            histograms[group] = counts = self._reader(rank, "histogram").take(records)
            counted = _within(counts, 0, schema.MAX_VALUES).all(axis=1)
            self._require(rank, "histogram", {"an impossible count": counted}, records)
        for block, summary in enumerate(self.summaries().tolist()):
            start, units = self.index[block, [layout.ACTIVE_OFFSET, layout.UNITS]].tolist()
            active = None
            if start >= 0:
                active = self._reader(self.rank[block], "active").read(start, start + units)
            digests.append(Digest(Summary(*summary), histograms[block], active))
        return digests

    def _index(self, rank: int) -> np.ndarray:
        """A rank's index, once it is known that each record stays within its arrays."""
        index = self._named_columns(rank, "index", layout.INDEX_COLUMNS, -1)
        records, names = np.arange(len(index)), self._parts[rank][1]["arrays"]
        array, ndim, shape = index[:, layout.ARRAY], index[:, layout.NDIM], index[:, layout.SHAPE :]
        used = np.arange(shape.shape[1]) < ndim[:, None]
        lengths = np.where(used, shape, 1).astype(np.float64)
        counters, offsets = index[:, : layout.ARRAY], index[:, layout.OFFSET : layout.NDIM]
        sound = {
            "an impossible step or epoch": _within(counters, 0, schema.MAX_STEPS).all(axis=1),
            "a step out of order": np.diff(index[:, layout.STEP], prepend=0) >= 0,
            "an array that the series lacks": _within(array, -1, len(names) - 1),
            "an impossible offset": _within(offsets, -1, schema.MAX_VALUES).all(axis=1),
            "an impossible shape": _within(ndim, 0, shape.shape[1])
            & np.where(used, shape >= 0, shape == -1).all(axis=1)
            & (np.maximum(lengths, 1).prod(axis=1) <= schema.MAX_VALUES),
        }
        self._require(rank, "index", sound, records)
        sizes, first = lengths.prod(axis=1), index[:, layout.OFFSET]
        for number, name in enumerate(names):
            reader = self._reader(rank, name)
            row_shape = reader.spec.row_shape
            fits = _within(first, 0, reader.rows - (lengths[:, 0] if row_shape else sizes))
            if row_shape:
                fits &= ndim == 1 + len(row_shape)
                fits &= (shape[:, 1 : 1 + len(row_shape)] == row_shape[: shape.shape[1] - 1]).all(1)
            outside = {f"a tensor outside `{name}`": fits | (array != number)}
            self._require(rank, "index", outside, records)
        # Rows that no array holds cost memory too, in `Series.samples` and `row_steps`.
        many = records[((array < 0) | (sizes == 0)) & (lengths[:, 0] > schema.MAX_EMPTY_ROWS)]
        if len(many):
            counted = lengths[many, 0] <= self._summaries(rank, many)[:, 0]
            self._require(rank, "index", {"more rows than its summary counts": counted}, many)
        return index

    def _summaries(self, rank: int, records: np.ndarray) -> np.ndarray:
        rows = self._named_columns(rank, "summary", Summary._fields, np.nan, records)
        counts = rows[:, [Summary._fields.index(name) for name in ("count", "nonfinite")]]
        counted = _within(counts, 0, schema.MAX_VALUES).all(axis=1)
        self._require(rank, "summary", {"no count, or an impossible one": counted}, records)
        return rows

    def _require(self, rank: int, name: str, sound: dict[str, Any], records: np.ndarray) -> None:
        """`sound` tells, for each possible fault, which of the array's records are free of it."""
        for fault, is_sound in sound.items():
            if not is_sound.all():
                where = f"{self._source.folder}/{self._parts[rank][1]['path']}/{name}"
                raise schema.damaged(where, f"record {records[is_sound.argmin()]} has {fault}")

    def _named_columns(
        self, rank: int, name: str, wanted: Sequence[str], fill: float, at: np.ndarray | None = None
    ) -> np.ndarray:
        """The `wanted` columns of an array, by their stored names: other releases have others."""
        reader = self._reader(rank, name)
        rows = reader.read() if at is None else reader.take(at)
        key = f"{reader.spec.path}/{layout.METADATA}"
        if key not in self._columns and (content := reader.folder.read(key)):
            where = f"{reader.folder}/{key}"
            attributes = layout.attributes_of(content, where)
            schema.check(attributes, {"columns": schema.Items(schema.TEXT)}, where)
            self._columns[key] = attributes["columns"]
        # The names are written after the first commit. Until then, new columns are the last ones.
        stored = dict(zip(self._columns.get(key, wanted), rows.T, strict=False))
        return np.stack([stored.get(n, np.full(len(rows), fill)) for n in wanted], axis=1)

    def _array_ids(self) -> np.ndarray:
        return self.rank * 64 + self.index[:, layout.ARRAY]

    def _tensors(self, block: int) -> ArrayReader:
        rank = self.rank[block]
        return self._reader(rank, self._parts[rank][1]["arrays"][self.index[block, layout.ARRAY]])

    def _reader(self, rank: int, name: str) -> ArrayReader:
        marker, series = self._parts[rank]
        path = f"{series['path']}/{name}"
        if path not in self._readers:
            self._readers[path] = marker.reader(self._source.folder, path)
        self._readers[path].folder = self._source.folder
        return self._readers[path]


def _within(values: np.ndarray, least: int, most: int | np.ndarray) -> np.ndarray:
    return (values >= least) & (values <= most)

"""Stores events as a rank's arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hapi_probe.record import (
    ABSENT,
    TIMES,
    Bundle,
    Entry,
    Event,
    Finding,
    Note,
    PassEnd,
    Samples,
    StepRecord,
    Summary,
    Trace,
)
from hapi_probe.store import layout
from hapi_probe.store.folder import Folder
from hapi_probe.store.tree import RankTree

_CHUNK_BYTES = (256 * 1024, 2 * 1024 * 1024)
_STEPS_A_CHUNK = 16
_INDEX_ATTRIBUTES = {"columns": layout.INDEX_COLUMNS}
_SUMMARY_ATTRIBUTES = {"columns": Summary._fields}
_StepRow = tuple[tuple[int, ...], tuple[float, ...], dict[str, float]]  # counters, times, metrics


class RunWriter:
    """Writes one rank's part of a claimed run. Nothing is visible until `commit`."""

    def __init__(self, folder: Folder, root: dict[str, Any], rank: int = 0) -> None:
        self.tree = RankTree(folder, root, rank)
        self._marker = self.tree.marker
        self._series = {(s["mode"], s["kind"], s["name"]): s for s in self._marker.series}
        self._steps: dict[str, list[_StepRow]] = {}
        # Those of steps without entries are appended many at a time, which is far cheaper.
        self._waiting_samples: dict[str, list[tuple[int, int, Samples]]] = {}

    def add(self, event: Event) -> None:
        if isinstance(event, StepRecord):
            self._add_step(event)
        elif isinstance(event, PassEnd):
            seconds = dict(zip(TIMES, np.array(event.seconds)[:, None], strict=True))
            self._add_rows(event.mode, "pass_ends", {"epoch": np.array([event.epoch]), **seconds})
        elif isinstance(event, Finding):
            self._marker.findings.append(dataclasses.asdict(event))
        elif isinstance(event, Note):
            self._marker.incomplete |= event.marks_incomplete
            if event.text not in self._marker.notes:
                self._marker.notes.append(event.text)
        elif isinstance(event, Bundle):
            self._add_bundle(event)
        elif isinstance(event, Trace):
            self.tree.folder.write({f"{layout.DASHBOARD}/profile/{event.file_name}": event.content})

    def commit(self, state: str = "running") -> None:
        for mode, steps in self._steps.items():
            self._add_rows(mode, "steps", self._step_columns(mode, steps))
        self._steps = {}
        for mode in list(self._waiting_samples):
            self._add_samples(mode)
        self.tree.commit(state)

    def _add_step(self, record: StepRecord) -> None:
        mode = record.mode
        counters = (record.step, record.epoch, record.batch_size, record.train_step)
        self._steps.setdefault(mode, []).append((counters, record.seconds, record.metrics))
        self._marker.next_step[mode] = record.step + 1
        self._marker.next_epoch[mode] = record.epoch + 1
        sample_offset = -1
        if (samples := record.samples) is not None:
            self._waiting_samples.setdefault(mode, []).append((record.step, record.epoch, samples))
            if record.entries:
                sample_offset = self._add_samples(mode) - len(samples.index)
        previous: dict[str, dict[str, Any]] = {}
        for entry in record.entries:
            series = self._series.get((mode, entry.kind, entry.name))
            if series is None:
                series = self._new_series(mode, entry, after=previous.get(entry.kind))
            previous[entry.kind] = series
            self._add_entry(series, record, entry, sample_offset)

    def _step_columns(self, mode: str, steps: Sequence[_StepRow]) -> dict[str, np.ndarray]:
        counters, seconds, metrics = zip(*steps, strict=True)
        step, epoch, batch_size, train_step = np.array(counters, np.int64).T
        segment = np.full(len(steps), self._marker.segment, np.int64)
        columns = {"step": step, "epoch": epoch, "segment": segment, "batch_size": batch_size}
        if mode != "train":
            columns["train_step"] = train_step
        for name in dict.fromkeys(name for logged in metrics for name in logged):
            columns[name] = np.array([logged.get(name, ABSENT) for logged in metrics], np.float64)
        return columns | dict(zip(TIMES, np.array(seconds, np.float64).T, strict=True))

    def _add_samples(self, mode: str) -> int:
        """Append the samples that wait, and return the table's new length."""
        steps, epochs, samples = zip(*self._waiting_samples.pop(mode), strict=True)
        sizes = [len(some.index) for some in samples]
        columns = {
            "step": np.repeat(np.array(steps, np.int64), sizes),
            "epoch": np.repeat(np.array(epochs, np.int64), sizes),
        }
        for name in ("index", "loss", "label", "prediction"):
            columns[name] = np.concatenate([getattr(some, name) for some in samples])
        return self._add_rows(mode, "samples", columns) + sum(sizes)

    def _add_rows(self, mode: str, table: str, columns: Mapping[str, np.ndarray]) -> int:
        """Extend a table, with NaN where a column begins late or is left out."""
        path = f"{self.tree.path}/{mode}/{table}"
        names = self._marker.tables.setdefault(f"{mode}/{table}", [])
        first = self.tree.rows(f"{path}/{layout.key_for(names[0])}") if names else 0
        count = len(next(iter(columns.values())))
        for name in dict.fromkeys([*names, *columns]):
            values = columns[name] if name in columns else np.full(count, ABSENT)
            if name not in names:
                names.append(name)
                if first:
                    values = np.append(np.full(first, ABSENT), values)
            self.tree.append(f"{path}/{layout.key_for(name)}", values, ["row"], {"name": name})
        return first

    def _new_series(self, mode: str, entry: Entry, after: dict[str, Any] | None) -> dict[str, Any]:
        described = {
            "name": entry.name,
            "kind": entry.kind,
            "mode": mode,
            "layer_class": entry.layer_class,
            "dtype": entry.dtype,
            "shape": [int(length) for length in entry.shape],
        }
        path = f"{self.tree.path}/{mode}/{entry.kind}/{layout.key_for(entry.name)}"
        self.tree.group(path, described)
        series = {**described, "path": path, "arrays": [], "batch_first": True}
        # A branch that first runs late still takes its place in the order of execution.
        listed = self._marker.series
        positions = (n for n in range(len(listed), 0, -1) if listed[n - 1] is after)
        listed.insert(next(positions, 0), series)
        self._series[mode, entry.kind, entry.name] = series
        return series

    def _add_entry(
        self, series: dict[str, Any], record: StepRecord, entry: Entry, sample_offset: int
    ) -> None:
        path, shape = series["path"], entry.shape if entry.kept is None else entry.kept.shape
        row = np.full((1, len(layout.INDEX_COLUMNS)), -1, np.int64)
        cells = row[0]
        cells[layout.STEP], cells[layout.EPOCH] = record.step, record.epoch
        cells[layout.NDIM : layout.SHAPE + len(shape)] = (len(shape), *shape)
        if sample_offset >= 0 and entry.first_sample >= 0:
            cells[layout.SAMPLE_OFFSET] = sample_offset + entry.first_sample
        # One step whose rows are not the samples shows that the others only had the same length.
        series["batch_first"] &= entry.batch_first or cells[layout.SAMPLE_OFFSET].item() < 0
        if entry.kept is not None:
            cells[layout.ARRAY], cells[layout.OFFSET] = self._add_tensor(series, entry.kept)
        if entry.digest is not None:
            summary, histogram, active = entry.digest
            statistics = np.array([summary], np.float64)
            self.tree.append(
                f"{path}/summary", statistics, ["record", "statistic"], _SUMMARY_ATTRIBUTES
            )
            self.tree.append(f"{path}/histogram", histogram[None], ["record", "bin"])
            if active is not None:
                cells[layout.ACTIVE_OFFSET] = self.tree.append(f"{path}/active", active, ["unit"])
                cells[layout.UNITS] = len(active)
        self.tree.append(f"{path}/index", row, ["record", "column"], _INDEX_ATTRIBUTES)

    def _add_tensor(self, series: dict[str, Any], tensor: np.ndarray) -> tuple[int, int]:
        """Rows like the series' first go to `values`; any others, flattened, to `flat_<dtype>`."""
        rows = np.atleast_1d(tensor)
        form = [rows.dtype.name, list(rows.shape[1:])]
        if 0 not in rows.shape[1:] and series.setdefault("row_form", form) == form:
            name, dimensions = layout.VALUES, ["row", *(f"axis_{n}" for n in range(1, rows.ndim))]
        else:
            name, rows = f"flat_{rows.dtype.name}", rows.reshape(-1)
            dimensions = [f"{name}_value"]
        if name not in series["arrays"]:
            series["arrays"].append(name)
        chunk_bytes = min(max(_STEPS_A_CHUNK * rows.nbytes, _CHUNK_BYTES[0]), _CHUNK_BYTES[1])
        offset = self.tree.append(f"{series['path']}/{name}", rows, dimensions, None, chunk_bytes)
        return series["arrays"].index(name), offset

    def _add_bundle(self, bundle: Bundle) -> None:
        if bundle.name in self._marker.bundles:
            return  # the run's first one stays
        listed = {}
        for name, array in bundle.arrays.items():
            path = f"{self.tree.path}/{layout.key_for(bundle.name)}/{layout.key_for(name)}"
            chunk_bytes = min(array.nbytes, _CHUNK_BYTES[1])
            dimension = f"{layout.key_for(name)}_value"
            described = {"name": name, "shape": array.shape}
            self.tree.append(path, array.reshape(-1), [dimension], described, chunk_bytes)
            listed[name] = {"path": path, "shape": array.shape}
        self._marker.bundles[bundle.name] = {"arrays": listed, "attributes": bundle.attributes}

"""The tables of a run, merged over its ranks: steps, epochs and samples."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hapi_probe.record import ABSENT, RESERVED_COLUMNS, STEP_COLUMNS, TIMES, is_absent
from hapi_probe.store.snapshot import Snapshot

Table = dict[str, np.ndarray]


def step_table(snapshot: Snapshot, mode: str) -> Table:
    parts = []
    for rank, marker in snapshot.viewed.items():
        if steps := snapshot.table(marker, rank, mode, "steps"):
            _add_pass_ends(steps, snapshot.table(marker, rank, mode, "pass_ends"))
            parts.append(steps)
    if not parts:
        counters = [name for name in STEP_COLUMNS if name != "train_step" or mode != "train"]
        return {n: np.empty(0, np.int64) for n in counters} | {n: np.empty(0) for n in TIMES}
    table = parts[0] if len(parts) == 1 else _grouped(_joined(parts), "step")
    visible = table["step"] < snapshot.horizon(mode)
    return {name: table[name][visible] for name in sorted(table, key=lambda name: name in TIMES)}


def epoch_table(snapshot: Snapshot, mode: str) -> Table:
    """A row per epoch: `step` is its last, and `batch_size` the number of samples in it."""
    table = _grouped(step_table(snapshot, mode), "epoch")
    table |= _pass_metrics(snapshot, mode, table["epoch"])
    table = {name: table[name] for name in sorted(table, key=lambda name: name in TIMES)}
    seconds = sum(table[name] for name in TIMES)
    with np.errstate(all="ignore"):
        speed = table["batch_size"] / seconds
    return {"epoch": table["epoch"], **table} | {
        "seconds": np.asarray(seconds),
        "samples_per_second": speed,
    }


def sample_table(snapshot: Snapshot, mode: str, last_epoch: bool = False) -> Table:
    viewed = snapshot.viewed.items()
    parts = [snapshot.table(marker, rank, mode, "samples", last_epoch) for rank, marker in viewed]
    if not (table := _joined([part for part in parts if part])):
        return table
    rows = table["step"] < snapshot.horizon(mode)
    if last_epoch:
        rows &= table["epoch"] == table["epoch"][rows].max(initial=0)
    return {name: column[rows] for name, column in table.items()}


def _pass_metrics(snapshot: Snapshot, mode: str, epochs: np.ndarray) -> Table:
    """Return the metrics that have a value only for a whole pass, averaged over the ranks."""
    found: dict[str, dict[int, dict[int, float]]] = {}
    for rank, marker in snapshot.viewed.items():
        ends = snapshot.table(marker, rank, mode, "pass_ends")
        for name in (name for name in ends if name not in RESERVED_COLUMNS):
            known = ~is_absent(ends[name])
            for epoch, value in zip(ends["epoch"][known].tolist(), ends[name][known], strict=True):
                found.setdefault(name, {}).setdefault(epoch, {})[rank] = value
    return {
        name: np.array([np.mean([*by[e].values()]) if e in by else ABSENT for e in epochs.tolist()])
        for name, by in found.items()
    }


def _add_pass_ends(steps: Table, ends: Table) -> None:
    """The time after an epoch's last step counts towards that step."""
    if ends and len(steps["epoch"]):
        last = np.searchsorted(steps["epoch"], ends["epoch"], side="right") - 1
        found = steps["epoch"][last] == ends["epoch"]
        for name in TIMES:
            np.add.at(steps[name], last[found], ends[name][found])


def _joined(parts: Sequence[Table]) -> Table:
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: np.concatenate([p.get(name, np.full(len(p["step"]), ABSENT)) for p in parts])
        for name in names
    }


def _grouped(table: Table, by: str) -> Table:
    """Merge the rows that share `by`, with metrics weighted by batch size.

    Times add up over an epoch's steps, and are averaged over a step's ranks.
    """
    if not len(table[by]):
        return dict(table)
    order = np.argsort(table[by], kind="stable")
    starts = np.flatnonzero(np.diff(table[by][order], prepend=-1))
    lengths = np.diff(starts, append=len(order))
    sizes = table["batch_size"][order]
    # A size of 0 is a rank's batch of nothing but padding, or a step whose size is not known.
    total = np.repeat(np.add.reduceat(sizes, starts), lengths)
    known = np.repeat(np.add.reduceat(sizes > 0, starts), lengths)
    unknown = (sizes == 0) & ((total == 0) | (by == "epoch"))
    weights = np.where(unknown, np.maximum(total, 1) / np.maximum(known, 1), sizes)
    merged = {}
    for name, unordered in table.items():
        column = unordered[order]
        if name == "batch_size" or name in TIMES:
            merged[name] = np.add.reduceat(column, starts)
            if name in TIMES and by == "step":
                merged[name] /= lengths
        elif name in STEP_COLUMNS:
            merged[name] = np.maximum.reduceat(column, starts)
        else:
            counts = (weights > 0) & ~is_absent(column)
            with np.errstate(all="ignore"):
                weighted = np.add.reduceat(np.where(counts, column * weights, 0), starts)
                merged[name] = weighted / np.add.reduceat(weights * counts, starts)
            merged[name][~np.logical_or.reduceat(counts, starts)] = ABSENT
    return merged

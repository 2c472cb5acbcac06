"""A stored run as the events that wrote it, for whatever is rebuilt from the store."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hapi_probe.record import KINDS, MODES, STEP_COLUMNS, TIMES, Entry, Event, PassEnd, StepRecord
from hapi_probe.store.layout import is_absent
from hapi_probe.store.run import Run


def stored_events(run: Run) -> Iterator[Event]:
    """Each mode's steps with their digests, merged over ranks, and then the findings.

    Entries carry no tensors, and records no samples: read those from the run where needed.
    """
    for mode in MODES:
        yield from _steps(run, mode)
    yield from run.findings


def _steps(run: Run, mode: str) -> Iterator[Event]:
    table = run.metrics(mode)
    logged = {n: ~is_absent(c) for n, c in table.items() if n not in STEP_COLUMNS + TIMES}
    all_series = [run.series(name, kind, mode) for kind in KINDS for name in run.names(kind, mode)]
    digests = [series.digests() for series in all_series]
    upcoming = [next(stream, None) for stream in digests]
    ends = np.diff(table["epoch"], append=-1) != 0
    for row, step in enumerate(table["step"].tolist()):
        record = StepRecord(
            mode,
            step,
            int(table["epoch"][row]),
            int(table.get("train_step", table["step"])[row]),
            int(table["batch_size"][row]),
            {name: float(table[name][row]) for name, present in logged.items() if present[row]},
        )
        for n, (series, found) in enumerate(zip(all_series, upcoming, strict=True)):
            if found is not None and found[0] == step:
                entry = Entry(series.name, series.kind, series.shape, series.dtype)
                entry.layer_class, entry.digest = series.layer_class, found[1]
                record.entries.append(entry)
                upcoming[n] = next(digests[n], None)
        yield record
        if ends[row]:
            yield PassEnd(mode, record.epoch)

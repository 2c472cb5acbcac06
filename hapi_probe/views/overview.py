"""The main facts of a run as plain data: what `ls` and `show` report."""

from __future__ import annotations

import dataclasses
from typing import Any

from hapi_probe.privacy import map_texts, masked
from hapi_probe.record import MODES, RESERVED_COLUMNS, TIMES, is_absent
from hapi_probe.store.run import Run
from hapi_probe.store.series import Series


def describe_run(run: Run) -> dict[str, Any]:
    info = run.info
    return {
        "path": str(run.folder),
        "status": run.status,
        "created": info.get("created"),
        "device": info.get("device"),
        "versions": info.get("versions", {}),
        "ranks": run.ranks,
        "missing_ranks": run.missing_ranks,
        "bytes": run.stored_bytes,
        "series": run.series_count,
        "modes": {mode: facts for mode in MODES if (facts := _describe_mode(run, mode))},
        # A run of an earlier release was stored without masking.
        "findings": map_texts(masked, list(map(dataclasses.asdict, run.findings))),
        "notes": list(map(masked, run.notes)),
    }


def describe_series(series: Series, step: int) -> dict[str, Any]:
    """The series at one of its recorded steps; `shape` is that of its first tensor."""
    summary = series.digest(step).summary
    counts, edges = series.histogram(step)
    return {
        "name": series.name,
        "kind": series.kind,
        "mode": series.mode,
        "class": series.layer_class,
        "shape": series.shape,
        "dtype": series.dtype,
        "recorded_steps": len(series.steps),
        "tensor_steps": len(series.tensor_steps),
        "step": step,
        **summary._asdict(),
        "count": int(summary.count),
        "nonfinite": int(summary.nonfinite),
        "histogram": {"counts": counts.tolist(), "edges": edges.tolist()},
    }


def _describe_mode(run: Run, mode: str) -> dict[str, Any] | None:
    steps = run.metrics(mode)
    if not len(steps["step"]):
        return None
    table = run.epochs(mode)
    logged = {name: ~is_absent(table[name]) for name in table if name not in RESERVED_COLUMNS}
    epochs = [
        {
            "epoch": int(epoch),
            "samples": int(table["batch_size"][row]),
            "seconds": float(table["seconds"][row]),
            "metrics": {name: float(table[name][row]) for name in logged if logged[name][row]},
        }
        for row, epoch in enumerate(table["epoch"])
    ]
    return {
        "steps": len(steps["step"]),
        **{name: float(table[name].sum()) for name in ("seconds", *TIMES)},
        "metrics": epochs[-1]["metrics"],
        "epochs": epochs,
    }

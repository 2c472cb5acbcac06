"""On how many samples of an eval or predict pass the layers were recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hapi_probe.record import KINDS, WEIGHT_KINDS
from hapi_probe.store.run import Run
from hapi_probe.views.overview import epoch_name


def count_recorded(run: Run, mode: str, epochs: Sequence[dict[str, Any]]) -> None:
    """Add `recorded_samples` to each of these epochs of `describe_mode`, unless they train."""
    if mode == "train":
        return
    kinds = [kind for kind in KINDS if kind not in WEIGHT_KINDS]
    steps = [series.steps for kind in kinds for series in run.all_series(kind, mode)]
    table = run.metrics(mode)
    sizes = table["batch_size"] * np.isin(table["step"], np.concatenate(steps or [np.empty(0)]))
    for epoch in epochs:
        epoch["recorded_samples"] = int(sizes[table["epoch"] == epoch["epoch"]].sum())


def recorded_words(epoch: Mapping[str, Any]) -> str:
    """Say how many of the epoch's samples were recorded. Return "" if that is all, or none."""
    recorded, total = epoch.get("recorded_samples", 0), epoch["samples"]
    return f"layers recorded on {recorded:,} of {total:,} samples" if 0 < recorded < total else ""


def recorded_remark(mode: str, described: Mapping[str, Any]) -> str:
    """Return a sentence on the mode's last pass that was only partly recorded, or ""."""
    for epoch in reversed(described["epochs"]):
        if words := recorded_words(epoch):
            name = epoch_name(mode, epoch, has_datasets=described["dataset"] is not None)
            return f"{name}: {words}; eval_every=1 records every batch"
    return ""

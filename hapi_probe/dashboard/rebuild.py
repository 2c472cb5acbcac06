"""Rebuilds a run's VisualDL logs from its store."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path

from hapi_probe.dashboard import images, projector
from hapi_probe.dashboard.charts import Dashboard
from hapi_probe.dashboard.log import FILE_NAME, LogFile
from hapi_probe.dashboard.manifest import Manifest, committed_steps
from hapi_probe.dashboard.previews import write_previews
from hapi_probe.record import MODES
from hapi_probe.store.events import stored_events
from hapi_probe.store.held import patiently
from hapi_probe.store.run import Run


def is_current(run: Run, folder: Path) -> bool:
    """Whether the logs in `folder` are whole, and show all that the run holds."""
    manifest, run_id = Manifest.read(folder), run.info["id"]
    return (
        manifest is not None
        and (manifest.run_id, manifest.all_ranks) == (run_id, True)
        and manifest.steps == committed_steps(run.folder, run_id)
        and manifest.matches(folder, contents=True)
    )


def rebuild(run: Run, folder: str | os.PathLike[str], room: float = math.inf) -> Manifest:
    """Write the run's logs into `folder`. Each replaces the old one only once it is complete."""
    folder, root = Path(folder), run.info
    folder.mkdir(parents=True, exist_ok=True)
    all_ranks = len(run.ranks) == 1 or run.status != "running"
    manifest = Manifest(root["id"], committed_steps(run.folder, root["id"]), all_ranks)
    logs = {mode: LogFile(folder / mode / f"{os.getpid()}.partial") for mode in MODES}
    drafts = [log.path for log in logs.values()]
    try:
        for draft in drafts:
            draft.unlink(missing_ok=True)
        dashboard = Dashboard(logs, root.get("layers", ()), root["format_version"] < 3)
        for event in stored_events(run, with_maps=images.is_due):
            dashboard.add(event)
        dashboard.finish()
        for log in logs.values():
            draft, log.path = log.path, log.path.with_name(FILE_NAME)
            if log.size:
                patiently(functools.partial(draft.replace, log.path), log.path)
            else:
                patiently(functools.partial(log.path.unlink, missing_ok=True), log.path)
            manifest.add(log)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)
    if rows := projector.write_projector(run, folder, room):
        manifest.add(rows)
    if previews := write_previews(run, folder):
        manifest.add(previews)
    manifest.write(folder)
    return manifest

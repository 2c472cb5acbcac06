"""A run's logs, made anew from its store."""

from __future__ import annotations

import os
from pathlib import Path

from hapi_probe.dashboard import images, projector
from hapi_probe.dashboard.board import Dashboard
from hapi_probe.dashboard.log import FILE_NAME, LogFile
from hapi_probe.dashboard.seal import Seal, committed_steps
from hapi_probe.record import MODES
from hapi_probe.store.events import stored_events
from hapi_probe.store.run import Run


def is_current(run: Run, folder: Path) -> bool:
    """Whether the logs in `folder` are whole, and show all that the run holds."""
    seal, run_id = Seal.read(folder), run.info["id"]
    return (
        seal is not None
        and (seal.run_id, seal.all_ranks) == (run_id, True)
        and seal.steps == committed_steps(run.folder, run_id)
        and seal.holds(folder, contents=True)
    )


def rebuild(run: Run, folder: str | os.PathLike[str]) -> Seal:
    """Write the run's logs into `folder`. Each replaces the old one only once it is complete."""
    folder, root = Path(folder), run.info
    folder.mkdir(parents=True, exist_ok=True)
    all_ranks = len(run.ranks) == 1 or run.status != "running"
    seal = Seal(root["id"], committed_steps(run.folder, root["id"]), all_ranks)
    logs = {mode: LogFile(folder / mode / f"{os.getpid()}.partial") for mode in MODES}
    drafts = [log.path for log in logs.values()]
    try:
        for draft in drafts:
            draft.unlink(missing_ok=True)
        dashboard = Dashboard(logs, root.get("layers", ()))
        for event in stored_events(run, with_maps=images.is_due):
            dashboard.add(event)
        dashboard.finish()
        for log in logs.values():
            draft, log.path = log.path, log.path.with_name(FILE_NAME)
            if log.size:
                draft.replace(log.path)
            else:
                log.path.unlink(missing_ok=True)
            seal.note(log)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)
    if rows := projector.write_projector(run, folder):
        seal.note(rows)
    seal.write(folder)
    return seal

"""`hapi-probe ls`: a line for each run."""

from __future__ import annotations

import argparse
import textwrap
from datetime import datetime, timezone
from typing import Any

from hapi_probe import text
from hapi_probe.cli import choose, output
from hapi_probe.errors import StoreError
from hapi_probe.store.run import open_run
from hapi_probe.views.overview import describe_run, figures

_HEADER = ("run", "status", "created (UTC)", "steps", "last epoch", "series", "size", "findings")
_LONGEST_ERROR = 70


def run(options: argparse.Namespace) -> int:
    runs = [_described(path) for path in choose.runs_under(options.runs, may_be_empty=True)]
    nothing = [f"No runs in {text.listing(options.runs)}."]
    output.report(options.json, runs, output.table(_HEADER, map(_cells, runs)) if runs else nothing)
    errors = [facts["error"] for facts in runs if facts["status"] == "unreadable"]
    for error in errors:
        output.complain(error)
    # One damaged run must not fail the listing of the others.
    return 2 if runs and len(errors) == len(runs) else 0


def _described(path: str) -> dict[str, Any]:
    try:
        facts = describe_run(open_run(path))
    except (StoreError, OSError) as error:
        return {"path": path, "status": "unreadable", "error": f"{path}: {error}"}
    for mode in facts["modes"].values():
        mode["epochs"] = len(mode["epochs"])
    return facts


def _cells(facts: dict[str, Any]) -> list[str]:
    if facts["status"] == "unreadable":
        return [facts["path"], facts["status"], *[""] * (len(_HEADER) - 2)]
    modes = facts["modes"]
    judged = next((mode for mode in ("eval", "train") if modes.get(mode, {}).get("metrics")), None)
    last = (
        ", ".join(figures(modes[judged]["metrics"], modes[judged]["batch_means"])[:3])
        if judged
        else ""
    )
    found = [finding["code"] for finding in facts["findings"]]
    if facts["ended_by"]:
        found.insert(0, textwrap.shorten(facts["ended_by"].partition("\n")[0], _LONGEST_ERROR))
    return [
        facts["path"],
        facts["status"],
        f"{datetime.fromisoformat(facts['created']).astimezone(timezone.utc):%Y-%m-%d %H:%M}",
        ", ".join(f"{mode['steps']:,} {name}" for name, mode in modes.items()),
        f"{judged} {last}" if last else "",
        str(facts["series"]),
        text.size(facts["bytes"]),
        text.listing(dict.fromkeys(found), 3),
    ]

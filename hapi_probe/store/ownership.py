"""Tells a run's own files from those that somebody put among them, by their names."""

from __future__ import annotations

import re
from typing import Any

from hapi_probe.errors import RunExistsError
from hapi_probe.store import layout
from hapi_probe.store.folder import Folder
from hapi_probe.text import listing

# An empty alternative stands for the folder itself, with nothing in it.
_OWN = re.compile(
    r"""
    (   zarr\.json
      | rank(?P<rank>0|[1-9]\d{0,8})/
        (incomplete | ([a-z0-9][a-z0-9_.~-]*/)* (zarr\.json | c(\.\d+)+ | ))
      | dashboard/ (zarr\.json | seal\.json | )
      | dashboard/ (train|eval|predict)/ (vdlrecords\.probe\.log | \d+\.partial | )
      | dashboard/ (projector|previews)/ (vdlrecords\.\d{12}\.log | )
      | dashboard/profile/ (rank\d+_time_steps_[^/]+\.paddle_trace\.json | )
      | ((rank\d+|dashboard)/ ([^/]+/)*)? \.\d+-[0-9a-f]+(?=\.partial)
    )
    (\.partial)?  # what a kill leaves of a file that was being written
    """,
    re.VERBOSE,
)
# Made by the Finder and by NFS, unasked. They are neither deleted nor in the way.
_SYSTEM = re.compile(r"(.*/)?(\.DS_Store|\.nfs[0-9a-f]{16,})")


def delete_run(folder: Folder, root: dict[str, Any]) -> None:
    """Delete a run's files, or none at all if the folder holds any other."""
    keys = [key for key in folder.walk() if not _SYSTEM.fullmatch(key)]
    ranks = layout.rank_count(root)
    if others := [key for key in keys if not _is_own(key, ranks)]:
        raise RunExistsError(
            f"{folder} holds {listing(map(repr, others), 3)} beside its run, which if_exists="
            '"replace" would delete. Move that away, or choose another `out`.'
        )
    # Markers go first and the root last, so that what an interruption leaves is still a run.
    markers = {f"{layout.rank_key(rank)}/{layout.METADATA}" for rank in range(ranks)}
    folder.delete([key for key in keys if key in markers])
    folder.delete([key for key in keys if key not in markers and key != layout.METADATA])
    folder.delete([layout.METADATA])


def _is_own(key: str, ranks: int) -> bool:
    match = _OWN.fullmatch(key)
    return match is not None and int(match["rank"] or 0) < ranks

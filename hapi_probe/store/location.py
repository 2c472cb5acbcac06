"""Turns a path or a URL into a `Folder`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from hapi_probe.store.folder import Folder, LocalFolder


def folder_at(
    location: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> Folder:
    text = os.fspath(location)
    if os.name == "nt":
        text = re.sub(r"^file:///(?=[A-Za-z]:)", "", text)
    text = text.removeprefix("file://")
    if "://" not in text:
        return LocalFolder(text)
    from hapi_probe.store.remote import RemoteFolder  # slow to import, and seldom needed

    return RemoteFolder(text, storage_options)

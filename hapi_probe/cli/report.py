"""`hapi-probe report`: a run as one HTML file."""

from __future__ import annotations

import argparse
from pathlib import Path

from hapi_probe import text
from hapi_probe.cli import choose, output
from hapi_probe.views.files import checked_suffix, output_file
from hapi_probe.views.page import page_of


def run(options: argparse.Namespace) -> int:
    path = Path(options.output).expanduser()
    checked_suffix(path, (".html", ".htm"))
    content = page_of(choose.run_at(options.run, options.rank)).encode()
    with output_file(path) as file:
        file.write(content)
    facts = {"files": [str(path)], "bytes": len(content)}
    output.report(options.json, facts, [f"Wrote {path} ({text.size(len(content))})."])
    return 0

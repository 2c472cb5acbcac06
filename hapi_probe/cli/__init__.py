"""The `hapi-probe` command. Each subcommand is a module, imported only when it runs."""

from __future__ import annotations

import importlib
import io
import os
import sys
from collections.abc import Sequence

from hapi_probe.cli.arguments import parse
from hapi_probe.cli.output import complain
from hapi_probe.errors import DEBUG_VARIABLE, ProbeError

_WRONG_CALL, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 if all is fine, 1 for a difference or a fault, 2 for a call that cannot be done."""
    try:
        options = parse(arguments)
        command = importlib.import_module(f"{__name__}.{options.command}")
        if options.command != "run":
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(errors="backslashreplace")
            return int(command.run(options))
        script = command.ProbedScript(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if os.environ.get(DEBUG_VARIABLE):
            raise
        complain(_explained(error))
        return _WRONG_CALL
    return int(script.run())  # its streams, errors and exit status are its own


def _explained(error: Exception) -> str:
    if isinstance(error, ProbeError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return (
        f"{type(error).__name__}: {str(error).rstrip('.')}. The run may be damaged; "
        f"{DEBUG_VARIABLE}=1 shows where this happened."
    )

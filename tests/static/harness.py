"""Run scenarios in a child process: static mode is process-wide, and a mistake in it can crash.

A scenario is a function named `test_*` in a module named `*_cases`.
"""

import ast
import contextlib
import importlib
import json
import os
import tempfile
import traceback
from pathlib import Path

import pytest

from tests.support import PADDLE_2, run_python

IRS = ["old"] if PADDLE_2 else ["pir", "old"]


def scenarios(module):
    """The names alone; importing the module would switch this process to static mode."""
    tree = ast.parse(Path(__file__).with_name(f"{module}.py").read_text())
    functions = (node.name for node in tree.body if isinstance(node, ast.FunctionDef))
    return [name.removeprefix("test_") for name in functions if name.startswith("test_")]


def outcomes(module, ir, folder):
    flags = {} if PADDLE_2 else {"FLAGS_enable_pir_api": str(int(ir == "pir"))}
    code = f"from tests.static.harness import run_all; run_all({module!r}, {str(folder)!r})"
    done = run_python(code, check=False, **flags)
    found = {path.stem: json.loads(path.read_text()) for path in Path(folder).glob("*.json")}
    return found, done


def verify(results, scenario):
    found, done = results
    assert scenario in found, f"the child ended with {done.returncode}:\n{done.stderr[-4000:]}"
    outcome, text = found[scenario]
    if outcome == "skipped":
        pytest.skip(text)
    assert outcome == "passed", text


def run_all(module, folder, only=None):
    import paddle

    paddle.enable_static()
    cases = importlib.import_module(f"tests.static.{module}")
    for name in only or scenarios(module):
        os.chdir(tempfile.mkdtemp(dir=folder))
        try:
            with fresh():
                getattr(cases, f"test_{name}")()
            outcome = "passed", ""
        except pytest.skip.Exception as reason:
            outcome = "skipped", str(reason)
        except (Exception, pytest.fail.Exception):
            outcome = "failed", traceback.format_exc()
        Path(folder, f"{name}.json").write_text(json.dumps(outcome))


@contextlib.contextmanager
def fresh():
    """New default programs, names, scope and seeds, as in a new process."""
    import paddle
    from paddle import static

    from tests.support import seed

    # Held here, since a PIR value does not keep its program alive.
    programs = static.Program(), static.Program()
    _KEPT.append(programs)
    with (
        static.scope_guard(static.Scope()),
        static.program_guard(*programs),
        paddle.utils.unique_name.guard(),
    ):
        seed()
        yield programs


_KEPT = []

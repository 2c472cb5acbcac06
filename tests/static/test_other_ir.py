"""The tests of this folder again, under the IR that this process does not use.

Users choose the IR with a flag at start-up, so that takes a new process. For one test alone:

    FLAGS_enable_pir_api=0 pytest tests/static -k name
"""

from pathlib import Path

import pytest

from tests.static.graphs import IR_FLAG, PIR
from tests.support import PADDLE_2, run_python

pytestmark = [pytest.mark.slow, pytest.mark.compat]
FILES = ["test_model.py", "test_program.py", "test_gradients.py", "test_automatic.py"]


def run_pytest(file, pir, *options):
    """Fails if a test does, or if the process crashes as it ends."""
    arguments = [str(Path(__file__).with_name(file)), "-q", "-p", "no:cacheprovider", *options]
    arguments.append(f"--basetemp={Path.cwd() / 'temporary'}")
    flags = {} if PADDLE_2 else {IR_FLAG: str(int(pir))}
    run_python(f"import pytest; raise SystemExit(pytest.main({arguments!r}))", **flags)


@pytest.mark.skipif(PADDLE_2, reason="Paddle 2 has only the old IR")
@pytest.mark.parametrize("file", FILES)
def test_under_the_other_ir(file):
    run_pytest(file, not PIR)


def test_a_process_that_recorded_a_program_ends_cleanly_under_this_ir():
    run_pytest("test_program.py", PIR, "-m", "fast")


@pytest.mark.matrix
@pytest.mark.parametrize("file", FILES)
def test_the_process_ends_cleanly_under_this_ir(file):
    run_pytest(file, PIR, "-m", "not slow")

"""`hapi-probe run` on a real suite. `make test-suites` installs it, and runs this file."""

import re
from pathlib import Path

import numpy as np

from hapi_probe import open_run
from tests.cli.test_run import python, run

SCRIPT = str(Path(__file__).with_name("segment.py"))
FIRST = "backbone.features.0.conv"


def test_it_trains_as_without_a_probe_and_its_samples_are_known():
    alone = python(SCRIPT)
    probed = run("--out", "run", "--every", "1", "--layers", FIRST, "--capture", "inputs", SCRIPT)
    assert alone.returncode == probed.returncode == 0, alone.stderr + probed.stderr
    assert re.search(r"^weights \d+$", alone.stdout, re.MULTILINE)[0] in probed.stdout.splitlines()
    stored = open_run("run")
    assert (stored.status, stored.findings) == ("finished", [])
    assert stored.metrics()["epoch"].tolist() == [0] * 4 + [1] * 4
    assert len(stored.metrics("eval")["step"]) == 0
    pictures = stored.series(FIRST, "inputs")
    greys = np.rint((pictures.values[:][:, 0, 0, 0] + 1) / 2 * 255)
    assert pictures.samples.tolist() == greys.tolist() and set(greys) == set(range(16))


def test_a_bad_label_is_named_by_its_sample():
    done = run(SCRIPT, "11")
    assert done.returncode == 1
    assert re.search(r"DataError: train sample 11 .*'label' has the label 5", done.stderr)

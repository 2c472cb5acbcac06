"""Runs that earlier releases stored must open whole. Never regenerate a fixture."""

import numpy as np

from hapi_probe import open_run
from hapi_probe.store.layout import FORMAT_VERSION
from tests.support import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


def test_every_format_version_has_a_fixture():
    versions = [open_run(path).info["format_version"] for path in sorted(FIXTURES.glob("format-*"))]
    assert versions == list(range(1, FORMAT_VERSION + 1))


def test_version_1():
    """A ReLU named "Act/1" on `rows - 2`: two steps, then one of wider rows in a second segment."""
    run = open_run(FIXTURES / "format-1")
    rows = np.arange(6, dtype="float32").reshape(3, 2)
    expected = np.maximum(rows - 2, 0)
    series = run.series("Act/1")
    assert (run.status, run.names(), run.findings) == ("finished", ["Act/1"], [])
    np.testing.assert_array_equal(series.select(epoch=0).values[:], expected, strict=True)
    np.testing.assert_array_equal(series.at(2), expected.T, strict=True)
    assert series.samples.tolist() == [0, 1, 2, -1, -1]
    assert series.summary["mean"].tolist() == [0.25, 2.5, 1]
    assert series.histogram(1)[0].tolist() == np.histogram(expected[2], 64)[0].tolist()
    assert series.digest(0).active.tolist() == [0, 0.5]
    metrics = run.metrics()
    assert (metrics["segment"].tolist(), metrics["loss"].tolist()) == ([0, 0, 1], [1, 5, 6])
    assert run.epochs()["loss"].tolist() == [7 / 3, 6]
    assert run.hardest(1, "train").tolist() == [(-1, 5, 1, 0)]

"""Runs that earlier releases stored must open whole. Never regenerate a fixture."""

import json
from pathlib import Path

import numpy as np
import pytest

from hapi_probe import Finding, StoreError, open_run
from hapi_probe.store import writer
from hapi_probe.store.layout import FORMAT_VERSION
from tests.store.writing import record, write

FIXTURES = Path(__file__).parent.parent / "fixtures"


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


def test_a_marker_and_a_finding_may_have_more_or_fewer_fields():
    write([record(0, {"x": np.ones(2)}), Finding("dead-units", "Half are dead.", step=3)])
    path = Path("run/rank0/zarr.json")
    document = json.loads(path.read_text())
    marker = document["attributes"]
    marker["added_later"] = marker["findings"][0]["added_later"] = 1
    del marker["bundles"], marker["findings"][0]["samples"]
    path.write_text(json.dumps(document))
    run = open_run("run")
    assert (run.status, run.names(), run.bundles("step")) == ("finished", ["x"], {})
    assert run.findings == [Finding("dead-units", "Half are dead.", step=3)]

    path.write_text(json.dumps({**document, "attributes": {}}))
    with pytest.raises(StoreError, match="damaged"):
        open_run("run")


def write_statistics(monkeypatch, **statistics):
    """A run from a release whose summaries have these columns."""
    monkeypatch.setattr(writer, "_SUMMARY_ATTRIBUTES", {"columns": list(statistics)})
    step = record(0, {"x": np.ones(2)})
    step.entries[0].digest = step.entries[0].digest._replace(summary=list(statistics.values()))
    write([step])


def test_statistics_are_read_by_their_stored_names(monkeypatch):
    write_statistics(monkeypatch, median=7, nonfinite=0, max=5, min=3, count=2)
    series = open_run("run").series("x")
    summary = series.digest(0).summary
    assert (summary.count, summary.min, summary.max) == (2, 3, 5) and np.isnan(summary.std)
    assert series.summary["max"].tolist() == [5]


def test_statistics_can_be_read_before_their_names_are_written(monkeypatch):
    write_statistics(monkeypatch, **dict(zip("abcdefghi", range(9), strict=True)))
    for name in ("summary", "index"):
        Path(f"run/rank0/train/outputs/x/{name}/zarr.json").unlink()
    assert open_run("run").series("x").digest(0).summary == tuple(range(8))

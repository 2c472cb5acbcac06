"""Runs that earlier releases stored must open whole. Never regenerate a fixture."""

import collections
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hapi_probe import Finding, StoreError, open_run
from hapi_probe.diff import diff_runs
from hapi_probe.store import series_writer, snapshot
from hapi_probe.store.folder import LocalFolder
from hapi_probe.store.layout import FORMAT_VERSION
from tests.store.writing import record, start, write

pytestmark = pytest.mark.fast

FIXTURES = Path(__file__).parent.parent / "fixtures"


def test_every_format_version_has_a_fixture():
    versions = [open_run(path).info["format_version"] for path in sorted(FIXTURES.glob("format-*"))]
    assert versions == list(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run(version):
    """A ReLU named "Act/1" on `rows - 2`: two steps, then one of wider rows in a second segment."""
    run = open_run(FIXTURES / f"format-{version}")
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


def test_only_a_run_of_version_3_knows_its_datasets():
    found = [
        open_run(path).epochs()["dataset"].tolist() for path in sorted(FIXTURES.glob("format-*"))
    ]
    assert found == [[-1, -1], [-1, -1], [0, 1]]


@pytest.mark.parametrize("version", [1, 2])
def test_runs_of_different_versions_can_be_compared(version):
    report = diff_runs(FIXTURES / f"format-{version}", FIXTURES / "format-3")
    assert report.divergence is None and "equal: 3 steps, 3 tensors" in str(report)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_run_is_continued_in_its_own_version(version):
    shutil.copytree(FIXTURES / f"format-{version}", "run")
    tensors = {"Act/1": np.full((1, 2), 7, "float32"), "new": np.full((1, 4), 9.0)}
    write([record(3, tensors, epoch=2)], if_exists="append")
    run = open_run("run")
    assert run.info["format_version"] == version
    assert run.series("Act/1").summary["mean"].tolist() == [0.25, 2.5, 1, 7]
    assert run.series("new").at(3).tolist() == [[9] * 4]
    assert run.series("new").histogram(3)[0].sum() == 4
    assert Path("run/rank0/train/outputs/new/summary").exists() == (version == 1)
    assert Path("run/rank0/train/records").exists() == (version > 1)


def summaries_only(step, values):
    made = record(step, {name: np.full((2, 3), float(value)) for name, value in values.items()})
    for entry in made.entries:
        entry.kept = None
    return made


def test_files_do_not_grow_with_layers():
    counts = []
    for layers in (3, 1000):
        values = {f"layer.{n}": n for n in range(layers)}
        write([summaries_only(step, values) for step in range(3)], f"run{layers}")
        counts.append(sum(path.is_file() for path in Path(f"run{layers}").rglob("*")))
    assert counts[0] == counts[1] < 40
    assert open_run("run1000").series("layer.777").summary["mean"].tolist() == [777] * 3


@given(st.lists(st.tuples(st.lists(st.sampled_from("abcd"), unique=True), st.booleans())))
def test_series_that_come_and_go_keep_their_own_records_in_a_live_run(steps):
    """Chunks of a few rows, and a reader that has decoded them at each earlier commit."""
    with mock.patch.multiple(series_writer, _TABLE_CHUNK_BYTES=(500, 500)):
        writer, expected = start(if_exists="replace"), collections.defaultdict(list)
        run = open_run("run")
        for step, (names, commits) in enumerate([*steps, ([], True)]):
            values = {name: ord(name) * 1000 + step for name in names}
            made = summaries_only(step, values)
            for entry in made.entries:
                active = np.full(ord(entry.name) % 4 + 1, values[entry.name], "float32")
                entry.digest = entry.digest._replace(active=active)
                expected[entry.name].append((step, values[entry.name], active.tolist()))
            writer.add(made)
            if commits:
                writer.commit("finished")
                assert expected == {
                    s.name: [(n, d.summary.max, d.active.tolist()) for n, d in s.digests()]
                    for s in run.all_series()
                }


def test_reading_every_series_decodes_each_chunk_once(monkeypatch):
    monkeypatch.setattr(snapshot, "_SHARED_CHUNK_BYTES", 1000)
    monkeypatch.setattr(series_writer, "_TABLE_CHUNK_BYTES", (2000, 2000))
    write([summaries_only(step, dict.fromkeys("abcdef", step)) for step in range(40)])
    run, keys, read = open_run("run"), [], LocalFolder.read
    monkeypatch.setattr(LocalFolder, "read", lambda *a, **k: keys.append(a[1]) or read(*a, **k))
    assert all(series.summary["min"].tolist() == [*range(40)] for series in run.all_series())
    chunks = [key for key in keys if "/c." in key]
    assert len(chunks) == len(set(chunks)) > 20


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
    monkeypatch.setattr(series_writer, "_SUMMARY_ATTRIBUTES", {"columns": list(statistics)})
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
        Path(f"run/rank0/train/records/outputs/{name}/zarr.json").unlink()
    assert open_run("run").series("x").digest(0).summary == tuple(range(8))

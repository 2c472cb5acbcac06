"""What the logs hold, through VisualDL's own reader."""

import collections
import io
import signal
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from PIL import Image

from hapi_probe import Probe, open_run
from hapi_probe.dashboard import wire
from hapi_probe.dashboard.log import FILE_NAME, LogFile
from hapi_probe.dashboard.rebuild import is_current, rebuild
from hapi_probe.dashboard.tags import SECTION_LAYERS, Sections
from tests import support
from tests.cli import runs
from tests.dashboard import logs

pytestmark = pytest.mark.fast


@pytest.fixture(scope="module")
def lenet(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "lenet"
    model, test = runs.lenet(path, capture=("outputs", "gradients", "weights"))
    return path, model, test, logs.read(path / "dashboard")


def assert_rebuilds_the_same(path):
    run = open_run(path)
    assert is_current(run, Path(path, "dashboard"))
    rebuild(run, "rebuilt")
    assert logs.content("rebuilt") == logs.content(Path(path, "dashboard")) != {}


def test_histograms_and_curves_are_those_of_plain_hooks():
    seen = runs.loop("run", every=2, dashboard=True)
    found = logs.read("run/dashboard")
    assert [record.id for record in found["train", "scalar", "metrics/loss"]] == list(range(6))
    for name, outputs in seen.items():
        records = found["train", "histogram", f"outputs/{name}"]
        assert [record.id for record in records] == [0, 2, 4]
        for record in records:
            counts, edges = np.histogram(outputs[record.id].astype("float64"), 64)
            assert list(record.histogram.hist) == counts.tolist()
            np.testing.assert_allclose(record.histogram.bin_edges, edges, atol=1e-12)
        truths = {"mean": np.mean, "std": np.std, "zero_share": lambda a: (a == 0).mean()}
        for statistic, truth in truths.items():
            curve = [r.value for r in found["train", "scalar", f"stats outputs/{name}/{statistic}"]]
            np.testing.assert_allclose(curve, list(map(truth, outputs[::2])), atol=1e-6)


def test_evaluations_join_the_training_curves_at_their_training_step(lenet):
    _, model, test, found = lenet
    assert [record.id for record in found["train", "scalar", "metrics/acc"]] == list(range(8))
    points = found["eval", "scalar", "metrics/acc"]
    assert [record.id for record in points] == [4, 8, 8]
    assert points[-1].value == pytest.approx(model.evaluate(test, batch_size=16, verbose=0)["acc"])
    logits = model.network(paddle.to_tensor(test.arrays[0])).numpy()
    spread = found["eval", "scalar", "stats outputs/fc.2/std"][-1]
    assert (spread.id, spread.value) == (8, pytest.approx(logits.std(), rel=1e-4))


def assert_within_a_bin(histogram, values):
    """No value may be counted further than one bin from where NumPy counts it."""
    counts, edges = np.histogram(np.concatenate(values, dtype="float64"), 64)
    np.testing.assert_allclose(histogram.bin_edges, edges, atol=1e-9)
    truth, drawn = np.cumsum([0, *counts]), np.cumsum([0, *histogram.hist])
    assert drawn[-1] == truth[-1] and min(histogram.hist) >= 0
    assert (truth[:-2] <= drawn[1:-1]).all() and (drawn[1:-1] <= truth[2:]).all()


def test_an_evaluation_is_one_histogram_at_its_training_step_on_its_datasets_chart():
    model, held, test = support.prepared(), support.table(130, seed=1), support.table(20, seed=2)
    held.arrays[0][:] *= np.linspace(0.5, 1.5, 130)[:, None]  # each batch has another range
    seen = support.hook_outputs(model.network, ["2"])["2", False]
    probe = Probe("2", "run", check=False, health=False)
    model.evaluate(held, 10, verbose=0, callbacks=[probe])
    model.fit(support.table(40), held, 10, 2, verbose=0, callbacks=[probe])
    model.evaluate(test, 10, verbose=0, callbacks=[probe])
    found = logs.read("run/dashboard")
    records = [
        *found["eval", "histogram", "outputs/2"],
        *found["eval", "histogram", "outputs of dataset 1/2"],
    ]
    assert [record.id for record in records] == [0, 4, 8, 8]
    passes = seen[:13], seen[13:26:3], seen[26:39:3], seen[39:]
    for record, batches in zip(records, passes, strict=True):
        assert_within_a_bin(record.histogram, batches)
    assert len(found["eval", "histogram", "outputs of eval batches/2"]) == 13
    assert_rebuilds_the_same("run")


def test_a_long_pass_whose_range_keeps_growing_does_not_blur():
    batches = [np.array([[-1 - n / 9000, 0.3, 0.3, 1 + n / 5000]]) for n in range(1000)]
    runs.tapped("run", [{"a": batch} for batch in batches], mode="eval", health=False)
    (record,) = logs.read("run/dashboard")["eval", "histogram", "outputs/a"]
    assert_within_a_bin(record.histogram, batches)
    assert_rebuilds_the_same("run")


def test_an_evaluation_alone_has_curves_over_its_batches():
    steps = [{"a": np.full((2, 3), float(n))} for n in range(70)]
    runs.tapped("run", steps, [{"loss": n} for n in range(70)], mode="eval")
    found = logs.read("run/dashboard")
    assert [r.value for r in found["eval", "scalar", "eval batches/loss"]] == list(range(70))
    assert [r.value for r in found["eval", "scalar", "stats outputs/a/mean"]] == [34.5]
    assert [r.id for r in found["eval", "histogram", "outputs of eval batches/a"]] == [*range(70)]
    assert_rebuilds_the_same("run")


def test_the_image_shows_the_first_samples_maps(lenet):
    _, model, test, found = lenet
    record = found["eval", "image", "feature maps/features.1"][-1]
    picture = np.asarray(Image.open(io.BytesIO(record.image.encoded_image_string)))
    convolved = model.network.features[0](paddle.to_tensor(test.arrays[0][:1])).numpy()[0]
    truth = np.maximum(convolved, 0) / convolved.max() * 235
    tiles = [picture[y : y + 28, x : x + 28] for y in (0, 29) for x in (0, 29, 58)]
    np.testing.assert_allclose(tiles, truth, atol=1.01)


def test_images_thin_out_in_a_long_epoch():
    runs.tapped("run", [{"a": np.full((1, 2, 3, 4), np.nan)}] * 70, health=False)
    drawn = logs.read("run/dashboard")["train", "image", "feature maps/a"]
    assert [record.id for record in drawn] == [0, 16, 32, 64]
    assert_rebuilds_the_same("run")


def test_the_projector_holds_the_last_evaluation_with_its_labels(lenet):
    _, model, test, found = lenet
    (record,) = found["projector", "embeddings", "rows/fc.2"]
    logits = model.network(paddle.to_tensor(test.arrays[0])).numpy()
    rows = record.embeddings.embeddings
    np.testing.assert_allclose([row.vectors for row in rows], logits, atol=1e-4)
    assert list(record.embeddings.label_meta) == ["label", "prediction", "sample"]
    truth = np.column_stack([test.arrays[1], logits.argmax(1), np.arange(40)])
    assert [list(row.label) for row in rows] == truth.astype(str).tolist()


def test_the_projector_labels_the_rows_that_max_rows_kept():
    data = support.table(30)
    probe = Probe("0", "run", max_rows=2)
    support.prepared().evaluate(data, batch_size=10, verbose=0, callbacks=[probe])
    (record,) = logs.read("run/dashboard")["projector", "embeddings", "rows/0"]
    labels = [(int(row.label[2]), int(row.label[0])) for row in record.embeddings.embeddings]
    assert labels == [(index, data.arrays[1][index, 0]) for index in (0, 1, 10, 11, 20, 21)]


def test_the_projector_is_bounded_and_leaves_out_rows_that_are_not_finite():
    rows = np.random.default_rng(0).normal(size=(1500, 700)).astype("float32")
    rows[0] = np.nan
    runs.tapped("run", [{"a": rows}], mode="eval", health=False)
    (record,) = logs.read("run/dashboard")["projector", "embeddings", "rows/a"]
    vectors = np.array([row.vectors for row in record.embeddings.embeddings])
    assert vectors.shape == (999, 350) and vectors[-1].tolist() == rows[-1, ::2].tolist()


def test_rebuilding_gives_what_was_written_live(lenet):
    assert_rebuilds_the_same(lenet[0])


@pytest.mark.parametrize("mode", ["train", "eval", "predict"])
def test_any_name_and_any_value_is_drawn_under_a_tag_of_its_own(mode):
    arrays = {**logs.ODD_VALUES, **dict.fromkeys(logs.ODD_NAMES, np.ones((2, 2, 2, 2)))}
    metrics = dict.fromkeys(logs.ODD_NAMES, 1e300)
    run = runs.tapped("run", [arrays] * 2, [metrics] * 2, mode=mode, health=False)
    assert run.status == "finished"
    found = logs.read("run/dashboard")
    histograms = [
        records for (_, component, _), records in found.items() if component == "histogram"
    ]
    of_passes = [] if mode == "train" else [1] * len(arrays)
    assert sorted(map(len, histograms)) == of_passes + [2] * len(arrays)
    for record in (record for records in histograms for record in records):
        edges = np.array(record.histogram.bin_edges)
        assert len(record.histogram.hist) == 64 and (np.diff(edges) > 0).all()
        assert np.isfinite(edges[-1] - edges[0])
    assert sum(tag.startswith("metrics/") for _, _, tag in found) == len(metrics)
    assert len({(folder, tag) for folder, _, tag in found}) == len(found)
    assert_rebuilds_the_same("run")


def test_a_finding_is_shown_as_text():
    run = runs.tapped("run", [{"a": np.full((2, 2), np.nan)}], [{"loss": float("nan")}])
    finding = run.findings[0]
    record = logs.read("run/dashboard")["train", "text", f"findings/{finding.code}"][0]
    assert record.text.encoded_text_string == finding.message
    assert_rebuilds_the_same("run")


def test_a_hundred_layers_are_folded_into_ordered_groups():
    def deep():
        return nn.Sequential(*(nn.Linear(6, 6) for _ in range(100)))

    runs.loop("run", None, build=deep, steps=1, dashboard=True)
    groups = collections.defaultdict(list)
    for _, component, tag in logs.read("run/dashboard"):
        if component == "histogram":
            groups[tag.partition("/")[0]].append(tag.partition("/")[2])
    assert len(groups) == 7 and max(map(len, groups.values())) <= SECTION_LAYERS
    assert [name for title in sorted(groups) for name in groups[title]] == list(
        map(str, range(100))
    )


def test_sections_keep_a_block_together_with_its_parts_and_weights():
    sections = Sections(f"body.{block}.{layer}" for block in range(3) for layer in range(10))
    names = ["body.1", "body.1.0", "body.1.9#2:0", "body.1.3.weight"]
    assert {sections.group("outputs", name) for name in names} == {"outputs 2: body.1"}
    assert sections.group("outputs", "a_tap") == "outputs"


def test_resuming_mends_a_torn_log():
    runs.loop("run", dashboard=True)
    with open(f"run/dashboard/train/{FILE_NAME}", "r+b") as file:
        file.truncate(1001)
    runs.loop("run", dashboard=True, if_exists="append")
    assert [r.id for r in logs.read("run/dashboard")["train", "scalar", "metrics/loss"]] == [
        *range(12)
    ]
    assert_rebuilds_the_same("run")


def test_a_write_that_fails_halfway_leaves_whole_records():
    resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")
    log = LogFile(Path("train", FILE_NAME))
    log.add(wire.text("first", "kept", wire.stamp(2**40)))
    log.flush()
    log.add(wire.text("second", "x" * 900_000, wire.stamp(1)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # as Python sets it
    resource.setrlimit(resource.RLIMIT_FSIZE, (800_000, limits[1]))
    try:
        with pytest.raises(OSError):
            log.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {key: records[0].id for key, records in logs.read(".").items()} == {
        ("train", "text", "first"): 2**40
    }

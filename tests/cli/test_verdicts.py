"""What `show`, `ls` and the page say of a run agrees with what happened in it."""

import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

from hapi_probe import DataWarning, HealthWarning, Probe, RecordingWarning, ShapeError, open_run
from hapi_probe.views.page import page_of
from tests import images
from tests.cli.test_run import run as run_script
from tests.datacheck.parts import Calls, throw
from tests.support import Rows, prepared, table


def text_of(run):
    return " ".join(images.Parsed(page_of(run)).text.split())


@pytest.mark.fast
def test_a_run_that_died_leads_with_its_exception(cli):
    dying, probe = paddle.callbacks.Callback(), Probe(out="run")
    dying.on_epoch_end = lambda *_: throw(OSError("no room for token=Zq7xSECRET9w"))
    with pytest.raises(OSError):
        prepared().fit(table(16), batch_size=8, verbose=0, callbacks=[probe, dying])
    shown, page = cli("show", "run").out, text_of(probe.run)
    for said in (shown, page, cli("ls", "run").out, probe.run.error):
        assert "OSError: no room for token=***" in said and "No findings" not in said
    assert "OSError" in shown.splitlines()[1] and "parts.py, line" in shown.splitlines()[2]
    assert page.index("OSError") < page.index("Curves")
    prepared().fit(table(16), batch_size=8, verbose=0, callbacks=[probe])
    assert (probe.run.status, probe.run.error) == ("finished", None)


@pytest.mark.slow
def test_so_does_a_script_that_died_after_its_fit():
    code = "from tests.support import *\nprepared().fit(table(), batch_size=8, verbose=0)\nmispelt"
    Path("train.py").write_text(code)
    assert run_script("--out", "run", "train.py").returncode == 1
    run = open_run("run")
    assert (run.status, len(run.metrics()["step"])) == ("failed", 7)
    assert run.error.startswith("NameError") and "train.py, line 3" in run.error


def test_nan_scores_predict_nothing_and_the_layers_agree_with_the_finding():
    data, probe = table(64), Probe(every=5, check=False)
    data.arrays[0][9, 2] = np.inf
    model = prepared(lambda: nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)))
    with pytest.warns(HealthWarning):
        model.fit(data, table(16, seed=1), 8, shuffle=False, verbose=0, callbacks=[probe])
    page = text_of(probe.run)
    assert np.isnan(probe.run.samples()["prediction"]).all() and "predicted" not in page.lower()
    assert (probe.run.findings[0].step, "the first with NaN" in page) == (1, False)
    assert "recorded from step 5 (first found at train step 1" in page
    assert "its figures are of step 0" in page


def test_a_class_that_the_validation_folder_lacks_is_not_confused_with_itself(cli):
    images.write_folders(".")
    shutil.rmtree("val/blue")
    data, probe = map(images.folder, ("train", "val")), Probe(out="run")
    with pytest.warns(DataWarning, match="class-maps-differ"):
        prepared(images.classifier).fit(*data, 8, 4, verbose=0, callbacks=[probe])
    page = text_of(probe.run)
    assert "label green (0)predicted green (1)" in page and "red (1)red (2)" in page
    for said in (page, cli("show", "run").out):
        assert "green is 0 in the evaluation data and 1 in training" in said


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_note_on_what_is_missing_is_still_true_at_the_end(is_resumed):
    def new_probe():
        return Probe("*", "run", capture="weight_gradients", if_exists="append", every=1)

    model, probe = prepared(), new_probe()
    for frozen, noted in ((["0.weight", "0.bias"],) * 2, (["0.bias"],) * 2, ([], [])):
        for name, parameter in model.network.named_parameters():
            parameter.stop_gradient = name in frozen
        probe = new_probe() if is_resumed else probe
        model.fit(table(16), batch_size=8, verbose=0, callbacks=[probe])
        notes = " ".join(note for note in probe.run.notes if "No gradient" in note)
        assert [name for name in ("0.weight", "0.bias") if name in notes] == noted


def test_a_layer_that_ran_only_in_training_is_not_said_to_have_never_run():
    def forward(inner, x):
        return inner[1](inner[0](x)) if inner.training else inner[0](x)

    model = prepared(lambda: Calls(forward, nn.Sequential(nn.Linear(6, 4), nn.Tanh())))
    model.fit(table(16), batch_size=8, verbose=0, callbacks=[probe := Probe("inner.1")])
    with pytest.warns(RecordingWarning, match="never ran"):  # which is true of that call
        model.evaluate(table(16), batch_size=8, verbose=0, callbacks=[probe])
    assert not any("never ran" in note for note in probe.run.notes)


def test_the_advice_for_an_lstms_final_state_gives_its_samples():
    def predict(**options):
        model = prepared(lambda: Calls(lambda lstm, x: lstm(x)[0][:, -1], nn.LSTM(6, 4, 2)))
        probe = Probe("inner:1:0", **options)
        outputs = model.predict(Rows(x), 8, stack_outputs=True, verbose=0, callbacks=[probe])
        return probe.run.series("inner:1:0", mode="predict"), outputs[0], probe.run.notes

    x = np.random.default_rng(0).normal(size=(21, 3, 6)).astype("float32")
    series, last, notes = predict()
    with pytest.raises(ShapeError, match="first axis is not the batch") as raised:
        series.values[:]
    assert "padded" not in str(raised.value) and any("'inner:1:0' got no" in n for n in notes)
    joined = np.concatenate([series.at(step) for step in series.steps], axis=1)
    np.testing.assert_array_equal(joined[-1], last)
    moved = predict(reduce=lambda state: state.transpose([1, 0, 2]))[0]
    np.testing.assert_array_equal(moved.values[:][:, -1], last)

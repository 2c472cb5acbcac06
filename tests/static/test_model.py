"""`paddle.Model` in static mode."""

import contextlib
import gc
import os

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle import nn, static
from paddle.static import InputSpec

import hapi_probe
from hapi_probe import Probe, tap
from tests.platforms import FORKS
from tests.static.graphs import OLD_IR_OF_3, PIR, fresh
from tests.static.model_parts import (
    LABEL,
    ROWS,
    Losses,
    Net,
    assert_same_state,
    check_architecture,
    dynamic,
    dynamic_outputs,
    prepared,
    state,
)
from tests.support import Rows, table

pytestmark = pytest.mark.compat


@pytest.mark.fast
@pytest.mark.slow
def test_fit_with_validation_is_unchanged_and_stores_the_real_variables():
    def fit(*callbacks, before=None):
        losses = Losses()
        model = prepared(metrics=paddle.metric.Accuracy(), before=before)
        model.fit(table(), table(20, seed=1), 8, 2, verbose=0, callbacks=[losses, *callbacks])
        return model, losses

    with fresh():
        model, bare = fit()
        bare_weights = state(model.network)
    with fresh():
        probe = Probe(["body.*", "relu", "fc.1", "doubled"], every=3, strict=True)
        model, losses = fit(probe)
        assert_same_state(state(model.network), bare_weights)
    run = probe.run
    assert (losses.train, losses.eval) == (bare.train, bare.eval)
    assert list(run.metrics()["loss"]) == bare.train
    assert list(run.metrics("eval")["loss"]) == bare.eval
    assert list(run.metrics()["batch_size"]) == [8] * 6 + [2] + [8] * 6 + [2]
    assert "acc" in run.metrics() and run.status == "finished"
    assert run.names() == ["body.0", "body.1", "body.2", "relu", "relu#2", "doubled", "fc.1"]
    assert list(run.series("relu").steps) == [0, 3, 6, 9, 12]

    # The stored logits, with the labels of the stored sample indices, give the unprobed losses.
    for step in run.series("fc.1").steps:
        logits = run.series("fc.1").select(steps=[step])
        scores, labels = logits.at(step), table().arrays[1][logits.samples, 0]
        loss = np.log(np.exp(scores).sum(1)) - scores[np.arange(len(labels)), labels]
        assert loss.mean() == pytest.approx(bare.train[step], rel=1e-5)
    normed, dropped = run.series("body.1").at(3), run.series("body.2").at(3)
    assert 0 < (dropped == 0).mean() < 0.6
    assert_allclose(dropped[dropped != 0], normed[dropped != 0] / 0.7, rtol=1e-5)
    assert_array_equal(run.series("relu").at(3), np.maximum(dropped, 0))
    assert_array_equal(run.series("doubled").at(3), run.series("relu#2").at(3) * 2)


@pytest.mark.slow
def test_a_bare_probe_has_the_names_of_dynamic_mode():
    def names():
        probe = Probe(strict=True)
        prepared().fit(table(16), batch_size=8, verbose=0, callbacks=[probe])
        return probe.run.names(), probe.run.names("fingerprints")

    in_static = names()
    with dynamic():
        in_dynamic = names()
    assert in_static[0] == in_dynamic[0] and "relu#2" in in_static[0]
    assert {"batch", "labels"} <= set(in_static[1])


def test_evaluate_keeps_each_samples_loss_label_and_prediction():
    data, model, probe = table(20), prepared(), Probe("fc.1", max_rows=20, strict=True)
    model.evaluate(data, batch_size=8, verbose=0, callbacks=[probe])
    scores = dynamic_outputs(Net, state(model.network), data.arrays[0], ["fc.1"])["fc.1"]
    labels = data.arrays[1][:, 0]
    loss = np.log(np.exp(scores).sum(1)) - scores[np.arange(20), labels]
    hardest, order = probe.run.hardest(3), np.argsort(-loss)[:3]
    assert list(hardest["index"]) == list(order)
    assert_allclose(hardest["loss"], loss[order], rtol=1e-4)
    assert list(hardest["label"]) == list(labels[order])
    assert list(hardest["prediction"]) == list(scores.argmax(1)[order])


def test_predict_with_reduce_and_max_rows():
    x = table(10).arrays[0]
    with dynamic():
        reduce = {"relu": lambda tensor: tensor.sum(axis=1)}
    model = prepared(labels=None)
    probe = Probe(["relu", "network"], reduce=reduce, max_rows=3, strict=True)
    (returned,) = model.predict(Rows(x), 4, stack_outputs=True, verbose=0, callbacks=[probe])
    rows = [0, 1, 2, 4, 5, 6, 8, 9]
    series = probe.run.series("network", mode="predict")
    assert list(series.samples) == rows
    assert_array_equal(series.values[:], returned[rows])
    truth = dynamic_outputs(Net, state(model.network), x, ["body.2"])["body.2"]
    reduced = probe.run.series("relu", mode="predict").values[:]
    assert_allclose(reduced, np.maximum(truth, 0).sum(1)[rows], rtol=1e-5)


def test_bare_predict_under_pir_fails_with_a_label_spec():
    expected = (lambda: pytest.raises(KeyError)) if PIR else contextlib.nullcontext
    model, data = prepared(), Rows(table(4).arrays[0])
    for callbacks in ([], [Probe()]):  # which must not blame the data for it
        with expected():
            model.predict(data, verbose=0, callbacks=callbacks)


@pytest.mark.slow
def test_nothing_is_left_behind():
    fired = []
    watch = lambda net: net.relu.register_forward_post_hook(lambda *_: fired.append(1))  # noqa: E731
    model = prepared(before=watch)

    def facts():
        adapter = model._adapter
        programs = [*adapter._progs.values(), adapter._orig_prog, adapter._startup_prog]
        layers = model.network.sublayers(include_self=True)
        return (
            [str(program) for program in programs],
            [len(x._forward_post_hooks) + len(x._forward_pre_hooks) for x in layers],
            sorted(vars(adapter._executor)),
            dict(paddle.base.unique_name.generator.ids),
            id(model.network.hidden),
            len(fired),
            static.default_main_program() is adapter._orig_prog,
        )

    x, y = table(8).arrays
    model.train_batch([x], [y])
    before = facts()
    with pytest.raises(ZeroDivisionError), Probe("**", strict=True).attach(model):
        model.train_batch([x], [y])
        raise ZeroDivisionError
    gc.collect()
    assert facts() == before
    model.save("saved")


def test_a_hook_that_changes_an_output_and_a_later_eval_are_followed():
    class Noisy(Net):
        def forward(self, x):
            return super().forward(x + 1 if self.training else x)

    def triple(network):
        network.body[0].register_forward_post_hook(lambda layer, _, output: output * 3)

    model, probe = prepared(Noisy, before=triple), Probe("body.0", strict=True)
    model.network.eval()
    (x, y), weights = table(8).arrays, state(model.network)
    with probe.attach(model):
        model.train_batch([x], [y])
    expected = ((x + 1) @ weights["body.0.weight"] + weights["body.0.bias"]) * 3
    assert_allclose(probe.run.series("body.0").at(0), expected, rtol=1e-5, atol=1e-6)
    assert not model.network.training


def test_a_tap_in_the_loss_and_a_parameter_before_its_update():
    class Tapping(Net):
        def forward(self, x):
            tap("bias", self.fc[1].bias)
            return super().forward(x)

    def loss(scores, labels):
        return tap("each", nn.functional.cross_entropy(scores, labels, reduction="none")).mean()

    model, probe = prepared(Tapping, loss=loss), Probe(["each", "bias"], every=1, strict=True)
    x, y = table(8).arrays
    with probe.attach(model):
        model.train_batch([x], [y])
        bias = state(model.network)["fc.1.bias"]
        returned = model.train_batch([x], [y])
    assert probe.run.series("each").at(1).mean() == pytest.approx(np.ravel(returned)[0])
    assert_array_equal(probe.run.series("bias").at(1), bias)
    assert bias.any()


def test_an_output_that_is_overwritten_later():
    class Masking(Net):
        def forward(self, x):
            hidden = self.body[0](x)
            if PIR:
                hidden[:, 0] = 7.0
            else:
                paddle.assign(hidden * 0, hidden)
            return self.fc(self.relu(hidden))

    if PIR:
        check_architecture(Masking, ROWS, table(8).arrays[0], ["body.0", "relu"])
    else:
        with pytest.raises(hapi_probe.UnsupportedError, match=r"'body\.0' .* overwrites it"):
            Probe("body.0").attach(prepared(Masking, labels=None))


def test_a_layer_inside_a_branch_is_refused_or_reported():
    class Branching(Net):
        def forward(self, x):
            hidden = self.body[0](x)
            return self.fc(
                static.nn.cond(paddle.mean(x) > 0, lambda: self.relu(hidden), lambda: hidden * 2)
            )

    if OLD_IR_OF_3:
        with pytest.raises(TypeError, match="logical_not"):
            prepared(Branching)
        pytest.skip("in the old IR, Paddle 3.3 itself has no working cond")
    model, (x, y) = prepared(Branching), table(8).arrays
    with pytest.raises(hapi_probe.UnsupportedError, match=r"'relu' cannot be fetched.*branch"):
        Probe("relu").attach(model)
    assert not os.path.exists("runs")
    probe = Probe()
    with pytest.warns(hapi_probe.RecordingWarning, match="'relu'.*branch"), probe.attach(model):
        model.train_batch([x], [y])
    assert probe.run.names() == ["body.0", "fc.0", "fc.1"]


def test_layers_after_a_loop():
    class Looping(Net):
        def forward(self, x):
            start = [paddle.full([1], 0, "int64"), self.body[0](x) * 1]
            _, hidden = static.nn.while_loop(lambda i, h: i < 3, lambda i, h: [i + 1, h * 2], start)
            return self.fc(self.relu(hidden))

    model, probe = prepared(Looping), Probe(["body.0", "relu"], strict=True)
    with probe.attach(model):
        model.train_batch(*table(8).arrays)
    before, after = (probe.run.series(name).at(0) for name in ("body.0", "relu"))
    assert_array_equal(after, np.maximum(before * 8, 0))


def test_what_cannot_work_is_refused_before_a_folder_is_made():
    class Changing(Net):
        calls = 0

        def forward(self, x):
            Changing.calls += 1
            return super().forward(x if Changing.calls <= 3 else x + 1)

    def fit(model, *args, **options):
        model.fit(table(8), batch_size=8, verbose=0, callbacks=[Probe(*args, **options)])

    model = prepared()
    with pytest.raises(hapi_probe.UnknownNameError, match=r"Closest: .*fc\.1"):
        fit(model, "fc1")
    with pytest.raises(hapi_probe.UnsupportedError, match="inputs"):
        fit(model, capture=["outputs", "inputs"])
    with fresh(), pytest.raises(hapi_probe.OptionError, match="prepare"):
        Probe().attach(paddle.Model(Net(), ROWS, LABEL))
    with fresh(), pytest.raises(hapi_probe.UnsupportedError, match="no longer builds"):
        fit(prepared(Changing), "fc.1")
    assert not os.path.exists("runs")
    with fresh():
        Changing.calls = 0
        fit(prepared(Changing), out="bare")
    assert "no longer builds" in hapi_probe.open_run("bare").notes[0]
    assert Changing.calls == 3 or not FORKS  # those of `prepare`


@pytest.mark.slow
def test_the_data_is_checked_and_a_failing_reader_raises():
    x, y = table(64).arrays

    class Failing(Rows):
        def __getitem__(self, index):
            if index == 41:
                raise OSError("unreadable")
            return super().__getitem__(index)

    model = prepared()
    with pytest.raises(hapi_probe.DataError, match="float64"):
        model.fit(Rows(x.astype("float64"), y), batch_size=8, verbose=0, callbacks=[Probe()])
    with pytest.raises(hapi_probe.DataError, match="unreadable") as caught:
        model.fit(Failing(x, y), batch_size=8, verbose=0, callbacks=[Probe(check=False)])
    assert caught.value.index == 41


def test_a_sample_that_makes_the_loss_nan_is_named():
    x, y = table(32).arrays
    x[21, 2] = np.nan
    model, probe = prepared(lambda: nn.Linear(6, 4)), Probe(check=False, strict=True)
    with pytest.warns(hapi_probe.ProbeWarning) as caught:
        model.fit(Rows(x, y), batch_size=8, shuffle=False, verbose=0, callbacks=[probe])
    assert [w for w in caught if w.category is hapi_probe.DataWarning and "21" in str(w.message)]
    assert list(np.isnan(probe.run.metrics()["loss"])) == [False, False, True, True]


def test_two_probes_and_earlier_operations_in_the_default_program():
    (x, y), first, second = table(8).arrays, Probe("relu", "a"), Probe(["fc.1", "relu"], "b")
    paddle.full([3], 1.0) * 2
    model = prepared()
    with first.attach(model), second.attach(model):
        model.eval_batch([x], [y])
    truth = dynamic_outputs(Net, state(model.network), x, ["fc.1"])["fc.1"]
    assert_allclose(second.run.series("fc.1", mode="eval").at(0), truth, rtol=1e-5, atol=1e-6)
    assert_array_equal(*(p.run.series("relu", mode="eval").at(0) for p in (first, second)))


@pytest.mark.slow
def test_a_vision_model_with_batch_norm_and_dropout():
    def build():
        return paddle.vision.models.mobilenet_v2(scale=0.25, num_classes=4)

    x = np.random.default_rng(0).normal(size=(4, 3, 32, 32)).astype("float32")
    names = ["features.0.1", "features.3", "features.17.conv.3", "classifier.0", "classifier.1"]
    check_architecture(build, InputSpec([None, 3, 32, 32], "float32", "image"), x, names)


def test_an_lstm():
    class Tagger(nn.Layer):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(20, 6)
            self.lstm = nn.LSTM(6, 8, num_layers=2, dropout=0.2)
            self.fc = nn.Linear(8, 4)

        def forward(self, tokens):
            return self.fc(self.lstm(self.embedding(tokens))[0].mean(axis=1))

    tokens = np.random.default_rng(0).integers(20, size=(2, 5))
    spec = InputSpec([None, 5], "int64", "tokens")
    if PIR:
        with pytest.raises(ValueError, match="IRMapping"):
            prepared(Tagger, spec).train_batch([tokens], [tokens[:, :1] % 4])
        pytest.skip("under PIR, hapi itself cannot train an LSTM")
    run = check_architecture(Tagger, spec, tokens, ["embedding", "lstm", "fc"])
    assert run.names() == ["embedding", "lstm:0", "lstm:1:0", "lstm:1:1", "fc"]


@pytest.mark.slow
def test_a_transformer_encoder():
    class Encoder(nn.Layer):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2)
            self.fc = nn.Linear(8, 4)

        def forward(self, x):
            return self.fc(self.encoder(x).mean(axis=1))

    x = np.random.default_rng(0).normal(size=(4, 5, 8)).astype("float32")
    names = [f"encoder.layers.{n}" for n in ("0.self_attn", "1.self_attn.k_proj", "1.norm2", "1")]
    spec = InputSpec([None, 5, 8], "float32", "x")
    if OLD_IR_OF_3:
        with pytest.raises(TypeError, match="matmul"):
            prepared(Encoder, spec)
        pytest.skip("in the old IR, Paddle 3.3 itself has no paddle.matmul")
    check_architecture(Encoder, spec, x, names)

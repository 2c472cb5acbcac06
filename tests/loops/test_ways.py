"""Every way to train in dynamic mode gives the same run, and trains as without a Probe."""

import time

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.io import DataLoader

from hapi_probe import DataError, OptionError, Probe, open_run, tap
from tests.support import (
    Rows,
    digits,
    hook_outputs,
    mlp,
    prepared,
    run_python,
    table,
    weights,
)

pytestmark = pytest.mark.compat


def fit_dataset(model, data, probe):
    callbacks = [probe] if probe else []
    model.fit(data, batch_size=4, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)


def fit_loader(model, data, probe):
    fit_dataset(model, DataLoader(data, batch_size=4), probe)


def batch_calls(model, data, probe):
    with probe.attach(model, verbose=0):
        loader = probe.watch(DataLoader(data, batch_size=4))
        for _ in range(2):
            for x, y in loader():
                model.train_batch([x], [y])


def plain_loop(model, data, probe):
    network, optimizer = model.network, model._optimizer
    loader = probe.watch(DataLoader(data, batch_size=4))
    with probe.attach(network, optimizer, verbose=0):
        for _ in range(2):
            for x, y in loader:
                with probe.step() as step:
                    loss = nn.functional.cross_entropy(network(x), y)
                    loss.backward()
                    optimizer.step()
                    optimizer.clear_grad()
                    step.log(loss=loss)


class Text(nn.Layer):
    def __init__(self, encoder):
        super().__init__()
        self.embed, self.encoder, self.out = nn.Embedding(20, 8), encoder, nn.Linear(8, 4)

    def forward(self, tokens):
        states = self.encoder(self.embed(tokens))
        return self.out((states[0] if isinstance(states, tuple) else states).mean(1))


def transformer():
    return Text(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2))


def photos():
    images = np.random.default_rng(0).normal(size=(6, 3, 32, 32)).astype("float32")
    return Rows(images, np.arange(6) % 4)


def sentences():
    return Rows(np.random.default_rng(0).integers(0, 20, (10, 5)), np.arange(10) % 4)


MODELS = {
    "lenet": (paddle.vision.LeNet, lambda: digits(0, 10), "fc.1"),
    "lstm": (lambda: Text(nn.LSTM(8, 8)), sentences, "out"),
    "transformer": (transformer, sentences, "encoder.layers.1.linear1"),
    "resnet": (lambda: paddle.vision.resnet18(num_classes=4), photos, "layer2.0.bn1"),
    "mobilenet": (
        lambda: paddle.vision.mobilenet_v2(scale=0.25, num_classes=4),
        photos,
        "pool2d_avg",
    ),
}
EAGER_CALLS = []
WAYS = [fit_dataset, fit_loader, batch_calls, plain_loop]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_way_matches_an_unprobed_run(name):
    build, data, layer = MODELS[name]
    bare = prepared(build)
    seen = hook_outputs(bare.network, [layer])[layer, True]
    losses = [
        bare.train_batch([x], [y])[0].item()
        for _ in range(2)
        for x, y in DataLoader(data(), batch_size=4)
    ]
    for way in WAYS[::3] if "net" in name and name != "lenet" else WAYS:
        model, probe = prepared(build), Probe(layer, every=1, strict=True, health=False)
        way(model, data(), probe)
        series = probe.run.series(layer)
        assert weights(model.network) == weights(bare.network), way.__name__
        assert probe.run.metrics()["loss"].tolist() == losses
        np.testing.assert_array_equal(series.values[:], np.concatenate(seen))
        assert series.samples.tolist() == list(range(len(data()))) * 2
        assert probe.run.epochs()["batch_size"].tolist() == [len(data())] * 2


@pytest.mark.filterwarnings(
    "ignore:Find variable `EAGER_CALLS`"
)  # compiled code is meant to skip it
@pytest.mark.slow
@pytest.mark.parametrize("way", [fit_dataset, plain_loop])
@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_gives_real_values_and_stays_compiled_in_between(way, whole, full_graph):
    spec = paddle.static.InputSpec([None, 6], name="x")

    class Inner(nn.Layer):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x):
            if paddle.in_dynamic_mode():
                EAGER_CALLS.append(1)
            return self.body(tap("rows", x))

    def build():
        inner = Inner()
        if whole:
            return paddle.jit.to_static(nn.Sequential(inner), full_graph=full_graph)
        return nn.Sequential(paddle.jit.to_static(inner, full_graph=full_graph))

    reference = prepared(lambda: nn.Sequential(Inner()))
    seen = hook_outputs(reference.network, ["0.body.1"])["0.body.1", True]
    fit_dataset(reference, table(12), None)
    bare = prepared(build, inputs=spec)
    fit_dataset(bare, table(12), None)
    model, probe = (
        prepared(build, inputs=spec),
        Probe(["0.body.1", "rows"], every=4, check=False, strict=True),
    )
    EAGER_CALLS.clear()
    way(model, table(12), probe)
    assert weights(model.network) == weights(bare.network)
    np.testing.assert_array_equal(probe.run.series("0.body.1").values[:], np.concatenate(seen[::4]))
    assert probe.run.series("rows").steps.tolist() == [0, 4]
    if full_graph:
        assert len(EAGER_CALLS) == 2


@pytest.mark.fast
@pytest.mark.parametrize("full_graph", [True, False])
def test_a_network_that_is_called_inside_a_compiled_function(full_graph):
    network, x = mlp(), paddle.ones([5, 6])

    def doubled(x, network):
        return network(x) * 2

    compiled, probe = paddle.jit.to_static(doubled, full_graph=full_graph), Probe("2", every=3)
    with probe.attach(network, verbose=0):
        for _ in range(5):
            with probe.step():
                result = compiled(x, network)
    np.testing.assert_allclose(probe.run.series("2").at(3) * 2, result, rtol=1e-6)
    assert probe.run.metrics()["batch_size"].tolist() == [5] * 5


@pytest.mark.fast
def test_eval_and_predict_batches_and_passes_without_a_watched_loader():
    model, probe = prepared(metrics=paddle.metric.Accuracy()), Probe("2", every=2)
    x, y = table(8).arrays
    with probe.attach(model, verbose=0):
        for _ in range(2):
            model.train_batch([x], [y])
            model.eval_batch(x, labels=[y])
            (loss,), (accuracy,) = model.eval_batch([x], [y])
        (predicted,) = model.predict_batch([x])
    model.train_batch([x], [y])
    run = probe.run
    assert run.metrics()["step"].tolist() == [0, 1]
    assert run.metrics("eval")["epoch"].tolist() == [0, 0, 1, 1]
    assert (run.metrics("eval")["loss"][-1], run.metrics("eval")["acc"][-1]) == (loss, accuracy)
    np.testing.assert_array_equal(run.series("2", mode="predict").at(0), predicted)
    assert set(run.series("2").samples) == {-1}


def test_logged_keys_may_come_and_go_but_a_nan_stays_one():
    network, probe = mlp(), Probe([], health=False)
    logged = [{"a": 1}, {"a": np.float32(3), "b": paddle.to_tensor([5.0])}, {"c": np.nan}, {"c": 1}]
    with probe.attach(network, verbose=0):
        for values in logged:
            with probe.step() as step:
                network(paddle.ones([3, 6]))
                step.log(**values)
    np.testing.assert_array_equal(probe.run.metrics()["b"], [np.nan, 5, np.nan, np.nan])
    epoch = probe.run.epochs()
    np.testing.assert_array_equal([epoch[key][0] for key in "abc"], [2, 5, np.nan])
    assert epoch["batch_size"].tolist() == [12]


def test_a_step_of_unknown_size_counts_as_an_average_one():
    probe = Probe([])
    with probe.attach(mlp(), verbose=0):
        for loss, size in [(1, 2), (2, 0), (4, 6)]:
            with probe.step() as step:
                step.log(loss=loss, batch_size=size)
    assert probe.run.epochs()["loss"][0] == pytest.approx((1 * 2 + 2 * 4 + 4 * 6) / 12)


@pytest.mark.fast
def test_a_plain_loop_can_give_each_samples_loss():
    network, probe = mlp(), Probe([])
    with probe.attach(network, verbose=0):
        for x, y in probe.watch(DataLoader(table(8), batch_size=8), "eval"):
            with probe.step("eval") as step:
                losses = nn.functional.cross_entropy(network(x), y, reduction="none")
                step.samples(loss=losses, label=y, prediction=network(x))
    worst = int(losses.argmax())
    expected = worst, losses[worst].item(), y[worst].item(), int(network(x)[worst].argmax())
    assert probe.run.hardest(1).tolist() == [expected]


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda probe, step: step.log(loss=paddle.ones([3])), r"shape \[3\].*mean"),
        (lambda probe, step: step.log(note="good"), "single numbers"),
        (lambda probe, step: step.log(epoch=1), "another name"),
        (lambda probe, step: probe.step().__enter__(), "inside another"),
        (lambda probe, step: probe.attach(mlp()), "already recording"),
        (lambda probe, step: probe.watch(table()), "DataLoader"),
        (lambda probe, step: probe.watch([], "test"), "'eval'"),
    ],
)
def test_misuse_gets_advice(misuse, advice):
    probe = Probe()
    with pytest.raises(OptionError, match=advice), probe.attach(mlp()), probe.step() as step:
        misuse(probe, step)
    assert probe.run.status == "failed"
    with pytest.raises(OptionError, match=r"inside `with probe\.attach"):
        probe.step()


@pytest.mark.fast
def test_a_watched_loader_raises_where_a_bare_one_would_hang():
    probe = Probe(check=False)
    loader = DataLoader(Rows([np.ones(6, "float32")] * 5 + [object()]), batch_size=2)
    with pytest.raises(DataError) as caught, probe.attach(mlp(), verbose=0):
        list(probe.watch(loader))
    assert caught.value.index == 5


def test_sample_indices_follow_the_batch_that_the_step_used():
    network, probe, data = mlp(), Probe("0", every=1, capture="inputs"), table(8)
    with probe.attach(network, verbose=0):
        first, second = (probe.watch(DataLoader(data, batch_size=4, shuffle=True)) for _ in "ab")
        batches = iter(first)
        for _ in range(2):
            with probe.step():
                network(next(batches)[0])
        for (x, _), _ in zip(first, second, strict=False):  # which of the two is not known
            with probe.step():
                network(x)
    series = probe.run.series("0", "inputs")
    np.testing.assert_array_equal(data.arrays[0][series.samples[:8]], series.values[:8])
    assert series.samples[8:].tolist() == [-1] * 8


@pytest.mark.slow
def test_a_script_that_just_ends_loses_nothing():
    run_python("""
        import paddle
        from hapi_probe import Probe
        network, probe = paddle.nn.Sequential(paddle.nn.ReLU()), Probe("0", out="run", every=1)
        probe.attach(network)
        for number in range(30):
            with probe.step():
                network(paddle.full([1, 2], number))
    """)
    assert open_run("run").status == "finished"
    assert open_run("run").series("0").values[:, 0].tolist() == list(range(30))


@pytest.mark.parametrize("watched", [True, False])
def test_every_second_goes_to_data_computing_or_the_probe(watched, monkeypatch):
    now = [0.0]

    def spend(seconds, value=None):
        now[0] += seconds
        return value

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    network = mlp()
    probe = Probe("2", every=2, check=False, reduce=lambda tensor: spend(100, tensor))
    batches = (spend(1, [paddle.ones([3, 6])]) for _ in range(3))
    with probe.attach(network, verbose=0):
        for (x,) in probe.watch(batches) if watched else batches:
            with probe.step():
                network(spend(10, x))
    metrics = probe.run.metrics()
    assert metrics["data_seconds"].tolist() == [1, 1, 1]
    assert metrics["compute_seconds"].tolist() == [10, 10, 10]
    assert metrics["probe_seconds"].tolist() == [100, 0, 100]
    assert probe.run.epochs()["seconds"].tolist() == [now[0]]


def test_the_closing_lines_name_the_transform_that_training_waits_on(capsys):
    def sluggish(row):
        time.sleep(0.005)
        return row

    class Slow(Rows):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return self.transform(x), y

    data = Slow(*table(160).arrays)
    data.transform = paddle.vision.transforms.Compose([np.array, sluggish])
    prepared().fit(data, batch_size=16, callbacks=[Probe(check=False)])
    assert "sluggish" in capsys.readouterr().err.partition("waited on data")[2]
    data.transform = paddle.vision.transforms.Compose([np.array])
    prepared().fit(data, batch_size=160, callbacks=[Probe(check=False)])
    assert "waited on data" not in capsys.readouterr().err

"""A user's loss, metric and compiled code are watched, and run only when the script runs them."""

import contextlib

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.io import DataLoader
from paddle.nn import functional as F

from hapi_probe import HealthError, HealthWarning, Probe, open_run
from hapi_probe.dashboard.rebuild import rebuild
from tests.harm.test_users_code import Above
from tests.platforms import needs_fork
from tests.support import Rows, mlp, prepared, seed, table, weights

pytestmark = pytest.mark.compat


def entropies(scores, labels):
    """Each sample's cross-entropy, by NumPy."""
    return np.log(np.exp(scores).sum(1)) - scores[np.arange(len(scores)), labels[:, 0]]


def rows(scores, y):
    return F.cross_entropy(scores, y, reduction="none")


def focal(scores, y):
    return ((1 - paddle.exp(-rows(scores, y))) ** 2 * rows(scores, y)).mean()


def masked(scores, y):
    mask = (y > 0).astype("float32")
    return paddle.sum(rows(scores, y) * mask) / mask.sum()


def weighted_by_rank(scores, y):
    return (rows(scores, y).sort(0) * paddle.arange(len(y), dtype="float32")[:, None]).mean()


def of_classes(scores, y):
    return (F.softmax(scores) * F.one_hot(y[:, 0], 4)).sum(0).mean()


def focal_of_the_mean(scores, y):
    loss = F.cross_entropy(scores, y)
    return (1 - paddle.exp(-loss)) ** 2 * loss


# Each with the function of the entropies, scores and labels that a sample's loss is, or None.
LOSSES = {
    "wrapped": (lambda s, y: F.cross_entropy(s, y), lambda e, s, y: e),
    "summed": (lambda s, y: F.cross_entropy(s, y, reduction="sum"), lambda e, s, y: e),
    "ignoring": (lambda s, y: F.cross_entropy(s, y, ignore_index=0), lambda e, s, y: e * (y > 0)),
    "likelihood": (lambda s, y: F.nll_loss(F.log_softmax(s), y[:, 0]), lambda e, s, y: e),
    "by hand": (
        lambda s, y: -(F.log_softmax(s) * F.one_hot(y[:, 0], 4)).sum(1).sum() / len(y),
        lambda e, s, y: e,
    ),
    "summed over classes too": (
        lambda s, y: -paddle.sum(F.log_softmax(s) * F.one_hot(y[:, 0], 4)) / len(y),
        lambda e, s, y: e,
    ),
    "focal": (focal, lambda e, s, y: (1 - np.exp(-e)) ** 2 * e),
    "masked": (masked, lambda e, s, y: e * (y > 0)),
    "two terms": (
        lambda s, y: rows(s, y).mean() + (s**2).mean(),
        lambda e, s, y: e + (s**2).mean(1),
    ),
    "scaled": (lambda s, y: 3 * F.cross_entropy(s, y), None),
    "focal of the mean": (focal_of_the_mean, None),
    "sorted": (weighted_by_rank, None),
    "a value for each class": (of_classes, None),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_samples_loss_is_what_the_users_loss_reduces(name):
    (loss, truth), calls = LOSSES[name], []
    data = table(20)  # the last batch has 4 rows, of 4 classes
    model = prepared(loss=lambda *given: calls.append(None) or loss(*given))
    model.evaluate(data, batch_size=8, verbose=0, callbacks=[probe := Probe([], check=False)])
    scores, labels = model.network(paddle.to_tensor(data.arrays[0])).numpy(), data.arrays[1]
    found = probe.run.samples()["loss"]
    assert len(calls) == 3
    if truth is None:
        assert np.isnan(found).all() and "was not seen to be the mean" in probe.run.notes[0]
    else:
        expected = truth(entropies(scores, labels), scores, labels[:, 0])
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


class Late(Above):
    """Draws random numbers from its second pass on, and so does `late_loss`."""

    passes = 0

    def reset(self):
        super().reset()
        self.passes, self.threshold = self.passes + 1, 0.0

    def update(self, outputs, labels):
        super().update(outputs + (self.passes > 3) * paddle.rand([1]).item(), labels)


def test_a_loss_and_a_metric_that_draw_numbers_later_train_as_without_a_probe():
    def train(*callbacks):
        def late_loss(scores, y, reduction="mean"):
            noise = paddle.rand([1]) if metric.passes > 3 else 0
            return F.cross_entropy(scores * (1 + noise), y, reduction=reduction)

        model = prepared(loss=late_loss, metrics=(metric := Late()))
        model.fit(table(32), table(16, seed=1), 8, 3, verbose=0, callbacks=list(callbacks))
        return weights(model.network)

    assert train(Probe(every=1)) == train()


class Highest(Above):
    """A metric that is no mean of its batches' values."""

    def reset(self):
        self.value = -np.inf

    def update(self, outputs, labels):
        self.value = max(self.value, float(outputs.max()))

    def accumulate(self):
        return self.value


def test_a_metric_of_the_users_has_its_own_value_for_each_pass():
    printed, log = {"train": [], "eval": []}, paddle.callbacks.Callback()
    log.on_epoch_end = lambda epoch, logs: printed["train"].append(logs["above"])
    log.on_eval_end = lambda logs: printed["eval"].append(logs["above"])
    model, probe = prepared(metrics=Highest()), Probe(out="run")
    model.fit(table(32), table(24, seed=1), 8, 2, verbose=0, callbacks=[probe, log])
    for mode, values in printed.items():
        assert probe.run.epochs(mode)["above"].tolist() == values
        assert "above" not in probe.run.metrics(mode)
    rebuild(open_run("run"), "again")
    for folder in ("run/dashboard", "again"):
        with open(f"{folder}/eval/vdlrecords.probe.log", "rb") as drawn:
            assert drawn.read().count(b"metrics/above") == 2


@pytest.mark.parametrize("resets_each_step", [False, True])
def test_a_loop_may_ask_for_its_metric_after_the_pass(resets_each_step):
    model, probe = prepared(metrics=(metric := Highest())), Probe([])
    with probe.attach(model, verbose=0):
        for x, y in probe.watch(DataLoader(table(24), batch_size=8), "eval"):
            if resets_each_step:
                metric.reset()
            model.eval_batch([x], [y])
        printed = metric.accumulate()
    assert list(probe.run.epochs("eval").get("above", ())) == [printed] * (not resets_each_step)


@needs_fork
@pytest.mark.parametrize("split", ["train", "eval"])
def test_a_nan_is_traced_without_another_call_in_this_process(split):
    calls, splits = [], {"train": table(16), "eval": table(16, seed=1)}
    splits[split].arrays[0][11, 2] = np.nan
    model, probe = prepared(lambda: nn.Sequential(nn.Linear(6, 4))), Probe(check=False)
    model.network.register_forward_pre_hook(lambda *_: calls.append(None))
    with pytest.warns(HealthWarning, match="Caused by sample 11"):
        model.fit(*splits.values(), batch_size=8, verbose=0, callbacks=[probe])
    assert len(calls) == 4


class Drawing(nn.Layer):
    """Draws a number with NumPy, which compiling freezes."""

    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, x):
        return self.inner(x) * float(np.random.uniform(0.5, 1.5))


def train_compiled(loop, probe):
    seed()
    network = nn.Sequential(paddle.jit.to_static(Drawing(), full_graph=True), nn.Linear(4, 4))
    model, batches = prepared(lambda: network), DataLoader(table(32), batch_size=8)
    if loop == "fit":
        model.fit(batches, verbose=0, callbacks=[probe] if probe else [])
        return weights(network)
    given = (network, model._optimizer) if loop == "attach" else ()
    with probe.attach(*given, verbose=0) if probe else contextlib.nullcontext():
        for x, y in batches:
            with probe.step() if probe and given else contextlib.nullcontext():
                F.cross_entropy(network(x), y).backward()
                model._optimizer.step()
                model._optimizer.clear_grad()
    return weights(network)


@pytest.mark.parametrize("layers", [None, ["0", "1"]])
@pytest.mark.parametrize("loop", ["fit", "attach", "automatic"])
def test_compiled_code_stays_compiled_unless_a_layer_inside_is_named(loop, layers):
    probe = Probe(layers, every=2, dashboard=False)
    assert train_compiled(loop, probe) == train_compiled(loop, None)
    assert probe.run.names() == ["0", "1"]
    assert any("name them in `layers`" in note for note in probe.run.notes) == (layers is None)
    assert any("rules that look at layers" in note for note in probe.run.notes)


def test_naming_a_layer_inside_compiled_code_is_noted():
    train_compiled("fit", probe := Probe("0.inner.1", every=2, dashboard=False))
    assert probe.run.series("0.inner.1").steps.tolist() == [0, 2]
    assert any("run `to_static` code uncompiled" in note for note in probe.run.notes)


@pytest.mark.parametrize("spoilt_call", [0, 2])
@pytest.mark.parametrize("loop", ["attach", "automatic"])
def test_stop_leaves_the_weights_as_lbfgs_found_them(loop, spoilt_call):
    seed()
    network, probe = mlp(), Probe(health="stop", check=False, dashboard=False)
    optimizer = paddle.optimizer.LBFGS(0.1, max_iter=5, parameters=network.parameters())
    (x, y), calls, before = map(paddle.to_tensor, table(16).arrays), [], weights(network)

    def closure():
        optimizer.clear_grad()
        loss = F.cross_entropy(network(x), y) * (np.nan if len(calls) == spoilt_call else 1)
        calls.append(None)
        loss.backward()
        return loss

    given = (network, optimizer) if loop == "attach" else ()
    with pytest.raises(HealthError), probe.attach(*given, verbose=0):  # noqa: SIM117
        with probe.step() if given else contextlib.nullcontext():
            optimizer.step(closure)
    assert weights(network) == before and optimizer.state["n_iter"] == 0


@pytest.mark.parametrize("steps_an_epoch", [1, 3])
def test_a_script_that_skips_a_bad_batch_in_every_epoch_finishes(steps_an_epoch):
    (x, y), skipped = table(32).arrays, 0
    y[3] = 9
    network, loader = mlp(), DataLoader(Rows(x, y), batch_size=8)
    with Probe(dashboard=False, ignore=["out-of-range"]).attach(verbose=0):
        for _ in range(22):
            for _, (features, labels) in zip(range(steps_an_epoch), loader, strict=False):
                try:
                    F.cross_entropy(network(features), labels).backward()
                except (IndexError, ValueError):
                    skipped += 1
    assert skipped == 22


def test_a_loss_in_half_precision_keeps_each_samples_value(monkeypatch):
    def mean(x, *rest, **named):  # the CPU has no such kernel for float16
        return kernel(x.astype("float32"), *rest).astype(x.dtype)

    kernel, data, probe = paddle._C_ops.mean, table(16), Probe([], check=False, health=False)
    monkeypatch.setattr(paddle._C_ops, "mean", mean)
    model = prepared(loss=lambda scores, y: paddle.mean(rows(scores, y).astype("float16")))
    model.evaluate(data, batch_size=8, verbose=0, callbacks=[probe])
    scores = model.network(paddle.to_tensor(data.arrays[0])).numpy()
    np.testing.assert_allclose(probe.run.samples()["loss"], entropies(scores, data.arrays[1]), 2e-3)

"""Every loop gives the listeners the same events, through one set of patches."""

import threading

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.io import DataLoader
from paddle.nn import functional as F

from hapi_probe import DataError, Probe, UnknownNameError, open_run, tap
from hapi_probe.session import session
from hapi_probe.step import StepListener
from tests.platforms import FORKS
from tests.support import Rows, mlp, prepared, table

A_STEP = [
    *("batch", "step_begin", "forward", "before_backward", "after_backward"),
    *("before_update", "after_update", "gradients_cleared", "step_end"),
]


@pytest.fixture
def heard(monkeypatch):
    """Each event's name and arguments, from a listener that is added to every session."""
    events, dispatcher = [], session.Dispatcher
    methods = {
        name: lambda self, *args, name=name: events.append((name.removeprefix("on_"), *args))
        for name in vars(StepListener)
        if name.startswith("on_") or name == "close"
    }
    listener = type("Listener", (StepListener,), methods)()
    monkeypatch.setattr(
        session, "Dispatcher", lambda own, *rest: dispatcher([*own, listener], *rest)
    )
    return events


def plain_loop(probe, data, network=None, loss=F.cross_entropy, feed=lambda net, x: net(x)):
    network = network or mlp()
    optimizer = paddle.optimizer.SGD(parameters=network.parameters())
    with probe.attach(network, optimizer, verbose=0):
        for x, y in probe.watch(DataLoader(data, batch_size=8)):
            with probe.step():
                loss(feed(network, x), y).backward()
                optimizer.step()
                optimizer.clear_grad()


def fit(probe, data, model=None):
    (model or prepared()).fit(data, batch_size=8, shuffle=False, verbose=0, callbacks=[probe])


def batch_calls(probe, data):
    with probe.attach(model := prepared(), verbose=0):
        for x, y in probe.watch(DataLoader(data, batch_size=8)):
            model.train_batch([x], [y])


@pytest.mark.parametrize("loop", [fit, batch_calls, plain_loop])
def test_each_loop_gives_the_same_events_and_the_trial_gives_none(loop, heard):
    loop(Probe("1", every=2), table(24))
    assert [event[0] for event in heard] == [*A_STEP * 3, "pass_end", "close"]
    calls = [event[2] for event in heard if event[0] == "forward"]
    assert [call.batch.indices[0] for call in calls] == [0, 8, 16]


def test_nested_calls_are_one_event_and_other_threads_make_none(heard):
    class Logging(paddle.optimizer.SGD):
        def step(self):
            super().step()

    network, probe = mlp(), Probe(health=False)
    optimizer = Logging(parameters=network.parameters())  # it is never named to the Probe
    x = paddle.to_tensor(table(4).arrays[0], stop_gradient=False)
    with probe.attach(network, verbose=0):
        with probe.step():
            loss = recompute(network, x, preserve_rng_state=False).sum()
            paddle.autograd.backward([loss])
            elsewhere = threading.Thread(target=lambda: x.sum().backward())
            elsewhere.start()
            elsewhere.join()
        optimizer.step()
    names = [event[0] for event in heard]
    assert names[:5] == ["step_begin", "forward", "before_backward", "after_backward", "step_end"]
    assert heard[2][2] == [loss]
    assert heard[5:7] == [("before_update", None, optimizer), ("after_update", None, optimizer)]


def test_the_loss_comes_as_it_was_before_scaling(heard):
    network, probe, scaler = mlp(), Probe(), paddle.amp.GradScaler(enable=False)
    scaler._enable, scaler._scale, scaler._use_dynamic_loss_scaling = (
        True,
        paddle.full([1], 8),
        False,
    )
    with probe.attach(network, verbose=0), probe.step():
        loss = network(paddle.ones([2, 6])).sum()
        scaler.scale(loss).backward()
    ((_, step, losses),) = [event for event in heard if event[0] == "before_backward"]
    assert losses[0] is loss and step.scaler is scaler


def test_two_probes_with_every_feature_put_one_wrapper_on_each_method():
    methods = [(paddle.Tensor, "backward"), (paddle.optimizer.Adam, "step")]
    originals, model = [vars(owner)[name] for owner, name in methods], prepared()
    probes = [Probe("*", every=1, capture=("gradients", "weight_gradients")) for _ in range(2)]
    seen = []
    model.network[1].register_forward_pre_hook(
        lambda *_: seen.append([vars(owner)[name].shadowed for owner, name in methods])
    )
    with probes[0].attach(model, verbose=0), probes[1].attach(model, verbose=0):
        model.train_batch(*table(8).arrays[:1], [table(8).arrays[1]])
    assert seen and all(methods_then == originals for methods_then in seen)
    assert originals == [vars(owner)[name] for owner, name in methods]
    assert [len(probe.run.names("gradients")) for probe in probes] == [3, 3]


def with_label(value):
    data = table(40)
    data.arrays[1][21] = value
    return data


@pytest.mark.parametrize(
    "loss",
    [
        F.cross_entropy,
        nn.CrossEntropyLoss(),
        lambda scores, y: F.nll_loss(F.log_softmax(scores), y.flatten()),
        lambda scores, y: F.cross_entropy(
            scores.tile([1, 2]).reshape([-1, 4]), y.tile([1, 2]).flatten()
        ),
        lambda scores, y: -paddle.index_sample(F.log_softmax(scores), y).mean(),
    ],
)
def test_a_bad_label_in_a_plain_loop_is_the_error_that_it_is_in_fit(loss):
    with pytest.raises(DataError) as in_fit:
        fit(Probe(check=False), with_label(7))
    with pytest.raises(DataError) as raised:
        plain_loop(Probe(), with_label(7), loss=loss, feed=lambda net, x: net(x / 2))
    assert str(raised.value) == str(in_fit.value)
    assert (raised.value.index, raised.value.field, raised.value.split) == (21, 1, "train")
    assert "has the label 7, but the network gives 4 classes" in str(raised.value)
    assert raised.value.__cause__ is not None


def test_a_bad_id_or_label_is_named_in_a_network_that_computes_its_own_loss():
    class Tagger(nn.Layer):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 4)

        def forward(self, *, ids, labels):
            return F.cross_entropy(self.embed(ids).mean(1), labels)

    for field, words in [(0, "id 11, but layer embed"), (1, "label 11")]:
        data = Rows(np.arange(120).reshape(40, 3) % 9, np.arange(40) % 4)
        data.arrays[field][21] = 11
        network, probe = Tagger(), Probe()
        with pytest.raises(DataError, match=words) as raised, probe.attach(network, verbose=0):
            for ids, labels in probe.watch(DataLoader(data, batch_size=8)):
                with probe.step():
                    network(ids=ids, labels=labels)
        assert (raised.value.index, raised.value.field) == (21, field)


@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        (lambda scores, y: 1 / 0, ZeroDivisionError),
        (lambda scores, y: F.cross_entropy(scores[:3], y), ValueError),
        (
            lambda scores, y: F.cross_entropy(scores, paddle.full_like(y, 9)),
            (IndexError, ValueError),
        ),
    ],
)
def test_an_error_of_the_loops_own_passes_through(loss, kind):
    with pytest.raises(kind) as raised:
        plain_loop(Probe(), table(16), loss=loss)
    assert not isinstance(raised.value, DataError)


class Tapped(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.helper = type("Helper", (), {"weigh": lambda _, x: tap("weighed", 2 * x)})()

    def forward(self, x):
        return super().forward(
            tap("training" if self.training else "judging", self.helper.weigh(x))
        )


@pytest.mark.parametrize("check", ["quick", False])
@pytest.mark.parametrize("if_exists", ["rotate", "replace"])
@pytest.mark.parametrize("plain", [False, True])
def test_no_earlier_run_makes_way_until_the_names_have_resolved(check, if_exists, plain, heard):
    def train(name):
        probe = Probe(name, out="runs/one", every=1, check=check, if_exists=if_exists)
        plain_loop(probe, table(24), Tapped()) if plain else fit(probe, table(24), prepared(Tapped))

    fit(Probe("2", out="runs/one"), table(8))
    earlier = open_run("runs/one").info["id"]
    heard.clear()
    with pytest.raises(UnknownNameError, match="Closest: weighed"):
        train("weighted")
    assert open_run("runs/one").info["id"] == earlier
    updates = [event[0] for event in heard].count("after_update")
    # A plain loop may tap outside the network, and only a fork runs it in both modes.
    assert updates == (0 if check and FORKS and not plain else 1)
    train("weighed")
    run = open_run("runs/one")
    np.testing.assert_array_equal(run.series("weighed").values[:], 2 * table(24).arrays[0])
    assert (run.status, run.metrics()["step"].tolist()) == ("finished", [0, 1, 2])


def test_the_trial_knows_the_taps_of_both_modes():
    probe = Probe(["training", "judging"])
    prepared(Tapped).fit(table(8), table(8), batch_size=8, verbose=0, callbacks=[probe])
    assert (probe.run.names(), probe.run.names(mode="eval")) == (["training"], ["judging"])

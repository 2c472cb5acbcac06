"""What a user's network, loss, metric and loop do outside themselves is as without a Probe."""

import contextlib
import copy
import gc
import inspect
import logging
import multiprocessing
import os
import pickle
import weakref
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.io import ConcatDataset, DataLoader
from paddle.nn import functional as F

from hapi_probe import DataError, Probe
from tests.datacheck.parts import Computed
from tests.platforms import needs_fork
from tests.support import Rows, mlp, prepared, seed, table, weights

pytestmark = pytest.mark.compat


class Above(paddle.metric.Metric):
    """The share of rows whose first output is above a threshold."""

    def __init__(self, on_update=lambda: None):
        self.threshold, self.on_update = 1e9, on_update
        self.reset()

    def name(self):
        return "above"

    def reset(self):
        self.hits = self.rows = 0

    def update(self, outputs, labels):
        self.on_update()
        self.hits += int((outputs[:, 0] > self.threshold).sum())
        self.rows += len(outputs)

    def accumulate(self, percent=False):
        return self.hits / max(self.rows, 1) * (100 if percent else 1)


def effect(kind, stack):
    """A function with an effect that outlives a fork, and one that counts its calls."""
    path = Path("effect.txt")
    path.write_text("")
    if kind == "shared":
        value = multiprocessing.Value("q", 0)
        return lambda: setattr(value, "value", value.value + 1), lambda: value.value
    if kind == "held":
        file = stack.enter_context(path.open("w"))
        file.write("still in the buffer\n")
        return lambda: print(file=file, flush=True), lambda: path.read_text().count("\n") - 1
    if kind == "logged":
        logger = logging.Logger("user", logging.INFO)
        logger.addHandler(stack.enter_context(contextlib.closing(logging.FileHandler(path))))
        return lambda: logger.info("x"), lambda: path.read_text().count("\n")
    return lambda: path.write_text(path.read_text() + "x"), lambda: len(path.read_text())


@pytest.mark.parametrize(
    # Without a fork, the last two happen as they do in a validation pass.
    "kind",
    ["shared", "held", *(pytest.param(k, marks=needs_fork) for k in ("opened", "logged"))],
)
@pytest.mark.parametrize("place", ["network", "hook", "loss", "metric"])
def test_an_effect_happens_once_a_step(place, kind):
    with contextlib.ExitStack() as stack:
        act, count = effect(kind, stack)

        class Network(nn.Sequential):
            def forward(self, x):
                act()
                return super().forward(x)

        def loss(outputs, labels, reduction="mean"):
            act()
            return F.cross_entropy(outputs, labels, reduction=reduction)

        model = prepared(
            (lambda: Network(*mlp())) if place == "network" else mlp,
            loss if place == "loss" else None,
            Above(act) if place == "metric" else None,
        )
        if place == "hook":
            model.network[1].register_forward_post_hook(lambda *_: act() and None)
        probe = Probe("1", dashboard=False)
        model.fit(table(24), batch_size=8, verbose=0, callbacks=[probe])
        assert (count(), probe.run.names()) == (3, ["1"])


def test_a_cache_in_any_shard_is_not_read_ahead():
    reads, rows = np.memmap("reads", "int64", "w+", shape=4), table(4)

    def read(index):
        reads[index] += 1
        return rows[index]

    data = ConcatDataset([*[table(4) for _ in range(20)], Computed(4, read)])
    prepared().fit(data, batch_size=4, verbose=0, callbacks=[Probe(dashboard=False)])
    assert reads.tolist() == [1] * 4


def test_settings_that_a_callback_changes_reach_the_stored_values():
    class Scaled(nn.CrossEntropyLoss):
        scale = 1.0

        def forward(self, outputs, labels):
            return super().forward(self.scale * outputs, labels)

    class Change(paddle.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            loss.scale, metric.threshold = 100.0, -1e9
            metric.accumulate(percent=True)

    loss, metric, probe = Scaled(), Above(), Probe(every=1, dashboard=False)
    model = prepared(loss=loss, metrics=metric)
    model.fit(table(16), batch_size=8, epochs=2, verbose=0, callbacks=[probe, Change()])
    metrics, samples = probe.run.metrics(), probe.run.samples("train")
    assert probe.run.epochs()["above"].tolist() == [0, 1]
    np.testing.assert_allclose(samples["loss"].reshape(4, 8).mean(1), metrics["loss"], 1e-5)


@contextlib.contextmanager
def attached(*layers, **options):
    """A Probe, its network, and a function that trains on a batch."""
    seed()
    network, probe = mlp(), Probe(*layers, dashboard=False, **options)
    optimizer = paddle.optimizer.SGD(0.1, parameters=network.parameters())

    def train(x, y):
        (loss := F.cross_entropy(network(x), y)).backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    with probe.attach(network, optimizer, verbose=0):
        yield probe, network, train


def test_a_metric_that_is_nan_does_not_run_a_healthy_step_again():
    calls = []
    with attached(check=False) as (probe, network, train):
        network.register_forward_pre_hook(lambda *_: calls.append(None))
        for batch in probe.watch(DataLoader(table(16), batch_size=8)):
            with probe.step() as step:
                step.log(nll=train(*batch), rare_class_iou=np.nan)
    assert (len(calls), probe.run.findings) == (2, [])


def test_a_step_lets_go_of_large_inputs_while_it_accumulates():
    given, network, probe = [], nn.Linear(1 << 20, 1), Probe([], every=lambda step: False)
    with probe.attach(network, verbose=0), probe.step():
        for _ in range(40):
            given.append(weakref.ref(x := paddle.ones([2, 1 << 20])))
            network(x).sum().backward()
        assert sum(held() is not None for held in given) <= 15


@pytest.mark.slow
def test_a_watched_loader_shuffles_when_the_loader_itself_would():
    def order(watch):
        seed()
        loaders = [DataLoader(table(16), batch_size=8, shuffle=True, num_workers=1) for _ in "ab"]
        first, second = iter(watch(loaders[0])), iter(loaders[1])
        return len(first), [batch[0].numpy().tolist() for batch in (*first, *second)]

    with attached() as (probe, _, _), probe.step():
        assert order(probe.watch) == order(lambda loader: loader)


def test_a_loop_that_reads_ahead_keeps_its_epochs():
    def ahead(batches):
        iterator = iter(batches)
        held = next(iterator)
        for batch in iterator:
            yield held
            held = batch
        yield held

    loader = DataLoader(table(32), batch_size=8)
    with attached() as (probe, _, train):
        for _ in range(2):
            for batch in ahead(probe.watch(loader)):
                with probe.step():
                    train(*batch)
    assert probe.run.metrics()["epoch"].tolist() == [0] * 4 + [1] * 4


def test_a_loop_still_catches_the_error_that_it_skips_batches_by():
    x, y = table(24).arrays
    y[11], caught = 9, []
    with pytest.raises(Exception) as bare:
        F.cross_entropy(paddle.to_tensor(x), paddle.to_tensor(y))
    with attached() as (probe, _, train):
        for batch in probe.watch(DataLoader(Rows(x, y), batch_size=8)):
            try:
                with probe.step():
                    train(*batch)
            except bare.type as error:
                caught.append(pickle.loads(pickle.dumps(error)))
    assert [(type(error), error.index) for error in caught] == [(DataError, 11)]
    assert probe.run.metrics()["step"].tolist() == [0, 1]


def test_a_network_can_be_copied_and_exported_inside_a_recorded_step():
    with attached("0") as (probe, network, _), probe.step():
        network(paddle.ones([2, 6]))
        twin = copy.deepcopy(network)
        paddle.jit.save(network, "exported", [paddle.static.InputSpec([None, 6])])
        assert "loss" in inspect.signature(paddle.optimizer.SGD.minimize).parameters
    assert not any(one._forward_post_hooks for one in twin.sublayers(include_self=True))
    assert b"hapi_probe" not in pickle.dumps(twin[1])
    assert sorted(weights(paddle.jit.load("exported"))) == sorted(weights(network))


def test_a_step_lets_go_of_the_inputs_of_a_long_sampling_loop():
    given = []
    with attached(every=lambda step: False) as (probe, network, _), probe.step(), paddle.no_grad():
        for _ in range(100):
            given.append(weakref.ref(x := paddle.ones([2, 6])))
            network(x)
        assert sum(held() is not None for held in given) <= 10


@pytest.mark.parametrize("check", ["quick", False])
@pytest.mark.parametrize("size", [8, 32])
def test_rows_that_the_network_sorts_get_no_index(size, check):
    class Sorting(nn.Sequential):
        def forward(self, x):
            order = x[:, 1].argsort()
            return super().forward(x[order])[order.argsort()]

    probe = Probe("0", every=1, check=check, dashboard=False)
    prepared(lambda: Sorting(*mlp())).fit(table(32), batch_size=size, verbose=0, callbacks=[probe])
    assert set(probe.run.series("0").samples[:]) == {-1}


def test_a_worker_finalizes_none_of_its_parents_garbage():
    class Cycle:
        def __del__(self):
            Path(f"finalized-{os.getpid()}").touch()

    def read(index):
        gc.collect()
        return table(4)[index]

    with attached(check=False) as (probe, _, _), probe.step():
        gc.disable()
        try:
            cycle = Cycle()
            cycle.own = cycle
            del cycle
            assert len(list(probe.watch(DataLoader(Computed(4, read), num_workers=1)))) == 4
        finally:
            gc.enable()
    gc.collect()
    assert [path.name for path in Path().glob("finalized-*")] == [f"finalized-{os.getpid()}"]


@pytest.mark.parametrize("collects", [True, False])
def test_a_pass_with_workers_leaves_the_collector_as_the_user_set_it(collects):
    def read(index):
        return np.full(6, gc.isenabled(), "float32"), table(4)[index][1]

    with attached(check=False) as (probe, _, _), probe.step():
        gc.freeze()
        (gc.enable if collects else gc.disable)()
        try:
            made_later = [[]]
            loader = probe.watch(DataLoader(Computed(4, read), num_workers=1))
            assert [bool(x.numpy().all()) for x, _ in loader] == [collects] * 4
            assert gc.isenabled() == collects
            assert any(each is made_later for each in gc.get_objects())
            assert not any(each is globals() for each in gc.get_objects())
        finally:
            gc.enable()
            gc.unfreeze()

"""What a Probe copies and holds grows neither with the data nor with the number of calls."""

import contextlib
import gc
import weakref
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.io import DataLoader, TensorDataset
from paddle.nn import functional as F

import hapi_probe
from hapi_probe import HealthError, Probe, check_data, layer_gradients, layer_outputs, replay
from hapi_probe.bridge import tensors
from tests.support import mlp, prepared, table

pytestmark = pytest.mark.compat


CUTS = {
    "first rows": np.s_[:3],
    "row": np.s_[7],
    "number": np.s_[7, 2],
    "columns": np.s_[:4, 1:9:2],
    "large": np.s_[5:400],
}


@pytest.mark.fast
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", "float16"])
@pytest.mark.parametrize("cut", CUTS)
def test_a_slice_is_read_without_the_tensor_behind_it(cut, dtype, monkeypatch):
    whole = np.random.default_rng(0).normal(0, 3, (2000, 200)).astype(dtype)
    tensor, numpy = paddle.to_tensor(whole), paddle.Tensor.numpy

    def own_memory_only(given):
        inside = 0 <= given.data_ptr() - tensor.data_ptr() < whole.nbytes
        assert not inside, "`numpy` was called on a view, and so copied all of its storage"
        return numpy(given)

    part = tensor[CUTS[cut]]
    monkeypatch.setattr(paddle.Tensor, "numpy", own_memory_only)
    for read in (tensors.to_numpy, tensors.as_array, tensors.peek):
        np.testing.assert_array_equal(read(part), whole[CUTS[cut]], strict=True)


@pytest.mark.fast
def test_only_one_function_turns_a_tensor_into_an_array():
    sources = Path(hapi_probe.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if ".numpy()" in path.read_text("utf-8")] == [
        "tensors.py"
    ]


class Marked(nn.Layer):
    """Leaves a hook on its output's graph, which lives exactly as long as that graph does."""

    def __init__(self):
        super().__init__()
        self.graphs = []

    def forward(self, x):
        output = x * 1
        if not output.stop_gradient:
            output.register_hook(hook := lambda gradient: None)
            self.graphs.append(weakref.ref(hook))
        self.graphs.append(weakref.ref(output))
        return output


class Root(nn.Layer):
    def forward(self, x):
        return (x * 0).sqrt()  # finite, with a gradient that is not


def one_step(network, probe):
    optimizer = paddle.optimizer.SGD(parameters=network.parameters())
    with probe.attach(network, optimizer, verbose=0), probe.step():
        network(paddle.ones([4, 6])).sum().backward()
        optimizer.step()
    network.clear_gradients()


def replayed(network):
    network.add_sublayer("root", Root())
    with pytest.raises(HealthError):
        one_step(network, Probe(out="nan", health="stop"))
    assert replay("nan", network).reproduced


CALLS = {
    "layer_gradients": lambda network: layer_gradients(
        network, np.ones((4, 6), "float32"), layers=["input", "*"], target=lambda y: y.sum()
    ),
    "layer_outputs": lambda network: layer_outputs(network, np.ones((4, 6), "float32")),
    "check_data": lambda network: (check_data(table(8), network), network(paddle.ones([1, 6]))),
    "Probe": lambda network: one_step(network, Probe("*", capture=("inputs", "gradients"))),
    "replay": replayed,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_public_function_frees_its_tensors_and_their_graph(name):
    network = nn.Sequential(nn.Linear(6, 5), marked := Marked(), nn.Linear(5, 4))
    CALLS[name](network)
    gc.collect()
    assert marked.graphs and [graph() for graph in marked.graphs] == [None] * len(marked.graphs)


class Reader:
    """A reader of the user's own, which holds its dataset."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from DataLoader(self.dataset, batch_size=8)


class Collating(TensorDataset):
    def collate(self, samples):
        return [np.stack(field) for field in zip(*samples, strict=True)]


LOADERS = {
    "DataLoader": lambda data: DataLoader(data, batch_size=8, shuffle=True),
    "own collate_fn": lambda data: DataLoader(data, batch_size=8, collate_fn=data.collate),
    "own reader": Reader,
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("loop", ["watch", "automatic", "fit"])
def test_a_shard_is_freed_as_soon_as_the_script_drops_it(loop, kind):
    model, probe = prepared(), Probe("0", every=1, dashboard=False)
    network, optimizer = model.network, model._optimizer

    def train(loader):
        if loop == "fit":
            return model.fit(loader, verbose=0, callbacks=[probe])
        for x, y in probe.watch(loader) if loop == "watch" else loader:
            with probe.step() if loop == "watch" else contextlib.nullcontext():
                F.cross_entropy(network(x), y).backward()
                optimizer.step()
                optimizer.clear_grad()

    given = (network, optimizer) if loop == "watch" else ()
    with contextlib.nullcontext() if loop == "fit" else probe.attach(*given, verbose=0):
        for number in range(3):
            shard = Collating(list(table(16, seed=number).arrays))
            train(LOADERS[kind](shard))
            held, shard = weakref.ref(shard), None
            gc.collect()
            assert held() is None
    assert sorted(probe.run.series("0").samples) == sorted([*range(16)] * 3)


def test_a_dataset_that_is_a_plain_list_goes_with_its_loader():
    network, probe = mlp(), Probe("0", every=1, dashboard=False)
    with probe.attach(network, verbose=0):
        samples = [(np.ones(6, "float32"),) for _ in range(16)]
        for (x,) in probe.watch(DataLoader(samples, batch_size=8)):
            with probe.step():
                network(x)
        held, samples = weakref.ref(samples[0][0]), None
        gc.collect()
        assert held() is None


def test_lists_of_batches_are_not_collected():
    network, probe, held = mlp(), Probe([], dashboard=False), []
    with probe.attach(network, verbose=0):
        for _ in range(6):
            batches = [[np.ones((4, 6), "float32")] for _ in range(40)]
            held.append(weakref.ref(batches[0][0]))
            for (x,) in probe.watch(batches):
                with probe.step():
                    network(paddle.to_tensor(x))
        gc.collect()
        assert [batch() is None for batch in held[:3]] == [True] * 3


@pytest.mark.parametrize("loop", ["fit", "attach", "automatic"])
def test_a_probe_that_is_kept_keeps_no_network(loop):
    model, probe = prepared(), Probe("0", dashboard=False)
    if loop == "fit":
        model.fit(table(16), batch_size=8, verbose=0, callbacks=[probe])
    elif loop == "attach":
        one_step(model.network, probe)
    else:
        with probe.attach(verbose=0):
            for x, _ in DataLoader(table(16), batch_size=8):
                model.network(x)
    held, model = weakref.ref(model.network), None
    gc.collect()
    assert held() is None and probe.run.status == "finished"

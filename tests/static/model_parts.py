"""Models and ground truth for `test_model`."""

import contextlib

import numpy as np
import paddle
from numpy.testing import assert_allclose
from paddle import nn, static
from paddle.static import InputSpec

from hapi_probe import Probe, tap
from tests.static.graphs import fresh
from tests.support import seed

ROWS = InputSpec([None, 6], "float32", "x")
LABEL = InputSpec([None, 1], "int64", "label")


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1D(12), nn.Dropout(0.3))
        self.relu = nn.ReLU()
        self.fc = nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 4))

    def forward(self, x):
        self.hidden = self.relu(self.body(x))
        return self.fc[1](tap("doubled", self.relu(self.fc[0](self.hidden)) * 2))


def prepared(build=Net, spec=ROWS, labels=LABEL, loss=None, metrics=None, before=None):
    seed()
    network = build()
    if before is not None:
        before(network)
    model = paddle.Model(network, spec, labels)
    if labels is None:
        model.prepare()
    else:
        optimizer = paddle.optimizer.Adam(0.01, parameters=network.parameters())
        model.prepare(optimizer, loss or nn.CrossEntropyLoss(), metrics)
    return model


def state(network):
    scope = static.global_scope()
    named = network.state_dict().items()
    return {key: np.array(scope.find_var(value.name).get_tensor()) for key, value in named}


def assert_same_state(ours, theirs):
    assert {k: v.tobytes() for k, v in ours.items()} == {k: v.tobytes() for k, v in theirs.items()}


class Losses(paddle.callbacks.Callback):
    def __init__(self):
        self.train, self.eval = [], []

    def on_train_batch_end(self, step, logs=None):
        self.train.append(float(np.ravel(logs["loss"])[0]))

    def on_eval_batch_end(self, step, logs=None):
        self.eval.append(float(np.ravel(logs["loss"])[0]))


@contextlib.contextmanager
def dynamic():
    paddle.disable_static()
    try:
        yield
    finally:
        paddle.enable_static()


def dynamic_outputs(build, weights, x, names):
    """Ground truth: the same network and weights in dynamic mode, under plain hooks."""
    seen = {}

    def keep(name, value):
        if isinstance(value, list | tuple):
            for number, part in enumerate(value):
                keep(f"{name}:{number}", part)
        else:
            seen[name] = value.numpy()

    with dynamic():
        network = build()
        network.set_state_dict(weights)
        network.eval()
        for name, layer in network.named_sublayers():
            if name in names:
                layer.register_forward_post_hook(lambda _, __, out, name=name: keep(name, out))
        network(paddle.to_tensor(x))
    return seen


def check_architecture(build, spec, x, names):
    """Training is bit-identical, and an evaluation stores what dynamic mode computes."""
    y = (np.arange(len(x)) % 4)[:, None].astype("int64")

    def train(probe):
        with fresh():
            model = prepared(build, spec)
            with contextlib.nullcontext() if probe is None else probe.attach(model):
                losses = [np.ravel(model.train_batch([x], [y]))[0] for _ in range(3)]
                model.eval_batch([x], [y])
            return losses, state(model.network)

    probe = Probe(names, every=2, strict=True)
    (bare_losses, bare_weights), (losses, weights) = train(None), train(probe)
    assert losses == bare_losses == list(probe.run.metrics()["loss"])
    assert_same_state(weights, bare_weights)
    truth = dynamic_outputs(build, weights, x, names)
    assert probe.run.names() == probe.run.names(mode="eval") == list(truth)
    for name, expected in truth.items():
        assert_allclose(probe.run.series(name, mode="eval").at(0), expected, rtol=1e-3, atol=1e-4)
    return probe.run

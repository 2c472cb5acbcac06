"""Guard a dataset and a network in your own test suite.

Copy this file, put your own code in `Blobs`, `build_network` and `LOSS`, and run `pytest` on it.
The last test records a reference in `runs/reference`, or in the folder that REFERENCE_RUN names.
Keep that folder with your tests, and delete it when the outputs are meant to change.
"""

import os
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

from hapi_probe import Probe, check_data, testing

REFERENCE = Path(os.environ.get("REFERENCE_RUN", "runs/reference"))
LOSS = nn.CrossEntropyLoss()
INPUTS = 1  # how many arguments `forward` takes; a sample's other fields go to the loss


class Blobs(paddle.io.Dataset):
    """Points around three centres. Put your own dataset here."""

    def __init__(self):
        self.labels = np.arange(96, dtype="int64")[:, None] % 3
        noise = np.random.default_rng(0).normal(size=(96, 8))
        self.points = (noise + self.labels - 1).astype("float32")

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.points[index], self.labels[index]


def build_network():
    """Put your own network here."""
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


@pytest.fixture
def model():
    paddle.seed(0)
    np.random.seed(0)
    model = paddle.Model(build_network())
    model.prepare(paddle.optimizer.Adam(parameters=model.parameters()), LOSS)
    return model


@pytest.fixture
def batch():
    """The inputs and the labels of 8 samples from all over the dataset."""
    data = Blobs()
    samples = [data[int(n)] for n in np.random.default_rng(0).choice(len(data), 8, replace=False)]
    fields = [np.stack(field) for field in zip(*samples, strict=True)]
    return fields[:INPUTS], fields[INPUTS:]


def test_the_dataset_is_fit_to_train_on(model):
    assert not check_data(Blobs(), model, check="full").warnings


def test_every_weight_trains(model, batch):
    testing.assert_all_weights_train(model, LOSS, *batch)


def test_samples_do_not_mix(model, batch):
    inputs, _ = batch
    testing.assert_samples_independent(model, *inputs)


def test_one_batch_can_be_learnt(model, batch):
    testing.assert_can_overfit(model, LOSS, *batch)


def test_a_short_training_has_no_findings(model, tmp_path):
    probe = Probe(out=tmp_path / "run", dashboard=False)
    model.fit(Blobs(), batch_size=8, num_iters=12, verbose=0, callbacks=[probe])
    testing.assert_no_findings(probe.run)


def test_the_layers_give_the_same_outputs(model, tmp_path):
    out = tmp_path / "run" if REFERENCE.exists() else REFERENCE
    probe = Probe(out=out, tensors=True, dashboard=False, strict=True)
    model.evaluate(Blobs(), batch_size=32, num_iters=3, verbose=0, callbacks=[probe])
    if out == REFERENCE:
        pytest.skip(f"There was nothing to compare with, so {REFERENCE} has been recorded.")
    # The tolerances leave room for another processor's rounding.
    testing.assert_same_run(REFERENCE, probe.run, rtol=1e-4, atol=1e-5)

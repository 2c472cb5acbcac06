"""Guard a dataset, and a model's layer outputs, in your own test suite.

Run it with `pytest examples/test_model_guard.py`. The first run records the reference in
`runs/reference`, or in the folder that REFERENCE_RUN names. Keep that folder with your tests, and
delete it when the outputs are meant to change.
"""

import os
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

from hapi_probe import Probe, check_data
from hapi_probe.testing import assert_same_run

REFERENCE = Path(os.environ.get("REFERENCE_RUN", "runs/reference"))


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


def build_model():
    """Put your own model here. Its weights must be the same every time: seed, or load them."""
    paddle.seed(0)
    model = paddle.Model(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)))
    model.prepare(loss=nn.CrossEntropyLoss())
    return model


def record(out):
    probe = Probe(out=out, tensors=True, dashboard=False, strict=True)
    build_model().evaluate(Blobs(), batch_size=32, verbose=0, callbacks=[probe])
    return probe.run


def test_the_dataset_is_fit_to_train_on():
    assert not check_data(Blobs(), build_model(), check="full").warnings


def test_the_layers_give_the_same_outputs(tmp_path):
    if not REFERENCE.exists():
        record(REFERENCE)
        pytest.skip(f"There was nothing to compare with, so {REFERENCE} has been recorded.")
    # The tolerances leave room for another processor's rounding.
    assert_same_run(REFERENCE, record(tmp_path / "run"), rtol=1e-4, atol=1e-5)

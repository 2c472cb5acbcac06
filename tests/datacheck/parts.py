"""Small datasets and models for the tests of the data check."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import warnings
from pathlib import Path

import numpy as np
import paddle
import psutil
from paddle import nn
from paddle.io import Dataset, IterableDataset
from PIL import Image


class Listed(Dataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, i):
        return self.samples[i]


class Computed(Dataset):
    def __init__(self, size, read):
        self.size, self.read = size, read

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        return self.read(i)


class Streamed(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(self.start())


class Pictures(Dataset):
    def __init__(self, transform=None, count=24, size=(14, 14), seed=0):
        rng = np.random.default_rng(seed)
        pixels = rng.integers(0, 256, (count, *size, 3), "uint8")
        self.images, self.transform = [Image.fromarray(p) for p in pixels], transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, i):
        image = self.images[i]
        return (self.transform(image) if self.transform else image), i % 3


def row(i):
    """Sample i: five features, of which the first is i / 1000, and one of three classes."""
    features = np.random.default_rng(i).normal(size=5).astype("float32")
    features[0] = i / 1000
    return features, np.int64(i % 3)


def indices_in(features):
    """The samples that `row` made these features for."""
    return np.rint(np.array(features)[:, 0] * 1000).astype(int).tolist()


def rows(count=40, odd=None):
    """`odd` maps an index to a function of (features, label) that gives its sample."""
    samples = [row(i) for i in range(count)]
    for i, change in (odd or {}).items():
        samples[i] = change(*samples[i])
    return Listed(samples)


def every(change, count=40):
    return Listed(change(*row(i)) for i in range(count))


def failing_at(index, fail, count=40):
    return Computed(count, lambda i: fail() if i == index else row(i))


def throw(error):
    raise error


def chw(image):
    return np.atleast_3d(np.asarray(image, "float32") / 255).transpose(2, 0, 1)


def image_folder(count=12):
    """PNG files in one folder for each class; returns the root and the files in reading order."""
    files = []
    for i, image in enumerate(Pictures(count=count).images):
        files.append(Path("pictures", f"class{i * 3 // count}", f"{i:03d}.png"))
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        image.save(files[-1])
    return "pictures", files


def dense(outputs=3):
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, outputs))


def conv(channels=3):
    pool = [nn.AdaptiveAvgPool2D(1), nn.Flatten()]
    return nn.Sequential(nn.Conv2D(channels, 4, 3), nn.Tanh(), *pool, nn.Linear(4, 3))


class Calls(nn.Layer):
    """`function(layer, x)` as a network."""

    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner or dense()

    def forward(self, x):
        return self.function(self.inner, x)


class TwoInputs(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.inner = nn.Embedding(7, 5, padding_idx=0), dense()

    def forward(self, x, ids):
        return self.inner(x + self.table(ids).mean(1))


def prepared(network=None, loss=None, **options):
    model = paddle.Model(network or dense())
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters(), weight_decay=0.01)
    model.prepare(optimizer, loss or nn.CrossEntropyLoss(), **options)
    return model


@dataclasses.dataclass
class Outcome:
    error: Exception | None
    warnings: list
    steps: int
    weights: bytes

    @property
    def codes(self):
        return [warning.code for warning in self.warnings]


def fit(train, model=None, *, held_out=None, check="quick", probed=True, **options):
    from hapi_probe import DataWarning, Probe

    model, steps, error = model or prepared(), [], None

    class Count(paddle.callbacks.Callback):
        def on_train_batch_end(self, step, logs=None):
            steps.append(step)

    probes = [Probe([], out="run", check=check, dashboard=False, health=False)] if probed else []
    options = {"batch_size": 8, "verbose": 0, "callbacks": [*probes, Count()], **options}
    with warnings.catch_warnings(record=True) as caught, nothing_left():
        warnings.simplefilter("always")
        try:
            model.fit(train, held_out, **options)
        except Exception as raised:
            error = raised
    said = [w.message for w in caught if isinstance(w.message, DataWarning)]
    return Outcome(
        error, said, len(steps), b"".join(p.numpy().tobytes() for p in model.parameters())
    )


@contextlib.contextmanager
def nothing_left():
    """No reader thread or child process outlives the block."""

    def running():
        # zarr keeps its event loop, and that loop its pool, for the life of the process.
        threads = {t for t in threading.enumerate() if not t.name.startswith(("zarr", "asyncio"))}
        return threads | {child.pid for child in psutil.Process().children(recursive=True)}

    before = running()
    yield
    left = running() - before
    assert not left, f"still running: {left}"

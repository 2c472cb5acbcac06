"""The models and data of the overhead benchmark."""

from __future__ import annotations

import gzip
import os
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


class InMemory(paddle.io.Dataset):
    def __init__(self, inputs: np.ndarray, labels: np.ndarray) -> None:
        self.inputs, self.labels = inputs, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.inputs[index], self.labels[index]


class RowTransformer(nn.Layer):
    """Reads an image as a sequence of its 28 rows."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(28, 64)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128), 2)
        self.out = nn.Linear(64, 10)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        return self.out(self.encoder(self.embed(images[:, 0])).mean(1))


def fashion_mnist(count: int) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=header
        )

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)[:count]
    labels = read("train-labels-idx1-ubyte.gz", 8)[:count]
    return images.astype("float32") / 255, labels.astype("int64")[:, None]


def build(name: str, samples: int) -> tuple[paddle.Model, InMemory]:
    paddle.seed(0)
    images, labels = fashion_mnist(samples)
    if name == "lenet":
        network = paddle.vision.LeNet()
    elif name == "resnet18":
        network, images = paddle.vision.resnet18(num_classes=10), images.repeat(3, axis=1)
    elif name == "transformer":
        network = RowTransformer()
    else:
        network = nn.Sequential(nn.Linear(49, 32), nn.ReLU(), nn.Linear(32, 10))
        images = images[:, 0, ::4, ::4].reshape(-1, 49)
    model = paddle.Model(network)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
    return model, InMemory(images, labels)

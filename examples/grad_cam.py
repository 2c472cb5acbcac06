"""Grad-CAM on real digits: where in a picture of two digits does the network see each of them?"""

from __future__ import annotations

import argparse

import numpy as np
import paddle
from digits import Digits, shipped_digits
from matplotlib.figure import Figure
from paddle import nn

from hapi_probe import layer_gradients, layer_outputs

SHOWN = 6


def trained_network(train: Digits, epochs: int) -> nn.Layer:
    """It ends in an average over all positions, so it takes pictures of any width."""

    def block(channels: int, width: int, stride: int) -> nn.Layer:
        convolution = nn.Conv2D(channels, width, 3, stride, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2D(width), nn.ReLU())

    network = nn.Sequential(
        ("features", nn.Sequential(block(1, 16, 2), block(16, 32, 2), block(32, 64, 1))),
        ("head", nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(64, 10))),
    )
    model = paddle.Model(network)
    optimizer = paddle.optimizer.Adam(0.01, parameters=network.parameters())
    model.prepare(optimizer, nn.CrossEntropyLoss())
    model.fit(train, epochs=epochs, batch_size=32, verbose=0)
    return network


def grad_cam(network: nn.Layer, layer: str, images: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each image, how much each position of the layer speaks for that image's class."""

    def score(scores: paddle.Tensor) -> paddle.Tensor:
        # In eval mode samples do not mix, so one sum gives each of them its own gradient.
        return paddle.take_along_axis(scores, paddle.to_tensor(classes), axis=1).sum()

    maps = layer_outputs(network, images, layers=layer)[layer]
    gradients = layer_gradients(network, images, layers=layer, target=score)[layer]
    importance = gradients.mean(axis=(2, 3), keepdims=True)
    return np.maximum((importance * maps).sum(axis=1), 0)


def draw(images: np.ndarray, asked: list[tuple[np.ndarray, np.ndarray]], path: str) -> None:
    figure = Figure(figsize=(2 * SHOWN, 2.8), layout="constrained")
    for row, (classes, heat) in zip(figure.subplots(len(asked), SHOWN), asked, strict=True):
        for n, axes in enumerate(row):
            picture = axes.imshow(images[n, 0], cmap="gray")
            blend = {"cmap": "inferno", "alpha": 0.65, "interpolation": "bilinear"}
            axes.imshow(heat[n], extent=picture.get_extent(), **blend)
            axes.set_title(f"Where is the {classes[n, 0]}?")
            axes.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--out", default="grad_cam.png")
    arguments = parser.parse_args()
    train, test = shipped_digits()
    paddle.seed(0)
    network = trained_network(train, arguments.epochs)

    left = np.flatnonzero(test.labels[:500] != test.labels[500:])
    right = left + 500
    images = np.concatenate([test.images[left], test.images[right]], axis=3)
    asked, hits = [], []
    for side, rows in enumerate([left, right]):
        heat = grad_cam(network, "features", images, test.labels[rows])
        halves = [half.sum(axis=(1, 2)) for half in np.split(heat, 2, axis=2)]
        hits.append(halves[side] > halves[1 - side])
        asked.append((test.labels[rows], heat))
    draw(images, asked, arguments.out)
    print(f"Most of the heat lies on the digit that was asked for in {np.mean(hits):.0%} of cases.")
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    main()

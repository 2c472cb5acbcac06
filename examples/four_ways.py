"""Train the same LeNet in Paddle's four ways. Each gives the same run."""

from __future__ import annotations

import numpy as np
import paddle
from digits import Digits, shipped_digits
from paddle.io import DataLoader

from hapi_probe import Probe


def prepared(network: paddle.nn.Layer, optimizer: paddle.optimizer.Optimizer) -> paddle.Model:
    model = paddle.Model(network)
    model.prepare(optimizer, paddle.nn.CrossEntropyLoss())
    return model


def fit_on_a_dataset(network, optimizer, data: Digits, probe: Probe) -> None:
    model = prepared(network, optimizer)
    model.fit(data, batch_size=64, shuffle=False, verbose=0, callbacks=[probe])


def fit_on_a_loader(network, optimizer, data: Digits, probe: Probe) -> None:
    model = prepared(network, optimizer)
    model.fit(DataLoader(data, batch_size=64), verbose=0, callbacks=[probe])


def train_batch_loop(network, optimizer, data: Digits, probe: Probe) -> None:
    model = prepared(network, optimizer)
    with probe.attach(model, verbose=0):
        for images, labels in probe.watch(DataLoader(data, batch_size=64)):
            model.train_batch([images], [labels])


def plain_loop(network, optimizer, data: Digits, probe: Probe) -> None:
    with probe.attach(network, optimizer, verbose=0):
        for images, labels in probe.watch(DataLoader(data, batch_size=64)):
            with probe.step() as step:
                loss = paddle.nn.functional.cross_entropy(network(images), labels)
                loss.backward()
                optimizer.step()
                optimizer.clear_grad()
                step.log(loss=loss)


def main() -> None:
    data, first = shipped_digits()[0], None
    for way in (fit_on_a_dataset, fit_on_a_loader, train_batch_loop, plain_loop):
        paddle.seed(0)
        network = paddle.vision.LeNet()
        probe = Probe("fc.*", out=f"runs/{way.__name__}", every=10)
        way(network, paddle.optimizer.Adam(parameters=network.parameters()), data, probe)
        outputs = probe.run.series("fc.1").values[:]
        first = outputs if first is None else first
        print(
            f"{way.__name__:17} last loss {probe.run.metrics()['loss'][-1]:.6f}, "
            f"fc.1 {outputs.shape}, same as the first way: {np.array_equal(outputs, first)}"
        )


if __name__ == "__main__":
    main()

"""Train LeNet on real digits with a Probe, and read a layer's outputs back."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

import numpy as np
import paddle
from digits import idx_digits, shipped_digits

from hapi_probe import Probe, open_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder of MNIST's IDX files")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--out", default="runs/lenet")
    arguments = parser.parse_args()
    train, test = idx_digits(arguments.data) if arguments.data else shipped_digits()

    paddle.seed(0)
    model = paddle.Model(paddle.vision.LeNet())
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    model.prepare(optimizer, paddle.nn.CrossEntropyLoss(), paddle.metric.Accuracy())

    probe = Probe(["features.1", "fc.*"], out=arguments.out, every=10)
    model.fit(train, test, epochs=arguments.epochs, batch_size=64, log_freq=500, callbacks=[probe])
    model.evaluate(test, batch_size=64, verbose=0, callbacks=[probe])

    run = open_run(arguments.out)
    series = run.series("fc.1")
    step = series.steps[-1]
    print(f"\nHeld-out accuracy: {run.epochs('eval')['acc'][-1]:.1%}")
    print(f"\nfc.1 at step {step}, read back from {arguments.out}: shape {series.at(step).shape}")
    print(np.array2string(series.at(step), precision=2, threshold=50, suppress_small=True))
    print("\nThe held-out digits with the highest loss:")
    for index, loss, label, prediction in run.hardest(3):
        print(f"  sample {index}: a {label} taken for a {prediction}, loss {loss:.1f}")
    command = Path(sys.executable).with_name("hapi-probe")
    if command.is_relative_to(Path.cwd()):
        command = command.relative_to(Path.cwd())
    print("\nOpen the dashboard, which starts VisualDL on this machine, with:")
    print(f"  {shlex.join([str(command), 'board', arguments.out])}")


if __name__ == "__main__":
    main()

"""The files that a model of 1,000 layers makes, and how much of its run a kill loses.

python benchmarks/deep.py
"""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAYERS, STEPS = 1000, 100
KILLED_AFTER = (20.0, 21.3, 22.6, 23.9, 45.2)  # seconds of training
KINDS = ["outputs", "inputs", "gradients", "weights", "weight_gradients"]


def train(out: str, kinds: list[str], steps: int | None) -> None:
    """Records summaries on every step, and prints the time at which each one ends."""
    import numpy  # noqa: F401  (Paddle 2.6 needs it first)
    import paddle

    from hapi_probe import Probe

    weights = paddle.nn.initializer.Orthogonal()
    network = paddle.nn.Sequential(*(paddle.nn.Linear(8, 8, weights) for _ in range(LAYERS)))
    optimizer = paddle.optimizer.SGD(1e-6, network.parameters())
    probe = Probe(out=out, every=1, capture=kinds)
    with probe.attach(network, optimizer, verbose=0):
        for _ in itertools.islice(itertools.count(), steps):
            with probe.step() as step:
                loss = network(paddle.randn([4, 8])).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.clear_grad()
                step.log(loss=loss)
                print(time.time(), flush=True)


def start(out: str, job: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-W", "ignore", __file__, out, job],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )


def main() -> None:
    from hapi_probe import open_run

    with tempfile.TemporaryDirectory() as out:
        start(out, "files").communicate()
        files = sum(path.is_file() for path in Path(out).rglob("*"))
        started = time.perf_counter()
        run = open_run(out)
        read = sum(len(run.series(name).summary["mean"]) for name in run.names())
        print(
            f"{read:,} summaries: {files} files, all read in {time.perf_counter() - started:.1f} s"
        )
    for seconds in KILLED_AFTER:
        with tempfile.TemporaryDirectory() as out, start(out, "endless") as job:
            ends = [float(job.stdout.readline())]
            time.sleep(seconds)
            job.kill()
            killed = time.time()
            ends += map(float, job.stdout)
            kept = len(open_run(out).metrics()["step"])
            lost = killed - ends[kept] if kept < len(ends) else 0
            print(f"Killed: {kept} of {len(ends)} steps kept, the first lost one {lost:.1f} s old")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[2] == "files":
        train(sys.argv[1], KINDS[:1], STEPS)
    else:
        train(sys.argv[1], KINDS, None)

"""How cost, memory and files grow with steps and layers, and how fast a run is read.

    python benchmarks/growth.py

Each size runs in a process of its own, so that its peak memory is its own.
"""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SIZES = [(10_000, 3), (100_000, 3), (10_000, 30)]  # steps, layers


def record(steps: int, layers: int, out: str) -> None:
    """Forward passes only, all recorded: nearly all of the time is the Probe's."""
    import paddle

    from hapi_probe import Probe

    network = paddle.nn.Sequential(*(paddle.nn.Linear(32, 32) for _ in range(layers)))
    batches = [paddle.randn([16, 32]) for _ in range(97)]
    probe, started = Probe("*", out, every=1), time.perf_counter()
    with probe.attach(network, verbose=0), paddle.no_grad():
        for number in range(steps):
            with probe.step() as step:
                step.log(loss=network(batches[number % 97])[0, 0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps([time.perf_counter() - started, peak]))


def main() -> None:
    from hapi_probe import open_run

    print("  steps layers  layer-step   peak memory   files   stored  open+at  metrics  values")
    for steps, layers in SIZES:
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, __file__, str(steps), str(layers), out]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            done = subprocess.run(command, env=environment, capture_output=True, check=True)
            seconds, peak = json.loads(done.stdout)
            files = sum(path.is_file() for path in Path(out).rglob("*"))
            marks = [time.perf_counter()]
            run = open_run(out)
            series = run.series("1")
            series.at(steps // 2)
            marks.append(time.perf_counter())
            run.metrics()
            marks.append(time.perf_counter())
            n_bytes = sum(piece.nbytes for piece in series.values.pieces())
            marks.append(time.perf_counter())
            one, metrics, values = np.diff(marks)
            print(
                f"{steps:7} {layers:6} {seconds / steps / layers * 1e6:8.0f} µs "
                f"{peak / 1e6:10.0f} MB "
                f"{files:7} {run.stored_bytes / 1e6:5.0f} MB {one * 1e3:5.0f} ms "
                f"{metrics * 1e3:5.0f} ms {n_bytes / values / 1e6:5.0f} MB/s",
                flush=True,
            )


if __name__ == "__main__":
    if len(sys.argv) == 4:
        record(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    else:
        main()

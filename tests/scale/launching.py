import os
import signal
import subprocess
from pathlib import Path

import numpy as np

from tests.support import child_environment, python_command, table

JOB = Path(__file__).with_name("job.py")
LAUNCHER = "import runpy; runpy.run_module('paddle.distributed.launch', run_name='__main__')"


def launch(*arguments, program=JOB):
    """Run a program on two ranks; returns the exit status and what each rank printed."""
    options = ["--nproc_per_node", "2", "--host", "127.0.0.1", "--max_restart", "0"]
    options += ["--log_dir", "logs"]
    environment = child_environment(GLOO_SOCKET_IFNAME="lo", PADDLE_DISTRI_BACKEND="gloo")
    command = [*python_command(LAUNCHER), *options, program, *arguments]
    with open("launcher.log", "w") as log:
        job = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        status = job.wait(150)
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGTERM)
        raise
    return status, [Path(f"logs/workerlog.{rank}").read_text() for rank in range(2)]


def assert_merged_run_is_true(run):
    truth = [np.load(f"truth{rank}.npz") for rank in range(2)]
    assert (run.status, run.ranks, run.names()) == ("finished", [0, 1], ["0", "1", "2"])
    series = run.series("1")
    assert series.steps.tolist() == list(range(10))
    for step in series.steps:
        both = np.concatenate([part[f"train{step}"] for part in truth])
        np.testing.assert_array_equal(series.at(step), both)
        found = [series.summary[name][step] for name in ("count", "max", "mean", "std")]
        wide = both.astype("float64")
        np.testing.assert_allclose(found, [both.size, both.max(), wide.mean(), wide.std()], 1e-12)
        assert series.histogram(step)[0].sum() == both.size
    assert set(series.select(epoch=0).samples) == set(range(37))
    assert run.series("0.weight", "weights").at(0).shape == (6, 12)

    held_out = run.series("2", mode="eval").select(epoch=-1)
    assert sorted(held_out.samples) == list(range(21))
    np.testing.assert_allclose(held_out.values[:], truth[0]["final"][held_out.samples], 1e-4, 1e-6)
    ordered = held_out.by_sample()
    np.testing.assert_allclose(ordered.values[:], truth[0]["final"], 1e-4, 1e-6)
    assert ordered.source_samples.tolist() == list(range(21))
    assert held_out.summary["count"].sum() == 21 * 4
    assert run.epochs("eval")["batch_size"][-1] == 21
    return truth[0]["final"], table(21, seed=1).arrays[1][:, 0]

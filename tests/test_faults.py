"""Kills, full disks and dead writers, with real processes and real file systems."""

import contextlib
import ctypes
import os
import random
import shutil
import signal
import subprocess
import threading
import time
import types
import urllib.request
import warnings
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

from hapi_probe import Probe, RecordingError, RecordingWarning, RunExistsError, open_run
from hapi_probe.session import writer_thread
from hapi_probe.store.folder import LocalFolder
from tests.platforms import HAS_ZARR, zarr
from tests.support import child_environment, free_port, python_command, run_python, seed, wait_until

# Step n's output is n + 1 everywhere, so any stored row can be checked alone.
TRAINING = """
    import itertools, time, paddle
    from hapi_probe import Probe
    network = paddle.nn.Sequential(paddle.nn.ReLU())
    probe = Probe("0", out="run", every=1, if_exists="append", health=False)
    with probe.attach(network, verbose=0):
        while True:
            with probe.step() as step:
                network(paddle.full([5, 3000], step.number + 1))
                step.log(loss=step.number)
                number = step.number
            print(number, time.time(), flush=True)
            time.sleep(0.005)
"""


@contextlib.contextmanager
def training():
    with open("progress", "w") as progress:
        child = subprocess.Popen(python_command(TRAINING), env=child_environment(), stdout=progress)
    try:
        wait_until(lambda: len(progress_made()) > 1)
        yield child
    finally:
        child.kill()
        child.wait()


def progress_made():
    lines = Path("progress").read_text().split("\n")[:-1]
    return {int(line.split()[0]): float(line.split()[1]) for line in lines}


def checked_steps(path="run"):
    """How many steps the run lists, having checked that all of them are right."""
    run = open_run(path)
    losses = run.metrics().get("loss", [])
    assert list(losses) == list(range(len(losses)))
    if run.names():
        series = run.series("0")
        assert series.steps.tolist() == list(range(len(series.steps)))
        assert series.summary["mean"].tolist() == (series.steps + 1).tolist()
        assert (series.values[:] == series.row_steps[:, None] + 1).all()
    return len(losses)


def run_steps(probe, count, between=lambda number: None):
    network = paddle.nn.Sequential(paddle.nn.ReLU())
    with probe.attach(network, verbose=0):
        for _ in range(count):
            with probe.step() as step:
                number = step.number
                network(paddle.full([5, 3000], number + 1))
                step.log(loss=number)
            between(number)


@pytest.mark.slow
def test_a_live_run_can_be_read_is_not_taken_and_survives_kills():
    moments = random.Random(0)
    for _ in range(2):
        with training() as child:
            known = checked_steps()
            while checked_steps() == known:  # reads all through a commit
                assert open_run("run").status == "running"
            with pytest.raises(RunExistsError, match=f"process {child.pid}"):
                run_steps(Probe(out="run"), 1)
            time.sleep(moments.uniform(0, 3.2))
            child.kill()
            wait_until(lambda: open_run("run").status == "failed", 15)
        assert known < checked_steps() <= max(progress_made()) + 2
        if HAS_ZARR:
            plain = zarr.open_array("run/rank0/train/outputs/0/values", mode="r")[:, 0]
            assert plain.tolist() == (np.arange(len(plain)) // 5 + 1).tolist()
    with visualdl("run") as get:
        assert "train" in get("/app/api/runs")
    known = checked_steps()
    run_steps(Probe("0", out="run", every=1, if_exists="append", health=False), 3)
    assert (checked_steps(), open_run("run").status) == (known + 3, "finished")
    assert np.unique(open_run("run").metrics()["segment"]).tolist() == [0, 1, 2]


@contextlib.contextmanager
def visualdl(logdir):
    port = free_port()
    options = [
        "--logdir",
        logdir,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--disable-telemetry",
    ]
    command = python_command("from visualdl.server.app import main; main()") + options
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def get(path):
        with contextlib.suppress(OSError):
            return (
                urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=20).read().decode()
            )

    try:
        wait_until(lambda: server.poll() is not None or get("/alive") is not None)
        yield get
    finally:
        server.kill()
        server.wait()


@pytest.mark.slow
def test_ctrl_c_loses_nothing():
    with training() as child:
        wait_until(lambda: len(progress_made()) > 50)
        child.send_signal(signal.SIGINT)
        child.wait(60)
    assert open_run("run").status == "failed"
    assert checked_steps() > max(progress_made())


@pytest.fixture
def quick_commits(monkeypatch):
    monkeypatch.setattr(writer_thread, "COMMIT_SECONDS", 0.01)
    monkeypatch.setattr(writer_thread, "_NAP_SECONDS", 0.01)


@pytest.fixture(params=["full disk", "vanished folder", "dead writer"])
def mishap(request, quick_commits):
    """What goes wrong with the run in disk/run, once it is called."""
    Path("disk").mkdir()
    if request.param == "vanished folder":
        yield lambda: os.rename("disk/run", "trash")
    elif request.param == "dead writer":

        def kill_writer():
            (writer,) = [t for t in threading.enumerate() if t.name == "hapi-probe-writer"]
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(writer.ident), ctypes.py_object(SystemExit)
            )

        yield kill_writer
    else:
        disk = Path("disk").absolute()
        mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
        if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("mounting a small disk needs root")

        def fill():
            with contextlib.suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
                while True:
                    filler.write(bytes(4096))

        yield lambda: [(fill(), time.sleep(0.02)) for _ in range(5)]
        subprocess.run(["umount", "-l", disk], check=True)


def strike_at_step_5(mishap):
    def between(number):
        if number == 5:
            wait_until(lambda: checked_steps("disk/run") == 6)
            mishap()
        time.sleep(0.01)

    return between


@pytest.mark.slow
def test_a_fault_of_the_probes_own_warns_once_and_training_goes_on(mishap):
    probe = Probe("0", out="disk/run", every=1, health=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_steps(probe, 60, strike_at_step_5(mishap))
    assert [warning.category for warning in caught] == [RecordingWarning]
    assert checked_steps("disk/run") < 60
    seen = run_python("import hapi_probe; print(hapi_probe.open_run('disk/run').status)")
    assert (seen.stdout.strip(), probe.run.status) == ("incomplete", "incomplete")
    assert "stopped early" in " ".join(probe.run.notes)


@pytest.mark.slow
def test_strict_raises_instead(mishap):
    probe = Probe("0", out="disk/run", every=1, health=False, strict=True)
    with pytest.raises(RecordingError, match="disk/run"):
        run_steps(probe, 60, strike_at_step_5(mishap))
    assert "hapi-probe-writer" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("QUEUE_BYTES", 450_000),  # once it is half full, the steps' inputs are no longer copied
        ("QUEUE_ENTRIES", 9),  # a step has the output, and the fingerprint of its batch
    ],
)
def test_a_slow_disk_slows_training_and_drops_nothing(limit, value, monkeypatch):
    disk_is_free, write, reached = threading.Event(), LocalFolder.write, []

    def slow_write(folder, files, **options):
        if threading.current_thread().name == "hapi-probe-writer":
            disk_is_free.wait()
        write(folder, files, **options)

    def release():
        with contextlib.suppress(AssertionError):  # the test's own assertion then says more
            wait_until(lambda: len(reached) >= 4, 20)
        time.sleep(0.5)
        reached.append("released")
        disk_is_free.set()

    monkeypatch.setattr(LocalFolder, "write", slow_write)
    monkeypatch.setattr(writer_thread, limit, value)  # four steps fit
    threading.Thread(target=release).start()
    run_steps(Probe("0", out="run", every=1, health=False), 30, reached.append)
    assert reached.index("released") == 4
    assert (checked_steps(), open_run("run").status) == (30, "finished")


def test_past_max_bytes_tensors_stop_and_summaries_go_on():
    probe = Probe("0", out="run", every=1, max_bytes=250_000, health=False)
    with pytest.warns(RecordingWarning, match="max_bytes") as caught:
        run_steps(probe, 10)
        run_steps(probe, 5)
    series = probe.run.series("0")
    assert (len(caught), probe.run.status, checked_steps()) == (1, "incomplete", 15)
    assert series.tensor_steps.tolist() == [0, 1] and len(series.steps) == 15
    with pytest.raises(KeyError, match="only summaries at step 2"):
        series.at(2)


def test_a_limit_that_no_tensor_fits_is_not_blamed_on_the_tensors_option():
    probe = Probe("0", out="run", max_bytes=1)
    with pytest.warns(RecordingWarning, match="max_bytes"):
        run_steps(probe, 1)
    with pytest.raises(KeyError, match=r"run\.notes"):
        probe.run.series("0").at(0)


@pytest.mark.parametrize("layers", [None, "*"])
@pytest.mark.parametrize("limit", [300_000, 1_000_000])
def test_max_bytes_bounds_every_file_of_the_run(limit, layers):
    seed()
    network = nn.Sequential(nn.Linear(6, 600), *(nn.Tanh() for _ in range(8)), nn.Linear(600, 600))
    probe = Probe(layers, out="run", every=1, max_bytes=limit, check=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with probe.attach(network, verbose=0):
                for number in range(40):
                    with probe.step() as step:
                        x = paddle.randn([4, 6]) * (np.nan if number == 39 else 1)
                        step.log(loss=network(x).mean())
    size = sum(path.stat().st_size for path in Path("run").rglob("*") if path.is_file())
    assert limit / 4 < size <= limit and probe.run.status == "incomplete"
    assert len(probe.run.metrics()["loss"]) == 80 and "non-finite" in str(probe.run.findings)
    for part in ("No summaries are kept", "The step to replay is not kept"):
        assert sum(part in note for note in probe.run.notes) == 1
        assert sum(part in str(warning.message) for warning in caught) == 1


def test_the_default_limit_is_half_of_the_disk_that_was_free_at_first(monkeypatch):
    def disk_usage(path):
        used = sum(file.stat().st_size for file in Path("run").rglob("*") if file.is_file())
        return types.SimpleNamespace(free=600_000 - used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    probe = Probe([], out="run", health=False)
    with pytest.warns(RecordingWarning, match="max_bytes") as caught:
        for _ in range(6):
            with probe.attach(nn.Identity(), verbose=0):
                for _ in range(300):
                    with probe.step() as step:
                        step.log(**{f"metric_{n}": np.random.rand() for n in range(8)})
    assert "No metrics are kept" in str(caught[-1].message) and disk_usage(".").free >= 290_000

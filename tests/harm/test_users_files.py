"""The files that a network, a metric or a stream changes end up as without a Probe."""

import contextlib
import gzip
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.io import DataLoader
from PIL import Image

from hapi_probe import Probe, check_data
from tests.datacheck.parts import Streamed
from tests.harm.test_users_code import Above
from tests.platforms import needs_fork
from tests.support import Rows, prepared, table, weights

pytestmark = needs_fork
X, Y = table(24).arrays


@pytest.fixture
def compared(tmp_path, monkeypatch):
    """Runs `train(callbacks)` in two folders, compares all that it leaves, and gives the notes."""

    def run(train, name, callbacks):
        (folder := tmp_path / name).mkdir()
        monkeypatch.chdir(folder)
        for letter in "abcdefghijklmnop":
            Path(letter).touch()
        result = train(callbacks)
        return result, {p.name: p.is_file() and p.read_bytes() for p in folder.iterdir()}

    def compare(train, **options):
        probe = Probe("1", out=tmp_path / "run", dashboard=False, **options)
        assert run(train, "probed", [probe]) == run(train, "bare", [])
        return " ".join(probe.run.notes)

    return compare


def append_by_descriptor():
    os.write(descriptor := os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), b"x")
    os.close(descriptor)


def append(opener):
    with opener() as file:
        file.write(b"x")


def append_whatever_happens():
    with contextlib.suppress(BaseException):
        append(lambda: open("log", "ab"))  # noqa: SIM115


def insert():
    with contextlib.closing(sqlite3.connect("rows.db")) as database, database:
        database.execute("create table if not exists rows (x)")
        database.execute("insert into rows values (1)")


def count():
    return len(os.listdir())


def imported(name):
    """As a module of the user's holds it after `from os import remove`."""
    return getattr(sys.modules["imports_by_name"], name)


EFFECTS = {
    "descriptor": append_by_descriptor,
    "gzip": lambda: append(lambda: gzip.GzipFile("log", "ab", mtime=0)),
    "imported open": lambda: append(lambda: imported("open")(file="log", mode="ab")),
    "imported remove": lambda: imported("remove")(min(os.listdir())),
    "caught": append_whatever_happens,
    "sqlite": insert,
    "numpy": lambda: np.save(f"{count()}.npy", np.ones(2)),
    "text": lambda: np.savetxt(f"{count()}.txt", np.ones(2)),
    "picture": lambda: Image.new("L", (2, 2)).save(f"{count()}.png"),
    "paddle": lambda: paddle.save({"count": 1}, f"{count()}.pdparams"),
    "touch": lambda: Path(str(count())).touch(),
    "folder": lambda: Path(str(count())).mkdir(),
    "link": lambda: os.symlink("a", str(count())),
    "rename": lambda: Path(first := min(os.listdir())).rename(f"z{first}"),
    "shell": lambda: os.system("echo x >> log"),
    "program": lambda: subprocess.run(["touch", str(count())], check=True),
}


@pytest.mark.parametrize("kind", EFFECTS)
def test_a_hook_and_a_metric_that_change_files(kind, compared, monkeypatch):
    monkeypatch.setitem(sys.modules, "imports_by_name", types.ModuleType("imports_by_name"))
    vars(sys.modules["imports_by_name"]).update(open=open, remove=os.remove)

    def train(callbacks):
        model = prepared(metrics=Above(EFFECTS[kind]))
        model.network[1].register_forward_post_hook(lambda *_: [EFFECTS[kind](), None][1])
        model.fit(table(24), batch_size=8, verbose=0, callbacks=callbacks)

    assert "The model was not tried" in compared(train)


def test_a_gradient_hook_that_logs_to_an_open_file(compared):
    def train(callbacks):
        model = prepared()
        with open("log", "w", buffering=1) as log:
            model.network[0].weight.register_hook(lambda _: print("seen", file=log))
            model.fit(table(24), batch_size=8, verbose=0, callbacks=callbacks)

    assert "it writes to a file" in compared(train)


@pytest.mark.parametrize("hold", [lambda m: m, lambda m: {**dict.fromkeys(range(99)), "": m}])
def test_a_map_that_is_kept_on_one_of_paddles_layers(hold, compared):
    def add(layer, inputs, output):
        (layer.totals[""] if isinstance(layer.totals, dict) else layer.totals)[0] += 1

    def train(callbacks):
        model = prepared()
        model.network[1].totals = hold(np.memmap("totals", "int64", "w+", shape=1))
        model.network[1].register_forward_post_hook(add)
        model.fit(table(24), batch_size=8, verbose=0, callbacks=callbacks)

    assert "a writable memory map" in compared(train)


def test_a_network_that_only_reads_is_tried(compared):
    def look(*_):
        os.makedirs(".", exist_ok=True)
        Path("a").read_bytes()

    def train(callbacks):
        model = prepared()
        model.network[1].register_forward_post_hook(look)
        model.fit(Rows(X, Y), batch_size=8, verbose=0, callbacks=callbacks)

    assert compared(train) == ""


def fills_its_cache(name="cache"):
    if os.path.exists("cache"):
        yield from ((x, Y[0]) for x in np.fromfile("cache", "float32").reshape(-1, 6))
        return
    with open(name, "wb") as cache:
        for index in range(3000):
            cache.write(X[index % 24].tobytes())
            yield X[index % 24], Y[0]


def renames_its_cache():
    yield from fills_its_cache("partial")
    if os.path.exists("partial"):
        os.replace("partial", "cache")


def unpacks_each_sample():
    for x, y in zip(X, Y, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            np.save(path := os.path.join(folder, "x.npy"), x)
            yield np.load(path), y


def moves_its_files():
    for index, letter in enumerate("abcdefgh"):
        shutil.move(letter, f"done-{letter}")
        yield X[index], Y[index]


@pytest.mark.filterwarnings(r"ignore:\[one-class-only\]")  # the cache holds no labels
@pytest.mark.parametrize("check", ["quick", "full"])
@pytest.mark.parametrize(
    "stream", [fills_its_cache, renames_its_cache, unpacks_each_sample, moves_its_files]
)
def test_a_stream_that_changes_files(stream, check, compared):
    def train(callbacks):
        model = prepared()
        model.fit(DataLoader(Streamed(stream), batch_size=100), verbose=0, callbacks=callbacks)
        return weights(model.network)

    is_read = stream is unpacks_each_sample or (check == "full" and stream is not moves_its_files)
    assert ("not tried beforehand" in compared(train, check=check)) != is_read


def test_a_full_check_reads_a_stream_that_has_scratch_files():
    assert check_data(DataLoader(Streamed(unpacks_each_sample)), check="full").checked == 24

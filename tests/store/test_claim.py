import re
import socket
import time
from pathlib import Path

import numpy as np
import pytest

from hapi_probe import RunExistsError, StoreError, open_run
from hapi_probe.record import Trace
from hapi_probe.store import claim, marker
from tests.platforms import needs_links
from tests.store.writing import USERS_FILES, record, start, write

pytestmark = pytest.mark.fast

CHOICES = ("rotate", "error", "append", "replace")


def one_step(value, if_exists="rotate", step=0):
    write([record(step, {"x": np.array([value])})], if_exists=if_exists)


def test_rotate_keeps_every_earlier_run():
    for value in range(3):
        one_step(value)
    values = {p.name: open_run(p).series("x").at(0).item() for p in Path().iterdir()}
    assert values.pop("run") == 2 and sorted(values.values()) == [0, 1]


def test_error_replace_and_append():
    one_step(1, "append")
    with pytest.raises(RunExistsError, match="already holds a run"):
        one_step(2, "error")
    one_step(3, "append", step=1)
    earlier = open_run("run")
    assert earlier.series("x").values[:].tolist() == [1, 3]
    assert earlier.metrics()["segment"].tolist() == [0, 1]
    one_step(4, "replace")
    assert open_run("run").series("x").values[:].tolist() == [4]
    with pytest.raises(StoreError, match="replaced"):
        earlier.metrics()


@pytest.mark.parametrize("name", USERS_FILES)
def test_replace_refuses_a_folder_with_any_file_of_the_users(name):
    one_step(1)
    path = Path("run", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    before = sorted(Path("run").rglob("*"))
    with pytest.raises(RunExistsError, match=re.escape(name)):
        one_step(2, "replace")
    assert sorted(Path("run").rglob("*")) == before


@pytest.mark.parametrize("name", USERS_FILES)
def test_rotate_moves_the_run_and_leaves_any_file_of_the_users(name):
    one_step(1)
    earlier, own = open_run("run"), {p.relative_to("run") for p in Path("run").rglob("*")}
    path = Path("run", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    one_step(2)
    (aside,) = Path().glob("run_*")
    assert path.read_text() == "mine" and {p.relative_to(aside) for p in aside.rglob("*")} == own
    assert [run.series("x").at(0).item() for run in (earlier, open_run("run"))] == [1, 2]


def test_rotate_leaves_an_empty_folder_of_the_users_and_the_current_one(monkeypatch):
    one_step(1)
    Path("run/checkpoints").mkdir()
    one_step(2)
    Path("run/checkpoints").rmdir()
    monkeypatch.chdir(home := Path("run").resolve())
    write([record(0, {"x": np.array([3])})], ".")
    assert Path.cwd() == home and open_run(".").series("x").at(0).item() == 3


@pytest.mark.parametrize("if_exists", ["append", "replace"])
def test_a_file_system_with_real_folders(if_exists):
    url = f"local://{Path('new/run').resolve().as_posix()}"
    write([record(0, {"x": np.array([1])})], url)
    write([record(1, {"x": np.array([2])})], url, if_exists)
    assert open_run("new/run").series("x").values[:].tolist() == [1, 2][if_exists == "replace" :]
    assert list(Path("new").rglob("*.partial")) == []


def test_replace_deletes_what_a_kill_left_and_not_what_the_system_put_there():
    write([record(0, {"old": np.ones(1)}), Trace("rank0_time_steps_1-2.paddle_trace.json", b"")])
    Path("run/dashboard/eval").mkdir()
    left = ("rank0/.71-a3f.partial", "zarr.json.partial", "dashboard/eval/71.partial", ".DS_Store")
    for name in (*left, "rank0/incomplete"):
        Path("run", name).touch()
    one_step(2, "replace")
    write([record(0, {"x": np.array([2])})], "fresh")
    found, fresh = ({str(p.relative_to(f)) for p in Path(f).rglob("*")} for f in ("run", "fresh"))
    assert found == fresh | {".DS_Store"}


@pytest.mark.parametrize("if_exists", CHOICES)
def test_a_live_run_and_a_foreign_folder_are_never_touched(if_exists):
    writer = start("live")
    Path("photos").mkdir()
    Path("photos/cat.png").touch()
    for path, reason in (("live", "live run"), ("photos", "not a run"), ("photos/cat.png", "not")):
        with pytest.raises(RunExistsError, match=reason):
            start(path, if_exists)
    writer.commit("finished")
    assert sorted(path.name for path in Path().iterdir()) == ["live", "photos"]
    assert [path.name for path in Path("photos").iterdir()] == ["cat.png"]


@needs_links
def test_a_link_that_leads_nowhere_is_named():
    Path("run").symlink_to("unmounted")
    with pytest.raises(StoreError, match="link to unmounted"):
        start()


@pytest.mark.slow
def test_a_writer_on_another_host_is_dead_once_its_heartbeat_stops(monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "elsewhere")
        writer = start()
    writer.add(record(0, {"x": np.ones(1)}))
    writer.commit()
    assert open_run("run").status == "running"
    with monkeypatch.context() as beating:
        beating.setattr(time, "sleep", lambda seconds: writer.commit())
        with pytest.raises(RunExistsError, match="on elsewhere"):
            start(if_exists="append")
    for module in (marker, claim):
        monkeypatch.setattr(module, "SILENCE_SECONDS", 0.5)
    resumed = start(if_exists="append")
    assert resumed.tree.root["segments"][-1]["first_step"]["train"] == 1
    with pytest.raises(StoreError, match="another writer"):
        writer.commit()

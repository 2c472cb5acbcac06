"""Whatever is wrong with a stored run, reading it ends soon, in data or in a StoreError."""

import contextlib
import functools
import json
import operator
import os
import shutil
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import Zstd

from hapi_probe import ShapeError, StoreError, UnknownNameError, open_run
from hapi_probe.cli import main
from hapi_probe.dashboard.rebuild import rebuild
from hapi_probe.record import Bundle, Finding
from hapi_probe.store import arrays, layout, schema
from tests.platforms import HAS_ZARR, needs_zarr, zarr
from tests.store.writing import record, start, write

pytestmark = pytest.mark.fast

FIXTURE = Path(__file__).parent.parent / "fixtures" / "format-1"
ROOT, MARKER = "zarr.json", "rank0/zarr.json"
SERIES = "rank0/train/outputs/act_1~c90d3c836ad9"
VALUES, INDEX = f"{SERIES}/values", f"{SERIES}/index"
SHARING, SHARED = FIXTURE.with_name("format-2"), "rank0/train/records/outputs"
TABLES = {FIXTURE: SERIES, SHARING: SHARED}  # where each version has the series' records
GONE = "(the field is deleted)"
NUMBERS = [-(2**63), -2, -1, 0, 1, 2, 7, 1000, 60_000, 3_000_000, 10**9, 10**13, 2**63 - 1]
WRONG = [*NUMBERS, 10**400, 0.5, 1e300, float("nan"), GONE, None, True, "", "x\0", "../..", "eval"]
WRONG += ["running", "int64", "uint8", "object", [], [[]], [0], [10**9] * 3, {}, {"a": None}]


def copy(path="run", source=FIXTURE):
    shutil.rmtree(path, ignore_errors=True)
    return shutil.copytree(source, Path(path))


def fields(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from fields(item, (*path, key))


def attributes(file):
    return json.loads(file.read_text())["attributes"]


def set_field(file, path, value):
    document = json.loads(file.read_text())
    parent = functools.reduce(operator.getitem, path[:-1], document["attributes"])
    if value is GONE:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    file.write_text(json.dumps(document))


def set_cell(run, path, cell, value):
    if not HAS_ZARR:
        pytest.skip("the cell is changed with zarr 3, which needs Python 3.11")
    zarr.open_array(run / path, mode="r+")[cell] = value


@contextlib.contextmanager
def cheaply():
    tracemalloc.start()
    started = time.process_time()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 100e6 and time.process_time() - started < 20
    finally:
        tracemalloc.stop()


def read_everything(path):
    """Use every member by itself, and return the messages of the StoreErrors."""
    errors = []

    def attempt(call, *arguments, **keywords):
        try:
            return call(*arguments, **keywords)
        except StoreError as error:
            assert str(path) in str(error)
            errors.append(str(error))
        except (UnknownNameError, ShapeError):  # as for a sound run that lacks something
            pass

    if (run := attempt(open_run, path)) is None:
        return errors
    for name in ("info", "ranks", "stored_bytes", "status", "notes", "findings"):
        attempt(getattr, run, name)
    for call in (run.__repr__, run.metrics, run.epochs, lambda: run.hardest(mode="train")):
        attempt(call)
    attempt(run.bundles, "replay")
    for kind, name in [(k, n) for k in ("outputs", "fingerprints") for n in run.names(k)]:
        if (series := attempt(run.series, name, kind)) is None:
            continue
        for part in (series, attempt(series.select, epoch=0), attempt(series.select, samples=1)):
            for member in ("samples", "row_steps") if part else ():
                attempt(getattr, part, member)
            attempt(np.asarray, part)
        for step in series.steps:
            attempt(series.at, step)
        if kind == "outputs":
            attempt(getattr, series, "summary")
            attempt(list, series.digests())
            attempt(series.histogram, 0)
    return errors


def use_everything(path):
    read_everything(path)
    for command in (["ls"], ["show"], ["show", "--json"], ["diff", str(FIXTURE)]):
        with contextlib.suppress(StoreError, UnknownNameError):
            main([*command, str(path)])
    with contextlib.suppress(StoreError):
        rebuild(open_run(path), "logs")
    with contextlib.suppress(StoreError):
        write([record(3, {"Act/1": np.ones((1, 2), "float32")}, 2, [0])], path, "append")


FIELDS = [
    (source, name, path)
    for source, tables in TABLES.items()
    for name in (ROOT, MARKER, f"{tables}/index/zarr.json", f"{tables}/summary/zarr.json")
    for path in fields(attributes(source / name))
]
ARRAYS = [
    (SHARING, f"{SHARED}/series"),
    (FIXTURE, "rank0/train/steps/epoch"),
    *((s, f"{t}/{name}") for s, t in TABLES.items() for name in ("index", "summary", "histogram")),
]


@pytest.mark.parametrize("source", TABLES, ids=lambda path: path.name)
def test_the_fixture_reads_without_an_error(source):
    assert read_everything(source) == []


@pytest.mark.slow
@settings(max_examples=120)
@given(st.sampled_from(FIELDS), st.sampled_from(WRONG))
def test_any_one_field_may_be_damaged(field, value):
    run = copy(source=field[0])
    set_field(run / field[1], field[2], value)
    use_everything(run)


@pytest.mark.slow
@given(
    st.sampled_from(ARRAYS),
    st.tuples(st.integers(0, 2), st.integers(0, 10)),
    st.sampled_from(NUMBERS),
)
@needs_zarr
def test_any_one_cell_may_be_damaged(where, cell, value):
    run, path = copy(source=where[0]), where[1]
    array = zarr.open_array(run / path)
    set_cell(
        run, path, tuple(map(operator.mod, cell, array.shape)), np.int64(value).astype(array.dtype)
    )
    use_everything(run)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("arrays", f"{SHARED}/summary", 0), 2, "have from 2 to 3 rows"),
        (("arrays", f"{SHARED}/series"), GONE, "does not list the array"),
        (("series", 0, "number"), GONE, "does not list the array"),
        (("series", 0, "number"), -1, r">= 0 - at `series.0..number`"),
    ],
)
def test_shared_tables_must_agree_with_their_series(path, value, words):
    set_field(copy(source=SHARING) / MARKER, path, value)
    with pytest.raises(StoreError, match=words):
        open_run("run")


def test_two_series_cannot_have_one_number():
    write([record(0, {"x": np.ones(2), "y": np.zeros(2)})])
    set_field(Path("run", MARKER), ("series", 1, "number"), 0)
    with pytest.raises(StoreError, match="the same `number`"):
        open_run("run")


@pytest.mark.slow
def test_findings_and_bundles_may_be_damaged():
    bundle = Bundle("replay", {"x": np.ones((2, 3))}, {})
    write([record(0, {}), Finding("code", "Text.", "x", 0, [1]), bundle], "sound")
    for path in fields(attributes(Path("sound", MARKER))):
        for value in (GONE, None, 10**13, "x", [[]]) if path[0] in ("findings", "bundles") else ():
            set_field(copy(source="sound") / MARKER, path, value)
            read_everything("run")


@pytest.mark.parametrize(
    ("file", "path", "value", "words"),
    [
        (ROOT, ("segments", 0, "ranks"), 3_000_000, "<= 65536 - at `segments[0].ranks`"),
        (ROOT, ("segments",), [], "length >= 1 - at `segments`"),
        (ROOT, ("segments",), [0] * 100_001, "length <= 100000"),
        (
            ROOT,
            ("segments", 1, "first_step", "eval"),
            GONE,
            "field `eval` - at `segments[1].first_step`",
        ),
        (ROOT, ("options", "x"), json.loads("[" * 200 + "]" * 200), "nested"),
        (MARKER, ("state",), "paused", "'paused' - at `state`"),
        (MARKER, ("segment",), 2, "no such segment"),
        (MARKER, ("next_step", "train"), 10**15, "at `next_step[...]`"),
        (MARKER, ("arrays", VALUES, 3), 0, ">= 1 - at `arrays[...][3]`"),
        (MARKER, ("arrays", VALUES, 3), 2**25, "a chunk of"),
        (MARKER, ("arrays", VALUES, 0), 10**12, "more than is stored"),
        (MARKER, ("arrays", VALUES, 1), "int32", "must be ['float32', [2]]"),
        (MARKER, ("arrays", "rank0/train/steps/loss", 0), 4, "from 3 to 4 rows"),
        (MARKER, ("series", 1, "path"), "rank0/../../x", "at `series[1].path`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_field_is_named_and_the_folder_is_left_alone(file, path, value, words):
    run = copy()
    set_field(run / file, path, value)
    before = {p: p.stat().st_mtime_ns for p in run.rglob("*")}
    choices = ("rotate", "error", "append", "replace")
    for call in (open_run, *(functools.partial(start, if_exists=each) for each in choices)):
        with pytest.raises(StoreError, match=f"run/{file} is damaged") as caught:
            call("run")
        assert words in str(caught.value)
    assert {p: p.stat().st_mtime_ns for p in run.rglob("*")} == before


@pytest.mark.parametrize(
    ("column", "value", "words"),
    [
        ("offset", 3, "outside `values`"),
        ("offset", -1, "outside `values`"),
        ("shape_0", 10**9, "outside `values`"),
        ("shape_1", 1, "outside `values`"),
        ("array", 2, "an array that the series lacks"),
        ("ndim", 10, "an impossible shape"),
        ("step", -5, "an impossible step"),
    ],
)
def test_an_index_cannot_point_outside_its_array(column, value, words):
    set_cell(copy(), INDEX, (1, layout.INDEX_COLUMNS.index(column)), value)
    with pytest.raises(StoreError, match=f"{INDEX} is damaged: record 1 has .*{words}"):
        open_run("run").series("Act/1")


def test_the_padding_of_a_chunk_is_not_taken_for_records():
    set_field(copy() / MARKER, ("arrays", INDEX, 0), 4)
    with pytest.raises(StoreError, match="record 3"):
        open_run("run").series("Act/1")


def test_a_tensor_that_was_not_kept_has_no_more_rows_than_values():
    step = record(0, {"x": np.ones(schema.MAX_EMPTY_ROWS + 1, bool)})
    step.entries[0].kept = None
    write([step])
    assert open_run("run").series("x").steps.tolist() == [0]
    set_cell(Path("run"), "rank0/train/records/outputs/index", (0, layout.SHAPE), 10**10)
    with pytest.raises(StoreError, match="more rows than its summary"):
        open_run("run").series("x")


def bomb(file):
    file.write_bytes(Zstd().encode(np.zeros(200_000_000, np.uint8)))


def bomb_behind_the_chunk(file):
    chunk = file.read_bytes()
    bomb(file)
    file.write_bytes(chunk + file.read_bytes())


def pipe(file):
    if not hasattr(os, "mkfifo"):
        pytest.skip("Windows has no pipes among its files")
    file.unlink()
    os.mkfifo(file)


FILE_DAMAGE = {
    "huge": lambda file: os.truncate(file, 2**32),
    "deep": lambda file: file.write_bytes(b"[" * 200_000),
    "crowded": lambda file: file.write_bytes(b"[" + b"[]," * 6_000_000 + b"[]]"),
    "short": lambda file: file.write_bytes(Zstd().encode(bytes(8))),
    "bomb": bomb,
    "two frames": bomb_behind_the_chunk,
    "pipe": pipe,
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", FILE_DAMAGE)
@pytest.mark.parametrize("file", [ROOT, MARKER, f"{INDEX}/zarr.json", f"{VALUES}/c.0.0"])
def test_a_file_is_refused_before_it_takes_memory_and_ls_lists_the_neighbour(file, damage, capsys):
    FILE_DAMAGE[damage](copy("runs/bad") / file)
    copy("runs/good")
    with cheaply():
        errors = read_everything("runs/bad")
    assert errors and all(f"runs/bad/{file} is damaged" in error for error in errors)
    assert main(["ls", "runs", "--json"]) == 0
    assert [run["status"] for run in json.loads(capsys.readouterr().out)][1:] == ["finished"]


@pytest.mark.slow
def test_a_run_at_the_limit_of_ranks_opens_soon():
    set_field(copy() / ROOT, ("segments", 0, "ranks"), schema.MAX_RANKS)
    with cheaply():
        assert open_run("run").metrics()["loss"].tolist() == [1, 5, 6]


def test_rows_that_compress_to_almost_nothing_are_no_damage():
    rows = np.zeros((1, schema.MAX_CHUNK_BYTES + 1), bool)
    step = record(0, {"x": rows[:, :1]})
    step.entries[0].kept = rows
    write([step])
    assert open_run("run").series("x").at(0).shape == rows.shape


@pytest.mark.parametrize("size", [1, 255, 256, 65_791, 65_792, 3_000_000])
def test_the_size_in_a_zstd_header_is_read(size):
    assert arrays._decoded_size(Zstd(level=1, checksum=True).encode(bytes(size))) == size

"""Rows of different lengths, and a series as a zarr array."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from hapi_probe import MissingDependencyError, OptionError, ShapeError, UnknownNameError, open_run
from hapi_probe.store.claim import claim, open_rank
from hapi_probe.store.location import folder_at
from hapi_probe.store.writer import RunWriter
from tests.platforms import HAS_ZARR, needs_zarr, zarr
from tests.store.writing import record, start, write

pytestmark = pytest.mark.fast


def series_of(tensors, samples=None):
    shutil.rmtree("run", ignore_errors=True)
    samples = samples or [None] * len(tensors)
    write([record(n, {"x": t}, samples=samples[n]) for n, t in enumerate(tensors)])
    return open_run("run").series("x")


def counting(*shapes, dtype="float32"):
    return [np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype) for shape in shapes]


def by_numpy(tensors, fill):
    longest = np.max([tensor.shape for tensor in tensors], axis=0)
    widths = [[(0, 0), *((0, n) for n in (longest - t.shape)[1:])] for t in tensors]
    pairs = zip(tensors, widths, strict=True)
    return np.concatenate([np.pad(t, width, constant_values=fill) for t, width in pairs])


@given(
    st.integers(1, 4).flatmap(
        lambda axes: st.lists(st.tuples(*[st.integers(0, 3)] * axes), min_size=1, max_size=4)
    ),
    st.sampled_from([("float32", np.nan), ("float16", -1.5), ("int64", -1), ("bool", False)]),
)
def test_padded_is_what_numpy_pads(shapes, kind):
    tensors = counting(*shapes, dtype=kind[0])
    series = series_of(tensors)
    assert_array_equal(series.padded(kind[1]), by_numpy(tensors, kind[1]), strict=True)
    assert series.row_shapes.tolist() == [list(s[1:]) for s in shapes for _ in range(s[0])]


def test_a_selection_is_padded_to_its_own_longest_row():
    tensors = counting((2, 3), (2, 9), (2, 4))
    series = series_of(tensors, [[5, 0], [1, 2], [4, 3]])
    chosen = series.select(samples=[0, 4])
    assert chosen.padded().tolist() == [[4, 5, 6, 0], [1, 2, 3, 4]]
    assert chosen.samples.tolist() == [0, 4] and chosen.row_shapes.tolist() == [[3], [4]]
    assert_array_equal(series.select(steps=[0, 2]).padded(7), by_numpy(tensors[::2], 7))
    assert len(series.select(steps=[]).padded()) == 0


def test_the_rows_of_two_ranks():
    folder, tensors = folder_at("run"), counting((2, 3), (1, 5), (2, 4), (2, 4))
    root = claim(folder, "rotate", {"options": {}}, 2)
    open_rank(folder, root, 1)
    writers = [RunWriter(folder, root, rank) for rank in (0, 1)]
    for rank, writer in enumerate(writers):
        for step in (0, 1):
            writer.add(record(step, {"x": tensors[2 * step + rank] + rank}))
        writer.commit("finished")
    series, truth = open_run("run").series("x"), [t + n % 2 for n, t in enumerate(tensors)]
    assert_array_equal(series.padded(0), by_numpy(truth, 0))
    if HAS_ZARR:
        assert_array_equal(series.select(steps=1).to_zarr()[:], np.concatenate(truth[2:]))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("int64", np.nan), ("int64", 0.5), ("uint8", -1), ("float16", 1e9), ("float32", "0")],
)
def test_a_fill_that_the_type_cannot_hold_is_refused(dtype, fill):
    with pytest.raises(OptionError, match=f"is {dtype}, which cannot hold"):
        series_of(counting((1, 2), (1, 3), dtype=dtype)).padded(fill)


def test_the_shape_error_names_what_works():
    series = series_of(counting((1, 2), (1, 3)))
    for read in (lambda: series.values, series.to_zarr, lambda: np.asarray(series)):
        with pytest.raises(ShapeError, match=r"\[1, 2\].*\[1, 3\].*series.padded\(0\).*\.npz"):
            read()
    with pytest.raises(ShapeError, match=r"step 2 is \[1, 2, 2\]. No padding can add an axis"):
        series_of(counting((1, 2), (1, 3), (1, 2, 2))).padded()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((7, 3, 30_000), "float32"),
        ((), "float64"),
        ((3,), "bool"),
        ((2, 0), "int8"),
        ((2, 2), "c8"),
    ],
)
@needs_zarr
def test_to_zarr_holds_the_values(shape, dtype):
    tensors = [tensor * n for n in (0, 1, 2) for tensor in counting(shape)]
    tensors = [np.asarray(tensor, dtype) for tensor in tensors]
    array, truth = series_of(tensors).to_zarr(), np.concatenate([*map(np.atleast_1d, tensors)])
    assert isinstance(array, zarr.Array) and array.read_only and array.attrs["name"] == "x"
    assert_array_equal(array[:], truth, strict=True)
    assert_array_equal(array.oindex[[len(truth) - 1, 0]], truth[[-1, 0]])


@needs_zarr
def test_to_zarr_is_a_read_only_view_of_what_was_committed():
    writer, tensors = start(), counting((2, 3), (2, 3))
    writer.add(record(0, {"x": tensors[0]}, samples=[8, 9]))
    writer.commit("running")
    series = open_run("run").series("x")
    array = series.to_zarr()
    writer.add(record(1, {"x": -tensors[1]}, samples=[1, 2]))
    writer.commit("finished")
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0
    assert_array_equal(array[:], tensors[0])
    chosen = open_run("run").series("x").select(samples=[9, 1]).to_zarr()
    assert chosen[:].tolist() == [[4, 5, 6], [-1, -2, -3]]


@needs_zarr
def test_without_tensors_or_without_zarr_3(monkeypatch):
    series = series_of(counting((2, 3)))
    monkeypatch.setattr(zarr, "__version__", "2.18.3")
    with pytest.raises(MissingDependencyError, match=r"zarr is 2\.18\.3 here.*Python 3\.11"):
        series.to_zarr()
    summary = record(0, {"x": np.ones((2, 3))})
    summary.entries[0].kept = None
    write([summary], "summaries")
    series = open_run("summaries").series("x")
    for read in (series.padded, series.to_zarr, lambda: series.row_shapes):
        with pytest.raises(UnknownNameError, match="only summaries"):
            read()

"""A copy of a run that was being written gives true values, or says which rows are missing."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hapi_probe import StoreError, open_run
from hapi_probe.store import series_writer
from tests.store.writing import record, start

pytestmark = pytest.mark.fast


def rows(step, dtype):
    return np.full((3, 5), step + 1).astype(dtype)


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from(["float32", "uint8", "bool"]))
def test_an_older_chunk_under_a_newer_marker_never_gives_its_padding(early, late, dtype):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(series_writer, "LARGE_CHUNK_BYTES", 20 * 5 * np.dtype(dtype).itemsize)
        writer = start(if_exists="replace")
        for step in range(early + late):
            writer.add(record(step, {"x": rows(step, dtype)}))
            if step == early - 1:
                writer.commit()
                shutil.rmtree("older", ignore_errors=True)
                shutil.copytree("run/rank0/train/outputs", "older")
        writer.commit("finished")
    shutil.copytree("older", "run/rank0/train/outputs", dirs_exist_ok=True)
    series = open_run("run").series("x")
    for step in range(early):
        np.testing.assert_array_equal(series.at(step), rows(step, dtype))
    try:
        everything = series.values[:]
    except StoreError as error:
        assert f"Rows {3 * early} to" in str(error) and "copied while" in str(error)
    else:
        expected = np.concatenate([rows(step, dtype) for step in range(early + late)])
        np.testing.assert_array_equal(everything, expected)
        assert not 3 * early % 20  # the older files were all whole chunks


def test_plain_zarr_reads_padding_as_the_fill_value():
    zarr = pytest.importorskip("zarr", minversion="3")
    writer = start()
    writer.add(record(0, {"x": rows(0, "float32")}))
    writer.commit("finished")
    values = zarr.open_array("run/rank0/train/outputs/x/values", mode="r+")
    values.resize((5, 5))
    assert (values[:3] == 1).all() and np.isnan(values[3:]).all()

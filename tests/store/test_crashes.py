"""Write, crash, reopen and read, against a model in memory."""

import copy
import itertools
import shutil
import tempfile
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from hapi_probe import open_run
from hapi_probe.store import folder, marker, series_writer
from tests.platforms import HAS_ZARR, zarr
from tests.store.writing import record, start

pytestmark = pytest.mark.slow

SHAPES = st.sampled_from([(3, 2), (3, 2), (1, 2), (7, 2), (2, 5), (), (0, 2)])


class Killed(BaseException):
    pass


class Store(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.small_chunks = mock.patch.multiple(
            series_writer, _TENSOR_CHUNK_BYTES=(32, 32), _TABLE_CHUNK_BYTES=(600, 600)
        )
        self.small_chunks.start()
        self.path = tempfile.mkdtemp()
        self.writer = start(self.path)
        self.written, self.committed = [], []
        self.values = itertools.count(1)

    def teardown(self):
        self.small_chunks.stop()
        shutil.rmtree(self.path)

    @rule(shapes=st.dictionaries(st.sampled_from("ab"), SHAPES), wide=st.booleans())
    def write(self, shapes, wide):
        dtype = "float64" if wide else "float32"
        tensors = {name: np.full(shape, next(self.values), dtype) for name, shape in shapes.items()}
        self.written.append((tensors, next(self.values)))
        self.writer.add(record(len(self.written) - 1, tensors, loss=self.written[-1][1]))

    @rule()
    def commit(self):
        self.writer.commit()
        self.committed = copy.copy(self.written)

    @rule(files=st.integers(0, 25))
    def crash_while_committing(self, files):
        replace, budget = folder.replace_file, itertools.count()

        def until_killed(path, content):
            if next(budget) >= files:
                raise Killed
            replace(path, content)
            if path.endswith("rank0/zarr.json"):
                self.committed = copy.copy(self.written)

        try:
            with mock.patch.object(folder, "replace_file", until_killed):
                self.writer.commit()
        except Killed:
            pass
        with mock.patch.object(marker, "_is_alive", return_value=False):
            assert open_run(self.path).status == "failed"
            self.everything_committed_is_there_and_nothing_else()
            self.writer = start(self.path, "append")
        assert self.writer.tree.root["segments"][-1]["first_step"]["train"] == len(self.committed)
        self.written = copy.copy(self.committed)

    @invariant()
    def everything_committed_is_there_and_nothing_else(self):
        run = open_run(self.path)
        assert list(run.metrics().get("loss", [])) == [loss for _, loss in self.committed]
        assert set(run.names()) == {name for tensors, _ in self.committed for name in tensors}
        for name in run.names():
            series = run.series(name)
            expected = {n: t[name] for n, (t, _) in enumerate(self.committed) if name in t}
            assert series.steps.tolist() == list(expected)
            assert series.summary["count"].tolist() == [t.size for t in expected.values()]
            for step, tensor in expected.items():
                np.testing.assert_array_equal(series.at(step), tensor, strict=True)
            values = run.path / "rank0/train/outputs" / name / "values"
            if HAS_ZARR and (values / "zarr.json").exists():
                committed = [value for tensor in expected.values() for value in tensor.flat]
                assert np.isin(zarr.open_array(values, mode="r")[:], committed).all()


TestStore = Store.TestCase
TestStore.settings = settings(max_examples=25, stateful_step_count=20)

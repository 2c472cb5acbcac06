"""What a run says of its ranks' missing steps, against the steps that each was given."""

import re
import shutil

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hapi_probe import open_run
from hapi_probe.store import claim, marker
from hapi_probe.store.location import folder_at
from hapi_probe.store.writer import RunWriter
from tests.store.writing import record

pytestmark = pytest.mark.fast

STEPS = 3
# How a rank ends: in a state after some steps ("running" is a kill), or before it writes at all.
WHOLE, SILENT = ("finished", STEPS), None
ENDS = st.sampled_from([WHOLE, SILENT, ("failed", 1), *(("running", n) for n in range(STEPS + 1))])


@pytest.fixture(autouse=True)
def _no_writer_is_alive(monkeypatch):
    monkeypatch.setattr(marker, "_is_alive", lambda pid, started: False)


def job(*ends, mode="train"):
    """Append a segment, and return the steps that each rank wrote."""
    folder, written = folder_at("run"), [set() for _ in ends]
    root = claim.claim(folder, "append", {}, len(ends))
    first = root["segments"][-1]["first_step"][mode]
    for rank, end in enumerate(ends):
        if end is not SILENT:
            claim.open_rank(folder, root, rank)
            writer = RunWriter(folder, root, rank)
            for step in range(first, first + end[1]):
                event = record(step, {"x": np.array([rank])})
                event.mode = mode
                writer.add(event)
                written[rank].add(step)
            writer.commit(end[0])
    return written


def told(run):
    pattern = r"rank (\d+) is missing for train steps? (\d+)(?: to (\d+))?:"
    spans = [re.search(pattern, note).groups() for note in run.notes]
    return {(int(r), step) for r, a, b in spans for step in range(int(a), int(b or a) + 1)}


@pytest.mark.slow
@given(st.lists(st.lists(ENDS, min_size=1, max_size=3), min_size=1, max_size=3), st.integers(1, 3))
@example([[WHOLE, ("running", 1)]], 2)
@example([[WHOLE, ("running", 1)]], 1)
@example([[WHOLE, WHOLE, SILENT]], 2)
@example([[WHOLE, ("running", 1)], [WHOLE], [WHOLE, SILENT]], 3)
@example([[WHOLE], [WHOLE, WHOLE]], 3)
@example([[("running", 2)]], 1)
@example([[("running", 2), ("running", 2)]], 2)
def test_exactly_the_missing_steps_are_told_after_resuming(jobs, ranks):
    shutil.rmtree("run", ignore_errors=True)
    missing = set()
    for ends in [*jobs, [WHOLE] * ranks]:
        written = job(*ends)
        taken = set().union(*written)
        missing |= {(rank, step) for rank, own in enumerate(written) for step in taken - own}
    run = open_run("run")
    assert (run.status, told(run)) == ("finished", missing)
    assert run.missing_ranks == sorted({rank for rank, _ in missing})
    assert [(f.code, f.message) for f in run.findings] == [("missing-rank", n) for n in run.notes]
    for rank in run.ranks:
        assert told(open_run("run", rank=rank)) == {gap for gap in missing if gap[0] == rank}


def test_a_rank_that_dies_twice_has_two_notes():
    job(WHOLE, ("running", 1))
    job(WHOLE, ("running", 2))
    first, second = open_run("run").notes
    assert "for train steps 1 to 2" in first and "after train step 4" in second
    assert open_run("run").missing_ranks == [1]


@pytest.mark.parametrize("state", ["finished", "failed"])
def test_a_rank_may_leave_evaluation_to_another(state):
    job((state, 2), (state, 0), mode="eval")
    job(WHOLE, WHOLE)
    assert open_run("run").notes == []

"""Each planted fault is named, and no unusual script is disturbed, on real training."""

import itertools

import numpy as np
import pytest

from benchmarks.training_rules.__main__ import is_right
from benchmarks.training_rules.faults import FAULTS
from benchmarks.training_rules.healthy import HEALTHY
from benchmarks.training_rules.script import BODIES, outcome
from tests.rules import traces


def with_bodies(cases, marks=lambda name: [pytest.mark.matrix]):
    """The benchmark tries each case on every network; here they take turns."""
    pairs = zip(cases, itertools.cycle(BODIES))
    return pytest.mark.parametrize(
        ("name", "body"), [pytest.param(*pair, marks=marks(pair[0])) for pair in pairs]
    )


def is_first_of_its_code(name):
    return name == next(other for other in FAULTS if FAULTS[other].code == FAULTS[name].code)


@pytest.mark.slow
@with_bodies(
    FAULTS, lambda name: [pytest.mark.compat if is_first_of_its_code(name) else pytest.mark.matrix]
)
def test_a_fault_is_named_by_one_finding(name, body):
    findings, notes, _ = outcome(FAULTS[name], body)
    assert is_right(FAULTS[name], findings) and len(findings) == 1, findings
    assert "Fix: " in findings[0].message
    assert not [note for note in notes if "failed" in note]


@pytest.mark.slow
@with_bodies(HEALTHY, lambda name: [])
def test_an_unusual_script_has_no_finding(name, body):
    assert outcome(HEALTHY[name], body)[0] == []


@pytest.mark.slow
@with_bodies(HEALTHY)
def test_an_unusual_script_trains_as_it_would(name, body):
    probed, bare = (outcome(HEALTHY[name], body, probed=is_on)[2] for is_on in (True, False))
    for own, expected in zip(probed, bare, strict=True):
        np.testing.assert_array_equal(own, expected)


def test_each_case_has_its_stored_facts():
    cases = FAULTS | HEALTHY
    assert traces.names() == sorted(name for name in cases if cases[name].code != "non-finite")

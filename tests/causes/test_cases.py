"""Each planted fault is named, and no unusual script is disturbed, on real training."""

import itertools
import re

import numpy as np
import pytest

from benchmarks.training_rules.__main__ import is_right
from benchmarks.training_rules.faults import FAULTS
from benchmarks.training_rules.healthy import HEALTHY
from benchmarks.training_rules.script import BODIES, outcome
from hapi_probe.causes.finder import CAUSE_CODES
from hapi_probe.datacheck.rules import WARNING_CODES
from hapi_probe.health.monitor import HEALTH_CODES
from tests.support import ROOT

pytestmark = pytest.mark.timeout(120)


def with_bodies(cases):
    """The benchmark tries each case on every network; here they take turns."""
    return pytest.mark.parametrize(("name", "body"), list(zip(cases, itertools.cycle(BODIES))))


@pytest.mark.slow
@with_bodies(FAULTS)
def test_a_fault_is_named_by_one_finding(name, body):
    findings, notes, _ = outcome(FAULTS[name], body)
    assert is_right(FAULTS[name], findings) and len(findings) == 1, findings
    assert "Fix: " in findings[0].message
    assert not [note for note in notes if "failed" in note]


@pytest.mark.slow
@with_bodies(HEALTHY)
def test_an_unusual_script_has_no_finding_and_trains_as_it_would(name, body):
    findings, _, weights = outcome(HEALTHY[name], body)
    assert findings == []
    for own, bare in zip(weights, outcome(HEALTHY[name], body, probed=False)[2], strict=True):
        np.testing.assert_array_equal(own, bare)


def test_each_code_has_two_cases():
    codes = [case.code for case in FAULTS.values()]
    assert [code for code in CAUSE_CODES if codes.count(code) < 2] == []


def test_one_table_has_every_code():
    page = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE)
    assert sorted(listed) == sorted({*CAUSE_CODES, *WARNING_CODES, *HEALTH_CODES, "non-finite"})

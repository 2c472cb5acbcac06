"""Store the facts of the scripts, on which the rules' tests run.

python -m benchmarks.training_rules.record [NAME ...]
"""

import itertools
import json
import sys
from unittest import mock

from benchmarks.training_rules.__main__ import is_right
from benchmarks.training_rules.faults import FAULTS
from benchmarks.training_rules.healthy import HEALTHY
from benchmarks.training_rules.script import BODIES, outcome
from hapi_probe.rules.facts.data import Scales, TwoScales
from hapi_probe.rules.runner import RuleSet, Runner
from tests.rules import traces

CASES = FAULTS | HEALTHY
# The benchmark tries each case on every network; for the tests they take turns.
BODY_OF = dict(zip(CASES, itertools.cycle(BODIES)))
EXPECTED = traces.FOLDER.parent / "expected.json"


def recorded(name):
    """Train the case, and return its findings and the calls that its rules got."""
    calls, numbers, check, inspected = [], {}, RuleSet.check, Runner.step_inspected

    def keep_facts(rules, *facts, step=None):
        if kept := [fact for fact in facts if not isinstance(fact, Scales | TwoScales)]:  # large
            calls.append(
                (numbers.setdefault(rules, len(numbers)), list(map(traces.encoded, kept)), step)
            )
        check(rules, *facts, step=step)

    def keep_step(runner):
        calls.append(None)
        inspected(runner)

    with (
        mock.patch.object(RuleSet, "check", keep_facts),
        mock.patch.object(Runner, "step_inspected", keep_step),
    ):
        return outcome(CASES[name], BODY_OF[name])[0], calls


def main():
    expected = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
    for name in sys.argv[1:] or CASES:
        case, (findings, calls) = CASES[name], recorded(name)
        print("ok" if is_right(case, findings) else "WRONG", name, *(f.code for f in findings))
        if case.code != "non-finite":  # that is found inside its step, and not from facts
            traces.save(name, calls)
            expected[name] = [case.code, *case.words] if case.code else []
    lines = (f"  {json.dumps(name)}: {json.dumps(own)}" for name, own in sorted(expected.items()))
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()

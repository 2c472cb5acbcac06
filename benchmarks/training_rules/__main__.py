"""Judge the training rules on real digits: each planted fault named, and no false alarm.

python -m benchmarks.training_rules [--bodies NAME ...] [--seeds 0] [--only NAME ...] [--messages]
"""

import argparse
import itertools
import sys

from benchmarks.training_rules.faults import FAULTS
from benchmarks.training_rules.healthy import HEALTHY
from benchmarks.training_rules.script import BODIES, outcome


def is_right(case, findings):
    """A fault has its finding, with its facts, and at most one other. A healthy run has none."""
    if case.code is None:
        return not findings
    own = [f.message for f in findings if f.code == case.code]
    return len(findings) <= 2 and any(all(word in said for word in case.words) for said in own)


def main():
    cases = FAULTS | HEALTHY
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bodies", nargs="+", choices=BODIES, default=list(BODIES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", nargs="+", choices=cases, metavar="NAME")
    parser.add_argument("--messages", action="store_true", help="print those that are right too")
    given = parser.parse_args()
    faults, healthy = [], []
    for name, body, seed in itertools.product(given.only or cases, given.bodies, given.seeds):
        findings = outcome(cases[name], body, seed)[0]
        right = is_right(cases[name], findings)
        (faults if cases[name].code else healthy).append(right)
        codes = ", ".join(finding.code for finding in findings)
        print(f"{'ok' if right else 'WRONG':5} {name:52} {body:13} {codes}", flush=True)
        for finding in findings if given.messages or not right else ():
            print("     ", finding.message.replace("\n", "\n      "), flush=True)
    print(f"faults named: {sum(faults)} of {len(faults)}")
    print(f"false alarms: {healthy.count(False)} in {len(healthy)} healthy runs")
    return int(not all(faults + healthy))


if __name__ == "__main__":
    sys.exit(main())

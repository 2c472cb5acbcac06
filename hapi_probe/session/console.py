"""The lines that a Probe prints when it starts and when it ends."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hapi_probe.common import text
from hapi_probe.common.text import sentence
from hapi_probe.errors import StoreError
from hapi_probe.record import (
    FINGERPRINTS,
    GRADIENTS,
    TIMES,
    Entry,
    Finding,
    FinishedStep,
)
from hapi_probe.schedule import Schedule
from hapi_probe.session.passes import Pass
from hapi_probe.session.recorder import Recorder
from hapi_probe.store.run import Run
from hapi_probe.views.best import best_epoch, comparable, reason_words
from hapi_probe.views.overview import (
    count_recorded,
    describe_mode,
    epoch_name,
    figures,
    recorded_words,
)

# The slowest transform is named if more than this fraction of an epoch is spent waiting for data.
WAITING_SHARE = 0.2
_LEAST_GAIN_SECONDS = 0.5  # it must also take at least this long in one epoch
_MOST_DATASETS = 4
_SUMMARY_BYTES = 700


# What a session is expected to run: for each mode, the number of passes and of batches in a pass.
Plan = dict[str, tuple[int, int]]


class Console:
    """Prints a line after the first step, and a few more when the run is closed.

    A script may call `fit` once for each epoch, so later sessions print only what is new.
    """

    def __init__(self, recorder: Recorder, schedule: Schedule, plan: Plan) -> None:
        self._recorder, self._schedule, self._plan = recorder, schedule, plan
        self.found = ""  # what the automatic loop has found, to begin the first line with
        self._first_epochs: dict[str, int] = {}
        self._slowest: dict[str, tuple[str, float]] = {}

    @property
    def has_begun(self) -> bool:
        return bool(self._first_epochs)

    def step_ended(self, record: FinishedStep, chosen: Sequence[str]) -> None:
        if record.mode not in self._first_epochs:
            # Only now are the tensors' sizes known.
            is_first = not self._first_epochs and self._is_new(record.mode)
            parts = self.found, self._opening(record, chosen) if is_first else ""
            if line := "; ".join(filter(None, parts)):
                text.say(line)
            self.found = ""
            self._first_epochs[record.mode] = record.epoch

    def pass_ended(self, ended: Pass, slowest: tuple[str, float] | None) -> None:
        """Remember `slowest` for the closing lines, if the pass waited long for data.

        `slowest` is the name of the slowest part of reading, with its seconds per sample.
        """
        # Evaluation steps are fast and so always wait. Count only the session's first mode.
        matters = ended.mode == next(iter(self._first_epochs), None)
        if matters and slowest and ended.waited > WAITING_SHARE * ended.seconds:
            gain = min(slowest[1] * ended.samples, ended.waited)
            if gain > max(_LEAST_GAIN_SECONDS, WAITING_SHARE * ended.waited):
                self._slowest.setdefault(ended.mode, slowest)

    def closing(self) -> None:
        """Print the findings, the last epochs' metrics, and where the run was written."""
        folder, root = self._recorder.folder, self._recorder.root
        if folder is None or root is None:
            return
        with contextlib.suppress(StoreError, OSError):  # the writer has warned already
            run = Run(folder, run_id=root["id"])
            lines = list(filter(self._is_new, map(_finding_line, run.findings)))
            lines += [line for mode in self._first_epochs for line in self._epoch_lines(run, mode)]
            wrote, *commands = _written(run, self._recorder.options.dashboard)
            text.say(*lines, wrote, *filter(self._is_new, commands))

    def _is_new(self, subject: str) -> bool:
        """Return True the first time that any session of this Probe would print `subject`."""
        is_new = subject not in self._recorder.printed
        self._recorder.printed.add(subject)
        return is_new

    def _opening(self, record: FinishedStep, chosen: Sequence[str]) -> str:
        """Return the first line, which says what is recorded, how often and where."""
        options = self._recorder.options
        entries = [entry for entry in record.entries if entry.kind != FINGERPRINTS]
        where = text.printable(self._recorder.folder)
        if not chosen:
            return sentence("recording metrics and timing to {folder}", folder=where)
        if options.layers is not None:
            names = list(chosen)
        else:
            names = list(dict.fromkeys(e.name for e in entries if e.kind == options.capture[0]))
        which = sentence("the innermost layers")
        if names:
            count = text.counted(len(names), "layer")
            which = sentence("{layers} ({names})", layers=count, names=text.listing(names, 4))
        every = options.every if record.mode == "train" else options.eval_every or 1
        if callable(every):
            when = sentence("on the chosen steps")
        elif every == 1:
            when = sentence("on every step")
        else:
            when = sentence("every {count} steps", count=every)
        if options.tensors:
            line = sentence(
                "recording tensors of {layers} {when} to {folder}",
                layers=which,
                when=when,
                folder=where,
            )
        else:
            line = sentence(
                "recording summaries of {layers} {when} to {folder}",
                layers=which,
                when=when,
                folder=where,
            )
        if not entries:
            return line
        if total := self._planned_bytes(entries):
            return sentence(
                "{line}; about {size} before compression", line=line, size=text.size(total)
            )
        size = text.size(_bytes(entries))
        return sentence("{line}; {size} a recorded step before compression", line=line, size=size)

    def _planned_bytes(self, entries: Sequence[Entry]) -> int:
        """Estimate the session's size from its first step. Return 0 if that cannot be known."""
        options, total = self._recorder.options, 0
        for mode, (passes, batches) in self._plan.items():
            is_validation = mode != "train" and "train" in self._plan
            default = options.every if is_validation else 1
            every = options.every if mode == "train" else options.eval_every or default
            if callable(every) or not batches:
                return 0
            if mode == "train":
                total += math.ceil(passes * batches / every) * _bytes(entries)
                continue
            steps = sum(
                self._schedule.records(mode, place, validation=is_validation, length=batches)
                for place in range(batches)
            )
            # An eval or predict pass has no gradients, and keeps the weights once.
            each_step = _bytes(e for e in entries if e.kind not in ("weights", *GRADIENTS))
            weights = _bytes(e for e in entries if e.kind == "weights")
            total += passes * (steps * each_step + weights)
        return total

    def _epoch_lines(self, run: Run, mode: str) -> list[str]:
        """Return a line for the last epoch on each dataset of `mode`, and for the best epoch."""
        described, lines = describe_mode(run, mode) or {"epochs": []}, []
        epochs = [each for each in described["epochs"] if each["epoch"] >= self._first_epochs[mode]]
        count_recorded(run, mode, epochs)
        epochs = [each for each in epochs if each["network"] == epochs[-1]["network"]]
        best = best_epoch(epochs) if mode == "eval" and len(comparable(epochs)) > 1 else None
        last = [*{each["dataset"] * (mode != "train"): each for each in epochs}.values()]
        earlier = [e for e in epochs if best and e["epoch"] == best["epoch"] and e not in last]
        for epoch in earlier + last[:_MOST_DATASETS]:
            facts, seconds = figures(epoch["metrics"], described["batch_means"]), epoch["seconds"]
            if epoch["samples"] and seconds:
                facts.append(sentence("{rate:,.0f} samples/s", rate=epoch["samples"] / seconds))
            facts.append(_time_words(epoch))
            name = epoch_name(mode, epoch, has_datasets=described["dataset"] is not None)
            line = sentence("{name}: {figures}", name=name, figures=", ".join(facts))
            reason = reason_words(best) if best and epoch["epoch"] == best["epoch"] else ""
            for remark in filter(None, [reason, recorded_words(epoch)]):
                line = sentence("{line}; {remark}", line=line, remark=remark)
            lines.append(text.printable(line))
        if slowest := self._slowest.get(mode):
            lines.append(
                sentence(
                    "{mode} steps waited on data; the slowest part of reading is "
                    "{part}, at {time} a sample",
                    mode=mode,
                    part=text.printable(slowest[0]),
                    time=text.duration(slowest[1]),
                )
            )
        return lines


def _bytes(entries: Iterable[Entry]) -> int:
    return sum(_SUMMARY_BYTES + (0 if e.kept is None else e.kept.nbytes) for e in entries)


def _time_words(epoch: Mapping[str, Any]) -> str:
    """Return how long an epoch took, and the share of each of `TIMES`."""
    data, compute, probe = (epoch[name] / (epoch["seconds"] or 1) for name in TIMES)
    return sentence(
        "{time} (data {data:.0%}, compute {compute:.0%}, probe {probe:.0%})",
        time=text.duration(epoch["seconds"]),
        data=data,
        compute=compute,
        probe=probe,
    )


def _finding_line(finding: Finding) -> str:
    """Return a finding's first line and its fix. The warning and `show` give the full text."""
    first = "".join(finding.evidence[:1])
    parts = [f"[{finding.code}]", first]
    if finding.line and finding.line not in first:
        parts.append(sentence("See {line}.", line=finding.line))
    if finding.fix:
        parts.append(sentence("Fix: {fix}", fix=finding.fix))
    return text.printable(" ".join(parts))


def _written(run: Run, dashboard: bool) -> list[str]:
    folder, status = run.folder, run.status
    facts = [text.counted(run.series_count, "series", "series"), text.size(run.stored_bytes)]
    if status not in ("finished", "running"):  # other ranks may still be running
        facts.append(status)
    if findings := run.findings:
        count, codes = (
            text.counted(len(findings), "finding"),
            text.listing(f.code for f in findings),
        )
        facts.append(sentence("{findings}: {codes}", findings=count, codes=codes))
    path = text.printable(folder)
    wrote = sentence(
        "wrote {path} ({facts}); read it with open_run({path!r})", path=path, facts=", ".join(facts)
    )
    path = text.quoted(path)
    if not dashboard:
        look = sentence("look at it with `hapi-probe show {path}`", path=path)
    elif isinstance(run.path, Path):
        look = sentence(
            "look at it with `hapi-probe show {path}` or `hapi-probe board {path}` "
            "(or with `visualdl --logdir {path}`)",
            path=path,
        )
    else:
        look = sentence(
            "look at it with `hapi-probe show {path}` or `hapi-probe board {path}`", path=path
        )
    page = sentence(
        "for one page with the samples: `hapi-probe report {path} -o run.html`", path=path
    )
    return [wrote, look, page]

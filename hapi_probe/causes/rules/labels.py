"""Training labels that are all the same, or come one class after another."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hapi_probe import text
from hapi_probe.causes.base import Cause, Rule, Training
from hapi_probe.causes.losses import SeenLoss

_FEWEST_STEPS, _FEWEST_LABELS = 16, 128
_LAST_STEP = 2048
_BLOCK, _PURE = 16, 12  # labels in a row, and how many of them make it one class's


@dataclass
class _Constant:
    """The labels of one loss, while they are all the same."""

    label: int | None = None
    count: int = 0
    ignored: int = 0
    ignored_label: int | None = None
    from_data: bool = False


class OneClassOnly(Rule):
    """A whole pass has one label. Labels that the loop makes up, as in MoCo, may be constant."""

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._streams: dict[tuple[str, int], _Constant | None] = {}
        self._steps = 0

    def wants_losses(self, mode: str) -> bool:
        steps = self.training.steps
        return mode == "train" and (steps < _LAST_STEP or not steps % 16)

    def on_losses(self, losses: Sequence[SeenLoss]) -> None:
        if losses[0].mode != "train":
            return
        self._steps += 1
        for loss in losses:
            constant, classes = self._streams.setdefault(loss.stream, _Constant()), loss.classes()
            if constant is None:
                continue
            if classes is not None and constant.label is None and len(classes):
                constant.label = int(classes[0])
            if classes is None or (classes != constant.label).any():
                self._streams[loss.stream] = None
                continue
            constant.count += len(classes)
            constant.ignored += len(loss.labels) - len(classes)
            constant.ignored_label, constant.from_data = (
                loss.ignored,
                constant.from_data | loss.from_data,
            )
        self.is_done = not any(c is not None and c.from_data for c in self._streams.values())

    def on_pass_end(self, mode: str) -> None:
        if mode == "train":
            self._judge()

    def close(self) -> None:
        # Without a loader there is no pass, and a short run may not have met the second class.
        if not self.training.passes and self._steps >= 8 * _FEWEST_STEPS:
            self._judge()

    def _judge(self) -> None:
        self.is_done = not self._streams
        for constant in filter(None, self._streams.values()):
            total = constant.count + constant.ignored
            if not constant.from_data or self._steps < _FEWEST_STEPS or total < _FEWEST_LABELS:
                continue
            ignored = f"ignore_index={constant.ignored_label}"
            if constant.label is None:
                what = f"Every label is the one that the loss ignores ({ignored})"
            else:
                what = f"Every label is {constant.label}"
                what += f", apart from those that the loss ignores ({ignored})" * bool(
                    constant.ignored
                )
            self.found = Cause(
                f"{what}: {total:,} labels in {self._steps:,} training steps. With one class only "
                "the loss falls to 0, and the network learns nothing.",
                "look at how the labels are made. A DatasetFolder's root must hold one folder for "
                "each class, and a mask of 0 and 255 must become one of 0 and 1.",
            )


@dataclass
class _Sequence:
    """The labels of one loss in their order, in blocks: each its one class, or None."""

    rest: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    blocks: list[int | None] = field(default_factory=list)
    rows: int = 0

    def add(self, labels: np.ndarray) -> None:
        labels = np.append(self.rest, labels)
        whole = len(labels) // _BLOCK * _BLOCK
        blocks, self.rest = np.sort(labels[:whole].reshape(-1, _BLOCK)), labels[whole:]
        middles = blocks[:, _BLOCK // 2]
        counts = (blocks == middles[:, None]).sum(1)
        self.blocks += [
            int(m) if n >= _PURE else None for m, n in zip(middles, counts, strict=True)
        ]

    def runs(self) -> list[tuple[int, int]]:
        """Each class with its number of blocks, in the order in which they came."""
        pure = (label for label in self.blocks if label is not None)
        return [(label, len(list(group))) for label, group in itertools.groupby(pure)]

    @property
    def is_mixed(self) -> bool:
        return len(self.blocks) >= 8 and 2 * self.blocks.count(None) > len(self.blocks)


class LabelsInOrder(Rule):
    """In the first pass each class comes in one stretch, of about a batch or more.

    A rare class has no stretch, and a sampler that picks several classes for a batch short ones.
    """

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._streams: dict[tuple[str, int], _Sequence] = collections.defaultdict(_Sequence)
        self._steps = 0

    def wants_losses(self, mode: str) -> bool:
        return mode == "train"

    def on_losses(self, losses: Sequence[SeenLoss]) -> None:
        calls = collections.Counter(loss.stream for loss in losses)
        for loss in losses if losses[0].mode == "train" else ():
            if (
                loss.is_per_row
                and calls[loss.stream] == 1
                and (classes := loss.classes()) is not None
            ):
                self._streams[loss.stream].add(classes)
                self._streams[loss.stream].rows = loss.rows
        self._steps += 1
        if self._steps < 32 or not self._steps % 32:
            self._judge(fewest_classes=3)
            self.is_done = all(sequence.is_mixed for sequence in self._streams.values())

    def on_step_end(self, step: object) -> None:
        self.is_done = self.training.steps > _LAST_STEP

    def on_pass_end(self, mode: str) -> None:
        if mode == "train":
            self._judge(fewest_classes=2)
            self.is_done = True

    def _judge(self, fewest_classes: int) -> None:
        for sequence in self._streams.values():
            runs, blocks = sequence.runs(), len(sequence.blocks)
            order, lengths = [label for label, _ in runs], sorted(length for _, length in runs)
            if len(set(order)) != len(order) or len(order) < fewest_classes or sequence.is_mixed:
                continue
            per_class = blocks * _BLOCK / len(order)
            is_long = per_class >= sequence.rows or order in (sorted(order), sorted(order)[::-1])
            if is_long and blocks >= 8 and sum(lengths[:-1]) >= 2 and per_class > 1.5 * _BLOCK:
                self.found = Cause(
                    f"Training batches come one class after another: {text.listing(order, 5)}, "
                    f"with about {per_class:,.0f} samples of the same label in a row. The network "
                    "learns each class and forgets the one before.",
                    "pass shuffle=True to the DataLoader or its sampler (fit's own `shuffle` does "
                    "not reach a DataLoader). Shuffle a stream through a large buffer.",
                )

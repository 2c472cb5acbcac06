"""A script's loss as a tree of `Term` objects, and the search for it among another step's terms."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle

from hapi_probe.bridge import tensors
from hapi_probe.bridge.operations.reductions import is_close
from hapi_probe.bridge.operations.terms import ADDITIONS, OUTPUT, REDUCTIONS, SCALINGS, Term

_DEEPEST = 100


def _counted(term: Term) -> Any:
    """Return, for each of a term's values, whether its label counts; None if all of them do."""
    shape = term.value.shape
    counts = None if term.mask is None else (term.mask.reshape(shape) != 0).astype("float32")
    scored = term.scored or (term.own_operands[0].scored if counts is not None else None)
    if scored is None or scored.labels.is_floating_point():
        return counts
    is_kept = (scored.labels != scored.ignored).astype("float32").reshape(shape)
    return is_kept if counts is None else is_kept * counts


def _mean_of_counted(term: Term, rows: int) -> Any:
    if (counted := _counted(term)) is None:
        return term.value.mean()
    return paddle.sum(term.value.astype("float32")) / paddle.sum(counted).clip(min=1)


# The ways in which one tensor of losses is reduced, each given its term and the batch's size.
_WAYS: tuple[Callable[[Term, int], Any], ...] = (
    _mean_of_counted,
    lambda term, rows: term.value.mean(),
    lambda term, rows: paddle.sum(term.value) / rows,
    lambda term, rows: paddle.sum(term.value),
)


class StepLoss(NamedTuple):
    """A step's loss, as a tensor of one number, and each sample's loss if that is known."""

    loss: Any
    of_samples: Any
    term: Term


class Formula:
    """The operations that computed the loss of a training step.

    Another step has the same loss if it applies the same operations to the same output. It may
    leave out a penalty, or the scaling for gradient accumulation. It may also reduce the same
    tensor of losses in another way; `find` then reduces that tensor as training did.
    """

    def __init__(self, root: Term, rows: int) -> None:
        self._forms = [root]  # from the whole loss down to its core
        while (inner := _inside(self._forms[-1])) is not None:
            self._forms.append(inner)
        self.outputs = {term.settings for term in root.below() if term.name == OUTPUT}
        self._reduced = _reduced_alone(self._forms[-1], rows)

    def find(self, terms: Sequence[Term], rows: int) -> StepLoss | None:
        """Return the loss among a step's terms, unless it is missing or there are several."""
        same = functools.cache(lambda one, other, depth: _is_same(one, other, same, depth))
        numbers = [t for t in terms if t.has_output and t.value is not None and not t.is_carried]
        for form in self._forms:
            if matches := [term for term in numbers if term.is_number and same(form, term, 0)]:
                return _unique_loss(matches, terms, rows)
        site = self._forms[0].site
        if site is not None and not site.module.startswith("paddle."):
            # A loop over the samples gives a tree that varies, so match the line that ends it.
            ends = [t for t in numbers if (t.site, t.name) == (site, self._forms[0].name)]
            inner = {operand for term in ends for operand in term.operands}
            if matches := [term for term in ends if term.is_number and term not in inner]:
                return _unique_loss(matches, terms, rows)
        if self._reduced is None:
            return None
        losses, way, sign = self._reduced
        matches = [term for term in numbers if same(losses, term, 0)]
        if len(matches) != 1 or _is_part_of_more(matches[0], terms):
            return None
        if any(term.name == "mean" and matches[0] in term.operands for term in terms):
            way = _mean_of_counted  # that is what the script prints
        is_sum = way is not _WAYS[0] and way is not _WAYS[1]
        of_samples = _by_sample(matches[0], rows, is_sum)
        of_samples = None if of_samples is None else sign * of_samples
        return StepLoss(sign * way(matches[0], rows), of_samples, matches[0])


def paddles_loss(terms: Sequence[Term]) -> Term | None:
    """Return the term of the number that a built-in Paddle loss gave, if there is exactly one."""

    def is_loss(term: Term) -> bool:
        made = [term, *term.own_operands] if term.name in REDUCTIONS else [term]
        return any(each.site is not None and each.site.is_in_a_loss for each in made)

    losses = [term for term in terms if term.is_number and term.has_output and is_loss(term)]
    inner = {each for term in losses for each in term.below() if each is not term}
    outer = [term for term in losses if term not in inner]
    return outer[0] if len(outer) == 1 and not _is_part_of_more(outer[0], terms) else None


def cross_entropy_alone(terms: Sequence[Term], rows: int) -> StepLoss | None:
    """Return a step's cross-entropy, if the step computed no unrelated number from its outputs.

    That is the step's loss even if training mixes samples or adds further terms.
    """
    if (root := paddles_loss(terms)) is None:
        return None
    parts = set(root.below())
    if len(scored := [term for term in parts if term.scored is not None]) != 1:
        return None
    others = (term for term in terms if term.has_output and term.is_number and term not in parts)
    if any(root not in term.below() for term in others):
        return None
    if root.name == "sum":
        return StepLoss(_mean_of_counted(scored[0], rows), _by_sample(scored[0], rows, False), root)
    return StepLoss(root.value, _sample_losses(root, rows), root)


def _factor(term: Term) -> float | None:
    """Return the constant by which a term multiplies its one operand, if it does only that."""
    if term.name not in SCALINGS or len(term.operands) != 1:
        return None
    _, factor, *more = (*term.settings[0][0], None)[:3]
    if not isinstance(factor, float) or not factor or (term.name == "scale" and more[0]):
        return None
    return 1 / factor if term.name == "truediv" else float(factor)


def _inside(term: Term) -> Term | None:
    """Return the loss inside a term that only adds a penalty or applies a positive factor."""
    if len(own := term.own_operands) != 1 or not own[0].is_number:
        return None
    if term.name in ("add", "radd", "add_n"):
        return own[0]
    return own[0] if (_factor(term) or 0) > 0 and own[0].name != "sum" else None


def _is_same(one: Term, other: Term, same: Callable[[Term, Term, int], bool], depth: int) -> bool:
    """Return True if two terms apply the same operations. `same` compares their operands."""
    if one.name != other.name or depth > _DEEPEST:
        return False
    if one.name == OUTPUT:  # whatever was seen of the way to it
        return bool(one.settings == other.settings)
    # A running total looks like a penalty, so adding an unknown number needs the same line.
    adds = one.is_number and one.name in ADDITIONS and None in (*one.operands, *other.operands)
    is_one_line = one.site is not None and one.site == other.site
    if not (is_one_line or (one.settings == other.settings and not adds)):
        return False
    places = ([each is not None and each.has_output for each in t.operands] for t in (one, other))
    pairs = zip(one.own_operands, other.own_operands, strict=True)
    return next(places) == next(places) and all(same(*pair, depth + 1) for pair in pairs)


def _unique_loss(matches: list[Term], terms: Sequence[Term], rows: int) -> StepLoss | None:
    """Return the `StepLoss` of `matches`, or None if they differ or are part of a larger loss."""
    if len(matches) > 1 and len({tensors.mean_of(term.value) for term in matches}) > 1:
        return None
    term = matches[0]
    for later in terms:  # a built-in loss may go on to turn its sum into a mean
        if later.is_number and term in later.operands and later.site and later.site.is_in_a_loss:
            term = later
    if _is_part_of_more(term, terms):
        return None
    return StepLoss(term.value, _sample_losses(term, rows), term)


def _is_part_of_more(term: Term, terms: Sequence[Term]) -> bool:
    """Return True if the step adds another of its numbers to `term`, or reweights it."""
    made = {term}
    for later in terms:
        if made.isdisjoint(later.operands):
            continue
        others = [each for each in later.operands if each is not None and each not in made]
        if not later.is_number or (later.name in ADDITIONS and others):
            return True
        made.add(later)
    return False


def _reduced_alone(core: Term, rows: int) -> tuple[Term, Any, int] | None:
    """Return the one tensor of losses that `core` reduces, the reduction in `_WAYS`, and a sign."""
    numbers = [term for term in core.below() if term.is_number]
    reduced = {each for term in numbers for each in term.own_operands if not each.is_number}
    if len(reduced) != 1 or core.value is None or (losses := reduced.pop()).name == OUTPUT:
        return None
    value, dtype = tensors.mean_of(core.value), tensors.dtype_name(losses.value)
    for way in _WAYS if "float" in dtype and math.isfinite(value) and value else ():
        own = tensors.mean_of(way(losses, rows))
        if is_close(abs(own), abs(value), losses.value):
            return losses, way, 1 if own * value > 0 else -1
    return None


def _sample_losses(term: Term, rows: int, depth: int = 0) -> Any:
    """Return each sample's loss on the scale of `term`, or None if `term` is not a sum of those."""
    own = term.own_operands
    if not own or depth > _DEEPEST:
        return None
    if term.name == OUTPUT:  # what else `forward` adds may be a loss too, and no penalty
        sums = (each for each in term.below() if each.name in ADDITIONS)
        is_whole = all(len(each.own_operands) == len(each.operands) for each in sums)
        return _sample_losses(own[0], rows, depth + 1) if is_whole else None
    if term.name in REDUCTIONS:
        return _by_sample(own[0], rows, is_sum=term.name == "sum")
    is_quotient = term.name in ("truediv", "divide") and term.operands[:1] == tuple(own)
    if is_quotient and len(term.operands) > 1 and own[0].name in REDUCTIONS:  # a masked mean
        return _by_sample(own[0].own_operands[0], rows, is_sum=False)
    parts = [_sample_losses(each, rows, depth + 1) for each in own]
    if any(part is None for part in parts):
        return None
    if (factor := _factor(term)) is not None:
        return parts[0] * factor * (rows if is_quotient and own[0].name == "sum" else 1)
    return paddle.add_n(parts) if term.name in ("add", "radd", "add_n") else None


def _by_sample(term: Term, rows: int, is_sum: bool) -> Any:
    """Return the sum or the mean of each sample's values. A mean leaves out ignored labels."""
    if term.value is None or term.blocks is None or term.is_moved:
        return None

    def sums(values: Any) -> Any:
        return values.astype("float32").reshape([term.blocks, rows, -1]).sum([0, 2])

    length = math.prod(term.value.shape) // rows
    if length == 1:
        return term.value.astype("float32").reshape([rows])
    if is_sum or (counted := _counted(term)) is None:
        return sums(term.value) / (1 if is_sum else length)
    return sums(term.value) / sums(counted).clip(min=1)

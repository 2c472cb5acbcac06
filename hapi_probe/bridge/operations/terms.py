"""Record the operations that a script applies to its network's outputs, as a tree of terms."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import paddle

from hapi_probe.bridge import graph, layers, tensors
from hapi_probe.bridge.operations import lineage
from hapi_probe.bridge.operations.row_moves import call_moves_rows
from hapi_probe.bridge.operations.tensor_map import TensorMap

OUTPUT, CROSS_ENTROPY, LIKELIHOOD = "output", "cross_entropy_with_softmax", "nll_loss"
REDUCTIONS = frozenset(("sum", "mean"))
ADDITIONS = frozenset(("add", "radd", "add_n", "sub", "rsub", "subtract"))
SCALINGS = frozenset(("scale", "mul", "rmul", "truediv"))
# These give the same values in another shape, dtype or place.
_COPIES = frozenset(
    (*lineage.RESHAPES, "cast", "clone", "detach", "contiguous", "assign", "copy_to", "to_tensor")
)
BINARY_LOSSES = ("bce_loss", "sigmoid_cross_entropy_with_logits")
LOSSES = frozenset((CROSS_ENTROPY, LIKELIHOOD, *BINARY_LOSSES))
# These compare a prediction with a label.
_COMPARISONS = frozenset(("sub", "subtract", "huber_loss", *BINARY_LOSSES))
ARGMAX, _EQUALITIES, PRODUCTS = "argmax", ("eq", "equal"), ("mul", "rmul", "multiply")
THRESHOLD, _THRESHOLDS = "threshold", ("gt", "ge", "greater_than", "greater_equal", "round")
OF_ANY_TENSOR = REDUCTIONS | {"mean_all", ARGMAX}  # recorded even if no output leads to them
_OF_NUMBERS = REDUCTIONS | {"getitem"}  # they leave a number as it is
ALWAYS_NOTED = {
    "getitem",
    "sigmoid",
    CROSS_ENTROPY,
    LIKELIHOOD,
    *_THRESHOLDS,
    *OF_ANY_TENSOR,
    *_EQUALITIES,
    *ADDITIONS,
    *SCALINGS,
    *_COPIES,
}
_METRIC = "accuracy"  # its result is a number, but no loss
_MOST_TERMS, _MOST_LABELS = 2000, 4
_PASSED_THROUGH = ("hapi_probe.", "paddle.tensor.", "paddle.utils.", "paddle.base.", "decorator")
_PADDLES_LOSSES = ("paddle.nn.functional.loss", "paddle.nn.layer.loss")


class OperationLine(NamedTuple):
    """The line that called an operation, in the user's code or in one of Paddle's functions."""

    code: CodeType
    line: int
    module: str

    @property
    def is_in_a_loss(self) -> bool:
        return self.module in _PADDLES_LOSSES


class LossArguments(NamedTuple):
    """The arguments of one of Paddle's classification losses."""

    scores: paddle.Tensor
    labels: paddle.Tensor
    axis: int  # the class axis of `scores`
    ignored: int  # the label that does not count
    version: int  # the `inplace_version` of `scores`, to detect a later change


@dataclass(eq=False, slots=True)
class Term:
    """The result of an operation. An operand is None if it is a tensor that was not followed."""

    name: str
    settings: Any = ()
    operands: tuple[Term | None, ...] = ()
    site: OperationLine | None = None
    has_output: bool = True  # it was computed from an output of the network
    is_number: bool = False
    is_moved: bool = False  # rows were reordered or picked on the way to it
    is_carried: bool = False  # a running total that includes a number of an earlier step
    # These are kept until the step ends, and only as far as a loss may need them.
    value: Any = None  # set for a scalar, a tensor reduced to a scalar, and a classification loss
    blocks: int | None = None  # where the batch is in `value`, as in `Lineage`
    scored: LossArguments | None = None
    mask: Any = None  # the tensor that a classification loss was multiplied by
    compared: tuple[Any, ...] | None = None  # predictions and labels, by sample or by pixel
    traces: frozenset[Trace] = frozenset()  # those whose outputs lead to it
    order: int = field(default_factory=itertools.count().__next__)

    @property
    def own_operands(self) -> list[Term]:
        """The operands that were computed from an output."""
        return [each for each in self.operands if each is not None and each.has_output]

    def below(self) -> Iterator[Term]:
        """Yield this term and, once each, the terms that lead to it from an output."""
        waiting, seen = [self], {self}
        while waiting:
            yield (term := waiting.pop())
            waiting += [each for each in term.own_operands if each not in seen]
            seen.update(term.own_operands)


class Trace:
    """The terms that are computed from the outputs of one step, or of some of its calls.

    A term may combine traces that have one `family`. It is then among the later one's `terms`.
    """

    def __init__(self, of_tensors: TensorMap[Term], family: Trace | None, rank: int) -> None:
        self._of_tensors, self.family = of_tensors, family or self
        self.rank = rank  # an operation on the tensors of several traces goes to the highest
        self.terms: list[Term] = []
        self.roots: list[Term | None] = []  # what backward was called on
        self.rows = 0
        self.names: frozenset[str] | None = frozenset()  # of the operations to note; None for all
        self.is_watched_whole = False  # the other operations are watched too, to know what uses it
        self.has_square_output = False  # the batch may be on an output's first or second axis
        self.has_unseen_output = False  # another network has run, whose outputs are not followed
        self.is_in_a_loss = False  # a backward pass began at a tensor that was computed from it
        self.is_mixed = False  # an operation has combined it with another of its family
        self.uses: set[Trace] = set()  # the traces whose outputs it has combined with its own
        self._is_gathered = False
        self.lineage = lineage.Lineage()
        self.outputs: list[paddle.Tensor] = []  # kept only while every operation is noted
        self.labels: list[Any] = []  # the first other tensors of `rows` that met the outputs

    def follow(self, outputs: Iterable[tuple[Any, Any]], rows: int) -> None:
        """Add a term for each of these `(name, tensor)` outputs."""
        if rows != self.rows:
            self.lineage.begin([], rows)
            self.forget_rows()
        self.rows = rows
        for name, tensor in outputs:
            may_be_by_time = tensor.shape[1:2] == [rows] and rows > 1 and tensor.ndim != 4
            self.has_square_output |= may_be_by_time
            if tensor.shape[:1] == [rows] and not (may_be_by_time and tensor.ndim > 2):
                self.lineage.add(tensor)
            self.outputs += [tensor] if self.names is None else []
            is_number = not tensor.ndim or (tensor.shape == [1] and rows > 1)
            inside = self.term_of(tensor) if is_number else None  # a loss that `forward` computed
            term = Term(OUTPUT, name, (inside,) if inside else (), is_number=is_number)
            self._add(tensor, term)

    def add_labels(self, given: Iterable[Any]) -> None:
        """Keep those of an operation's other tensors that have a row for each sample."""
        for tensor in given if len(self.labels) < _MOST_LABELS else ():
            if isinstance(tensor, paddle.Tensor) and tensor.shape[:1] == [self.rows]:
                self.labels.append(tensor.detach())

    def forget_rows(self) -> None:
        """Note that the rows of the terms so far are those of another batch."""
        for term in self.terms:
            term.blocks = None

    def clear(self) -> None:
        """Release every tensor."""
        for term in self.terms:
            term.value = term.scored = term.mask = term.compared = None
            term.traces = frozenset()
        self.terms, self.roots, self.outputs, self.labels, self.uses = [], [], [], [], set()

    def combine(self, sources: frozenset[Trace], rows: int) -> None:
        """Note that a tensor of so many `rows` was computed from the outputs of several traces."""
        self._is_gathered |= rows >= 2 * self.rows  # they are the batches of a pass
        if self._is_gathered:
            self.uses = set()
        elif rows == self.rows:
            self.uses |= sources

    def term_of(self, tensor: Any) -> Term | None:
        """Return the term of `tensor`, unless it was computed from another family's outputs."""
        term = self._of_tensors.get(tensor)
        return term if term and all(one.family is self.family for one in term.traces) else None

    def notes(self, name: str) -> bool:
        is_wanted = self.names is None or name in self.names or name in ALWAYS_NOTED
        return is_wanted and name != _METRIC and len(self.terms) <= _MOST_TERMS

    def note(
        self,
        name: str,
        operation: Any,
        args: tuple[Any, ...],
        named: dict[str, Any],
        given: list[Any],
        operands: tuple[Term | None, ...],
        result: Any,
    ) -> None:
        """Record the terms for the results of one operation. A copy keeps its source's term."""
        results = lineage.tensor_arguments([args[0] if name == "setitem" else result], {})
        first, name = operands[0] if operands else None, name.removesuffix("_all")
        is_copy = name in _COPIES or (first is not None and first.is_number and name in _OF_NUMBERS)
        if is_copy or not results:
            if first is not None and results:
                self._of_tensors[results[0]] = first
            return
        if name == ARGMAX or name in _EQUALITIES:
            return self._note_prediction(name, given, operands, results[0])
        if _is_usual_threshold(name, args) and _is_score(first) and self._is_binary(given[0]):
            classes = tensors.snapshot(results[0])
            self._append(Term(THRESHOLD, has_output=False, value=classes), [first])
        if name in ADDITIONS and self.outputs:
            operands = tuple(map(self._unless_hidden, operands, given))
        own = [each for each in operands if each is not None and each.has_output]
        is_moved = any(each.is_moved for each in own) or (
            bool(own) and call_moves_rows(name, args, named, self.rows)
        )
        settings, site = _settings([args, named], self.rows), _site()
        if name == LIKELIHOOD:  # it reduces internally, so call it again for each row's loss
            settings, each = settings[0][:-1], (args[0].detach(), *args[1:-1], "none")
            losses = results[0] if args[-1] == "none" else operation(*each)[0]
            if (blocks := self.lineage.blocks_of(args[0])) is not None:
                self.lineage.add(losses, blocks)
            results = [losses, results[0]]
        elif name == CROSS_ENTROPY:
            results = results[1:]
        for number, made in enumerate(results[:1] if name == LIKELIHOOD else results):
            term = Term(name, (settings, number), operands, site, bool(own), False, is_moved)
            if name in (CROSS_ENTROPY, LIKELIHOOD):
                axis, ignored = (1, args[3]) if name == LIKELIHOOD else (args[6], args[5])
                term.scored = LossArguments(
                    args[0].detach(),
                    tensors.snapshot(args[1]),
                    axis,
                    ignored,
                    args[0].inplace_version,
                )
            elif name in _COMPARISONS and len(own) == 1 and len(given) > 1:
                pair = given[:2] if operands[0] is own[0] else given[1::-1]
                counts = set(map(tensors.count_of, pair))
                if counts == {self.rows} or (name in BINARY_LOSSES and self._is_binary(pair[0])):
                    term.compared = tuple(map(tensors.snapshot, pair))
            elif name in PRODUCTS and len(own) == 1 and own[0].scored and len(given) == 2:
                other = given[operands[0] is own[0]]
                if (
                    tensors.count_of(other)
                    == tensors.count_of(made)
                    == tensors.count_of(own[0].value)
                ):
                    term.mask = own[0].mask = tensors.snapshot(other)
            self._add(made, term, given)
        if name == LIKELIHOOD and args[-1] != "none":
            total = Term(args[-1], (), (term,), site, bool(own), False, is_moved)
            self._add(results[1], total, results[:1])

    def _note_prediction(
        self, name: str, given: list[Any], operands: tuple[Term | None, ...], result: Any
    ) -> None:
        """Keep the classes that the script picks, and the labels that it compares them with."""
        if name == ARGMAX:
            term = Term(ARGMAX, (), operands[:1], has_output=False, value=tensors.snapshot(result))
            self._append(term, operands[:1])
            self._of_tensors[result] = term
            return
        names = [each and each.name for each in operands]
        picks = [n for n, its_name in enumerate(names) if its_name in (ARGMAX, *_THRESHOLDS)]
        if len(picks) > 1 and not self.has_unseen_output:  # one of them may be of one-hot labels
            picks = [n for n in picks if operands[n].own_operands]  # type: ignore[union-attr]
        if len(picks) != 1 or len(given) != 2 or len(set(map(tensors.count_of, given))) != 1:
            return
        pair = given if picks == [0] else given[::-1]
        way = ARGMAX if names[picks[0]] == ARGMAX else THRESHOLD
        if self._is_binary(pair[0]) if way == THRESHOLD else tensors.count_of(pair[0]) == self.rows:
            compared = tuple(map(tensors.snapshot, pair))
            self._append(Term(name, way, has_output=False, compared=compared), operands)

    def _is_binary(self, scores: Any) -> bool:
        """Return True if `scores` has one value for each sample, or for each pixel of an image."""
        is_image = scores.ndim > 2 and scores.shape[0] == self.rows
        by_pixel = is_image and (scores.ndim == 3 or scores.shape[1] == 1)
        return by_pixel or tensors.count_of(scores) == self.rows

    def _unless_hidden(self, term: Term | None, tensor: Any) -> Term | None:
        """Return `term`, or an "unseen" term if `tensor` came from an output by an unwatched way.

        Otherwise that tensor would be mistaken for a penalty, such as weight decay.
        """
        is_followed = term is not None and term.has_output
        return (
            Term("unseen") if not is_followed and graph.comes_from([tensor], self.outputs) else term
        )

    def _add(self, tensor: Any, term: Term, given: Iterable[Any] = ()) -> None:
        if not isinstance(tensor, paddle.Tensor):
            return
        if math.prod(tensor.shape) == 1 and tensors.has_values(tensor):
            follows_a_number = any(each and each.is_number for each in term.operands)
            term.is_number |= self.rows > 1 or term.name in REDUCTIONS or follows_a_number
            term.value = tensors.copy_of_number(tensor)
            term.blocks = self.lineage.blocks_of(tensor)
        elif not term.has_output:
            return
        if term.scored is not None:
            self._keep_value(term, tensor)
        for operand, source in zip(term.operands, given, strict=False):
            if term.is_number and operand is not None and operand.value is None:
                self._keep_value(operand, source)
        self._append(term, term.operands)
        self._of_tensors[tensor] = term

    def _append(self, term: Term, operands: Iterable[Term | None]) -> None:
        own = [self] if term.name == OUTPUT else []
        term.traces = frozenset(own).union(*(each.traces for each in operands if each))
        self.terms.append(term)

    def _keep_value(self, term: Term, tensor: paddle.Tensor) -> None:
        term.value, term.blocks = tensor.detach(), self.lineage.blocks_of(tensor)


def _is_usual_threshold(name: str, args: Sequence[Any]) -> bool:
    """Return True for `> 0.5`, `> 0` or a rounding. Others may only pick confident rows."""
    if name not in _THRESHOLDS:
        return False
    return name == "round" or any(isinstance(n, numbers.Real) and n in (0, 0.5) for n in args[1:2])


def _is_score(term: Term | None) -> bool:
    """Return True for an output, a part of one or its sigmoid, and not for a loss."""
    while term is not None and term.name in ("sigmoid", "getitem"):
        term = term.operands[0]
    return term is not None and term.name == OUTPUT and not term.is_number


def _settings(value: Any, rows: int) -> Any:
    """Return an operation's arguments as plain data. A number equal to `rows` is a `BatchSize`."""
    if isinstance(value, dict):
        return tuple((key, _settings(value[key], rows)) for key in sorted(value))
    if isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    if isinstance(value, list | tuple):
        return tuple(_settings(item, rows) for item in value)
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, numbers.Real):
        return BatchSize(value) if value == rows else float(value)
    return "tensor" if tensors.is_tensor(value) else type(value).__name__


class BatchSize(float):
    """An argument that equals the batch size. It equals that number, and any other `BatchSize`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BatchSize) or float(self) == other

    __hash__ = None  # type: ignore[assignment]


def _site() -> OperationLine:
    for frame in layers.frames():
        if not (module := str(frame.f_globals.get("__name__"))).startswith(_PASSED_THROUGH):
            break
    return OperationLine(frame.f_code, frame.f_lineno, module)

"""The limits of a stored run, and a way to state and check the form of its JSON documents."""

from __future__ import annotations

import json
import math
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hapi_probe.errors import StoreError

# docs/format.md states these. Lowering one could lock somebody out of a run.
MAX_RANKS = 2**16
MAX_SEGMENTS = 100_000
MAX_STEPS = 10**11
MAX_VALUES = 2**48
MAX_CHUNK_BYTES = 2**26  # unless the chunk is a single row
MAX_EMPTY_ROWS = 2**22
MAX_JSON_BYTES = 2**27
MAX_JSON_ITEMS = 10_000_000
MAX_JSON_DEPTH = 100
MAX_COMPRESSION = 2**15  # zstd's own: a block takes 4 bytes or more, and holds at most 128 KiB

_short = reprlib.Repr()
_short.maxlevel, _short.maxstring = 2, 80


class UnreadableError(StoreError):
    """A file is within reach, and is damaged or of a newer format."""


def damaged(where: object, problem: str) -> StoreError:
    return UnreadableError(f"{where} is damaged: {problem}.")


@dataclass(frozen=True)
class Value:
    """A test of one value, and the words for what passes it."""

    description: str
    accepts: Callable[[Any], object]


@dataclass(frozen=True)
class Items:
    """A list of values of one form."""

    item: Form
    least: int = 0
    most: int = MAX_JSON_ITEMS


@dataclass(frozen=True)
class Named:
    """An object with any number of keys of one form, and values of another."""

    key: Value
    item: Form


# A dict gives an object's known fields, where a final "?" marks one that may be absent. A tuple
# gives the items of a list of fixed length.
Form = Value | Items | Named | dict[str, Any] | tuple[Any, ...]


def integer(least: int, most: int) -> Value:
    words = f"an integer from {least:,} to {most:,}"
    return Value(words, lambda value: type(value) is int and least <= value <= most)


def one_of(*choices: str) -> Value:
    return Value(f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)


def matching(description: str, pattern: str) -> Value:
    match = re.compile(pattern).fullmatch
    return Value(description, lambda value: isinstance(value, str) and match(value))


def or_null(form: Value) -> Value:
    return Value(f"{form.description} or null", lambda value: value is None or form.accepts(value))


TEXT = Value("a string", lambda value: isinstance(value, str))
FLAG = Value("true or false", lambda value: isinstance(value, bool))
TIME = Value("a Unix time", lambda value: type(value) in (int, float) and 0 <= value < 1e11)
STEP, RANK = integer(0, MAX_STEPS), integer(0, MAX_RANKS - 1)
COUNT, BYTES = integer(0, MAX_VALUES), integer(0, 2**63)


def decode(content: bytes, where: str) -> Any:
    """A JSON document, if it is within the limits."""
    # Counted before parsing: an item takes some thirty times its bytes in memory.
    if sum(map(content.count, (b",", b"[", b"{"))) > MAX_JSON_ITEMS:
        raise damaged(where, f"it has more than {MAX_JSON_ITEMS:,} items")
    too_deep = f"it is nested more than {MAX_JSON_DEPTH} deep"
    try:
        document = json.loads(content, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise damaged(where, too_deep) from None
    except ValueError as error:
        raise damaged(where, f"it is not JSON ({str(error)[:200]})") from None
    level: list[Any] = [[document]]
    for _ in range(MAX_JSON_DEPTH + 1):
        inside = (item for v in level for item in (v.values() if isinstance(v, dict) else v))
        if not (level := [item for item in inside if isinstance(item, (dict, list))]):
            return document
    raise damaged(where, too_deep)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def check(value: Any, form: Form, where: str, field: str = "") -> None:
    """Raise a StoreError that names the first field which does not have its form."""
    if isinstance(form, Value):
        if form.accepts(value):
            return
        expected = form.description
    elif isinstance(form, dict | Named):
        if isinstance(value, dict):
            return _check_object(value, form, where, field)
        expected = "an object"
    else:
        least, most = (form.least, form.most) if isinstance(form, Items) else (len(form),) * 2
        if isinstance(value, list) and least <= len(value) <= most:
            for n, item in enumerate(value):
                check(
                    item, form.item if isinstance(form, Items) else form[n], where, f"{field}[{n}]"
                )
            return
        expected = f"a list of {least if least == most else f'{least} to {most:,}'} items"
    name = f"`{field.lstrip('.')}`" if field else "its content"
    raise damaged(where, f"{name} is {_short.repr(value)}, and must be {expected}")


def _check_object(value: Any, form: dict[str, Any] | Named, where: str, field: str) -> None:
    if isinstance(form, Named):
        for key, item in value.items():
            check(key, form.key, where, f"{field}[...]")
            check(item, form.item, where, f"{field}[{key[:200]!r}]")
        return
    for name, inner in form.items():
        key = name.removesuffix("?")
        if key in value:
            check(value[key], inner, where, f"{field}.{key}")
        elif key == name:
            raise damaged(where, f"`{f'{field}.{key}'.lstrip('.')}` is missing")

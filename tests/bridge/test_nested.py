import collections
import dataclasses
import types
from collections.abc import Mapping

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hapi_probe.bridge import nested

pytestmark = [pytest.mark.fast, pytest.mark.compat]

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Forwarding(dict):
    __getattr__ = dict.__getitem__


class ReadOnly(Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


KINDS = [
    *(Pair, Frozen, Dotted, Forwarding, ReadOnly, dict, collections.OrderedDict),
    collections.UserDict,
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda **items: types.MappingProxyType(items),
]
SHAPES = st.recursive(
    st.integers(1000, 2000),
    lambda inner: st.tuples(st.sampled_from(KINDS), inner, inner),
    max_leaves=6,
)


def build(shape, change=float):
    if isinstance(shape, int):
        return change(shape)
    return shape[0](a=build(shape[1], change), b=build(shape[2], change))


def types_in(value):
    return type(value), [types_in(item) for item in (nested.items(value) or {}).values()]


@given(SHAPES)
def test_mapping_keeps_every_type_and_leaves_the_original_alone(shape):
    value = build(shape)
    negated = nested.map_leaves(lambda leaf: -leaf, value)
    assert nested.leaves(negated) == nested.leaves(build(shape, lambda n: -float(n)))
    assert types_in(negated) == types_in(value)
    assert nested.leaves(value) == nested.leaves(build(shape))
    assert nested.map_leaves(lambda leaf: leaf, value) is value


@pytest.mark.parametrize("kind", [Pair, Frozen, Dotted, Forwarding])
def test_attributes_follow_the_items(kind):
    assert nested.map_leaves(str, kind(a=1.5, b=[2])).b == ["2"]


def test_fields_come_as_hapi_feeds_them():
    sample = {"y": [1, 2], "x": Frozen(3, 4)}
    assert nested.fields(sample, whole_lists=True) == [(("x",), Frozen(3, 4)), (("y",), [1, 2])]
    assert [path for path, _ in nested.leaves(sample)] == [
        ("y", 0),
        ("y", 1),
        ("x", "a"),
        ("x", "b"),
    ]

"""Walking and rebuilding nested containers."""

import dataclasses
from collections import OrderedDict, namedtuple

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_compat.utils.tree import children, find_tensors, map_tensors, rebuild

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


def wrap(inner):
    mappings = st.dictionaries(st.sampled_from("abc"), inner)
    lists = st.lists(inner, max_size=3)
    return st.one_of(
        lists,
        lists.map(tuple),
        mappings,
        mappings.map(OrderedDict),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
    )


CONTAINERS = wrap(st.recursive(st.integers(0, 9).map(torch.tensor) | st.none() | st.just("text"), wrap, max_leaves=6))
seeded = settings(derandomize=True, max_examples=60, deadline=None)


@seeded
@given(CONTAINERS)
def test_rebuild_is_the_inverse_of_children(value):
    assert repr(rebuild(value, children(value))) == repr(value)


@seeded
@given(CONTAINERS)
def test_mapping_reaches_every_tensor_and_changes_nothing_else(value):
    before = repr(value)
    shifted = map_tensors(lambda tensor: tensor + 10, value)
    assert list(map(int, find_tensors(shifted))) == [int(tensor) + 10 for tensor in find_tensors(value)]
    assert len(find_tensors(value)) == before.count("tensor(")
    assert repr(map_tensors(lambda tensor: tensor - 10, shifted)) == repr(value) == before

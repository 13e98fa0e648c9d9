"""The registry of global patches: every entry is in use, and undoing one puts back what was there."""

import re
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_compat.utils import patches
from support import ROOT

NAMES = [name for name, value in vars(patches).items() if isinstance(value, patches.Patch)]


@pytest.fixture(scope="module")
def source():
    files = (path for path in ROOT.glob("src/**/*.py") if path.name != "patches.py")
    return "".join(path.read_text(encoding="utf-8") for path in files)


@pytest.mark.parametrize("name", NAMES)
def test_a_search_for_a_patch_finds_its_place(source, name):
    assert re.search(rf"\b{name}\b", source)


def make_patch():
    patch = patches.Patch(when="", target="", reason="")
    patches.PATCHES.remove(patch)
    return patch


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers())), st.integers(0, 5))
def test_undoing_restores_attributes_and_items(changes, kept):
    patch, owner, mapping = make_patch(), types.SimpleNamespace(a=0), {"a": 0}

    def apply(pairs):
        for name, value in pairs:
            patch.set_attribute(owner, name, value)
            patch.set_item(mapping, name, value)

    apply(changes[:kept])
    with patch.temporarily():
        apply(changes[kept:])
        assert vars(owner) == mapping == {"a": 0, **dict(changes)}
    assert vars(owner) == mapping == {"a": 0, **dict(changes[:kept])}
    patch.undo()
    assert vars(owner) == mapping == {"a": 0}
    assert not patch.is_applied


def test_an_inherited_method_is_inherited_again_after_the_undo():
    patch, cls = make_patch(), type("Names", (list,), {})
    patch.set_attribute(cls, "append", None)
    patch.undo()
    assert "append" not in vars(cls)


def test_what_a_descriptor_stores_is_restored():
    patch, function = make_patch(), lambda flag=True: flag
    with patch.temporarily():
        patch.set_attribute(function, "__defaults__", (False,))
        assert function() is False
    assert function() is True

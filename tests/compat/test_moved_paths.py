"""The table of old pickled paths is complete, and each of its entries leads somewhere."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from fabric_compat.utils import moved

INDEX = json.loads((Path(__file__).parent / "samples" / "release-1" / "pickles.json").read_text())
PICKLED_PATHS = sorted({path for sample in INDEX.values() for path in sample["globals"]})


def test_every_path_in_the_samples_resolves():
    pairs = (path.split(":") for path in PICKLED_PATHS)
    assert [f"{module}.{name}" for module, name in pairs if not hasattr(import_module(module), name)] == []


@pytest.mark.parametrize(("old", "new"), moved._MODULES.items())
def test_a_moved_module_has_a_stub_and_a_home(old, new):
    stub, home = import_module(f"fabric_compat.{old}"), import_module(f"fabric_compat.{new}")
    assert stub.__getattr__.args == (stub.__name__,)
    assert home.__name__ not in moved.MOVED_MODULES


@pytest.mark.parametrize(("old", "new"), moved._NAMES.items())
def test_a_moved_name_resolves_through_its_stub(old, new):
    (stub, old_name), (home, new_name) = (f"fabric_compat.{path}".rsplit(".", 1) for path in (old, new))
    assert getattr(import_module(stub), old_name) is getattr(import_module(home), new_name)

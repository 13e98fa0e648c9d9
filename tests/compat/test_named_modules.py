"""No linter follows a module or a field that the source names in a string, so these tests do."""

import dataclasses
import re
from importlib.util import find_spec

import pytest

from fabric_compat.config.releases import Release
from fabric_compat.legacy import paths
from fabric_compat.strategies import registry
from support import ROOT


def test_every_module_that_a_string_names_exists():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("src/**/*.py"))
    named = set(re.findall(r'"(fabric_compat(?:\._?[a-z][a-z_]*)+)"', source)) - {"fabric_compat.install"}
    assert len(named) > 5
    assert sorted(name for name in named if find_spec(name) is None) == []


def test_every_target_in_our_own_package_resolves():
    targets = {target for names in paths.old_modules().values() for target in names.values()}
    targets |= {rebinding.target for rebinding in paths.REBINDINGS.values()} | set(paths.PICKLE_STAND_INS.values())
    ours = [target for target in targets if target.startswith("fabric_compat.")]
    assert len(ours) > 40
    assert sorted(target for target in ours if paths.resolve(target) is None) == []


def test_rebindings_name_fields_of_a_release():
    fields = {field.name for field in dataclasses.fields(Release)}
    assert {rebinding.behaviour for rebinding in paths.REBINDINGS.values()} <= fields


@pytest.mark.parametrize("name", registry._HOMES)
def test_each_of_our_fabric_subclasses_is_found(name):
    assert registry.find_class_to_build("", name).__module__.startswith("fabric_compat.")

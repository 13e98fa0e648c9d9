"""The table of bridges and the checks on its rows."""

import pytest

from fabric_compat.bridges import bridge_call, bridge_name
from fabric_compat.bridges.table import list_bridges
from fabric_compat.diagnostics.notes import MESSAGES


@pytest.mark.parametrize("target", ["numpy.float", "numpy:", ":float", "numpy:a b", None])
def test_a_bad_target_is_refused(target):
    with pytest.raises(ValueError, match="needs a target such as"):
        bridge_name(target, use="`float`")


@pytest.mark.parametrize("when", ["verbose", None])
def test_a_call_needs_a_predicate(when):
    with pytest.raises(TypeError, match="a function of `args` and `kwargs`"):
        bridge_call("shapes:area", use="nothing", when=when)


def test_each_bridge_s_message_names_its_library():
    for bridge in list_bridges():
        assert bridge.library.title.lower() in MESSAGES[bridge.format_code()].lower(), bridge.old

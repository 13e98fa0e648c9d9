"""The bridges for PyYAML give what the old release gave."""

import pytest

from support.bridging import Replay, list_unused_bridges, read_recording


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    return Replay("pyyaml_uses", tmp_path_factory.mktemp("pyyaml"))


@pytest.mark.parametrize("name", read_recording("pyyaml_uses"))
def test_case_gives_the_recorded_value(replay, name):
    replay.check(name)


def test_every_bridge_is_used(replay):
    pytest.importorskip("yaml", minversion="6")  # An older version still has some of the names.
    assert list_unused_bridges("pyyaml", replay) == []

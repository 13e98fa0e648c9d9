"""The bridges for Pillow give what the old release gave."""

import pytest

from support.bridging import Replay, list_unused_bridges, read_recording


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    return Replay("pillow_uses", tmp_path_factory.mktemp("pillow"))


@pytest.mark.parametrize("name", read_recording("pillow_uses"))
def test_case_gives_the_recorded_value(replay, name):
    replay.check(name)


def test_every_bridge_is_used(replay):
    pytest.importorskip("PIL", minversion="13")  # An older version still has some of the names.
    assert list_unused_bridges("pillow", replay) == []

"""The bridges for the standard library give what Python 3.7 gave."""

import sys

import pytest

from support import run, write
from support.bridging import Replay, list_unused_bridges, read_recording

# The first version of Python that needs each of these bridges. Python 3.10 needs all the others.
NEEDED_FROM = {
    "inspect.getargspec": (3, 11),
    "random.sample(a_set, k)": (3, 11),
    "random.seed(numpy_integer_or_tuple)": (3, 11),
    "random.shuffle(x, random)": (3, 11),
    "dataclass_field: Config = Config()": (3, 11),
    "configparser.RawConfigParser.readfp": (3, 12),
    "configparser.SafeConfigParser": (3, 12),
    "imp": (3, 12),
    "random.randint(0, 10.0)": (3, 12),
    "pipes": (3, 13),
}


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    return Replay("stdlib_uses", tmp_path_factory.mktemp("stdlib"))


@pytest.mark.parametrize("name", read_recording("stdlib_uses"))
def test_case_gives_the_recorded_value(replay, name):
    replay.check(name)


def test_every_bridge_is_used(replay):
    not_needed = {old for old, version in NEEDED_FROM.items() if sys.version_info < version}
    assert set(list_unused_bridges("stdlib", replay)) == not_needed


@pytest.mark.parametrize("release", ["1.7", "2"])
def test_todays_calls_are_left_alone(tmp_path, release):
    program = """
        import collections, dataclasses, json, pickle, random

        class Default:
            __hash__ = None

            def __get__(self, instance, cls):
                return 3

        @dataclasses.dataclass
        class Augment:
            size: int = Default()
            shuffle = random.shuffle

        lists = [list(range(9)) for _ in range(3)]
        random.seed(4)
        pickle.loads(pickle.dumps(random.shuffle))(lists[0])
        Augment().shuffle(lists[1])
        random.Random(4).shuffle(lists[2])
        assert lists[0] == lists[1] == lists[2] and Augment().size == 3
        assert random.sample(range(1), 1) == [random.randint(0, 0)] == [random.randrange(1)]
        print("RESULT", json.dumps("Mapping" in vars(collections)))
    """
    finished = run("--lightning", release, write(tmp_path / "today.py", program), cwd=tmp_path)
    assert finished.result is False
    assert "FC6" not in finished.stderr

import os

import pytest

pytest.register_assert_rewrite("support")

from support import QUIET_ENVIRONMENT  # noqa: E402
from support.ranks import Ranks  # noqa: E402

os.environ.update(QUIET_ENVIRONMENT, TESTS_QUICK_EXIT="1")  # See `quick_exit.pth`.


@pytest.fixture(autouse=True)
def _restore_environment():
    """Lightning keeps the seed and the ranks in variables, which would reach the next test's processes."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def name_group(path):
    """The files of a folder below `tests/distributed` share their ranks. Any other file has its own."""
    return path.parent.name if path.parent.parent.name == "distributed" else path.stem


@pytest.fixture(scope="session")
def _launches():
    """The running `Ranks`, by group and count."""
    launches = {}
    yield launches
    for launch in launches.values():
        launch.stop()


@pytest.fixture(scope="module")
def ranks(request, _launches):
    """`ranks(2).run(function, *args)` returns the function's result on each of two real ranks."""
    group = name_group(request.path)
    for key in [key for key in _launches if key[0] != group]:
        _launches.pop(key).stop()
    return lambda count, env=None: _launches.setdefault((group, count), Ranks(count, env))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share one launch in one worker."""
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs.values()
        if any(definitions[-1].scope == "module" for definitions in fixtures):
            item.add_marker(pytest.mark.xdist_group(name_group(item.path)))

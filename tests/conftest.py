import os

import pytest

from support import QUIET_ENVIRONMENT

os.environ.update(QUIET_ENVIRONMENT)


@pytest.fixture(autouse=True)
def _restore_environment():
    """Lightning keeps the seed and the ranks in variables, which would reach the next test's processes."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share one launch in one worker."""
    for item in items:
        definitions = item._fixtureinfo.name2fixturedefs.values()
        if any(each[-1].scope == "module" for each in definitions):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))

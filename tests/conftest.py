import os

import pytest

pytest.register_assert_rewrite("support")

from support import PROGRAMS, QUIET_ENVIRONMENT, run  # noqa: E402

os.environ.update(QUIET_ENVIRONMENT)


@pytest.fixture(autouse=True)
def _restore_environment():
    """Lightning keeps the seed and the ranks in variables, which would reach the next test's processes."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="module")
def _engine_outcomes(request, tmp_path_factory):
    """One launch for every `case` of the module that has been selected."""
    specs = [getattr(item, "callspec", None) for item in request.session.items if item.module is request.module]
    cases = dict.fromkeys(spec.params["case"] for spec in specs if spec and "case" in spec.params)
    return run(PROGRAMS / "engine_cases.py", 2, *cases, cwd=tmp_path_factory.mktemp("engines"), timeout=590).result


@pytest.fixture
def outcome(_engine_outcomes, case):
    """What `programs/engine_cases.py` found for the test's `case`, on two processes."""
    found = _engine_outcomes[case]
    if str(found).startswith("Traceback"):
        pytest.fail(found, pytrace=False)
    return found


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share one launch in one worker."""
    for item in items:
        definitions = item._fixtureinfo.name2fixturedefs.values()
        if any(each[-1].scope == "module" for each in definitions):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))

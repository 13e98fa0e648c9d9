"""Every call that fitted the released interface still fits. Additions are allowed, and annotations are not compared."""

import json
import runpy
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "samples" / "release-1" / "interface.json").read_text())
RELEASED_OPTIONS = {name: usage for name, usage in RELEASED.items() if isinstance(usage, dict)}
RELEASED_NAMES = {name: parameters for name, parameters in RELEASED.items() if name not in RELEASED_OPTIONS}


@pytest.fixture(scope="module")
def describers():
    return runpy.run_path(str(HERE / "public_interface.py"))


def find_breaks(released, current):
    """Yield each way in which a call that fitted the `released` parameters fails, or means something else."""
    for position, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            kinds = [current_kind for _, current_kind, _ in current]
            if kind not in kinds or (kind == "VAR_POSITIONAL" and kinds.index(kind) != position):
                yield f"*{name} is gone or has moved"
        elif kind == "KEYWORD_ONLY":
            if not any([name, other, default] in current for other in (kind, "POSITIONAL_OR_KEYWORD")):
                yield f"{name} is gone or has another default"
        elif current[position : position + 1] != [[name, kind, default]]:
            yield f"{name} is gone, has moved or has another default"
    known = {name for name, _, _ in released}
    for name, kind, default in current:
        if name not in known and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def test_released_names_take_the_released_arguments(describers):
    current = describers["describe_names"]()
    assert sorted(RELEASED_NAMES.keys() - current.keys()) == []
    breaks = {
        name: list(find_breaks(parameters, current[name] or []))
        for name, parameters in RELEASED_NAMES.items()
        if parameters is not None
    }
    assert {name: reasons for name, reasons in breaks.items() if reasons} == {}


def test_released_attributes_have_not_become_methods(describers):
    current = describers["describe_names"]()
    assert [name for name, parameters in RELEASED_NAMES.items() if parameters is None and current.get(name)] == []


def test_commands_take_the_released_options(describers):
    current = describers["describe_commands"]()
    assert sorted(RELEASED_OPTIONS.keys() - current.keys()) == []
    for name, released in RELEASED_OPTIONS.items():
        usage = current[name]
        assert usage["values"] == released["values"], name
        assert usage["multiple"] or not released["multiple"], name
        assert released["required"] or not usage["required"], name
        assert not usage["choices"] or set() < set(released["choices"]) <= set(usage["choices"]), name


FIRST, SECOND = ["first", "POSITIONAL_OR_KEYWORD", None], ["second", "POSITIONAL_OR_KEYWORD", "1"]


@pytest.mark.parametrize(
    ("current", "is_broken"),
    [
        ([FIRST, SECOND, ["third", "KEYWORD_ONLY", "None"]], False),
        ([FIRST, SECOND, ["third", "KEYWORD_ONLY", None]], True),
        ([FIRST, ["second", "KEYWORD_ONLY", "1"]], True),
        ([FIRST, ["second", "POSITIONAL_OR_KEYWORD", "2"]], True),
        ([SECOND, FIRST], True),
        ([FIRST], True),
    ],
)
def test_the_comparison_allows_only_optional_additions(current, is_broken):
    assert any(find_breaks([FIRST, SECOND], current)) is is_broken

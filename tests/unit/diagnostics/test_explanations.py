"""The entries that `fabric-compat explain FC101` prints."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import fabric_compat
from fabric_compat.cli import main
from fabric_compat.diagnostics.explanations import read_entries
from fabric_compat.diagnostics.notes import MESSAGES


def explain(*words):
    return CliRunner().invoke(main, ["explain", *words], catch_exceptions=False)


def test_every_code_has_one_entry_and_every_entry_a_code():
    assert sorted(code for entry in read_entries() for code in entry.codes) == sorted(MESSAGES)


def test_every_code_in_the_source_is_known():
    package = Path(fabric_compat.__file__).parent
    for path in [*package.rglob("*.py"), *package.rglob("*.md")]:
        assert set(re.findall(r"\bFC\d{3}\b", path.read_text(encoding="utf-8"))) <= set(MESSAGES), path


def test_an_entry_has_two_to_five_sentences():
    for entry in read_entries():
        prose = re.sub(r"`[^`]*`", "code", entry.text)
        assert 2 <= len(re.findall(r"\.(?: |$)", prose)) <= 5, entry.codes


def test_explain_prints_each_entry_with_its_message():
    first, second = explain("fc101", "FC640").stdout.split("\n\nFC640: ")
    assert first.startswith("FC101: The `gpus` argument was removed\n\nLightning 2 rejects `gpus=`")
    assert second.endswith("\n\nMessage: `...` was removed from NumPy. Use ...\n")
    assert "#" not in explain("FC114").stdout  # The last entry of a section ends before the next heading.


@pytest.mark.parametrize("code", ["FC999", "FC1", "gpus", ""])
def test_an_unknown_code_is_refused(code):
    result = explain(code)
    assert result.exit_code == 2
    assert f"{code!r} is not a code" in result.stderr

"""The examples in `--help`."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

from fabric_compat.cli import main
from fabric_compat.cli._examples import EXAMPLES


def list_commands(command=main, words=""):
    yield words, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_commands(subcommand, f"{words} {name}".strip())


COMMANDS = dict(list_commands())


def test_the_examples_are_those_of_the_commands():
    assert set(EXAMPLES) == set(COMMANDS)


@pytest.mark.parametrize("words", COMMANDS)
def test_help_has_examples_that_parse(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path, tmp_path / "old", tmp_path / "new"):
        folder.mkdir(exist_ok=True)
        (folder / "train.py").touch()
    called = []
    for name, command in COMMANDS.items():
        if not isinstance(command, click.Group):
            monkeypatch.setattr(command, "callback", lambda _name=name, **options: called.append(_name))

    text = CliRunner().invoke(main, [*words.split(), "--help"]).stdout
    examples = re.findall(r"^ +fabric-compat (.*)", text.partition("Examples:")[2], re.MULTILINE)
    assert examples and examples == list(EXAMPLES[words].values())
    for example in examples:
        result = CliRunner().invoke(main, shlex.split(example), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert called.pop().startswith(words)


@pytest.mark.parametrize(("words", "place"), [("run --epochs 2 train.py", "its name"), ("verify --epochs 2", "`--`")])
def test_an_unknown_option_gets_advice_without_the_examples(words, place):
    assert CliRunner().invoke(main, words.split()).stderr.endswith(f"The script's own options go after {place}.\n")

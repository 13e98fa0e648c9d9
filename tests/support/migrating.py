"""Calling `check` and `migrate` in this process, which is quick because they import no torch."""

import textwrap

from click.testing import CliRunner

from fabric_compat.cli import main


def command(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def tidy(source):
    return textwrap.dedent(source).lstrip("\n")

"""Calling `check` and `migrate` in this process, which is quick because they import no torch."""

import json
import re
import textwrap

from click.testing import CliRunner

from fabric_compat.cli import main


def command(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def list_findings(*words):
    return json.loads(command("check", "--format", "json", *words).stdout)


def without_helpers(text):
    """Return a migrated script without the helpers that were written into it."""
    return re.sub(r"# Helpers that keep the behaviour.*?# End of the helpers\.\n\n\n", "", text, flags=re.DOTALL)


def tidy(source):
    return textwrap.dedent(source).lstrip("\n")

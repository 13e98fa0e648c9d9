"""`fabric-compat migrate`."""

from __future__ import annotations

from typing import Any

import click

from fabric_compat.cli._check import finish, plan_migration, source_options
from fabric_compat.cli._common import format_count


@click.command()
@source_options
@click.option("--write", is_flag=True, help="Change the files, instead of printing a diff.")
def migrate(write: bool, **options: Any) -> None:
    """Rewrite these files and folders for plain Fabric. What cannot be rewritten gets a TODO comment.

    Exits with 0 if nothing is left to do by hand, 1 if something is, and 2 after an error.
    """
    from fabric_compat.migrate.outcome import FAILURES, describe_error
    from fabric_compat.migrate.report import as_text, diff, renumber_lines

    result, pins = plan_migration(**options)
    left, changed = [], 0
    for outcome in result.outcomes:
        document, by_hand = outcome.document, [line for line in outcome.lines if not line.is_fixable]
        try:
            text = outcome.rewritten()
        except FAILURES as error:
            result.errors[document.path] = describe_error(error)
            continue
        if text != document.text and not write:
            # As bytes, so that the diff applies to the file whatever its encoding and line ends.
            encoding = "utf-8" if document.mark else document.encoding
            click.echo(diff(document.path, document.text, text).encode(encoding, "replace"), nl=False)
        elif text != document.text:
            try:
                document.write(text)
            except (OSError, UnicodeError) as error:
                result.errors[document.path] = f"it cannot be written ({getattr(error, 'strerror', error)})"
                continue
            by_hand = renumber_lines(by_hand, document.text, text)
        changed += text != document.text
        left += by_hand
    for line in as_text([*left, *pins]):
        click.echo(line, err=not write)
    done = (
        f"changed {format_count(changed, 'file')}"
        if write
        else f"would change {format_count(changed, 'file')}{' with --write' * bool(changed)}"
    )
    finish(
        result,
        f"{done}; {format_count(len(left) + len(pins), 'finding')} left to do by hand",
        has_findings=bool(left or pins),
    )

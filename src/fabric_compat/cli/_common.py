"""What the commands share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import click

from fabric_compat.releases import DEFAULT, Choice, Release, release_named

lightning_option = click.option(
    "--lightning",
    metavar="RELEASE",
    help="Whose behaviour to give the program: 1.5 to 1.9, 2 or default. Without it, the project's files decide.",
)


@contextmanager
def short_errors() -> Iterator[None]:
    """Report a bad value in one line, without a traceback."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError) as error:
        failure = click.ClickException(str(error))
        failure.exit_code = 2  # type: ignore[misc]
        raise failure from None


def requested(lightning: str | None) -> Choice | None:
    return None if lightning is None else Choice(release_named(lightning, "--lightning"), "from --lightning")


def describe(choice: Choice) -> str:
    return f"{_title(choice.release)} ({choice.reason})"


def _title(release: Release) -> str:
    return "the default behaviour" if release is DEFAULT else f"the behaviour of Lightning {release.name}"

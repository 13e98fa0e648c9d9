"""What the commands share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import click

from fabric_compat.config.releases import ReleaseChoice, release_named

lightning_option = click.option(
    "--lightning",
    metavar="RELEASE",
    help="Whose behaviour to give the program: 1.0 to 1.9, 2 or default. Without it, the project's files decide.",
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


@contextmanager
def show_progress(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar by some bytes. The bar is on stderr, and only if that is a terminal."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console, columns = Console(stderr=True), (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        yield partial(bar.advance, bar.add_task(what, total=total))


class PassesArguments(click.Command):
    """A command whose unknown options were probably meant for the user's script. Its epilog says where they go."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            advice = (self.epilog or "").partition("\n\n")[0]  # The examples follow.
            raise click.UsageError(f"{error.format_message()} {advice}", ctx) from None


def parse_release_option(lightning: str | None) -> ReleaseChoice | None:
    return None if lightning is None else ReleaseChoice(release_named(lightning, "--lightning"), "from --lightning")


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

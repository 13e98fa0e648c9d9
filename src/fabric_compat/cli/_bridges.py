"""The `--bridges` option of `run`, `check` and `migrate`."""

from __future__ import annotations

import click

from fabric_compat.bridges.table import load_users_bridges


def _load_files(context: click.Context, option: click.Parameter, files: tuple[str, ...]) -> tuple[str, ...]:
    """Run each file now, so that a mistake in it is reported before the program starts."""
    for file in files:
        try:
            load_users_bridges(file)
        except Exception as error:
            raise click.BadParameter(f"{file} raised {type(error).__name__}: {error}") from None
    return files


bridges_option = click.option(
    "--bridges",
    metavar="FILE",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    callback=_load_files,
    help="A Python file that registers bridges of your own. It is run.",
)

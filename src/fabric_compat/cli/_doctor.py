"""`fabric-compat doctor`."""

from __future__ import annotations

from pathlib import Path

import click

from fabric_compat.cli._common import lightning_option, parse_release_option, short_errors
from fabric_compat.config.project import escape
from fabric_compat.config.releases import choose_release


@click.command()
@click.argument("path", default=".", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@lightning_option
def doctor(path: Path, lightning: str | None) -> None:
    """Compare this environment with the pins of the project at PATH, which is a folder or a script.

    Ends with a pip command that installs the project's packages without downgrading torch or Lightning.
    Nothing is installed, and none of the project's code runs.
    """
    from fabric_compat.doctor.report import find_scripts, write_report

    with short_errors():
        choice = parse_release_option(lightning)
    scripts = find_scripts(path)
    # For a script, `run` also looks upwards from the current folder.
    folders = [path] if path.is_dir() else [path.parent, Path.cwd()]
    try:
        release = (choice or choose_release(folders=folders, read_pins=True, scripts=scripts)).describe()
    except ValueError as error:
        release = f"none, so `run` would stop: {error}"
    for line in write_report(folders, scripts, release):
        click.echo(escape(line))

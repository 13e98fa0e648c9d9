"""`fabric-compat check`, and what `migrate` shares with it."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import click

from fabric_compat.cli._bridges import bridges_option
from fabric_compat.cli._common import format_count, lightning_option, parse_release_option, short_errors
from fabric_compat.config.project import format_path
from fabric_compat.utils.suggest import suggest_nearest

if TYPE_CHECKING:
    from fabric_compat.migrate.pins import StalePin
    from fabric_compat.migrate.plan import MigrationPlan

_NOT_CODE = (".cfg", ".in", ".ini", ".json", ".lock", ".md", ".sh", ".toml", ".txt", ".yaml", ".yml")
F = TypeVar("F", bound=Callable[..., object])


def source_options(command: F) -> F:
    options = (
        click.argument("paths", metavar="PATH...", nargs=-1, required=True),
        lightning_option,
        bridges_option,
        click.option(
            "--to",
            type=click.Choice(["fabric", "lite"]),
            default="fabric",
            help="Plain Lightning 2 (the default), or `fabric_compat.Lite`.",
        ),
        click.option(
            "--select", metavar="CODES", multiple=True, help="Only these codes, or beginnings of codes: FC101,FC5."
        ),
        click.option("--ignore", metavar="CODES", multiple=True, help="Not these codes, or beginnings of codes."),
        click.option("--jobs", type=click.IntRange(1), help="The most processes to use; by default, all cores."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def plan_migration(
    paths: tuple[str, ...],
    lightning: str | None,
    to: Literal["fabric", "lite"],
    select: tuple[str, ...],
    ignore: tuple[str, ...],
    bridges: object,
    jobs: int | None,
    rewrites: bool = False,
) -> tuple[MigrationPlan, list[StalePin]]:
    """Return the plan for the source files, and the findings in the project's pins. `bridges` are already loaded."""
    from fabric_compat.migrate.pins import find_stale_pins
    from fabric_compat.migrate.plan import plan
    from fabric_compat.migrate.project.config import Selection, clear_caches, codes

    clear_caches()
    with short_errors():
        places = [_resolve_existing(path) for path in paths]
        selection = Selection(parse_release_option(lightning), codes(select, "--select"), codes(ignore, "--ignore"))
        others = [place for place in places if place.suffix.lower() in _NOT_CODE and place.is_file()]
        result = plan([place for place in places if place not in others], to, selection, rewrites=rewrites, jobs=jobs)
        documents = result.project.documents
        seeds = [documents[seed].file.path for program in result.results for seed in program.group.seeds]
        folders = sorted({path.parent for path in (*seeds, *others)})
        is_old = any(program.group.uses_lite or program.choice.release.has_old_trainer for program in result.results)
        pins = [
            pin for pin in find_stale_pins(folders, is_old=is_old) if selection.includes(pin.line.code, pin.line.path)
        ]
    for path, reason in sorted(result.project.skipped.items()):
        click.echo(f"fabric-compat: {format_path(path)} was not read: {reason}.", err=True)
    for path in others:
        click.echo(
            f"fabric-compat: {format_path(path)} is not Python, so only pins of Lightning are looked for", err=True
        )
    for choice in result.choices:
        choice.announce()
    return result, pins


def _resolve_existing(text: str) -> Path:
    path = Path(os.path.abspath(text))
    if not os.path.exists(path):
        beside = (
            [os.path.join(os.path.dirname(text), entry) for entry in os.listdir(path.parent)]
            if os.path.isdir(path.parent)
            else []
        )
        raise ValueError(f"There is no file or folder {text!r}. {suggest_nearest(text, beside) or ''}".strip())
    if not (path.is_dir() or path.is_file()):
        raise ValueError(f"{text!r} is neither a file nor a folder.")
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def finish(result: MigrationPlan, summary: str, *, has_findings: bool) -> None:

    for path, reason in sorted(result.errors.items()):
        click.echo(f"Error: {format_path(path)} was left out: {reason.rstrip('.')}.", err=True)
    click.echo(f"fabric-compat: {summary}", err=True)
    raise SystemExit(2 if result.errors else int(has_findings))


@click.command()
@source_options
@click.option(
    "--format",
    "style",
    type=click.Choice(["text", "json", "github", "sarif"]),
    default="text",
    help="How to print the findings.",
)
def check(style: str, **options: Any) -> None:
    """List every legacy use in these files and folders, without running them.

    Exits with 0 if there is none, 1 if there are some, and 2 after an error.
    """
    from fabric_compat.migrate.report import FORMATS

    result, pins = plan_migration(**options)
    lines = [*result.lines, *(pin.line for pin in pins)]
    click.echo("".join(f"{text}\n" for text in FORMATS[style](lines)), nl=False)
    fixable = sum(line.is_fixable for line in lines)
    advice = f"; `fabric-compat migrate` fixes {fixable}" if fixable else ""
    finish(
        result,
        f"{format_count(len(lines), 'finding')} in {format_count(len(result.project.asked), 'file')}{advice}",
        has_findings=bool(lines),
    )

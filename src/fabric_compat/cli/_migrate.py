"""`fabric-compat migrate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from fabric_compat.cli._check import finish, plan_migration, source_options
from fabric_compat.cli._common import format_count
from fabric_compat.config.project import format_path

if TYPE_CHECKING:
    from pathlib import Path

    from fabric_compat.migrate.pins import StalePin
    from fabric_compat.migrate.plan import MigrationPlan
    from fabric_compat.migrate.writing import Change


@click.command()
@source_options
@click.option("--write", is_flag=True, help="Change the files, instead of printing a diff.")
@click.option("--update-pins", is_flag=True, help="Also update the project's pins of Lightning and torchmetrics.")
def migrate(write: bool, update_pins: bool, **options: Any) -> None:
    """Rewrite these files and folders for plain Lightning 2. What cannot be rewritten gets a TODO comment.

    Exits with 0 if nothing is left to do by hand, 1 if something is, and 2 after an error.
    """
    from fabric_compat.migrate.changes import build_change_sets
    from fabric_compat.migrate.report import as_text

    plan, pins = plan_migration(**options, rewrites=True)
    sets, withheld = build_change_sets(plan)
    left = []
    changed: set[Path] = set()
    for found in sets:
        changes = [*(module for module in found.helpers if module.path not in changed), *found.changes]
        if is_applied := _apply(changes, plan, write):
            changed |= {change.path for change in changes}
        else:
            withheld += [change.path for change in found.changes if change.path not in plan.errors]
        left += found.left_after if write and is_applied else found.left_before
    if update_pins and (changes := _plan_pin_changes(pins, plan)) and _apply(changes, plan, write):
        changed |= {change.path for change in changes}
        pins = [pin for pin in pins if not pin.is_editable]
    left = [*sorted(left), *(pin.line for pin in pins)]
    for line in as_text(left):
        click.echo(line, err=not write)
    if withheld:
        names = ", ".join(map(format_path, withheld[:5])) + ", ..." * (len(withheld) > 5)
        click.echo(f"fabric-compat: linked files change together, so these stay as they are: {names}", err=True)
    files = format_count(len(changed), "file")
    done = f"changed {files}" if write else f"would change {files}{' with --write' * bool(changed)}"
    finish(plan, f"{done}; {format_count(len(left), 'finding')} left to do by hand", has_findings=bool(left))


def _apply(changes: list[Change], plan: MigrationPlan, write: bool) -> bool:
    """Write the changes or print them. Return whether that worked, and add the reason to the plan's errors if not."""
    from fabric_compat.migrate.diffs import format_diff
    from fabric_compat.migrate.writing import WriteError, write_together

    if not write:
        click.echo(b"".join(map(format_diff, changes)), nl=False)
        return True
    try:
        write_together(changes)
    except WriteError as error:
        plan.errors[error.path] = str(error)
        return False
    return True


def _plan_pin_changes(pins: list[StalePin], plan: MigrationPlan) -> list[Change]:
    """A pin selects the release, so it stays for as long as any file that it speaks for is not migrated."""
    from fabric_compat.migrate.analysis.triage import names_lightning
    from fabric_compat.migrate.pins import find_old_torch, update_pins

    project = plan.project
    others = (item for path, item in project.documents.items() if not project.is_asked(path))
    unread = [item for item in others if names_lightning(item.text) and not project.selection.excludes(item.file.path)]
    if pins and (plan.errors or unread):
        click.echo("fabric-compat: the pins stay until the whole project is migrated without an error", err=True)
        return []
    for pin in find_old_torch(sorted({pin.pin.path.parent for pin in pins})):
        click.echo(f"fabric-compat: Lightning 2.6 needs torch 2.1 or later, so also raise {pin}", err=True)
    needs_fabric = any(result.group.uses_lite for result in plan.results) or any(
        "lightning.fabric" in document.text for document in project.documents.values()
    )
    return update_pins([pin for pin in pins if not project.is_outside(pin.pin.path)], needs_fabric=needs_fabric)

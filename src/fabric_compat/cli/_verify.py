"""`fabric-compat verify`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fabric_compat.cli._bridges import bridges_option
from fabric_compat.cli._common import PassesArguments, lightning_option, parse_release_option, short_errors
from fabric_compat.config.releases import ReleaseChoice, choose_release
from fabric_compat.config.settings import Overrides

if TYPE_CHECKING:
    from fabric_compat.verify.running import Launch, Trace

_MAX_FINDINGS = 8
_PLACE = click.Path(exists=True, path_type=Path)


@click.command(cls=PassesArguments, epilog="The script's own options go after `--`.")
@lightning_option
@click.option(
    "--steps", type=click.IntRange(1), default=20, show_default=True, help="Stop after this many optimizer steps."
)
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="For generators that the programs do not seed."
)
@click.option(
    "--tolerance", type=click.FloatRange(0), default=0.0, help="The relative difference to accept; none by default."
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=600.0,
    show_default=True,
    help="Seconds to wait for each step.",
)
@click.option("--accelerator", metavar="NAME", help="Replace that of both programs, as `run` does: cpu, gpu, ...")
@click.option("--devices", metavar="DEVICES", help="Replace those of both programs: a count, indices or auto.")
@click.option("--strategy", metavar="NAME", help="Replace that of both programs: ddp, ddp_spawn, ...")
@click.option("--precision", metavar="NAME", help="Replace that of both programs: 32, 64, 16, bf16, ...")
@click.option("--trust-checkpoints", is_flag=True, help="Let the old program unpickle anything.")
@bridges_option
@click.argument("old", type=_PLACE)
@click.argument("new", type=_PLACE)
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def verify(
    old: Path,
    new: Path,
    args: tuple[str, ...],
    lightning: str | None,
    steps: int,
    seed: int,
    tolerance: float,
    timeout: float,
    trust_checkpoints: bool,
    bridges: Sequence[str],
    **flags: str | None,
) -> None:
    """Run OLD through `run` and NEW on plain Lightning 2, and compare their batches, losses and weights at each step.

    Give two scripts, with their arguments after `--`. Or give two checkouts, with the script and its arguments after
    `--`. Exits with 0 if they train alike, 1 if they do not, and 2 if that cannot be told.
    """
    from fabric_compat.translate.overrides import parse_overrides
    from fabric_compat.verify.running import Launch, trace

    with short_errors():
        overrides = parse_overrides(Overrides(**flags))  # type: ignore[arg-type]
        (old_words, old_folder), (new_words, new_folder) = (_build_command(side, args) for side in (old, new))
        if old.is_dir() != new.is_dir():
            raise ValueError(f"Give two scripts or two folders, not {old} and {new}.")
        script = old_folder / old_words[0]
        folders = [script.resolve().parent, old_folder]
        scripts = _find_scripts(old_words, old_folder)
        choice = parse_release_option(lightning) or choose_release(folders=folders, read_pins=True, scripts=scripts)
        choice.announce()
        # So that the programs are ended too.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        run = ["-m", "fabric_compat", "run", "--lightning", choice.release.name]
        run += [f"--{name}={value}" for name, value in flags.items() if value is not None]
        run += [*(f"--bridges={path}" for path in bridges), *["--trust-checkpoints"] * trust_checkpoints]
        old_launch = Launch([*run, *old_words], old_folder, False, choice.release.name)
        new_launch = Launch(new_words, new_folder, True, choice.release.name, overrides)
        explain = partial(_show_findings, old, new, choice, old_words if old.is_dir() else [])
        code = _compare(lambda launch: trace(launch, steps, seed, timeout), old_launch, new_launch, tolerance, explain)
    raise SystemExit(code)


def _find_scripts(words: list[str], folder: Path) -> list[Path]:
    from fabric_compat.config.sources import find_script

    is_module = words[0] == "-m"
    return find_script("".join(words[1:2]) if is_module else words[0], is_module, folder)


def _build_command(place: Path, args: tuple[str, ...]) -> tuple[list[str], Path]:
    if not place.is_dir():
        return [str(place.absolute()), *args], Path.cwd()
    if not args or not (args[0] == "-m" or (place / args[0]).is_file()):
        problem = f"There is no script {args[0]!r} in {place}" if args else f"{place} is a folder"
        raise ValueError(f"{problem}. Name the script from the checkout's root: `verify OLD NEW -- train.py`.")
    return list(args), place.resolve()


def _compare(
    trace: Callable[[Launch], Trace],
    old_launch: Launch,
    new_launch: Launch,
    tolerance: float,
    explain: Callable[[tuple[str, ...]], None],
) -> int:
    from fabric_compat.verify.comparing import find_first_difference, length, table

    old = trace(old_launch)
    if old.failure or not old.steps:
        raise ValueError(f"The old program {old.failure or 'made no optimizer step, so there is nothing to compare.'}")
    new = trace(new_launch)
    difference = find_first_difference(old, new, tolerance)
    if difference is None and not new.failure:
        click.echo("\n".join(table(length(old), [])))
        click.echo(f"The programs train alike: {length(old)} step(s) on {len(old.steps)} rank(s).")
        for warning in new.bridged:
            click.echo(f"The new program was given the old random draws, and by itself draws others, at {warning}.")
        return 0
    if difference is None or (new.failure and difference.step > min(map(len, new.steps.values()), default=0)):
        click.echo(f"The new program failed after {length(new)} step(s): it {new.failure}")
        explain(())
        return 1
    again = trace(old_launch)
    if again.failure:
        click.echo("The old program is not repeatable. If it reads what the new one has written, use two checkouts.")
        click.echo(f"The second time, it {again.failure}")
        return 2
    itself = find_first_difference(old, again, tolerance)
    if itself is not None and itself.step <= difference.step:
        click.echo("\n".join(table(itself.step - 1, itself.rows)))
        click.echo(f"The old program is not repeatable: two runs of it differ at step {itself.step}.")
        click.echo("Remove what is random or left over from an earlier run, or pass --tolerance.")
        return 2
    click.echo("\n".join(table(difference.step - 1, difference.rows)))
    click.echo(f"The first difference is at step {difference.step}.\nLikely cause: {difference.cause}.")
    if difference.tensor:
        click.echo(f"The first tensor that differs is {difference.tensor}.")
    for warning in (warning for warning in old.bridged if warning.partition(" FC")[2] not in str(new.bridged)):
        click.echo(f"The old program was given an old result by a bridge, at {warning}.")
    explain(difference.codes)
    return 1


def _show_findings(old: Path, new: Path, choice: ReleaseChoice, words: list[str], codes: tuple[str, ...]) -> None:
    """Print what is left to do in the new program, and the old program's findings that have one of these codes."""
    from fabric_compat.config.sources import read_program
    from fabric_compat.migrate.plan import plan
    from fabric_compat.migrate.project.config import Selection
    from fabric_compat.migrate.report import Line, as_text
    from fabric_compat.utils.syntax import MAIN_GUARD

    def list_findings(side: Path) -> list[Line]:
        """Leave out the folder's other scripts. Its other modules stay, because a configuration may name them."""
        result = plan([side.resolve()], "fabric", Selection(choice))
        if not words:
            return list(result.lines)
        own, documents = read_program(_find_scripts(words, side)), result.project.documents
        others = {path for path, each in documents.items() if path not in own and MAIN_GUARD.search(each.text)}
        return [line for line in result.lines if line.path not in others]

    left, found = list_findings(new), list_findings(old)
    lines = sorted((line for line in left if not line.is_advice), key=lambda line: not line.code.startswith(codes))
    lines += [line for line in found if line.code.startswith(codes) and line.is_fixable]
    if lines:
        click.echo("\n".join(["These findings could explain it:", *as_text(lines[:_MAX_FINDINGS])]))
    if len(lines) > _MAX_FINDINGS:
        click.echo(f"`fabric-compat check` lists the other {len(lines) - _MAX_FINDINGS}.")

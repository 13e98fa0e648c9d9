"""`fabric-compat explain`."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

import click

from fabric_compat.cli._common import lightning_option, parse_release_option, short_errors
from fabric_compat.config.releases import DEFAULT, Release, ReleaseChoice, choose_release, release_named
from fabric_compat.diagnostics.notes import Note


@click.command()
@lightning_option
@click.option("--accelerator", metavar="NAME", help="cpu, gpu, cuda, mps, tpu or auto.")
@click.option("--strategy", metavar="NAME", help="A strategy's name in any release.")
@click.option("--devices", metavar="DEVICES", help="A count (2), indices (0,1) or auto.")
@click.option("--num-nodes", "--num_nodes", metavar="COUNT", help="The number of machines.")
@click.option("--precision", metavar="NAME", help="64, 32, 16 or bf16.")
@click.option("--plugins", metavar="NAME", help="A strategy's name, as 1.5 and 1.6 accepted it here.")
@click.option("--gpus", metavar="DEVICES", help="A count (2), indices (0,1) or -1 for all.")
@click.option("--tpu-cores", "--tpu_cores", metavar="CORES", help="A count (8) or one core (3,).")
@click.option("--trainer", is_flag=True, help="These are the Trainer's arguments. Give any other as NAME=VALUE.")
@click.argument("others", nargs=-1, metavar="[CODE | NAME=VALUE...]")
def explain(lightning: str | None, trainer: bool, others: tuple[str, ...], **flags: str | None) -> None:
    """Print today's call that is equivalent to old arguments, and what changed. Given a code, explain that warning."""
    given = {name: _parse_literal(text) for name, text in flags.items() if text is not None}
    with short_errors():
        if others and not trainer:
            click.echo("\n\n".join(map(_explain_code, others)))
            return
        choice = parse_release_option(lightning) or choose_release()
        if trainer:
            given |= dict(map(_parse_assignment, others))
            choice = choice if choice.release is not DEFAULT else _choose_trainer_release(given)
        call, notes = (_translate_trainer if trainer else _translate_lite)(given, choice.release)
    choice.announce()
    click.echo(call)
    for note in notes:
        click.echo(f"# {note}")


def _translate_lite(given: dict[str, object], release: Release) -> tuple[str, Sequence[Note]]:
    from fabric_compat.translate.result import LegacyArguments
    from fabric_compat.translate.steps import translate_arguments

    translation = translate_arguments(LegacyArguments().change(**given), release)
    return str(translation.arguments), translation.notes


def _translate_trainer(given: dict[str, object], release: Release) -> tuple[str, Sequence[Note]]:
    from fabric_compat.translate.trainer import translate_trainer

    translation = translate_trainer(given, release)
    return str(translation), translation.notes


def _choose_trainer_release(given: dict[str, object]) -> ReleaseChoice:
    from fabric_compat.config.trainer_spellings import find_release_accepting

    return ReleaseChoice(release_named(find_release_accepting(given) or "1.9"), "the newest with these arguments")


def _explain_code(code: str) -> str:
    from fabric_compat.diagnostics.explanations import explain_code

    if "=" in code:
        raise ValueError(f"{code!r} is an argument of the Trainer. Add --trainer.")
    return explain_code(code)


def _parse_assignment(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} has no value. Write an argument as NAME=VALUE, such as num_processes=2.")
    try:
        return name, value if re.fullmatch(r"[\d,]*,\d*", value) else ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _parse_literal(text: str | None) -> object:
    if text is None or text == "None":
        return None
    return int(text) if text.removeprefix("-").isdecimal() else text

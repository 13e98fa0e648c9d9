"""`fabric-compat explain`."""

from __future__ import annotations

import click

from fabric_compat.cli._common import announce, lightning_option, parse_release_option, short_errors
from fabric_compat.config.releases import choose_release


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
def explain(lightning: str | None, **flags: str | None) -> None:
    """Print the Fabric call that is equivalent to these old arguments, and what changed."""
    from fabric_compat.translate.result import LegacyArguments
    from fabric_compat.translate.steps import translate_arguments

    with short_errors():
        choice = parse_release_option(lightning) or choose_release()
        draft = LegacyArguments().change(**{name: _parse_literal(text) for name, text in flags.items()})
        translation = translate_arguments(draft, choice.release)
    announce(choice)
    click.echo(translation.arguments)
    for note in translation.notes:
        click.echo(f"# {note}")


def _parse_literal(text: str | None) -> object:
    if text is None or text == "None":
        return None
    return int(text) if text.removeprefix("-").isdecimal() else text

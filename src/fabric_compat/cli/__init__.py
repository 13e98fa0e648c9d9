"""The `fabric-compat` command. Each subcommand imports its work only when it runs."""

import click

from fabric_compat.cli._check import check
from fabric_compat.cli._checkpoint import checkpoint
from fabric_compat.cli._convert import convert
from fabric_compat.cli._doctor import doctor
from fabric_compat.cli._examples import add_examples
from fabric_compat.cli._explain import explain
from fabric_compat.cli._migrate import migrate
from fabric_compat.cli._run import run
from fabric_compat.cli._verify import verify

__all__: list[str] = []


@click.group(
    commands=[run, doctor, explain, check, migrate, verify, convert, checkpoint],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="fabric-compat")
def main() -> None:
    """Run programs written for PyTorch Lightning 1.x on Lightning 2, or move them there."""


add_examples(main)

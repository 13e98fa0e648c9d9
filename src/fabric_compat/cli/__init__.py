"""The `fabric-compat` command. Each subcommand imports its work only when it runs."""

import click

from fabric_compat.cli._explain import explain
from fabric_compat.cli._run import run

__all__: list[str] = []


@click.group(commands=[run, explain], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fabric-compat")
def main() -> None:
    """Run programs written for LightningLite on Lightning Fabric 2."""

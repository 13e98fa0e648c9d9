"""`fabric-compat run`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import click

from fabric_compat.cli._bridges import bridges_option
from fabric_compat.cli._common import PassesArguments, lightning_option, parse_release_option, short_errors
from fabric_compat.config.releases import choose_release
from fabric_compat.config.settings import Overrides, SpeedOptions, add_bridge_files
from fabric_compat.utils.suggest import suggest_nearest


@click.command(
    cls=PassesArguments,
    epilog="The script's own options go after its name.",
    context_settings={"allow_interspersed_args": False},
)
@lightning_option
@click.option("--accelerator", metavar="NAME", help="Replace the script's: cpu, gpu, cuda, mps, tpu or auto.")
@click.option("--devices", metavar="DEVICES", help="Replace the script's: a count (2), indices (0,1) or auto.")
@click.option("--strategy", metavar="NAME", help="Replace the script's: ddp, ddp_spawn, deepspeed_stage_2, ...")
@click.option("--precision", metavar="NAME", help="Replace the script's: 32, 64, 16, bf16, bf16-true, ...")
@click.option("--num-nodes", "--num_nodes", metavar="COUNT", help="Replace the script's number of machines.")
@click.option("--trust-checkpoints", is_flag=True, help="Let `load` and `torch.load` unpickle anything.")
@bridges_option
@click.option("--compile", is_flag=True, help="Apply torch.compile to each model in `setup`.")
@click.option("--prefetch", is_flag=True, help="Copy the next batch to the GPU on a side stream.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    lightning: str | None, trust_checkpoints: bool, is_module: bool, script: str, args: tuple[str, ...], **flags: Any
) -> None:
    """Run SCRIPT as `python` would, with the old import paths."""
    from fabric_compat.config.sources import find_script
    from fabric_compat.diagnostics.warning import is_rank_zero
    from fabric_compat.runner.installing import publish
    from fabric_compat.runner.script import exec_python

    with short_errors():
        folders = [Path.cwd()] if is_module or script == "-" else [_find_script_folder(script), Path.cwd()]
        add_bridge_files(flags.pop("bridges"))
        scripts = find_script(script, is_module)
        choice = parse_release_option(lightning) or choose_release(folders=folders, read_pins=True, scripts=scripts)
        switches = SpeedOptions(flags.pop("compile"), flags.pop("prefetch"))
        publish(choice.release, Overrides(**flags), switches, trust_checkpoints=trust_checkpoints)
    if is_rank_zero():
        choice.announce()
    exec_python([*(["-m"] if is_module else ["--"]), script, *args])


def _find_script_folder(script: str) -> Path:
    """Where the search for the project's files starts. Python also runs a folder that has a `__main__.py`."""
    if not os.path.exists(script):
        raise ValueError(f"There is no script {script!r}. {_advise_on_missing(Path(script))}")
    if script.lower().endswith(".ipynb"):
        raise ValueError(f"{script!r} is a notebook. Call `fabric_compat.install()` in its first cell instead.")
    path = Path(script).resolve()
    return path if path.is_dir() else path.parent


def _advise_on_missing(missing: Path) -> str:
    if re.fullmatch(r"python[\d.]*", missing.name):
        return "Leave the interpreter out: `fabric-compat run train.py`."
    beside = sorted(missing.parent.glob("*.py")) if os.path.isdir(missing.parent) else []
    return suggest_nearest(missing, map(str, beside)) or f"The current folder is {Path.cwd()}. For a module, use -m."

"""`fabric-compat convert`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fabric_compat.cli._common import format_count, short_errors, show_progress

if TYPE_CHECKING:
    from fabric_compat.weights.planning.plan import ConversionPlan


@click.command()
@click.argument("src")
@click.argument("dst")
@click.option("--rules", metavar="NAME_OR_FILE", help="mindformers, litgpt or a TOML file. --reverse can do without.")
@click.option("--qkv-concat", is_flag=True, help="Also make the optional fusions: q, k and v, and the MLP.")
@click.option("--reverse", is_flag=True, help="Turn a converted folder back into one that transformers loads.")
@click.option("--dry-run", is_flag=True, help="Check everything and list the tensors, but do not write DST.")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="At most this many shards at a time.")
def convert(
    src: str, dst: str, rules: str | None, qkv_concat: bool, reverse: bool, dry_run: bool, workers: int | None
) -> None:
    """Rename and fuse Hugging Face weights. SRC is a folder or a hub model's name, and DST a folder.

    Exits with 0, or with 2 after an error, which leaves DST as it was.
    """
    if rules is None and not reverse:
        raise click.UsageError("Pass --rules mindformers, --rules litgpt or --rules FILE.toml.")
    if qkv_concat and reverse:
        raise click.UsageError("Leave out --qkv-concat: --reverse splits whatever is fused.")
    from fabric_compat.weights import jobs
    from fabric_compat.weights.files.destination import check_destination
    from fabric_compat.weights.files.folder import parse_path

    with short_errors():
        try:
            destination, config = parse_path(dst, "DST"), {"qkv_concat": True} if qkv_concat else None
            plan = (
                jobs.plan_export_job(src, None, rules, None)
                if reverse
                else jobs.plan_conversion_job(src, rules, config)
            )
            check_destination(destination, plan)
            for warning in plan.warnings:
                click.echo(f"Warning: {warning}", err=True)
            if dry_run:
                _list(plan)
            else:
                _write(plan, destination, workers)
        except (OSError, ModuleNotFoundError) as error:
            raise RuntimeError(error) from None
    click.echo(f"{'Would write' if dry_run else 'Wrote'} {_summarize(plan)} to {destination}")


def _list(plan: ConversionPlan) -> None:
    from fabric_compat.weights.files.text import format_key

    for shard in plan.shards:
        click.echo(shard.name)
        for output in shard.outputs:
            sources = "part of " * bool(output.span) + " + ".join(format_key(source.key) for source in output.sources)
            click.echo(f"  {format_key(output.key)} {output.dtype} {list(output.shape)} <- {sources}")


def _write(plan: ConversionPlan, destination: Path, workers: int | None) -> None:
    from fabric_compat.weights.jobs import write_plan

    with show_progress("Writing", plan.size) as advance:
        write_plan(plan, destination, workers, advance)


def _summarize(plan: ConversionPlan) -> str:
    from rich.filesize import decimal

    fused, split = (
        sum(len(output.sources) > 1 for output in plan.outputs),
        sum(bool(output.span) for output in plan.outputs),
    )
    details = [f"{fused} fused"] * bool(fused) + [f"{split} from fused ones"] * bool(split)
    tensors = f"{format_count(len(plan.outputs), 'tensor')} ({', '.join([*details, decimal(plan.size)])})"
    others = len(plan.copies) + len(plan.documents) + 1
    return f"{tensors} in {format_count(len(plan.shards), 'shard')} and {format_count(others, 'other file')}"

"""`fabric-compat checkpoint`."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from fabric_compat.cli._common import format_count, short_errors, show_progress
from fabric_compat.utils.columns import align_columns

if TYPE_CHECKING:
    from fabric_compat.checkpoint.inspecting import Run

Command = Callable[..., None]
_number_option = click.option("--number", type=click.IntRange(min=1), metavar="N", help="Take this checkpoint.")
_best_option = click.option("--best", is_flag=True, help="Take the checkpoint with the best metric.")
_mode_option = click.option(
    "--mode", type=click.Choice(["min", "max"]), help="Which metric is best. The default is the run's best_mode."
)


def _add_common_parameters(command: Command) -> Command:
    command = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(command)
    name_help = "The run's checkpoint_name."
    command = click.option("--name", default="ckpt", show_default=True, help=name_help)(command)
    return click.argument("folder")(command)


@contextmanager
def _open_run(folder: str, name: str, mode: Literal["min", "max"] | None = None) -> Iterator[Run]:
    from fabric_compat.checkpoint.inspecting import Run

    with short_errors():
        try:
            yield Run(folder, name, mode)
        except (OSError, ImportError) as error:
            raise RuntimeError(error) from None


def _print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def _print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[text if (text := str(cell)).isprintable() else repr(text) for cell in row] for row in rows]
    for line in align_columns(cells):
        click.echo(line)


def _format_size(size: int | None) -> str:
    from rich.filesize import decimal

    return "" if size is None else decimal(size)


@click.group()
def checkpoint() -> None:
    """Look into the checkpoints of a run. FOLDER is the run's folder or URL, or the path of one checkpoint."""


@checkpoint.command("list")
@_add_common_parameters
@_mode_option
def list_checkpoints(folder: str, name: str, mode: Literal["min", "max"] | None, as_json: bool) -> None:
    """List the checkpoints with their metrics."""
    with _open_run(folder, name, mode) as run:
        entries = run.describe_checkpoints()
    if as_json:
        _print_json({"checkpoints": entries})
        return
    rows: list[Sequence[object]] = [("Number", "Metric", "Processes", "Size", "")]
    for entry in entries:
        marks = ", ".join(mark for mark in ("latest", "best", "damaged") if entry[mark])
        metric = "" if entry["metric"] is None else entry["metric"]
        rows.append((entry["number"], metric, entry["processes"] or "", _format_size(entry["bytes"]), marks))
    _print_table(rows)


@checkpoint.command()
@_add_common_parameters
@_number_option
@_best_option
@_mode_option
def show(
    folder: str, name: str, number: int | None, best: bool, mode: Literal["min", "max"] | None, as_json: bool
) -> None:
    """Show the fields and tensors of the newest checkpoint, as rank 0 saved them. No tensor is read."""
    with _open_run(folder, name, mode) as run:
        number = run.choose(number, best=best)
        path, entries = run.folder.path(number), run.describe_fields(number)
    if as_json:
        _print_json({"path": path, "number": number, "fields": entries})
        return
    click.echo(path)
    rows = []
    for entry in entries:
        if "shape" not in entry:
            rows.append((entry["place"], entry["value"], ""))
        else:
            size = "frozen, left out" if entry["left_out"] else _format_size(entry["bytes"])
            rows.append((entry["place"], f"{entry['dtype']} {entry['shape']}", size))
    _print_table(rows)


@checkpoint.command()
@_add_common_parameters
@_number_option
def verify(folder: str, name: str, number: int | None, as_json: bool) -> None:
    """Compare every file with its checksums. Exits with 1 if a checkpoint is damaged, and with 2 after an error."""
    with _open_run(folder, name) as run:
        numbers = list(run.commits) if number is None else [run.choose(number, best=False)]
        with show_progress("Checking", sum(map(run.count_bytes, numbers))) as advance:
            damages = {at: run.find_damage(at, advance) for at in numbers}
    if as_json:
        _print_json({"checkpoints": [{"number": at, "intact": not why, "damage": why} for at, why in damages.items()]})
    else:
        for at, why in damages.items():
            click.echo(why or f"{run.folder.path(at)} is intact")
    if any(damages.values()):
        raise SystemExit(1)


@checkpoint.command()
@_add_common_parameters
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--field", metavar="KEY", help="The model's key in the state. The default is `model`, or the only one.")
@_number_option
@_best_option
@_mode_option
def export(
    folder: str,
    out: Path,
    name: str,
    field: str | None,
    number: int | None,
    best: bool,
    mode: Literal["min", "max"] | None,
    as_json: bool,
) -> None:
    """Write a model of the newest checkpoint to OUT: as safetensors if it ends so, and otherwise with torch.save."""
    from fabric_compat.checkpoint.exporting import ModelExport

    with _open_run(folder, name, mode) as run:
        number = run.choose(number, best=best)
        with ModelExport(run.folder, number, field) as model, show_progress("Reading", model.size) as advance:
            left_out = model.write(out, advance)
    if left_out:
        click.echo(
            f"Warning: {out} lacks {format_count(len(left_out), 'key')}, such as {left_out[0]!r}: "
            "frozen weights that the checkpoint left out, or values that safetensors cannot hold.",
            err=True,
        )
    if as_json:
        _print_json({"path": str(out), "number": number, "tensors": len(model.tensors), "left_out": left_out})
    else:
        summary = f"{format_count(len(model.tensors), 'tensor')} ({_format_size(model.size)})"
        click.echo(f"Wrote {summary} of {run.folder.path(number)} to {out}")

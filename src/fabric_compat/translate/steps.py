"""The steps of a translation in order, and those that choose the strategy and the precision. Start reading here."""

from __future__ import annotations

import sys

from fabric_compat.config.releases import Release
from fabric_compat.config.settings import Overrides
from fabric_compat.diagnostics.notes import Note
from fabric_compat.translate._objects import translate_objects
from fabric_compat.translate.accelerators import get_hardware
from fabric_compat.translate.flags import SHARDED_STRATEGIES, parse_num_nodes, parse_precision, parse_strategy
from fabric_compat.translate.hardware import choose_accelerator, choose_devices, count_devices, translate_device_flags
from fabric_compat.translate.overrides import apply_overrides
from fabric_compat.translate.result import FabricArguments, Host, LegacyArguments, Translation
from fabric_compat.translate.spec import ObjectSpec, format_keywords, quote_keywords
from fabric_compat.translate.strategies import ShardedSpec, as_sharded
from fabric_compat.utils.interfaces import NeedsProcessCount


def translate_arguments(
    arguments: LegacyArguments, release: Release, overrides: Overrides | None = None, host: Host | None = None
) -> Translation:
    """Translate the old constructor's arguments.

    Without a `host`, choices that depend on the machine are left to Fabric.
    """
    fabric_arguments, as_written = translate_with_overrides(arguments, release, overrides or Overrides(), host)
    return Translation(fabric_arguments, as_written.notes)


def translate_with_overrides(
    arguments: LegacyArguments, release: Release, overrides: Overrides, host: Host | None
) -> tuple[FabricArguments, Translation]:
    """Return the arguments to run with, and the translation of the program as it is written, for the advice."""
    arguments = translate_device_flags(translate_objects(arguments), release)
    as_run = _resolve_arguments(apply_overrides(arguments, overrides), release, overrides, host)
    if not overrides.given():
        return as_run.arguments, as_run
    try:
        # The program was written for another machine, so this one says nothing about it.
        as_written = _resolve_arguments(arguments, release, Overrides(), None)
    except (TypeError, ValueError, RuntimeError):  # An override has replaced a value that is not valid.
        return as_run.arguments, as_run
    of_overrides = [note for note in as_run.notes if note.code == "FC320"]
    return as_run.arguments, Translation(as_written.arguments, (*as_written.notes, *of_overrides))


def _resolve_arguments(
    arguments: LegacyArguments, release: Release, overrides: Overrides, host: Host | None
) -> Translation:
    if overrides.accelerator is not None and arguments.devices is None:
        arguments = arguments.change(devices="auto")
    arguments = _rename_strategy(arguments.change(num_nodes=parse_num_nodes(arguments.num_nodes)), release)
    arguments = choose_devices(choose_accelerator(_take_devices_from_mesh(arguments), release, host), release)
    arguments = _choose_strategy(arguments, release, host)
    arguments = _choose_precision(arguments, release, from_script=overrides.precision is None)
    fabric_arguments = FabricArguments(
        arguments.accelerator,
        arguments.strategy or "auto",
        arguments.devices,
        arguments.num_nodes,
        arguments.precision,
        arguments.plugins,
    )
    return Translation(fabric_arguments, arguments.notes)


def _rename_strategy(arguments: LegacyArguments, release: Release) -> LegacyArguments:
    if isinstance(old := arguments.strategy, str):
        name = parse_strategy(old, _list_registered_names())
        if name in SHARDED_STRATEGIES:
            start = {"start_method": "spawn"} if SHARDED_STRATEGIES[name] == "ddp_spawn" else {}
            spec = as_sharded(ObjectSpec("strategies", "DDPStrategy", start), format_keywords(strategy=old))
            arguments = arguments.change(*spec.notes, strategy=spec)
        else:
            # Fabric lists "single_xla" but cannot build it from the name, which carries no device.
            new = (
                quote_keywords(accelerator="tpu", devices=1) if name == "single_xla" else quote_keywords(strategy=name)
            )
            renamed = [Note("FC104", format_keywords(strategy=old), new)] if name != old.strip().lower() else []
            arguments = arguments.change(*renamed, strategy=name)
    if isinstance(arguments.strategy, ShardedSpec) and not release.accepts_sharded:
        note = arguments.strategy.notes[0]
        raise RuntimeError(f"`{note.old}` was removed in Lightning {release.name}. Use {note.new}.")
    is_bare = arguments.accelerator is None and arguments.devices is None and arguments.num_nodes == 1
    if release.parallel_needs_accelerator and is_bare and arguments.strategy in ("ddp", "ddp_spawn", "dp"):
        return arguments.change(
            Note("FC112", format_keywords(strategy=arguments.strategy), quote_keywords(strategy="auto")), strategy=None
        )
    return arguments


def _take_devices_from_mesh(arguments: LegacyArguments) -> LegacyArguments:
    strategy = arguments.strategy.source if isinstance(arguments.strategy, ObjectSpec) else None
    wanted = strategy.required_processes if isinstance(strategy, NeedsProcessCount) else None
    if wanted is None or arguments.devices not in (None, "auto"):
        return arguments
    return arguments.change(devices=max(wanted // arguments.num_nodes, 1))


def _list_registered_names() -> list[str]:
    """Return the names in Fabric's own registry, to which a program may have added. Fabric is not imported for this."""
    strategies = sys.modules.get("lightning.fabric.strategies")
    return [] if strategies is None else list(strategies.STRATEGY_REGISTRY)


def _choose_strategy(arguments: LegacyArguments, release: Release, host: Host | None) -> LegacyArguments:
    count = count_devices(arguments, host)
    if arguments.strategy == "single_xla":
        return arguments.change(strategy=None, devices=arguments.devices if count == 1 else 1)
    if arguments.strategy is None:
        arguments = _choose_default_strategy(arguments, release, host, count)
    if arguments.strategy == "dp" and get_hardware(arguments.accelerator) == "cpu" and not release.dp_on_cpu_is_ddp:
        strategy = ObjectSpec("strategies", "DataParallelStrategy")
        return arguments.change(Note("FC112", 'strategy="dp"', quote_keywords(strategy=strategy)), strategy=strategy)
    spawns = arguments.strategy in ("ddp_spawn", "ddp_fork", "ddp_notebook") or arguments.get_strategy_argument(
        "start_method"
    ) not in (
        None,
        "popen",
    )
    if spawns and host and host.starts_processes((count or 1) * arguments.num_nodes):
        new = "ddp" if isinstance(arguments.strategy, str) else arguments.strategy.with_arguments(start_method="popen")
        return arguments.change(
            Note("FC112", format_keywords(strategy=arguments.strategy), quote_keywords(strategy=new)), strategy=new
        )
    return arguments


def _choose_default_strategy(
    arguments: LegacyArguments, release: Release, host: Host | None, count: int | None
) -> LegacyArguments:
    if count == 1 or arguments.num_nodes > 1 or get_hardware(arguments.accelerator) == "tpu":
        return arguments
    name = release.default_parallel_strategy
    if name == "ddp" or (host is not None and host.is_notebook):
        return arguments
    if count is None:
        return arguments.change(
            Note("FC111", "strategy=None", f"{quote_keywords(strategy=name)} where there is more than one")
        )
    return arguments.change(Note("FC111", "strategy=None", quote_keywords(strategy=name)), strategy=name)


def _choose_precision(arguments: LegacyArguments, release: Release, *, from_script: bool) -> LegacyArguments:
    old = arguments.precision
    name = "32-true" if old is None else parse_precision(old)
    if name == "32-true":
        return arguments.change(precision=None)
    if (plugin := arguments.precision_plugin) is not None:
        return arguments.change(Note("FC108", format_keywords(precision=old), f"`{plugin}` alone"), precision=None)
    hardware = get_hardware(arguments.accelerator)
    if hardware == "tpu" and name == "64-true":
        raise ValueError(
            f'{format_keywords(precision=old)} does not exist on a TPU. Pass precision=32 or precision="bf16-true".'
        )
    notes = []
    if str(old).strip().lower() in ("16", "bf16"):
        name = {"cpu": "bf16-mixed", "tpu": "bf16-true"}.get(hardware or "", name)
        notes.append(Note("FC103", format_keywords(precision=old), quote_keywords(precision=name)))
    if release.dropped_precision_beside_strategy and any(note.code == "FC201" for note in arguments.notes):
        notes.append(Note("FC401", format_keywords(precision=old), quote_keywords(precision=32)))
    return arguments.change(*(notes if from_script else ()), precision=name)

"""The translation from start to end, and its steps for the strategy's name and the precision."""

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


def translate_arguments(
    draft: LegacyArguments, release: Release, overrides: Overrides | None = None, host: Host | None = None
) -> Translation:
    """Without a `host`, choices that depend on the machine are left to Fabric."""
    arguments, as_written = translate_with_overrides(draft, release, overrides or Overrides(), host)
    return Translation(arguments, as_written.notes)


def translate_with_overrides(
    draft: LegacyArguments, release: Release, overrides: Overrides, host: Host | None
) -> tuple[FabricArguments, Translation]:
    """Return the arguments to run with, and the translation of the program as it is written, for the advice."""
    draft = translate_device_flags(translate_objects(draft), release)
    as_run = _settle(apply_overrides(draft, overrides), release, overrides, host)
    if not overrides.given():
        return as_run.arguments, as_run
    try:
        # The program was written for another machine, so this one says nothing about it.
        as_written = _settle(draft, release, Overrides(), None)
    except (TypeError, ValueError, RuntimeError):  # An override has replaced a value that is not valid.
        return as_run.arguments, as_run
    of_overrides = [note for note in as_run.notes if note.code == "FC320"]
    return as_run.arguments, Translation(as_written.arguments, (*as_written.notes, *of_overrides))


def _settle(draft: LegacyArguments, release: Release, overrides: Overrides, host: Host | None) -> Translation:
    if overrides.accelerator is not None and draft.devices is None:
        draft = draft.change(devices="auto")
    draft = _rename_strategy(draft.change(num_nodes=parse_num_nodes(draft.num_nodes)), release)
    draft = choose_devices(choose_accelerator(_devices_of_mesh(draft), release, host), release)
    draft = _settle_strategy(draft, release, host)
    draft = _settle_precision(draft, release, from_script=overrides.precision is None)
    arguments = FabricArguments(
        draft.accelerator, draft.strategy or "auto", draft.devices, draft.num_nodes, draft.precision, draft.plugins
    )
    return Translation(arguments, draft.notes)


def _rename_strategy(draft: LegacyArguments, release: Release) -> LegacyArguments:
    if isinstance(old := draft.strategy, str):
        name = parse_strategy(old, _registered_names())
        if name in SHARDED_STRATEGIES:
            start = {"start_method": "spawn"} if SHARDED_STRATEGIES[name] == "ddp_spawn" else {}
            recipe = as_sharded(ObjectSpec("strategies", "DDPStrategy", start), format_keywords(strategy=old))
            draft = draft.change(*recipe.notes, strategy=recipe)
        else:
            # Fabric lists "single_xla" but cannot build it from the name, which carries no device.
            new = (
                quote_keywords(accelerator="tpu", devices=1) if name == "single_xla" else quote_keywords(strategy=name)
            )
            renamed = [Note("FC104", format_keywords(strategy=old), new)] if name != old.strip().lower() else []
            draft = draft.change(*renamed, strategy=name)
    if isinstance(draft.strategy, ShardedSpec) and not release.accepts_sharded:
        note = draft.strategy.notes[0]
        raise RuntimeError(f"`{note.old}` was removed in Lightning {release.name}. Use {note.new}.")
    is_bare = draft.accelerator is None and draft.devices is None and draft.num_nodes == 1
    if release.parallel_needs_accelerator and is_bare and draft.strategy in ("ddp", "ddp_spawn", "dp"):
        return draft.change(
            Note("FC112", format_keywords(strategy=draft.strategy), quote_keywords(strategy="auto")), strategy=None
        )
    return draft


def _devices_of_mesh(draft: LegacyArguments) -> LegacyArguments:
    wanted = getattr(getattr(draft.strategy, "source", None), "processes_wanted", None)
    if wanted is None or draft.devices not in (None, "auto"):
        return draft
    return draft.change(devices=max(wanted // draft.num_nodes, 1))


def _registered_names() -> list[str]:
    """Names that the program added to Fabric's own registry. It cannot have done so without importing Fabric."""
    strategies = sys.modules.get("lightning.fabric.strategies")
    return [] if strategies is None else list(strategies.STRATEGY_REGISTRY)


def _settle_strategy(draft: LegacyArguments, release: Release, host: Host | None) -> LegacyArguments:
    count = count_devices(draft, host)
    if draft.strategy == "single_xla":
        return draft.change(strategy=None, devices=draft.devices if count == 1 else 1)
    if draft.strategy is None:
        draft = _default_strategy(draft, release, host, count)
    if draft.strategy == "dp" and get_hardware(draft.accelerator) == "cpu" and not release.dp_on_cpu_is_ddp:
        strategy = ObjectSpec("strategies", "DataParallelStrategy")
        return draft.change(Note("FC112", 'strategy="dp"', quote_keywords(strategy=strategy)), strategy=strategy)
    spawns = draft.strategy in ("ddp_spawn", "ddp_fork", "ddp_notebook") or draft.part("start_method") not in (
        None,
        "popen",
    )
    if spawns and host and host.starts_processes((count or 1) * draft.num_nodes):
        new = "ddp" if isinstance(draft.strategy, str) else draft.strategy.with_arguments(start_method="popen")
        return draft.change(
            Note("FC112", format_keywords(strategy=draft.strategy), quote_keywords(strategy=new)), strategy=new
        )
    return draft


def _default_strategy(
    draft: LegacyArguments, release: Release, host: Host | None, count: int | None
) -> LegacyArguments:
    if count == 1 or draft.num_nodes > 1 or get_hardware(draft.accelerator) == "tpu":
        return draft
    name = release.default_parallel_strategy
    if name == "ddp" or (host is not None and host.is_notebook):
        return draft
    if count is None:
        return draft.change(
            Note("FC111", "strategy=None", f"{quote_keywords(strategy=name)} where there is more than one")
        )
    return draft.change(Note("FC111", "strategy=None", quote_keywords(strategy=name)), strategy=name)


def _settle_precision(draft: LegacyArguments, release: Release, *, from_script: bool) -> LegacyArguments:
    old = draft.precision
    name = "32-true" if old is None else parse_precision(old)
    if name == "32-true":
        return draft.change(precision=None)
    if (plugin := draft.precision_plugin) is not None:
        return draft.change(Note("FC108", format_keywords(precision=old), f"`{plugin}` alone"), precision=None)
    hardware = get_hardware(draft.accelerator)
    if hardware == "tpu" and name == "64-true":
        raise ValueError(
            f'{format_keywords(precision=old)} does not exist on a TPU. Pass precision=32 or precision="bf16-true".'
        )
    notes = []
    if str(old).strip().lower() in ("16", "bf16"):
        name = {"cpu": "bf16-mixed", "tpu": "bf16-true"}.get(hardware or "", name)
        notes.append(Note("FC103", format_keywords(precision=old), quote_keywords(precision=name)))
    if release.dropped_precision_beside_strategy and any(note.code == "FC201" for note in draft.notes):
        notes.append(Note("FC401", format_keywords(precision=old), quote_keywords(precision=32)))
    return draft.change(*(notes if from_script else ()), precision=name)

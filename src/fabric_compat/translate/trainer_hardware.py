"""Translate the Trainer's hardware arguments. They are brought into Lite's spelling, and then take Lite's steps."""

from __future__ import annotations

import re
import sys
from dataclasses import replace

from fabric_compat.config.releases import Release
from fabric_compat.config.settings import Overrides
from fabric_compat.config.trainer_names import HARDWARE_ARGUMENTS
from fabric_compat.diagnostics.notes import Note
from fabric_compat.legacy.removed_class import RemovedClass
from fabric_compat.legacy.strategies import HOOKS
from fabric_compat.translate._objects import list_plugins
from fabric_compat.translate.accelerators import get_hardware
from fabric_compat.translate.flags import (
    ACCELERATORS,
    DDP_NAMES,
    SHARDED_STRATEGIES,
    STRATEGIES,
    name_with_search,
    parse_devices,
)
from fabric_compat.translate.hardware import count_devices
from fabric_compat.translate.result import FabricArguments, Host, LegacyArguments, Translation
from fabric_compat.translate.spec import ObjectSpec, format_keywords, quote_keywords
from fabric_compat.translate.steps import translate_with_overrides
from fabric_compat.translate.strategies import ShardedSpec
from fabric_compat.translate.trainer_objects import TrainerObject, keep_if_current, list_trainer_bases
from fabric_compat.utils.classes import list_fabric_bases
from fabric_compat.utils.types import Kwargs

HARDWARE_FLAGS = ("accelerator", "strategy", "devices", "num_nodes", "precision", "plugins", *HARDWARE_ARGUMENTS)
_SEARCH = re.compile(r"(?P<name>ddp\w*?)(?:_find_unused_parameters_(?P<searches>true|false))?")
_RENAMED = {"fsdp_native": "fsdp", "fsdp_native_full_shard_offload": "fsdp_cpu_offload", "single_device": "auto"}
_REFUSED = ("ddp2", "horovod", "bagua", "colossalai", "hivemind", "ipu", "hpu", "hpu_parallel", "hpu_single")


def translate_hardware(given: Kwargs, release: Release, overrides: Overrides, host: Host | None) -> Translation:
    """Return the six hardware arguments of today's Trainer, and notes on the program's own spelling."""
    arguments = LegacyArguments().change(**{name: given.get(name) for name in HARDWARE_FLAGS[:-2]})
    arguments = _move_strategy_name(list_plugins(arguments), given.get("distributed_backend"))
    arguments, others = _keep_current_objects(_translate_process_count(arguments, given.get("num_processes")))
    old_strategy = arguments.strategy
    arguments, searches = _simplify_strategy_name(arguments)
    as_run, as_written = translate_with_overrides(
        _translate_devices(arguments, release), _adapt_release(release), overrides, host
    )
    result = _finish_strategy(replace(as_run, plugins=(*as_run.plugins, *others)), old_strategy, searches, host)
    notes = [_reword(note) for note in as_written.notes]
    return Translation(result, tuple(filter(None, notes)))


def _adapt_release(release: Release) -> Release:
    """Return the release with what its Trainer did in place of what its Lite did."""
    return replace(
        release,
        default_parallel_strategy="ddp_spawn" if release.spawns_by_default else "ddp",
        accepts_sharded=True,
        dropped_precision_beside_strategy=False,
        dropped_devices_beside_no_gpus=False,
    )


def _move_strategy_name(arguments: LegacyArguments, backend: str | None) -> LegacyArguments:
    """Move a strategy out of `distributed_backend`, `accelerator` and `plugins`, where it stood until 1.6."""
    name = arguments.accelerator
    if isinstance(name, str) and name.strip().lower() not in ACCELERATORS:
        flag, arguments = "accelerator", arguments.change(accelerator=None)
    else:
        flag, name = "distributed_backend", backend
    plugin = next(filter(_is_strategy_plugin, arguments.plugins), None)
    if name is not None:
        old, name = format_keywords(**{flag: name}), name.strip().lower()
        if name in ACCELERATORS:
            return arguments.change(Note("FC560", old, quote_keywords(accelerator=name)), accelerator=name)
        if name == "ddp_cpu":
            arguments, name = arguments.change(accelerator="cpu", gpus=None), "ddp_spawn"
        if arguments.strategy is not None:
            raise ValueError(f"{old} and {format_keywords(strategy=arguments.strategy)} give two strategies. Keep one.")
        # Beside a plugin, the name only said that the job is distributed.
        note = Note("FC560", old, quote_keywords(strategy=name_with_search(name, True)))
        arguments = arguments.change(note, strategy=name if plugin is None else None)
    if plugin is None or isinstance(plugin, RemovedClass) or arguments.strategy is not None:
        return arguments
    note = Note("FC105", format_keywords(plugins=plugin), quote_keywords(strategy=plugin))
    return arguments.change(note, strategy=plugin, plugins=tuple(each for each in arguments.plugins if each != plugin))


def _is_strategy_plugin(plugin: object) -> bool:
    return isinstance(plugin, str) or any(base.__name__ == "Strategy" for base in type(plugin).__mro__)


def _translate_process_count(arguments: LegacyArguments, count: object) -> LegacyArguments:
    asks_for_devices = any(
        value is not None and parse_devices(flag, value) not in (0, [])
        for flag, value in (("gpus", arguments.gpus), ("tpu_cores", arguments.tpu_cores))
    )
    if count in (None, 1) or asks_for_devices:
        return arguments
    note = Note("FC560", format_keywords(num_processes=count), quote_keywords(accelerator="cpu", devices=count))
    return arguments.change(note, accelerator=arguments.accelerator or "cpu", devices=count)


def _keep_current_objects(arguments: LegacyArguments) -> tuple[LegacyArguments, list[object]]:
    """Protect today's objects from the registries. Also return the plugins that only a Trainer has."""
    plugins = list(map(keep_if_current, arguments.plugins))
    others = [plugin for plugin in plugins if list_trainer_bases(plugin) and not list_fabric_bases(plugin)]
    return arguments.change(
        accelerator=keep_if_current(arguments.accelerator),
        strategy=keep_if_current(arguments.strategy),
        plugins=tuple(plugin for plugin in plugins if plugin not in others),
    ), others


def _simplify_strategy_name(arguments: LegacyArguments) -> tuple[LegacyArguments, bool]:
    """Return the arguments with a name that Lite knows, and whether DDP searches for unused parameters."""
    if not isinstance(arguments.strategy, str):
        return arguments, True
    name = arguments.strategy.strip().lower()
    if name in _REFUSED:
        raise ValueError(f'"{name}" was removed from the Trainer, and has no equivalent. Pass strategy="ddp".')
    if name in _RENAMED:
        note = Note("FC104", format_keywords(strategy=name), quote_keywords(strategy=_RENAMED[name]))
        return arguments.change(note, strategy=_RENAMED[name]), True
    if (found := _SEARCH.fullmatch(name)) and found["name"] in (*DDP_NAMES, *SHARDED_STRATEGIES):
        return arguments.change(strategy=found["name"]), found["searches"] != "false"
    for package in ("pytorch_lightning", "lightning.pytorch") if name not in STRATEGIES else ():
        registry = getattr(sys.modules.get(f"{package}.strategies"), "StrategyRegistry", ())
        if name in registry:
            return arguments.change(strategy=keep_if_current(registry.get(name))), True  # type: ignore[union-attr]
    return arguments, True


def _translate_devices(arguments: LegacyArguments, release: Release) -> LegacyArguments:
    if arguments.accelerator == "gpu" and arguments.devices is None and arguments.gpus is None:
        return arguments.change(devices="auto")
    if release.reads_gpu_text_as_index and isinstance(arguments.gpus, str) and arguments.gpus.strip().isdecimal():
        return arguments.change(gpus=f"{arguments.gpus.strip()},")
    return arguments


def _finish_strategy(arguments: FabricArguments, old: object, searches: bool, host: Host | None) -> FabricArguments:
    strategy = arguments.strategy
    if strategy == "dp" or (isinstance(strategy, ObjectSpec) and strategy.is_a("DataParallelStrategy")):
        strategy = _replace_data_parallel(arguments, host)
    if isinstance(strategy, str):
        return replace(arguments, strategy=name_with_search(strategy, searches))
    if isinstance(strategy, TrainerObject) or not strategy.is_a("DDPStrategy"):
        return replace(arguments, strategy=strategy)
    # Unlike Fabric, the Trainer still has communication hooks.
    hooks = {name: value for name in (*HOOKS, "model_averaging_period") if (value := getattr(old, name, None))}
    keywords = {**strategy.arguments, **hooks}
    keywords.setdefault("find_unused_parameters", searches)
    plain = ObjectSpec(strategy.package, strategy.name) if isinstance(strategy, ShardedSpec) else strategy
    return replace(arguments, strategy=replace(plain, arguments=keywords))


def _replace_data_parallel(arguments: FabricArguments, host: Host | None) -> str:
    count = count_devices(LegacyArguments(arguments.accelerator, arguments.strategy, arguments.devices), host)
    if count == 1:
        return "auto"
    if get_hardware(arguments.accelerator) == "cpu":
        return "ddp"
    raise ValueError(
        '"dp" on several GPUs was removed from the Trainer, and DDP would multiply the batch size. Use one GPU with '
        "`--devices 1`, or divide the batch size by the number of GPUs and start with `--strategy ddp`."
    )


def _reword(note: Note) -> Note | None:
    """Return a note of Lite's translation as it reads for a Trainer, or `None` if it does not apply."""
    if note.code == "FC204" and note.old.partition("=")[0] in (*HOOKS, "model_averaging_period", "sync_batchnorm"):
        return None
    if note.code == "FC205":
        return Note("FC325", note.old, '`strategy="deepspeed_stage_2"` or `strategy="fsdp"` to save memory')
    new = note.new.replace("lightning.fabric", "lightning.pytorch").replace("the Lite constructor", "the Trainer")
    new = new.replace(' on Fabric or with `release="2"`', "").replace("precision=MixedP", "precision_plugin=MixedP")
    if note.code in ("FC105", "FC201") and "find_unused_parameters" not in new:
        new = new.replace("DDPStrategy(", "DDPStrategy(find_unused_parameters=True, ").replace(", )", ")")
    new = re.sub(r'(?<=strategy=")ddp(_spawn)?(?=")', lambda name: name_with_search(name[0], True), new)
    return Note(note.code, note.old, new, successor="Lightning 2")

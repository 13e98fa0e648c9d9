"""One translator for each strategy class. A translator's docstring is its entry in the manual's table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from fabric_compat import legacy
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.old_error_types import mark_old_type
from fabric_compat.legacy.strategies import DEEPSPEED_OPTIONS, HOOKS, TrainerOnlyStrategy
from fabric_compat.translate.accelerators import accelerator_to_spec
from fabric_compat.translate.flags import to_tpu_index
from fabric_compat.translate.precisions import precision_to_spec
from fabric_compat.translate.registry import STRATEGY_REGISTRY, read_argument
from fabric_compat.translate.spec import STRATEGY_ATTRIBUTES, ObjectSpec, format_keywords, format_source, quote_keywords
from fabric_compat.utils.classes import list_fabric_bases
from fabric_compat.utils.interfaces import MakesStrategy

if TYPE_CHECKING:
    from lightning.fabric.strategies import Strategy


translates = STRATEGY_REGISTRY.register
_TRAINER = "lightning.pytorch.strategies"
_DEFAULT_TIMEOUT = timedelta(minutes=30)

SHARDED_REPLACEMENT = (
    '`strategy=FSDPStrategy(sharding_strategy="SHARD_GRAD_OP")`, or `strategy="ddp"` with a `ZeroRedundancyOptimizer`'
)
_SHARDED_KEYWORDS = ("broadcast_buffers", "find_unused_parameters")

# Arguments that Lite accepted and never applied, or that Fabric has no place for.
IGNORED_ARGUMENTS = {
    **dict.fromkeys(HOOKS, "`register_comm_hook` on torch's DistributedDataParallel"),
    "model_averaging_period": "torch's `PostLocalSGDOptimizer`",
    "sync_batchnorm": "`torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)` before `setup`",
    "num_nodes": "the `num_nodes` argument of the Lite constructor",
    "debug": "the variable `PT_XLA_DEBUG=1`",
}


class ShardedSpec(ObjectSpec):
    """A spec that is printed as Fabric's `DDPStrategy`, the nearest that Fabric has, and built as our sharding
    subclass.
    """


def is_strategy(value: object) -> bool:
    return (
        "Strategy" in list_fabric_bases(value)
        or isinstance(value, MakesStrategy)
        or STRATEGY_REGISTRY.find(value) is not None
    )


def strategy_to_spec(old: object) -> ObjectSpec:
    old = old.as_strategy() if isinstance(old, MakesStrategy) else old
    translator = STRATEGY_REGISTRY.find(old)
    new = old if translator is None else translator(old)
    if not isinstance(new, ObjectSpec):
        if "Strategy" not in list_fabric_bases(new):
            problem = "is not a strategy" if translator is None else f"was translated to {format_source(new)}"
            raise TypeError(
                f"{format_source(old)} {problem}. Use a name, or a class from `lightning.fabric.strategies`."
            )
        held = {name: vars(new)[attribute] for name, attribute in STRATEGY_ATTRIBUTES.items() if attribute in vars(new)}
        new = ObjectSpec("strategies", type(new).__name__, held, source=new)
    new = _translate_parts(new)
    if translator is None or isinstance(new, ShardedSpec):
        return new
    note = Note("FC201", format_source(old), f"`{new}` from `lightning.fabric.strategies`")
    return replace(new, notes=(note, *new.notes))


def _translate_parts(spec: ObjectSpec) -> ObjectSpec:
    translators = {"accelerator": accelerator_to_spec, "precision": precision_to_spec}
    parts = {
        name: translator(part)
        for name, translator in translators.items()
        if (part := spec.arguments.get(name)) is not None
    }
    # The note on an old strategy spells out its parts. Only inside a Fabric strategy do they need their own.
    said = ("FC202", "FC203") if spec.source is None else ()
    notes = [note for part in parts.values() for note in part.notes if note.code not in said]
    return replace(spec.with_arguments(**parts), notes=(*spec.notes, *notes))


def _make_spec(old: object, name: str, copied: Iterable[str] = (), **arguments: object) -> ObjectSpec:
    given = {key: read_argument(old, key) for key in ("accelerator", "checkpoint_io", *copied)}
    given = {**given, "precision": read_argument(old, "precision_plugin"), **arguments}
    if given.get("timeout") == _DEFAULT_TIMEOUT:
        del given["timeout"]
    dropped = {
        argument: value
        for argument in IGNORED_ARGUMENTS
        if (value := vars(old).get(argument) or _read_trainer_setting(old, argument))
    }
    notes = tuple(
        Note("FC204", format_keywords(**{key: value}), IGNORED_ARGUMENTS[key]) for key, value in dropped.items()
    )
    return ObjectSpec("strategies", name, {key: value for key, value in given.items() if value is not None}, notes)


def _read_trainer_setting(old: object, name: str) -> object:
    value = vars(old).get(f"_{name}")
    return None if name == "num_nodes" and value == 1 else value


def _read_ddp_keywords(old: object) -> Mapping[str, object]:
    return dict(read_argument(old, "ddp_kwargs") or {})


def _note_ignored_keywords(old: object, spec: ObjectSpec, advice: str) -> ObjectSpec:
    notes = [
        Note("FC204", format_keywords(**{name: value}), advice)
        for name, value in _read_ddp_keywords(old).items()
        if name not in spec.arguments
    ]
    return replace(spec, notes=(*spec.notes, *notes))


def _make_ddp_spec(old: object, default_start: str, keywords: Mapping[str, object]) -> ObjectSpec:
    start = read_argument(old, "start_method") or default_start
    copied = ("parallel_devices", "cluster_environment", "process_group_backend", "timeout")
    # A Trainer class keeps what it does not know for torch's DDP, 1.5's arguments included.
    notes = [
        Note("FC204", format_keywords(**{key: value}), IGNORED_ARGUMENTS[key])
        for key, value in keywords.items()
        if key in IGNORED_ARGUMENTS
    ]
    passed = {key: value for key, value in keywords.items() if key not in IGNORED_ARGUMENTS}
    spec = _make_spec(old, "DDPStrategy", copied, start_method=None if start == "popen" else start, **passed)
    return replace(spec, notes=(*spec.notes, *notes))


@translates(legacy.DDPStrategy, f"{_TRAINER}.ddp.DDPStrategy", to="DDPStrategy")
def ddp(old: object) -> ObjectSpec:
    """`DDPStrategy(...)`"""
    return _make_ddp_spec(old, "popen", _read_ddp_keywords(old))


@translates(legacy.DDPSpawnStrategy, to="DDPStrategy")
def ddp_spawn(old: object) -> ObjectSpec:
    """`DDPStrategy(start_method="spawn", ...)`"""
    return _make_ddp_spec(old, "spawn", _read_ddp_keywords(old))


@translates(legacy.DDPShardedStrategy, legacy.DDPSpawnShardedStrategy, to="DDPStrategy")
def sharded(old: object) -> ObjectSpec:
    """`DDPStrategy(...)` with a `ZeroRedundancyOptimizer`"""
    kept = {name: value for name, value in _read_ddp_keywords(old).items() if name in _SHARDED_KEYWORDS}
    spec = _make_ddp_spec(old, "spawn" if isinstance(old, legacy.DDPSpawnShardedStrategy) else "popen", kept)
    return _note_ignored_keywords(old, as_sharded(spec, format_source(old)), "no FairScale arguments")


def as_sharded(ddp: ObjectSpec, old: str) -> ObjectSpec:
    return ShardedSpec(ddp.package, ddp.name, ddp.arguments, (Note("FC205", old, SHARDED_REPLACEMENT), *ddp.notes))


@translates(legacy.DataParallelStrategy, to="DataParallelStrategy")
def data_parallel(old: object) -> ObjectSpec:
    """`DataParallelStrategy(...)`"""
    return _make_spec(old, "DataParallelStrategy", ["parallel_devices"])


@translates(legacy.SingleDeviceStrategy, f"{_TRAINER}.single_device.SingleDeviceStrategy", to="SingleDeviceStrategy")
def single_device(old: object) -> ObjectSpec:
    """`SingleDeviceStrategy(...)`"""
    given = (read_argument(old, "device"), read_argument(old, "root_device"), "cpu")
    return _make_spec(old, "SingleDeviceStrategy", device=next(value for value in given if value is not None))


@translates(legacy.SingleTPUStrategy, to="SingleDeviceXLAStrategy")
def single_tpu(old: Any) -> ObjectSpec:
    """`SingleDeviceXLAStrategy(device=core - 1, ...)`"""
    core = getattr(old.device, "index", old.device)
    return _make_spec(old, "SingleDeviceXLAStrategy", device=to_tpu_index("device", [core]) if core else 0)


@translates(f"{_TRAINER}.single_xla.SingleDeviceXLAStrategy", to="SingleDeviceXLAStrategy")
def single_xla(old: Strategy) -> ObjectSpec:
    """`SingleDeviceXLAStrategy(...)`"""
    return _make_spec(old, "SingleDeviceXLAStrategy", device=old.root_device.index)


@translates(legacy.TPUSpawnStrategy, f"{_TRAINER}.xla.XLAStrategy", to="XLAStrategy")
def tpu_spawn(old: object) -> ObjectSpec:
    """`XLAStrategy(...)`"""
    # The old class left each core with the weights it had built.
    synced = read_argument(old, "sync_module_states") or False
    spec = _make_spec(old, "XLAStrategy", ["parallel_devices"], sync_module_states=synced)
    return _note_ignored_keywords(old, spec, quote_keywords(strategy="xla"))


@translates(legacy.DeepSpeedStrategy, f"{_TRAINER}.deepspeed.DeepSpeedStrategy", to="DeepSpeedStrategy")
def deepspeed(old: object) -> ObjectSpec:
    """`DeepSpeedStrategy(...)`"""
    options = {name: read_argument(old, name) for name in (*DEEPSPEED_OPTIONS, "exclude_frozen_parameters")}
    if options["logging_batch_size_per_gpu"] == "auto":
        options["logging_batch_size_per_gpu"] = None
    if "remote_device" not in vars(old):
        options["remote_device"] = "cpu"
    copied = ("parallel_devices", "cluster_environment", "process_group_backend", "timeout")
    return _make_spec(old, "DeepSpeedStrategy", copied, checkpoint_io=None, **options)


@translates(
    legacy.Strategy,
    TrainerOnlyStrategy,
    f"{_TRAINER}.strategy.Strategy",
    f"{_TRAINER}.fsdp.FSDPStrategy",
    f"{_TRAINER}.model_parallel.ModelParallelStrategy",
)
def trainer_only(old: object) -> ObjectSpec:
    """refused"""
    error = TypeError(
        f"{type(old).__name__} is a Trainer feature with no translation. Use a class from "
        "`lightning.fabric.strategies`: `FSDPStrategy` shards a model, and `DDPStrategy` replicates it."
    )
    raise mark_old_type(error, "NotImplementedError")

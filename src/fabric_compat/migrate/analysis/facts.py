"""Facts about a whole program, with which a rule reports a difference only where it can arise."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar

import libcst as cst

from fabric_compat.config.releases import DEFAULT, Release
from fabric_compat.migrate.analysis.arguments import FLAGS, Construction, build_removed_object, constant, construction
from fabric_compat.migrate.analysis.names import find_removed_class, is_lite_class, is_trainer
from fabric_compat.migrate.analysis.program import Program, parameter_order
from fabric_compat.migrate.analysis.values import (
    CallResult,
    Defined,
    DictValue,
    External,
    Instance,
    SequenceValue,
    Value,
)
from fabric_compat.migrate.editing.calls import NOT_LITERAL, is_starred, last_name, literal, positions, receiver
from fabric_compat.translate.accelerators import get_hardware
from fabric_compat.translate.flags import parse_precision
from fabric_compat.translate.hardware import count_devices
from fabric_compat.translate.result import FabricArguments, LegacyArguments
from fabric_compat.translate.spec import ObjectSpec
from fabric_compat.translate.steps import translate_arguments

T = TypeVar("T")
FLAGS_HELPER = "fabric_flags"
# The helpers that are given the Lite object.
_TAKE_LITE = ("restart_generators", "save_on_rank_zero", "setup_loaders")
# A value of each kind that matters, for a flag that is only known at run time.
_SAMPLES: dict[str, list[object]] = {
    "accelerator": ["cpu", "gpu"],
    "strategy": [None, "ddp", "ddp_spawn"],
    "devices": [1, 2],
    "num_nodes": [1, 2],
    "precision": [32, 64, 16, "bf16"],
    "gpus": [None, 2],
}
# These are taken to be possible only if the program names them somewhere.
_ENGINES = {"deepspeed": "deepspeed", "fsdp": "fsdp", "tpu": "xla"}
_MAX_COMBINATIONS = 5000
HARMLESS_CALLS = frozenset(
    {"getattr", "hasattr", "id", "isinstance", "issubclass", "print", "repr", "str", "super", "type", "vars"}
)


@dataclass(frozen=True)
class Job:
    """One way in which the program can be configured."""

    # "popen", "spawn" or "fork", or `None` for a single process.
    start: str | None
    is_wrapped: bool
    precision: str
    hardware: str | None
    # "deepspeed", "fsdp" or "xla".
    engine: str | None


class Facts:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._remembered: dict[object, object] = {}

    def remember(self, key: object, compute: Callable[[], T]) -> T:
        """Compute something about the whole program once, however many of its files ask."""
        if key not in self._remembered:
            self._remembered[key] = compute()
        return self._remembered[key]  # type: ignore[return-value]

    def calls(self, *names: str) -> list[cst.Call]:
        return [call for name in names for call in self.program.calls.get(name, ())]

    def mentions(self, pattern: str) -> bool:
        sources = self.program.sources
        return self.remember(pattern, lambda: any(re.search(pattern, source.document.code) for source in sources))

    @cached_property
    def has_old_trainer(self) -> bool:
        """Whether the program is written for a Trainer of a known 1.x release. Lite can use a LightningModule too."""
        words = r"Trainer|Lightning(Data)?Module|LightningCLI|Callback|PortedModule"
        is_used = bool(self.trainer_calls) or not self.has_lite or self.mentions("PortedTrainer|_argparse_args")
        return self.program.release.has_old_trainer and self.mentions(words) and self.mentions("lightning") and is_used

    @cached_property
    def is_old(self) -> bool:
        """Whether the code is known to be written for Lightning 1.x, and so for the libraries of that time."""
        release = self.program.release
        return self.has_lite or self.has_old_trainer or (release.has_bridges and release is not DEFAULT)

    @cached_property
    def constructions(self) -> dict[cst.Call, Construction]:
        program = self.program
        calls = (call for group in program.calls.values() for call in group) if self.mentions("Lite|Fabric") else ()
        made = {call: found for call in calls if (found := construction(call, program))}
        return {call: found for call, found in made.items() if not program.source_of(call).is_in_helper(call)}

    @cached_property
    def has_lite(self) -> bool:
        program = self.program
        if self.constructions or not self.mentions("Lite|Fabric"):
            return bool(self.constructions)
        nodes = (node for source in program.sources for kind in (cst.Name, cst.Attribute) for node in source.all(kind))
        named = (node for node in nodes if re.search("Lite|Fabric", last_name(node)))
        values = (value for reference in named for value in self._resolve_reference(reference))
        is_named = any(isinstance(value, External) and is_lite_class(value.path, program.release) for value in values)
        return is_named or any(map(program.classes.is_lite, program.classes.all))

    def _resolve_reference(self, node: cst.BaseExpression) -> frozenset[Value]:
        is_member = isinstance(parent := self.program.parent_of(node), cst.Attribute) and parent.attr is node
        return frozenset() if is_member else self.program.values(node)

    @cached_property
    def trainer_objects(self) -> set[cst.CSTNode]:
        """The calls whose results are given to a Trainer."""
        values = (value for call in self.trainer_calls for arg in call.args for value in self.flattened(arg.value))
        return {value.call for value in values if isinstance(value, CallResult) and value.call}

    @cached_property
    def trainer_calls(self) -> dict[cst.Call, None]:
        calls = (call for group in self.program.calls.values() for call in group) if self.mentions("Trainer") else ()
        return dict.fromkeys(filter(self._is_trainer_call, calls))

    def _is_trainer_call(self, call: cst.Call) -> bool:
        """Whether its arguments reach the Trainer's own constructor, also through a subclass."""
        program, owner = self.program, receiver(call)
        is_init = last_name(call.func) == "__init__" and owner is not None
        for value in program.values(owner if is_init and owner else call.func):
            if isinstance(value, External) and is_trainer(value.path):
                return True
            cls = value.cls if is_init and isinstance(value, Instance) else getattr(value, "node", None)
            is_subclass = isinstance(cls, cst.ClassDef) and any(map(is_trainer, program.classes.outside_bases(cls)))
            if is_subclass and not any(program.callees(call)):
                return True
        return False

    def flattened(self, node: cst.BaseExpression) -> Iterator[Value]:
        """Yield the expression's values, with the values of a list's items in place of the list."""
        for value in self.program.values(node):
            items = value.items if isinstance(value, SequenceValue) else None
            yield from [value] if items is None else (inner for item in items for inner in self.program.values(item))

    @cached_property
    def lite_escapes(self) -> bool:
        """Whether a Lite object goes where we cannot follow it."""
        program = self.program
        for source in program.sources:
            holders: list[cst.Arg | cst.DictElement] = [*source.all(cst.Arg), *source.all(cst.DictElement)]
            for holder in holders:
                if any(map(program.is_lite, program.values(holder.value))) and not self._is_followed(holder):
                    return True
            kept = [node.value for node in source.all(cst.Yield) if isinstance(node.value, cst.BaseExpression)]
            kept += [node.value for node in source.all(cst.Assign) if not self._is_visible(node.targets[0].target)]
            if any(program.is_lite(value) for node in kept for value in self.flattened(node)):
                return True
        return False

    def _is_visible(self, target: cst.BaseExpression) -> bool:
        """Return whether what is assigned to the target is followed to the places that read it."""
        if not isinstance(target, (cst.Attribute, cst.Subscript)):
            return True
        return all(isinstance(value, (Instance, DictValue)) for value in self.program.values(target.value))

    def _is_followed(self, holder: cst.Arg | cst.DictElement) -> bool:
        program, call = self.program, self.program.parent_of(holder)
        if not isinstance(call, cst.Call):
            return False
        for callee in program.callees(call):
            function = cst.ensure_type(callee.node, cst.FunctionDef)
            places = positions(call, parameter_order(function)[callee.is_bound :])
            names = [name for name, index in places.items() if call.args[index] is holder]
            bindings = (
                binding for name in names for binding in program.source_of(function).bindings.get((function, name), ())
            )
            return any(program.is_lite(value) for binding in bindings for value in program.bound(binding))
        return last_name(call.func) in (*HARMLESS_CALLS, "__init__", *_TAKE_LITE)

    @cached_property
    def jobs(self) -> frozenset[Job]:
        found = frozenset(job for construction in self.constructions.values() for job in self.jobs_of(construction))
        return found or frozenset(self._list_jobs({name: self._list_samples(name) for name in FLAGS}))

    def jobs_of(self, construction: Construction) -> frozenset[Job]:
        return self.remember(construction, lambda: self._find_jobs(construction))

    def _find_jobs(self, construction: Construction) -> frozenset[Job]:
        call = construction.call
        if len(call.args) > construction.skip and last_name(inner := call.args[-1].value) == FLAGS_HELPER:
            construction = Construction(inner, FLAGS, 0, False) if isinstance(inner, cst.Call) else construction
        given = construction.given
        options = {name: self._list_samples(name) if is_starred(construction.call) else [None] for name in FLAGS}
        return frozenset(
            self._list_jobs(options | {name: self._list_options(name, given[name]) for name in FLAGS if name in given})
        )

    def _list_samples(self, name: str) -> list[object]:
        named = [new for old, new in _ENGINES.items() if self.mentions(rf"(?i)[\"'](?:\w+_)?{old}(?![a-z]|_cores)")]
        return [*_SAMPLES.get(name, [None]), *(named if name == "strategy" else ())]

    def _list_options(self, name: str, node: cst.BaseExpression) -> list[object]:
        if name != "plugins" and (value := literal(node)) is not NOT_LITERAL:
            return [value]
        values = self.flattened(node) if name == "plugins" else self.program.values(node)
        options = [self._to_argument(value) for value in values]
        known = [option for option in options if option is not NOT_LITERAL]
        if name == "plugins":
            return known or [None]
        return known if options and len(known) == len(options) else known + self._list_samples(name)

    def _to_argument(self, value: Value) -> object:
        path = value.path if isinstance(value, CallResult) else ""
        if isinstance(value, Instance):
            path = next(iter(self.program.classes.outside_bases(value.cls)), "")
        if path.endswith(".FSDPStrategy"):
            return "fsdp"
        if path.endswith(".SingleDeviceXLAStrategy"):
            return "single_xla"
        if (cls := find_removed_class(path)) is not None:
            with suppress(TypeError, ValueError):
                return (
                    build_removed_object(value.call, cls, self.program)
                    if isinstance(value, CallResult) and value.call
                    else cls()
                )
        return constant(value)

    def _list_jobs(self, options: Mapping[str, Sequence[object]]) -> Iterator[Job]:
        for values in itertools.islice(itertools.product(*options.values()), _MAX_COMBINATIONS):
            is_plain = all(value is None or type(value) in (int, str) for value in values)
            translate = _translate_to_jobs if is_plain else _translate_to_jobs.__wrapped__
            yield from translate(tuple(zip(options, values, strict=True)), self.program.release)

    @cached_property
    def is_distributed(self) -> bool:
        return any(job.start for job in self.jobs)

    @cached_property
    def has_own_checkpoint_io(self) -> bool:
        classes = self.program.classes
        return any(base.endswith("CheckpointIO") for cls in classes.all for base in classes.outside_bases(cls))

    def is_constructed(self, cls: cst.ClassDef) -> bool:
        return not self._constructed.isdisjoint(self.program.classes.list_subclasses(cls))

    @cached_property
    def _constructed(self) -> set[cst.CSTNode]:
        """The classes that are called by their own names, or by calls whose arguments are translated."""
        named = self.calls("cls", *{cls.name.value for cls in self.program.classes.all})
        callees = (self.program.values(call.func) for call in (*named, *self.constructions))
        return {value.node for values in callees for value in values if isinstance(value, Defined)}


@lru_cache(maxsize=4096)
def _translate_to_jobs(flags: tuple[tuple[str, object], ...], release: Release) -> tuple[Job, ...]:
    try:
        arguments = translate_arguments(LegacyArguments().change(**dict(flags)), release).arguments
        return tuple(_describe_jobs(arguments, release.default_parallel_strategy))
    except (TypeError, ValueError, RuntimeError):
        return ()


def _describe_jobs(arguments: FabricArguments, default_strategy: str) -> Iterator[Job]:
    legacy_arguments = LegacyArguments(
        arguments.accelerator, arguments.strategy, arguments.devices, plugins=arguments.plugins
    )
    strategy, hardware, plugin = (
        legacy_arguments.strategy,
        get_hardware(legacy_arguments.accelerator),
        legacy_arguments.precision_plugin,
    )
    precision = arguments.precision or "32-true"
    if plugin is not None:
        precision = parse_precision(plugin.arguments.get("precision", 64 if "Double" in plugin.name else 32))
    count = count_devices(legacy_arguments, None)
    if isinstance(strategy, ObjectSpec):
        names = [f"{strategy.name} {strategy.arguments.get('start_method', '')}".lower().replace("dataparallel", "dp ")]
    elif strategy != "auto":
        names = ["ddp" if strategy == "dp" and hardware == "cpu" else strategy]
    else:
        several = ["ddp" if arguments.num_nodes > 1 else default_strategy] * (count != 1 or arguments.num_nodes > 1)
        names = several + ["single"] * (count in (1, None) and arguments.num_nodes == 1)
    for name in names:
        engine = "xla" if hardware == "tpu" else next((engine for engine in _ENGINES.values() if engine in name), None)
        start: str | None = "spawn" if "spawn" in name else "fork" if re.search("fork|notebook|xla", name) else "popen"
        is_single = name.startswith("single")
        yield Job(None if is_single or name.split()[0] == "dp" else start, not is_single, precision, hardware, engine)

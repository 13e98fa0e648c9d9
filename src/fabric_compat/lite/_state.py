"""The state of a `Lite`, and how it is built from the old constructor arguments."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from lightning.fabric.plugins import MixedPrecision, Precision
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import Strategy

from fabric_compat.accelerators.host import ThisHost
from fabric_compat.bridges.lightning.clusters import adopt_environments, choose_environment
from fabric_compat.config.releases import DEFAULT, Release
from fabric_compat.config.settings import Overrides, SpeedOptions, read_overrides
from fabric_compat.diagnostics.notes import Note
from fabric_compat.diagnostics.warning import warn
from fabric_compat.distribution import distribution
from fabric_compat.internals.fabric import InnerFabric
from fabric_compat.internals.fabric_strategies import set_default_backend
from fabric_compat.launch.supervisor.script import join_parent
from fabric_compat.lite._old_privates import PrecisionView
from fabric_compat.lite._shortcuts import passive_precision
from fabric_compat.strategies.base import ShardedStrategy
from fabric_compat.strategies.xla import XLAStrategy
from fabric_compat.translate.result import FabricArguments, LegacyArguments
from fabric_compat.translate.spec import ObjectSpec, quote_keywords
from fabric_compat.translate.steps import translate_with_overrides
from fabric_compat.utils import patches
from fabric_compat.utils.loggers import register_loggers

_BACKEND_VARIABLE = "PL_TORCH_DISTRIBUTED_BACKEND"


@dataclass
class LiteState:
    """The state of a `Lite`, kept off the object itself, where a subclass may use any name. Pickles name its fields."""

    fabric: InnerFabric
    release: Release
    overrides: Overrides
    old_path: str | None
    precision_view: object
    started: bool = False
    running: bool = False
    # Whether the script was written for `lightning run model`, and so leaves it to us to start the ranks.
    never_launches: bool = False
    switches: SpeedOptions = field(default_factory=SpeedOptions)

    @cached_property
    def strategy(self) -> Strategy:
        return self.fabric.strategy

    @cached_property
    def passive_precision(self) -> Precision | None:
        return passive_precision(self.strategy)

    @property
    def hides_ranks(self) -> bool:
        """Whether this process has yet to learn its rank, as in 1.8 and 1.9 before `run`."""
        launches_itself = isinstance(getattr(self.strategy, "cluster_environment", None), LightningEnvironment)
        return launches_itself and not (self.started or self.never_launches or self.release.ranks_known_before_run)

    @property
    def hook_callbacks(self) -> list[object]:
        return self.fabric.callbacks if self.release.calls_fabric_hooks else []


def build_state(
    legacy: LegacyArguments, release: Release, old_path: str | None, callbacks: object, loggers: object
) -> tuple[LiteState, list[Note]]:
    """Translate the arguments and build the Fabric. Return the state, and notes to show once the rank is known."""
    join_parent()
    overrides, host = read_overrides(), ThisHost(release)
    if legacy.strategy in (None, "auto") and distribution() is not None:
        legacy = legacy.change(strategy=distribution())
    arguments, as_written = translate_with_overrides(legacy, release, overrides, host)
    keywords = arguments.build()
    plugins = keywords["plugins"] = list(keywords.get("plugins", ()))
    if not adopt_environments(plugins, keywords.get("strategy")):
        plugins.append(choose_environment(arguments, host))
    fabric = InnerFabric(**keywords, callbacks=_as_list(callbacks), loggers=_as_list(loggers))
    register_loggers(fabric.loggers)
    precision = fabric.strategy.precision
    if arguments.precision is not None and type(precision) is MixedPrecision:
        # Given an accelerator object, Fabric assumes CUDA, and autocast then does nothing on any other device.
        precision.device = fabric.strategy.root_device.type
    if isinstance(fabric.strategy, ShardedStrategy) and release.missed_sharded_gradients:
        fabric.strategy.on_clipping_by_hand = _warn_of_clipping
    is_named = isinstance(arguments.strategy, str)
    if isinstance(fabric.strategy, XLAStrategy) and is_named and not release.copies_weights_to_tpu_cores:
        fabric.strategy.leave_weights_as_built()
    if release.resets_cudnn_flags:
        _reset_cudnn_flags()
    if release.works_before_run:
        fabric.mark_launched()
    notes = [*_describe_old_path(old_path, release, as_written.arguments), *as_written.notes]
    notes += _apply_backend_variable(fabric, release)
    # A program that hard-codes fp16 on a GPU may use the scaler, which an override can take away.
    lost_its_scaler = (
        bool(overrides.given()) and str(legacy.precision) == "16" and not getattr(precision, "scaler", None)
    )
    view = PrecisionView(precision, release, lost_its_scaler=lost_its_scaler)
    return LiteState(
        fabric, release, overrides, old_path, precision if release.precision_spelling == "fabric" else view
    ), notes


def _reset_cudnn_flags() -> None:
    patches.CUDNN_DEFAULTS.set_attribute(torch.backends.cudnn, "benchmark", False)
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    patches.CUDNN_DEFAULTS.record(lambda: torch.use_deterministic_algorithms(was_deterministic))
    torch.use_deterministic_algorithms(False)


def _as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _warn_of_clipping() -> None:
    warn(Note("FC408", "torch.nn.utils.clip_grad_...", "`clip_gradients(model, optimizer, ...)`"))


def _describe_old_path(old_path: str | None, release: Release, arguments: FabricArguments) -> list[Note]:
    if old_path is None:
        return []
    pinned = "" if release is DEFAULT else f' and `class ...(Lite, release="{release.name}")`'
    new = f"`from fabric_compat import Lite`{pinned} for the same numbers, or `lightning.fabric`'s `{arguments}`"
    return [Note("FC100", old_path, new)]


def _apply_backend_variable(fabric: InnerFabric, release: Release) -> list[Note]:
    backend = os.environ.get(_BACKEND_VARIABLE)
    if not (backend and release.reads_backend_variable and set_default_backend(fabric.strategy, backend)):
        return []
    new = quote_keywords(strategy=ObjectSpec("strategies", "DDPStrategy", {"process_group_backend": backend}))
    return [Note("FC113", f"{_BACKEND_VARIABLE}={backend}", new)]

"""The steps that sort objects into their places and translate them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fabric_compat.diagnostics.notes import Note
from fabric_compat.legacy.accelerators import ACCELERATOR_PARTS
from fabric_compat.translate.accelerators import (
    FABRIC_NAMES,
    accelerator_to_spec,
    get_hardware,
    is_accelerator,
)
from fabric_compat.translate.flags import parse_accelerator
from fabric_compat.translate.precisions import is_precision, precision_to_spec
from fabric_compat.translate.registry import read_argument
from fabric_compat.translate.result import LegacyArguments
from fabric_compat.translate.spec import ObjectSpec, format_keywords, format_source, list_fabric_bases, quote_keywords
from fabric_compat.translate.strategies import is_strategy, strategy_to_spec

# A plugin's Fabric class, and the argument by which a strategy can hold one too.
_PLUGIN_KINDS = {"CheckpointIO": "checkpoint_io", "ClusterEnvironment": "cluster_environment"}


def translate_objects(draft: LegacyArguments) -> LegacyArguments:
    draft = _strategy_out_of_plugins(_unpack_accelerator(_listed_plugins(draft)))
    draft = _accelerator(_strategy(_plugins(draft)))
    _refuse_duplicates(draft)
    return draft


def _listed_plugins(draft: LegacyArguments) -> LegacyArguments:
    plugins = draft.plugins
    several = isinstance(plugins, Iterable) and not isinstance(plugins, (str, Mapping))
    return draft.change(plugins=tuple(plugin for plugin in (plugins if several else [plugins]) if plugin is not None))


def _unpack_accelerator(draft: LegacyArguments) -> LegacyArguments:
    """1.5's accelerators carried the precision plugin and the strategy."""
    if not is_accelerator(draft.accelerator):
        return draft
    precision, strategy = (read_argument(draft.accelerator, name) for name in ACCELERATOR_PARTS)
    if strategy is not None and draft.strategy is not None:
        raise ValueError(
            f"{format_keywords(accelerator=draft.accelerator, strategy=draft.strategy)} give two strategies."
        )
    plugins = draft.plugins if precision is None else (*draft.plugins, precision)
    return draft.change(plugins=plugins, strategy=draft.strategy if strategy is None else strategy)


def _strategy_out_of_plugins(draft: LegacyArguments) -> LegacyArguments:
    for plugin in draft.plugins:
        if isinstance(plugin, str) or is_strategy(plugin):
            if draft.strategy is not None:
                raise ValueError(
                    f"{format_keywords(strategy=draft.strategy, plugins=plugin)} give two strategies. Keep one."
                )
            new = plugin if isinstance(plugin, str) else strategy_to_spec(plugin)
            rest = tuple(other for other in draft.plugins if other is not plugin)
            draft = draft.change(
                Note("FC105", format_keywords(plugins=plugin), quote_keywords(strategy=new)), strategy=new, plugins=rest
            )
    return draft


def _plugins(draft: LegacyArguments) -> LegacyArguments:
    plugins = tuple(map(_plugin, draft.plugins))
    notes = [note for plugin in plugins if isinstance(plugin, ObjectSpec) for note in plugin.notes]
    return draft.change(*notes, plugins=plugins)


def _plugin(plugin: object) -> object:
    if is_precision(plugin):
        return precision_to_spec(plugin)
    if list_fabric_bases(plugin).isdisjoint(_PLUGIN_KINDS):
        raise TypeError(
            f"{format_keywords(plugins=plugin)} is not a plugin. "
            "Pass a precision, a `CheckpointIO` or a `ClusterEnvironment` from `lightning.fabric.plugins`."
        )
    return plugin


def _strategy(draft: LegacyArguments) -> LegacyArguments:
    if draft.strategy is None or isinstance(draft.strategy, str):
        return draft
    if isinstance(draft.strategy, ObjectSpec):
        return draft.change(*draft.strategy.notes)
    if not is_strategy(draft.strategy):
        raise ValueError(
            f"{format_keywords(strategy=draft.strategy)} is neither a strategy's name nor a strategy object."
        )
    recipe = strategy_to_spec(draft.strategy)
    return draft.change(*recipe.notes, strategy=recipe)


def _accelerator(draft: LegacyArguments) -> LegacyArguments:
    """Fabric takes the accelerator from the flag or from the strategy, never both, so keep it in the flag."""
    flag, inner = draft.accelerator, draft.part("accelerator")
    if is_accelerator(flag):
        flag = accelerator_to_spec(flag, unpacked=True)
        draft = draft.change(*flag.notes)
    elif flag is not None:
        flag = parse_accelerator(flag)
    if inner is not None:
        held = get_hardware(inner)
        if get_hardware(flag) not in (None, "auto", held, "gpu" if held in ("cuda", "mps") else held):
            raise ValueError(f"accelerator={format_source(flag)} conflicts with the strategy's {inner}. Keep one.")
        flag, draft = inner, draft.change(strategy=draft.strategy.with_arguments(accelerator=None))
    is_stock = isinstance(flag, ObjectSpec) and flag.source is None
    return draft.change(accelerator=FABRIC_NAMES[flag.name] if is_stock else flag)


def _refuse_duplicates(draft: LegacyArguments) -> None:
    groups = {"precision": [plugin for plugin in draft.plugins if isinstance(plugin, ObjectSpec)]}
    for kind, argument in _PLUGIN_KINDS.items():
        groups[argument] = [plugin for plugin in draft.plugins if kind in list_fabric_bases(plugin)]
    for argument, plugins in groups.items():
        given = [plugin for plugin in (*plugins, draft.part(argument)) if plugin is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(map(format_source, given))} both set the {argument}. Keep one.")

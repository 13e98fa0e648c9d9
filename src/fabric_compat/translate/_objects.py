"""Sort the strategy, accelerator and plugin objects into their arguments, and translate each."""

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
from fabric_compat.translate.spec import ObjectSpec, format_keywords, format_source, quote_keywords
from fabric_compat.translate.strategies import is_strategy, strategy_to_spec
from fabric_compat.utils.classes import list_fabric_bases

# A plugin's Fabric class, and the argument by which a strategy can hold one too.
_PLUGIN_KINDS = {"CheckpointIO": "checkpoint_io", "ClusterEnvironment": "cluster_environment"}


def translate_objects(arguments: LegacyArguments) -> LegacyArguments:
    arguments = _move_strategy_out_of_plugins(_unpack_accelerator(list_plugins(arguments)))
    arguments = _translate_accelerator(_translate_strategy(_translate_plugins(arguments)))
    _check_no_duplicates(arguments)
    return arguments


def list_plugins(arguments: LegacyArguments) -> LegacyArguments:
    """Return the arguments with `plugins` as a tuple."""
    plugins = arguments.plugins
    several = isinstance(plugins, Iterable) and not isinstance(plugins, (str, Mapping))
    return arguments.change(
        plugins=tuple(plugin for plugin in (plugins if several else [plugins]) if plugin is not None)
    )


def _unpack_accelerator(arguments: LegacyArguments) -> LegacyArguments:
    """Take the precision plugin and the strategy out of an accelerator object of 1.5."""
    if not is_accelerator(arguments.accelerator):
        return arguments
    precision, strategy = (read_argument(arguments.accelerator, name) for name in ACCELERATOR_PARTS)
    if strategy is not None and arguments.strategy is not None:
        raise ValueError(
            f"{format_keywords(accelerator=arguments.accelerator, strategy=arguments.strategy)} give two strategies."
        )
    plugins = arguments.plugins if precision is None else (*arguments.plugins, precision)
    return arguments.change(plugins=plugins, strategy=arguments.strategy if strategy is None else strategy)


def _move_strategy_out_of_plugins(arguments: LegacyArguments) -> LegacyArguments:
    for plugin in arguments.plugins:
        if isinstance(plugin, str) or is_strategy(plugin):
            if arguments.strategy is not None:
                raise ValueError(
                    f"{format_keywords(strategy=arguments.strategy, plugins=plugin)} give two strategies. Keep one."
                )
            new = plugin if isinstance(plugin, str) else strategy_to_spec(plugin)
            rest = tuple(other for other in arguments.plugins if other is not plugin)
            arguments = arguments.change(
                Note("FC105", format_keywords(plugins=plugin), quote_keywords(strategy=new)), strategy=new, plugins=rest
            )
    return arguments


def _translate_plugins(arguments: LegacyArguments) -> LegacyArguments:
    plugins = tuple(map(_translate_plugin, arguments.plugins))
    notes = [note for plugin in plugins if isinstance(plugin, ObjectSpec) for note in plugin.notes]
    return arguments.change(*notes, plugins=plugins)


def _translate_plugin(plugin: object) -> object:
    if isinstance(plugin, ObjectSpec):
        return plugin
    if is_precision(plugin):
        return precision_to_spec(plugin)
    if list_fabric_bases(plugin).isdisjoint(_PLUGIN_KINDS):
        raise TypeError(
            f"{format_keywords(plugins=plugin)} is not a plugin. "
            "Pass a precision, a `CheckpointIO` or a `ClusterEnvironment` from `lightning.fabric.plugins`."
        )
    return plugin


def _translate_strategy(arguments: LegacyArguments) -> LegacyArguments:
    if arguments.strategy is None or isinstance(arguments.strategy, str):
        return arguments
    if isinstance(arguments.strategy, ObjectSpec):
        return arguments.change(*arguments.strategy.notes)
    if not is_strategy(arguments.strategy):
        raise ValueError(
            f"{format_keywords(strategy=arguments.strategy)} is neither a strategy's name nor a strategy object."
        )
    spec = strategy_to_spec(arguments.strategy)
    return arguments.change(*spec.notes, strategy=spec)


def _translate_accelerator(arguments: LegacyArguments) -> LegacyArguments:
    """Fabric takes the accelerator from the flag or from the strategy, never both, so keep it in the flag."""
    flag, inner = arguments.accelerator, arguments.get_strategy_argument("accelerator")
    if is_accelerator(flag):
        flag = accelerator_to_spec(flag, unpacked=True)
        arguments = arguments.change(*flag.notes)
    elif flag is not None and not isinstance(flag, ObjectSpec):
        flag = parse_accelerator(flag)
    if inner is not None:
        hardware = get_hardware(inner)
        if get_hardware(flag) not in (None, "auto", hardware, "gpu" if hardware in ("cuda", "mps") else hardware):
            raise ValueError(f"accelerator={format_source(flag)} conflicts with the strategy's {inner}. Keep one.")
        flag, arguments = inner, arguments.change(strategy=arguments.strategy.with_arguments(accelerator=None))
    is_stock = isinstance(flag, ObjectSpec) and flag.source is None
    return arguments.change(accelerator=FABRIC_NAMES[flag.name] if is_stock else flag)


def _check_no_duplicates(arguments: LegacyArguments) -> None:
    groups = {"precision": [plugin for plugin in arguments.plugins if isinstance(plugin, ObjectSpec)]}
    for kind, argument in _PLUGIN_KINDS.items():
        groups[argument] = [plugin for plugin in arguments.plugins if kind in list_fabric_bases(plugin)]
    for argument, plugins in groups.items():
        given = [plugin for plugin in (*plugins, arguments.get_strategy_argument(argument)) if plugin is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(map(format_source, given))} both set the {argument}. Keep one.")

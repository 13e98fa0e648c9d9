"""The public functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from fabric_compat.config.releases import choose_release
from fabric_compat.diagnostics.warning import warn
from fabric_compat.translate.precisions import precision_to_spec
from fabric_compat.translate.registry import PRECISION_REGISTRY, STRATEGY_REGISTRY, Registry, Translator
from fabric_compat.translate.result import LegacyArguments, Translation
from fabric_compat.translate.spec import ObjectSpec
from fabric_compat.translate.steps import translate_arguments
from fabric_compat.translate.strategies import strategy_to_spec

if TYPE_CHECKING:
    from lightning.fabric.plugins import Precision
    from lightning.fabric.strategies import Strategy

T = TypeVar("T", bound=Translator)


def translate(
    accelerator: object = None,
    strategy: object = None,
    devices: object = None,
    num_nodes: int | None = 1,
    precision: int | str | None = 32,
    plugins: object = None,
    gpus: object = None,
    tpu_cores: object = None,
    *,
    release: str | None = None,
) -> Translation:
    """Translate the arguments of the old constructor, without looking at the hardware and without warning.

    The result has `notes` and `arguments`: `str(arguments)` is the `Fabric(...)` call, and
    `Fabric(**arguments.build())` makes it.
    """
    draft = LegacyArguments(accelerator, strategy, devices, num_nodes, precision, plugins, gpus, tpu_cores)
    return translate_arguments(draft, choose_release(release).release)


def translate_strategy(strategy: object) -> Strategy:
    """Return the Fabric strategy for an old or Trainer strategy object. Arguments that it cannot take are warned of."""
    built: Strategy = _built(strategy_to_spec(strategy))
    return built


def translate_precision(plugin: object) -> Precision:
    """Return the Fabric precision for an old or Trainer plugin. Arguments that it cannot take are warned of."""
    built: Precision = _built(precision_to_spec(plugin))
    return built


def _built(recipe: ObjectSpec) -> Any:
    from fabric_compat.translate._build import build

    # The caller asked for the replacement, so only what gets lost on the way is news.
    warn(*(note for note in recipe.notes if note.code not in ("FC201", "FC202", "FC203")))
    return build(recipe)


def register_strategy(*classes: type) -> Callable[[T], T]:
    """Decorate a function that takes an instance of one of `classes` and returns a Fabric strategy."""
    return _register(STRATEGY_REGISTRY, classes)


def register_precision(*classes: type) -> Callable[[T], T]:
    """Decorate a function that takes an instance of one of `classes` and returns a Fabric precision."""
    return _register(PRECISION_REGISTRY, classes)


def _register(registry: Registry, classes: tuple[type, ...]) -> Callable[[T], T]:
    if not classes or not all(isinstance(cls, type) for cls in classes):
        raise TypeError(f"Name the class to translate: `@register_{registry.kind}(MyClass)`. Got {classes!r}.")
    return registry.register(*classes)

"""The public functions of the translation."""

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

    Args:
        release: The release that the program was written for. The default is the configured release. The other
            arguments are those of `LightningLite`.

    Returns:
        An object with `notes` and `arguments`. `str(arguments)` is the `Fabric(...)` call, and
            `Fabric(**arguments.build())` makes that call.

    Raises:
        ValueError: If a value is unknown, or two arguments conflict.
        TypeError: If an object has no translation.

    Example:
        >>> from fabric_compat.translate import translate
        >>> print(translate(gpus=2, precision=16, release="1.7").arguments)
        Fabric(accelerator="cuda", strategy="ddp_spawn", devices=2, precision="16-mixed")
    """
    arguments = LegacyArguments(accelerator, strategy, devices, num_nodes, precision, plugins, gpus, tpu_cores)
    return translate_arguments(arguments, choose_release(release).release)


def translate_strategy(strategy: object) -> Strategy:
    """Return the Fabric strategy for an old or Trainer strategy object, and warn about arguments that it cannot take.

    Raises:
        TypeError: If the class has no translation, or overrides a method that the translation would lose.
    """
    built: Strategy = _build_and_warn(strategy_to_spec(strategy))
    return built


def translate_precision(plugin: object) -> Precision:
    """Return the Fabric precision for an old or Trainer plugin, and warn about arguments that it cannot take.

    Raises:
        TypeError: If the class has no translation, or overrides a method that the translation would lose.
    """
    built: Precision = _build_and_warn(precision_to_spec(plugin))
    return built


def _build_and_warn(spec: ObjectSpec) -> Any:
    from fabric_compat.translate._build import build

    # The caller asked for the replacement, so warn only about what is lost on the way.
    warn(*(note for note in spec.notes if note.code not in ("FC201", "FC202", "FC203")))
    return build(spec)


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

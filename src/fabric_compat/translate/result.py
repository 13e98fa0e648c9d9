"""The input and the result of a translation, and the facts about the machine that it may depend on."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, Protocol

from fabric_compat.diagnostics.notes import Note
from fabric_compat.translate.spec import Devices, ObjectSpec, format_keywords
from fabric_compat.utils.types import Kwargs


class Host(Protocol):
    @property
    def gpus(self) -> int: ...
    @property
    def has_mps(self) -> bool: ...
    @property
    def has_tpu(self) -> bool: ...
    @property
    def simulates_tpu(self) -> bool: ...
    @property
    def is_notebook(self) -> bool: ...
    def starts_processes(self, world_size: int) -> bool:
        """Whether a cluster launcher has already started this job's processes."""


@dataclass(frozen=True)
class FabricArguments:
    """The arguments of `Fabric`. `str()` writes the call, and `build()` makes its keywords."""

    accelerator: str | ObjectSpec = "auto"
    strategy: str | ObjectSpec = "auto"
    devices: Devices = "auto"
    num_nodes: int = 1
    precision: str | None = None
    plugins: tuple[object, ...] = ()

    def list_given(self) -> dict[str, object]:
        """Return the arguments that differ from their defaults."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}

    def build(self) -> Kwargs:
        """Construct the objects and return the keywords for `lightning.fabric.Fabric`."""
        from fabric_compat.translate._build import build_keywords

        return build_keywords(self.list_given())

    def __str__(self) -> str:
        return f"Fabric({format_keywords(**self.list_given())})"


@dataclass(frozen=True)
class Translation:
    arguments: FabricArguments
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class LegacyArguments:
    """The old arguments on their way to `FabricArguments`. `None` means that a flag was not given."""

    accelerator: Any = None
    strategy: Any = None
    devices: Any = None
    num_nodes: Any = None
    precision: Any = None
    plugins: Any = None
    gpus: Any = None
    tpu_cores: Any = None
    notes: tuple[Note, ...] = ()

    def change(self, *notes: Note, **changes: Any) -> LegacyArguments:
        return replace(self, notes=(*self.notes, *notes), **changes)

    def get_strategy_argument(self, name: str) -> Any:
        """Return a constructor argument of the strategy object, or `None` if the strategy is not an object."""
        return self.strategy.arguments.get(name) if isinstance(self.strategy, ObjectSpec) else None

    @property
    def precision_plugin(self) -> ObjectSpec | None:
        found = (*self.plugins, self.get_strategy_argument("precision"))
        return next((plugin for plugin in found if isinstance(plugin, ObjectSpec)), None)

"""Work out which keywords of a call change when its old flags are translated, for Lite and for the Trainer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields

from fabric_compat.translate.result import FabricArguments
from fabric_compat.translate.spec import format_source

_DEFAULTS = {field.name: field.default for field in fields(FabricArguments)}
BECOME_DEVICES = ("gpus", "tpu_cores", "num_processes")


@dataclass(frozen=True)
class Keywords:
    """The arguments of `with_keywords`."""

    names: dict[int, str | None]
    values: dict[str, str]

    @property
    def change_something(self) -> bool:
        return bool(self.values) or None in self.names.values()


def compute_keyword_changes(
    places: Mapping[str, int], old: Mapping[str, object], new: Mapping[str, object]
) -> Keywords:
    """`places` has the index of each argument. A flag that is not in `new` keeps its value."""
    names: dict[int, str | None] = {index: None if name in BECOME_DEVICES else name for name, index in places.items()}
    values = {}
    for name, value in new.items():
        default = _DEFAULTS[name]
        if value == default and name in places and (old[name] != default or default is None):
            names[places[name]] = None
        elif value != old.get(name, default):
            values[name] = format_source(value)
    if "devices" in values and "devices" not in places:
        names.update({places[flag]: "devices" for flag in [name for name in BECOME_DEVICES if name in places][:1]})
    return Keywords(names, values)

"""The default loader that PyYAML had before version 6."""

from __future__ import annotations

from collections.abc import Callable

from fabric_compat.bridges.table import bridge_call, import_target


def _has_no_loader(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    if "Loader" in kwargs:
        return kwargs["Loader"] is None
    return len(args) + len(kwargs) == 1 or (len(args) == 2 and args[1] is None)


def load_with_full_loader(today: Callable[..., object], stream: object, Loader: None = None) -> object:
    """Load as PyYAML 5.4 did. `FullLoader` builds tuples and looks up names, but imports and calls nothing."""
    return today(stream, import_target("yaml:FullLoader"))


for _name in ("load", "load_all"):
    bridge_call(
        f"yaml:{_name}",
        old=f"yaml.{_name}(stream)",
        use=f"`yaml.full_{_name}(stream)`",
        when=_has_no_loader,
        rewrite=f"yaml:full_{_name}",
    )(load_with_full_loader)

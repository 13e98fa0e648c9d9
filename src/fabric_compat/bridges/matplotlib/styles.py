"""The old names of the styles that matplotlib took from seaborn."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fabric_compat.bridges.table import bridge_call

_VARIANTS = (
    *("", "-bright", "-colorblind", "-dark", "-dark-palette", "-darkgrid", "-deep", "-muted", "-notebook", "-paper"),
    *("-pastel", "-poster", "-talk", "-ticks", "-white", "-whitegrid"),
)
_RENAMED = {f"seaborn{variant}": f"seaborn-v0_8{variant}" for variant in _VARIANTS}


def _list_styles(style: object) -> list[Any]:
    return list(style) if isinstance(style, (list, tuple)) else [style]


def _is_renamed(style: object) -> bool:
    return isinstance(style, str) and style in _RENAMED


def _has_old_name(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return any(map(_is_renamed, _list_styles(args[0] if args else kwargs.get("style"))))


def rename_styles(today: Callable[..., object], style: object, *args: object, **kwargs: object) -> object:
    from matplotlib.style import library

    # A user may have installed a style of their own under the old name.
    styles = [_RENAMED[name] if _is_renamed(name) and name not in library else name for name in _list_styles(style)]
    return today(styles, *args, **kwargs)


for _name in ("use", "context"):
    bridge_call(
        f"matplotlib.style:{_name}",
        old=f'matplotlib.style.{_name}("seaborn-...")',
        use='`"seaborn-v0_8-..."`',
        when=_has_old_name,
    )(rename_styles)

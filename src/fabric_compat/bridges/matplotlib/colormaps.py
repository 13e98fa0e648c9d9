"""The functions that looked up and registered colormaps before `matplotlib.colormaps` did."""

from __future__ import annotations

from typing import Any

from fabric_compat.bridges.table import bridge_alias, bridge_function


def get_cmap(name: Any = None, lut: int | None = None) -> object:
    import matplotlib

    colormap = matplotlib.colormaps.get_cmap(name)
    return colormap if lut is None or colormap is name else colormap.resampled(lut)


def register_cmap(name: str | None = None, cmap: Any = None, *, override_builtin: bool = False) -> None:
    import matplotlib

    # The old function replaced a colormap that the program had registered before, and so does `force`.
    matplotlib.colormaps.register(cmap, name=name, force=True)


bridge_function("matplotlib.cm:get_cmap", get_cmap, use="`matplotlib.pyplot.get_cmap`")
for _module in ("cm", "pyplot"):
    bridge_function(f"matplotlib.{_module}:register_cmap", register_cmap, use="`matplotlib.colormaps.register`")


def unregister_cmap(name: str) -> object:
    import matplotlib

    colormap = matplotlib.colormaps.get(name)
    matplotlib.colormaps.unregister(name)
    return colormap


bridge_function("matplotlib.cm:unregister_cmap", unregister_cmap, use="`matplotlib.colormaps.unregister`")
bridge_alias("matplotlib.cm:cmap_d", "matplotlib:colormaps")

"""The old methods and arguments of figures, canvases and axes."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from fabric_compat.bridges.table import (
    bridge_alias,
    bridge_call,
    bridge_function,
    bridge_name,
    bridge_result,
    has_keyword,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure


def tostring_rgb(canvas: Any) -> bytes:
    import numpy

    return numpy.asarray(canvas.buffer_rgba())[..., :3].tobytes()


bridge_function(
    "matplotlib.backends.backend_agg:FigureCanvasAgg.tostring_rgb",
    tostring_rgb,
    use="`numpy.asarray(canvas.buffer_rgba())[..., :3].tobytes()`",
)


def set_window_title(canvas: FigureCanvasAgg, title: str) -> None:
    if canvas.manager is not None:
        canvas.manager.set_window_title(title)


def get_window_title(canvas: FigureCanvasAgg) -> object:
    return None if canvas.manager is None else canvas.manager.get_window_title()


# `check` cannot tell these from the manager's methods of the same names.
_CANVAS = "matplotlib.backend_bases:FigureCanvasBase"
bridge_function(f"{_CANVAS}.set_window_title", set_window_title, use="`canvas.manager.set_window_title`", checked=False)
bridge_function(f"{_CANVAS}.get_window_title", get_window_title, use="`canvas.manager.get_window_title`", checked=False)


def _bridge_attribute(target: str, successor: str, checked: bool = True) -> None:
    bridge_name(target, use=f"`.{successor}`", checked=checked, rewrite=f".{successor}")(
        lambda: property(attrgetter(successor))
    )


for _axis in ("xaxis", "yaxis", "zaxis"):
    _bridge_attribute(f"mpl_toolkits.mplot3d.axes3d:Axes3D.w_{_axis}", _axis)
_bridge_attribute("matplotlib.axis:Tick.label", "label1", checked=False)
_bridge_attribute("matplotlib.legend:Legend.legendHandles", "legend_handles")
bridge_alias("matplotlib.cbook:mplDeprecation", "matplotlib:MatplotlibDeprecationWarning")


def _has_keywords(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return bool(kwargs)


@bridge_call(
    "matplotlib.figure:FigureBase.gca",
    old="figure.gca(projection=...)",
    use="`figure.add_subplot(projection=...)`",
    when=_has_keywords,
)
def get_or_add_axes(today: Callable[..., object], figure: Figure, **kwargs: object) -> object:
    """Return the current axes. The keywords describe the axes to add if the figure has none yet."""
    return today(figure) if figure.axes else figure.add_subplot(**kwargs)


@bridge_call(
    "matplotlib.pyplot:gca", old="pyplot.gca(projection=...)", use="`pyplot.axes(projection=...)`", when=_has_keywords
)
def get_or_add_current_axes(today: Callable[..., object], **kwargs: object) -> object:
    from matplotlib import pyplot

    return today() if pyplot.gcf().axes else pyplot.gcf().add_subplot(**kwargs)


@bridge_result(
    "mpl_toolkits.mplot3d.axes3d:Axes3D.__init__",
    old="Axes3D(figure)",
    use='`figure.add_axes((0, 0, 1, 1), projection="3d")`',
    # matplotlib itself always passes a position after the figure.
    when=lambda args, kwargs: len(args) <= 2 and kwargs.get("auto_add_to_figure", True) is True,
)
def add_to_figure(today: Callable[..., None], axes: Axes, *args: object, **kwargs: object) -> None:
    kwargs.pop("auto_add_to_figure", None)
    today(axes, *args, **kwargs)
    axes.figure.add_axes(axes)


@bridge_call(
    "matplotlib.axes._base:_AxesBase.grid",
    old="grid(b=...)",
    use="`visible=...`",
    when=has_keyword("b"),
    rewrite={"b": "visible"},
)
def rename_grid_switch(today: Callable[..., None], axes: object, *, b: bool | None, **kwargs: object) -> None:
    today(axes, **{**kwargs, "visible": b})


def _has_no_axes(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    mappable = args[1] if len(args) > 1 else kwargs.get("mappable")
    places = (*args[2:4], kwargs.get("cax"), kwargs.get("ax"), getattr(mappable, "axes", None))
    return all(place is None for place in places)


@bridge_call(
    "matplotlib.figure:FigureBase.colorbar",
    old="colorbar(mappable_without_axes)",
    use="`colorbar(mappable, ax=pyplot.gca())`",
    when=_has_no_axes,
    checked=False,
)
def place_beside_current_axes(
    today: Callable[..., object],
    figure: Figure,
    mappable: object,
    cax: None = None,
    ax: None = None,
    *args: object,
    **kwargs: object,
) -> object:
    return today(figure, mappable, None, figure.gca(), *args, **kwargs)

"""The old methods and arguments of figures, canvases and axes."""

from __future__ import annotations

from typing import Any

from fabric_compat.bridges.table import bridge_name


def tostring_rgb(canvas: Any) -> bytes:
    import numpy

    return numpy.asarray(canvas.buffer_rgba())[..., :3].tobytes()


bridge_name(
    "matplotlib.backends.backend_agg:FigureCanvasAgg.tostring_rgb",
    use="`numpy.asarray(canvas.buffer_rgba())[..., :3].tobytes()`",
)(lambda: tostring_rgb)

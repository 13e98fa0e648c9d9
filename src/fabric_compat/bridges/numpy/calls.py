"""The arguments that NumPy's functions no longer accept."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from fabric_compat.bridges.table import bridge_call, has_keyword
from fabric_compat.bridges.versions import limit_to_version

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import DTypeLike, NDArray


def rename_interpolation(today: Callable[..., object], *args: object, interpolation: str, **kwargs: object) -> object:
    return today(*args, method=interpolation, **kwargs)


for _name in ("percentile", "quantile", "nanpercentile", "nanquantile"):
    bridge_call(
        f"numpy:{_name}",
        old=f"numpy.{_name}(interpolation=...)",
        use="`method=...`",
        rewrite={"interpolation": "method"},
        when=limit_to_version("numpy", (2, 4), has_keyword("interpolation")),
    )(rename_interpolation)


_has_removed_newshape = limit_to_version("numpy", (2, 4), has_keyword("newshape"))
_has_named_array = limit_to_version("numpy", (2, 1), has_keyword("a"))


@bridge_call(
    "numpy:reshape",
    old="numpy.reshape(newshape=...)",
    use="`numpy.reshape(a, shape)`",
    when=lambda args, kwargs: (
        "newshape" in kwargs and (_has_removed_newshape(args, kwargs) or _has_named_array(args, kwargs))
    ),
)
def pass_shape_by_position(today: Callable[..., object], a: object, newshape: object, order: str = "C") -> object:
    return today(a, newshape, order)


@bridge_call("numpy:histogram", old="numpy.histogram(normed=...)", use="`density=...`", when=has_keyword("normed"))
def normalize_histogram(
    today: Callable[..., tuple[NDArray[np.float64], NDArray[np.float64]]],
    *args: object,
    normed: bool | None,
    **kwargs: object,
) -> object:
    counts, edges = today(*args, **kwargs)
    if normed and kwargs.get("density") is None:
        # This is the density only if the bins are equally wide.
        counts = counts / (counts * (edges[1:] - edges[:-1]).astype(float)).sum()
    return counts, edges


def rename_normed(today: Callable[..., object], *args: object, normed: bool | None, **kwargs: object) -> object:
    return today(*args, **kwargs) if normed is None else today(*args, density=normed, **kwargs)


for _name in ("histogram2d", "histogramdd"):
    bridge_call(
        f"numpy:{_name}",
        old=f"numpy.{_name}(normed=...)",
        use="`density=...`",
        when=has_keyword("normed"),
        rewrite={"normed": "density"},
    )(rename_normed)


def fromstring(string: bytes, dtype: DTypeLike = float, count: int = -1, sep: str = "") -> object:
    """Return an array with a copy of the bytes, as `numpy.fromstring` did without a separator."""
    import numpy

    return numpy.frombuffer(string.encode() if isinstance(string, str) else string, dtype, count).copy()


bridge_call(
    "numpy:fromstring",
    old="numpy.fromstring(data)",
    use="`numpy.frombuffer(data, dtype).copy()`",
    rewrite=f"{__name__}:fromstring",
    when=limit_to_version(
        "numpy", (2, 3), lambda args, kwargs: (args[3] if len(args) > 3 else kwargs.get("sep", "")) == ""
    ),
)(lambda today, /, *args, **kwargs: fromstring(*args, **kwargs))


def _has_iterator(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    return bool(args) and not hasattr(args[0], "__getitem__") and isinstance(args[0], Iterable)


def stack_as_list(today: Callable[..., object], arrays: Iterable[object], *args: object, **kwargs: object) -> object:
    return today(list(arrays), *args, **kwargs)


for _name in ("stack", "vstack", "hstack", "dstack", "column_stack"):
    bridge_call(
        f"numpy:{_name}",
        old=f"numpy.{_name}(iterator)",
        use=f"`numpy.{_name}(list(iterator))`",
        when=_has_iterator,
        checked=False,
    )(stack_as_list)

"""The names and arguments that Pillow's image modules have removed."""

from __future__ import annotations

from collections.abc import Callable

from fabric_compat.bridges.table import bridge_alias, bridge_call, bridge_function
from fabric_compat.bridges.versions import limit_to_version

bridge_alias("PIL.Image:ANTIALIAS", "PIL.Image:LANCZOS")
bridge_alias("PIL.Image:CUBIC", "PIL.Image:BICUBIC")
bridge_alias("PIL.Image:LINEAR", "PIL.Image:BILINEAR")
bridge_alias("PIL.ImageMath:eval", "PIL.ImageMath:unsafe_eval")


def is_image(t: object) -> bool:
    return hasattr(t, "im")


bridge_function("PIL.Image:isImageType", is_image, use="`isinstance(image, Image.Image)`")


def _has_other_bytes(args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Return whether the call asks for an 8-bit image from an array of `int8` or `bool`."""
    mode = args[1] if len(args) == 2 else kwargs.get("mode")
    if not (args and isinstance(mode, str) and mode in ("L", "P", "LA", "RGB", "RGBA")):
        return False
    return getattr(args[0], "__array_interface__", {}).get("typestr") in ("|i1", "|b1")


@bridge_call(
    "PIL.Image:fromarray",
    old="Image.fromarray(int8_or_bool_array, mode)",
    use="`Image.fromarray(array.view(numpy.uint8), mode)`",
    when=limit_to_version("PIL", (13, 0), _has_other_bytes),
    checked=False,
)
def view_as_unsigned(today: Callable[..., object], obj: object, mode: str) -> object:
    import numpy

    return today(numpy.asarray(obj).view(numpy.uint8), mode)

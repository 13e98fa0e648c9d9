"""The methods that measured text before Pillow 10."""

from __future__ import annotations

from typing import Any

from fabric_compat.bridges.table import bridge_alias, bridge_function

bridge_alias("PIL.ImageFont:LAYOUT_BASIC", "PIL.ImageFont:Layout.BASIC")
bridge_alias("PIL.ImageFont:LAYOUT_RAQM", "PIL.ImageFont:Layout.RAQM")

Size = tuple[int, int]


def getsize(
    font: Any,
    text: object,
    direction: object = None,
    features: object = None,
    language: object = None,
    stroke_width: int = 0,
) -> Size:
    """Return the size of one line. The height includes the gap above the letters."""
    from PIL import Image, ImageFont

    if isinstance(font, ImageFont.TransposedFont):
        width, height = getsize(font.font, text)
        is_turned = font.orientation in (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270)
        return (height, width) if is_turned else (width, height)
    left, _, right, bottom = font.getbbox(text, "L", direction, features, language)
    stroke = 2 * stroke_width if isinstance(font, ImageFont.FreeTypeFont) else 0
    return right - left + stroke, bottom + stroke


def getoffset(font: Any, text: object) -> Size:
    left, top, _, _ = font.getbbox(text)
    return left, top


def getsize_multiline(
    font: Any,
    text: object,
    direction: object = None,
    spacing: int = 4,
    features: object = None,
    language: Any = None,
    stroke_width: int = 0,
) -> Size:
    """Return the size of several lines, each of which is as high as the letter A."""
    lines = _split_lines(text)
    width = max(getsize(font, line, direction, features, language, stroke_width)[0] for line in lines)
    line_height = getsize(font, "A", stroke_width=stroke_width)[1]
    return width, len(lines) * (line_height + spacing) - spacing


def multiline_textsize(
    draw: Any, text: object, font: object = None, spacing: int = 4, direction: object = None, *args: Any, **kwargs: Any
) -> Size:
    return getsize_multiline(font or draw.getfont(), text, direction, spacing, *args, **kwargs)


def textsize(draw: Any, text: object, font: object = None, spacing: int = 4, *args: Any, **kwargs: Any) -> Size:
    if len(_split_lines(text)) > 1:
        return multiline_textsize(draw, text, font, spacing, *args, **kwargs)
    return getsize(font or draw.getfont(), text, *args, **kwargs)


def _split_lines(text: Any) -> Any:
    return text.split("\n" if isinstance(text, str) else b"\n")


for _font in ("FreeTypeFont", "ImageFont", "TransposedFont"):
    # `check` cannot tell this method from `os.path.getsize`.
    bridge_function(f"PIL.ImageFont:{_font}.getsize", getsize, use="`font.getbbox(text)[2:]`", checked=False)
bridge_function("PIL.ImageFont:FreeTypeFont.getoffset", getoffset, use="`font.getbbox(text)[:2]`")
bridge_function(
    "PIL.ImageFont:FreeTypeFont.getsize_multiline",
    getsize_multiline,
    use="`draw.multiline_textbbox((0, 0), text, font)[2:]`",
)
bridge_function("PIL.ImageDraw:ImageDraw.textsize", textsize, use="`draw.textbbox((0, 0), text, font)[2:]`")
bridge_function(
    "PIL.ImageDraw:ImageDraw.multiline_textsize",
    multiline_textsize,
    use="`draw.multiline_textbbox((0, 0), text, font)[2:]`",
)

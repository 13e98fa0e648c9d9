"""Pillow 9.0, as training code used it."""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageMath
from recording import case, main

PIXELS = np.random.RandomState(0).randint(0, 256, (7, 9), dtype=np.uint8)
TEXTS = ["cat 0.93", "jump", "ace", " ", ""]
LINES = "person\ndog, 0.5 of 1\n"
# The default font was this bitmap font until Pillow 10.1.
BITMAP = getattr(ImageFont, "load_default_imagefont", ImageFont.load_default)()


def load_font():
    file = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(str(file), 16, layout_engine=ImageFont.LAYOUT_BASIC)


@case
def resampling():
    image = Image.fromarray(PIXELS)
    return [np.asarray(image.resize((4, 2), method)) for method in (Image.ANTIALIAS, Image.CUBIC, Image.LINEAR)]


@case
def small_names():
    image = Image.fromarray(PIXELS[:1])
    doubled = np.asarray(ImageMath.eval("a * 2", a=image))
    return [Image.isImageType(image), Image.isImageType(PIXELS), doubled, int(ImageFont.LAYOUT_RAQM)]


@case
def arrays_of_other_bytes():
    images = [Image.fromarray(PIXELS[:2].astype(np.int8).T, "L"), Image.fromarray(PIXELS[:1] > 99, mode="P")]
    return [[image.mode, np.asarray(image)] for image in images]


@case
def size_of_a_line():
    fonts = [load_font(), BITMAP, ImageFont.TransposedFont(load_font(), Image.ROTATE_90)]
    return [[font.getsize(text) for text in TEXTS] + [font.getsize("jump", stroke_width=2)] for font in fonts]


@case
def offset_of_a_line():
    return [load_font().getoffset(text) for text in TEXTS]


@case
def size_of_lines():
    return [load_font().getsize_multiline(LINES), load_font().getsize_multiline(LINES, spacing=9, stroke_width=1)]


@case
def size_on_an_image():
    draw = ImageDraw.Draw(Image.new("RGB", (8, 8)))
    draw.font = BITMAP
    return [
        [draw.textsize(text, font), draw.textsize(text, font=font, spacing=1, stroke_width=2)]
        + [draw.multiline_textsize(text, font, 7)]
        for font in (None, load_font())
        for text in ("jump", LINES)
    ]


main()

"""Charts as SVG. They have no background, and their colours can be read on white and on black."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from html import escape

COLOURS = ("#2f81f7", "#d9822b", "#8b949e")
INK = "#767d86"
WIDTH, LABELS, LONGEST, TOP, BAR, GAP = 640, 175, 400, 52, 13, 11
# The first curve is a wide band, so that it stays visible under an equal one.
STROKES = ((COLOURS[2], 7), (COLOURS[0], 2), (COLOURS[1], 2))
LEFT, RIGHT, BOTTOM = 40, 625, 270


def bar_chart(title: str, groups: Mapping[str, Mapping[str, float]]) -> str:
    """`groups` holds a percentage for each series. A bar far beyond the others is cut short, and marked."""
    values = [value for group in groups.values() for value in group.values()]
    limit = max(value for value in values if value <= 6 * statistics.median(map(abs, values)))
    series = list(next(iter(groups.values())))
    pitch = BAR * len(series) + GAP
    shapes = [f'<text x="{LABELS}" y="16" font-size="14" font-weight="bold">{escape(title)}</text>']
    for index, (name, colour) in enumerate(zip(series, COLOURS, strict=True)):
        shapes += _bar(LABELS + 90 * index, 27, 11, colour, name)
    for index, (name, group) in enumerate(groups.items()):
        shapes += _group(name, group, TOP + pitch * index, limit)
    return _document(title, TOP + pitch * len(groups), shapes)


def line_chart(title: str, curves: Mapping[str, Sequence[float]]) -> str:
    """Draw three curves of equal length over their steps, on an axis that starts at 0."""
    steps, halves = max(map(len, curves.values())), math.ceil(2 * max(map(max, curves.values())))

    def place(step: int, value: float) -> tuple[int, int]:
        x, y = (step - 1) / (steps - 1), 2 * value / halves
        return round(LEFT + (RIGHT - LEFT) * x), round(BOTTOM - (BOTTOM - TOP) * y)

    shapes = [f'<text x="{LEFT}" y="16" font-size="14" font-weight="bold">{escape(title)}</text>']
    for half in range(halves + 1):
        _, y = place(1, half / 2)
        shapes.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="{INK}" opacity="0.3"/>')
        shapes.append(f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{half / 2}</text>')
    for step in (1, *range(10, steps + 1, 10)):
        shapes.append(f'<text x="{place(step, 0)[0]}" y="{BOTTOM + 18}" text-anchor="middle">{step}</text>')
    for index, ((name, values), (colour, width)) in enumerate(zip(curves.items(), STROKES, strict=True)):
        points = " ".join("{},{}".format(*place(step, value)) for step, value in enumerate(values, 1))
        style = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"'
        shapes += [f'<polyline points="{points}" {style}/>', *_bar(LEFT + 180 * index, 27, 11, colour, name)]
    return _document(title, BOTTOM + 28, shapes)


def _document(title: str, height: int, shapes: Sequence[str]) -> str:
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="{INK}">'
    return "\n".join([start, f"<title>{escape(title)}</title>", *shapes, "</svg>\n"])


def _group(name: str, values: Mapping[str, float], top: int, limit: float) -> Iterator[str]:
    yield f'<text x="{LABELS - 8}" y="{top + BAR * len(values) // 2 + 3}" text-anchor="end">{escape(name)}</text>'
    for index, (value, colour) in enumerate(zip(values.values(), COLOURS, strict=True)):
        length = max(1, LONGEST * min(value / limit, 1))
        yield from _bar(LABELS, top + BAR * index, length, colour, f"{'… ' * (value > limit)}{round(value)}%")


def _bar(x: int, y: int, length: float, colour: str, label: str) -> Iterator[str]:
    yield f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR - 2}" fill="{colour}"/>'
    yield f'<text x="{x + length + 5:.0f}" y="{y + BAR - 3}" font-size="11">{escape(label)}</text>'

"""A bar chart as SVG. It has no background, and its colours can be read on white and on black."""

import statistics
from collections.abc import Iterator, Mapping
from html import escape

COLOURS = ("#2f81f7", "#d9822b", "#8b949e")
INK = "#767d86"
WIDTH, LABELS, LONGEST, TOP, BAR, GAP = 640, 175, 400, 52, 13, 11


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
    size = f'width="{WIDTH}" height="{TOP + pitch * len(groups)}" viewBox="0 0 {WIDTH} {TOP + pitch * len(groups)}"'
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

"""A grid of tiles with one tile's halo, as SVG."""

import itertools

from pipeline.core.axes import SPACE
from pipeline.core.geometry import Grid, Shape, ceil_div
from pipeline.util import markup

_SIDE, _MARGIN, _MOST_STRETCH = 240, 18, 5
_MOST_LINES, _THINNEST_HALO = 60, 2
_BLUE, _ORANGE = "#2b7bba", "#f0a020"


def shown_axes(counts: Shape, axes: str) -> tuple[int | None, int]:
    """Down and across: the two with the most tiles, and of equals those that a picture has."""
    ranked = sorted(range(len(axes)), key=lambda a: (counts[a], axes[a] in SPACE, a))
    *down, across = sorted(ranked[-2:])
    return (down[0] if down else None), across


def tile_grid(grid: Grid, halo: Shape, axes: str) -> str:
    shown = shown_axes(grid.counts, axes)
    lengths = [(1,) if axis is None else grid.lengths[axis] for axis in shown]
    totals = [max(sum(each), 1) for each in lengths]
    sides = [max(_SIDE * total / max(totals), _SIDE / _MOST_STRETCH) for total in totals]
    lines, tile, around = [], [], []
    for axis, each, total, side in zip(shown, lengths, totals, sides, strict=True):
        edges = [side * edge / total for edge in (0, *itertools.accumulate(each))]
        lines.append(edges[1 : -1 : ceil_div(len(edges), _MOST_LINES)])
        start, stop = edges[(len(each) - 1) // 2 :][:2]
        reach = 0 if axis is None else side * halo[axis] / total
        reach = reach and max(reach, _THINNEST_HALO)
        tile.append((start, stop))
        around.append((max(start - reach, 0), min(stop + reach, side)))

    def box(spans: list[tuple[float, float]], style: str) -> str:
        (top, bottom), (left, right) = spans
        size = f'width="{max(right - left, 1):.1f}" height="{max(bottom - top, 1):.1f}"'
        return f'<rect x="{left:.1f}" y="{top:.1f}" {size} {style}/>'

    height, width = sides
    path = [f"M0 {y:.1f}H{width:.1f}" for y in lines[0]]
    path += [f"M{x:.1f} 0V{height:.1f}" for x in lines[1]]
    down, across = ("" if a is None else f"{axes[a]}: {sum(grid.lengths[a]):,}" for a in shown)
    label = 'fill="currentColor" font-size="12" text-anchor="middle"'
    drawing = (
        f'<svg width="{width + _MARGIN + 1:.0f}" height="{height + _MARGIN + 1:.0f}" role="img">'
        f'<g transform="translate({_MARGIN},{_MARGIN})">'
        + box([(0, height), (0, width)], f'fill="{_BLUE}" fill-opacity=".12" stroke="{_BLUE}"')
        + box(around, f'fill="{_ORANGE}"')
        + box(tile, f'fill="{_BLUE}"')
        + f'<path d="{"".join(path)}" stroke="{_BLUE}" stroke-width=".6"/>'
        f'<text x="{width / 2:.0f}" y="-6" {label}>{markup.escaped(across)}</text>'
        f'<text transform="translate(-6,{height / 2:.0f}) rotate(-90)" {label}>'
        f"{markup.escaped(down)}</text></g></svg>"
    )
    caption = "The tiles. One is dark, and what it needs of its neighbours, its halo, is orange."
    if grid.size == 1:
        caption = "The image is one tile, so it needs no halo."
    elif around == tile:
        caption = "The tiles. They need no halo along these axes."
    elif max(map(len, lengths)) >= _MOST_LINES:
        caption += " Not every line is drawn."
    return markup.captioned(drawing, caption)

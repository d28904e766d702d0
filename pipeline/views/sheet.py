"""The picture of a preview: three panels with their titles, a scale bar and a legend."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.units import Length
from pipeline.util.text import plural, printable
from pipeline.views import painting
from pipeline.views.painting import Colouring

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_MIN_SIDE, _MAX_SIDE, _MIN_COLUMN = 512, 1024, 360
_GAP, _LINE, _TITLE = 10, 32, 42
_LARGE, _SMALL = 26, 22  # font sizes; a notebook shows the picture at about half its size
_BLACK, _GREY = (20, 20, 20), (90, 96, 104)
_ROUNDING = 1e-6  # A smaller relative change is a rounding error, and is shown as no change.
_MIN_SHARE = 0.03  # If a panel spans less of the shared display range, each gets its own range.


Legend = list[tuple[tuple[int, ...] | None, str]]  # lines of text, perhaps each with a colour


class Panel(NamedTuple):
    title: str
    rgb: Array
    legend: Legend


def with_difference(before: Array, after: Array, colouring: Colouring) -> list[Panel]:
    own, shared = (
        [colouring.contrast(each) for each in (before, after)],
        colouring.contrast(before, after),
    )
    spans = [np.diff(each).ravel() for each in (*own, shared)]
    is_shared = not any(((span > 0) & (span < _MIN_SHARE * spans[2])).any() for span in spans[:2])
    contrasts = [shared, shared] if is_shared else own
    with np.errstate(all="ignore"):
        difference = after - before
        difference[np.abs(difference) < _ROUNDING * np.abs(before)] = 0
        changes, limit = painting.paint_difference(difference)
    pictures = *map(colouring.paint, (before, after), contrasts), changes
    scale = f"blue -{_number(limit)}, red +{_number(limit)}" if limit else "no change"
    legends = [_legend(colouring, each) for each in contrasts]
    legends.append([(None, scale)])
    titles = "before", "after" if is_shared else "after, at its own contrast", "after - before"
    return list(map(Panel, titles, pictures, legends))


def with_labels(
    image: Array, labels: Array, colourings: tuple[Colouring, Colouring], cut: Sequence[int]
) -> list[Panel]:
    """`cut` has the labels of the objects that run out of the region."""
    grey, colours = colourings
    contrast, numbers = grey.contrast(image), np.nan_to_num(labels[0])
    below, above = grey.paint(image, contrast), colours.paint(labels, contrast)
    over = painting.overlaid(below, above, numbers, is_cut := np.isin(numbers, cut))
    count, cut_count = (np.count_nonzero(np.unique(each)) for each in (numbers, numbers[is_cut]))
    legend: Legend = [(None, plural(int(count), "object"))]
    legend += [(None, f"{cut_count:,} hatched: out of the region")] * bool(cut_count)
    return [
        Panel("image", below, _legend(grey, contrast)),
        Panel("labels over the image", over, legend),
        Panel("labels", above, _legend(colours, contrast)),
    ]


def draw(every: list[Panel], sizes: list[Length | None], caption: str) -> "Picture":
    from PIL import Image, ImageDraw

    titles, pictures, legends = zip(*every, strict=True)
    panels = [painting.scaled(rgb, sizes, _MIN_SIDE, _MAX_SIDE) for rgb in pictures]
    width, height = panels[0].size
    column, below = max(width, _MIN_COLUMN) + _GAP, _TITLE + height + _GAP // 2
    bottom = below + _LINE * max(map(len, legends))
    sheet = Image.new("RGB", (3 * column + _GAP, bottom + _LINE + _GAP), "white")
    pen = ImageDraw.Draw(sheet)
    for number, (panel, title, legend) in enumerate(zip(panels, titles, legends, strict=True)):
        left = _GAP + number * column
        sheet.paste(panel, (left, _TITLE))
        pen.rectangle((left - 1, _TITLE - 1, left + width, _TITLE + height), outline=(200,) * 3)
        _write(pen, (left, _TITLE - 36), title, _BLACK, _LARGE, column)
        for row, (colour, text) in enumerate(legend):
            x, y = left + 28 * bool(colour), below + row * _LINE
            if colour:
                pen.rectangle((left, y + 4, left + 18, y + 22), colour, _GREY)
            _write(pen, (x, y), text, _GREY, _SMALL, left + column - _GAP - x)
    _scale_bar(pen, (_GAP, _TITLE + height), width, pictures[0].shape[1], sizes[1])
    _write(pen, (_GAP, bottom + 2), caption, _BLACK, _SMALL, sheet.width - 2 * _GAP)
    return sheet


def _legend(colouring: Colouring, contrast: Array) -> Legend:
    ranges = [f"{_number(low)} to {_number(high)}" for low, high in contrast]
    if colouring.labels is not None or colouring.is_rgb:
        return [(None, f"RGB, {ranges[0]}" if colouring.is_rgb else "a colour for each label")]
    return [
        (tuple((255 * colour).astype(int).tolist()) if name else None, f"{name}  {text}".strip())
        for colour, name, text in zip(colouring.colours, colouring.names, ranges, strict=True)
    ]


def _number(value: float) -> str:
    return f"{value:.0f}" if 100 <= abs(value) < 1e7 else f"{value + 0:.3g}"


def _scale_bar(
    pen: Any, corner: tuple[int, int], width: int, pixels: int, size: Length | None
) -> None:
    share, text = painting.scale_bar(pixels, size)
    x, y, font, length = corner[0] + 16, corner[1] - 16, _font(_SMALL), round(share * width)
    pen.rectangle((x - 8, y - 42, x + max(length, font.getlength(text)) + 8, y + 8), "black")
    pen.rectangle((x, y - 5, x + length - 1, y), "white")
    # The font has no micro sign, so one is drawn as a "u" with a tail.
    pen.text((x, y - 16), text.replace("µ", "u"), "white", font, "ls")
    if "µ" in text:
        stem = x + round(font.getlength(text.partition("µ")[0])) + 1
        pen.rectangle((stem, y - 24, stem + 1, y - 12), "white")


def _write(pen: Any, at: tuple[int, int], text: str, colour: Any, size: int, room: int) -> None:
    """Draw text, reduced to the characters that the font has, and shortened to fit `room`."""
    letters = unicodedata.normalize("NFKD", printable(text[:400]).replace("µ", "u"))
    text = "".join(_as_ascii(c) for c in letters if not unicodedata.combining(c))
    while len(text) > 4 and _font(size).getlength(text) > room:
        text = f"{text[:-5]}..."
    pen.text(at, text, colour, _font(size))


def _as_ascii(letter: str) -> str:
    name = unicodedata.name(letter, "")
    return letter if letter.isascii() else name.split()[-1].lower() if "GREEK" in name else "?"


@functools.cache
def _font(size: int) -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(size)

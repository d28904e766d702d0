"""Chooses the plane, the region and the channels that a preview or a thumbnail shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pipeline.core.axes import CHANNEL, SPACE
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Selection
from pipeline.core.holes import as_floats
from pipeline.errors import InvalidValueError, ParameterNameError
from pipeline.graph import Node, with_steps
from pipeline.graph.crop import read_span
from pipeline.graph.filter import fitted
from pipeline.steps import Step, parse_steps
from pipeline.util import values
from pipeline.util.text import shape_text
from pipeline.views.painting import Colouring

LONGEST_SIDE = 4096


@dataclass(frozen=True)
class View:
    """The part of an image that is shown, and the colours of its channels."""

    axes: str
    crop: Selection  # It keeps only the channel axis and the one or two axes of the picture.
    colouring: Colouring

    @classmethod
    def of(cls, image: Node, size: object, position: Mapping[str, Any]) -> Self:
        """Choose the view for the `size` and `position` that `Image.preview` takes.

        A number picks a plane or, along an axis of the picture, the region's centre. The default is
        the middle of a space axis or an axis of the picture, and the start of any other axis.
        """
        axes, side = image.spec.axes, values.integer(1, LONGEST_SIDE)(size, "size")
        given = by_letter(image, position)
        given = {a: slice(*at) if _is_pair(a, at) else at for a, at in given.items()}
        if not all(image.spec.shape):
            raise InvalidValueError(
                f"An image of {shape_text(image.spec.shape)} has nothing to show."
            )
        colouring, shown = (
            Colouring.of(image.spec, _channels(image, given)),
            _picture_axes(image, given),
        )
        box = []
        for letter, length in zip(axes, image.spec.shape, strict=True):
            at = given.get(letter, length // 2 if letter in SPACE + shown else 0)
            if letter == CHANNEL:
                at = slice(min(colouring.channels), max(colouring.channels) + 1)
            if (span := read_span(at, length, letter)).step != 1:
                raise InvalidValueError(
                    "A preview takes no step. Slice the image, and preview that."
                )
            if letter in shown and not isinstance(at, slice):
                start = max(min(span.start - side // 2, length - side), 0)
                span = range(length)[start : start + side]
            if not 0 < len(span) <= LONGEST_SIDE and letter != CHANNEL:
                raise InvalidValueError(
                    f"A preview is 1 to {LONGEST_SIDE} pixels along {letter}, not {len(span)}."
                )
            box.append(span)
        kept = tuple(axis for axis, letter in enumerate(axes) if letter in shown + CHANNEL)
        return cls(axes, Selection(tuple(box), kept), colouring)

    @property
    def shown(self) -> str:
        """The letters of the picture's axes."""
        return "".join(self.crop.of_axes(self.axes)).replace(CHANNEL, "")

    def __str__(self) -> str:
        return ", ".join(
            f"{letter} {at.start}:{at.stop}" if isinstance(at, slice) else f"{letter} {at}"
            for letter, at in zip(self.axes, self.crop.index, strict=True)
            if letter != CHANNEL
        )

    def plane(self, pixels: Array, nodata: float | None) -> Array:
        """Arrange the crop's pixels for painting: as floats, by channel, row and column."""
        plane = as_floats(pixels, nodata)
        if CHANNEL in self.axes:
            plane = np.moveaxis(plane, self.crop.of_axes(self.axes).index(CHANNEL), 0)
            plane = plane[np.array(self.colouring.channels) - min(self.colouring.channels)]
        return plane.reshape(len(self.colouring.channels), -1, plane.shape[-1])


def by_letter(image: Node, position: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parts of a position that are set, with letters in place of the axes' names."""
    given = {name: at for name, at in position.items() if at is not None}
    try:
        return image.spec.axis_names.by_letter(given, "The position")
    except InvalidValueError as error:
        raise ParameterNameError(str(error)) from None


def _is_pair(letter: str, at: object) -> bool:
    return letter != CHANNEL and isinstance(at, tuple | list) and len(at) == 2


def _picture_axes(image: Node, given: Mapping[str, Any]) -> str:
    """Choose the two axes of the picture: first those that are given as ranges, then x and y.

    A range along any other axis asks for a section. In a section, an axis that is given as a number
    says where to cut, so it is chosen last.
    """
    lengths = {a: n for a, n in zip(image.spec.axes, image.spec.shape, strict=True) if a != CHANNEL}
    ranges = {letter for letter in lengths if isinstance(given.get(letter), slice)}
    if len(ranges) > 2:
        raise InvalidValueError("A preview is one plane, so at most two axes can be ranges.")
    if not lengths:
        raise InvalidValueError("The image has no axis but its channels, so no plane to show.")
    is_section = bool(ranges - {"y", "x"})

    def rank(letter: str) -> tuple[bool, bool, int]:
        return letter in ranges, not (is_section and letter in given), SPACE.find(letter)

    return "".join(sorted(lengths, key=rank)[-2:])


def _channels(image: Node, given: Mapping[str, Any]) -> tuple[int, ...] | None:
    """Return the indices of the channels that were asked for, or None for the default."""
    if (chosen := given.get(CHANNEL)) is None:
        return None
    count = image.spec.length(CHANNEL)
    if isinstance(chosen, slice):
        chosen = list(read_span(chosen, count, CHANNEL))
    # A dummy step checks and resolves the channels, so that they are written as for any step.
    try:
        probe: Step = parse_steps({"linear": {"channels": chosen}})[0]
        with_steps(image, [probe])
    except InvalidValueError as error:
        raise InvalidValueError(str(error).replace("linear: ", "c: ", 1)) from None
    indices: Any = fitted(probe, image.spec).channels
    return tuple(indices)

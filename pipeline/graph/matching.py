"""Which axes of several images are the same, and the image that covers them all."""

import dataclasses
import itertools
import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pipeline.backends import Counts, Device
from pipeline.core.axes import CHANNEL, has_fixed_letter
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.formats.cf import frames
from pipeline.graph import metadata
from pipeline.graph.node import Node, Op
from pipeline.graph.placement import position_of

_USUAL = "tczyx"
_UNNAMED = re.compile(r"(phony_)?dim_\d+")  # what xarray and h5netcdf call an axis without a name


@dataclass(frozen=True)
class Reletter(Op):
    """Gives an image's axes other letters. The pixels stay as they are."""

    axes: str
    keeps_grid = False

    def infer(self, *inputs: ImageSpec) -> ImageSpec:
        (spec,) = inputs
        pairs = zip(spec.axes, self.axes, strict=True)
        spacing = {new: spec.spacing[old] for old, new in pairs if old in spec.spacing}
        return dataclasses.replace(spec, axes=self.axes, spacing=spacing)

    def required(self, box: Box) -> tuple[Box, ...]:
        return (box,)

    def apply(self, box: Box, device: Device, *inputs: Array) -> tuple[Array, Counts]:
        return inputs[0], Counts()


def matched(images: Sequence[Node], names: Iterable[str], *, ignoring: str = "") -> list[Node]:
    """The images with one letter for each axis that they share. Refuse them if they do not fit.

    `names` are for messages. Along the axes `ignoring`, the images may differ.
    """
    found = list[tuple[Node, str]]()
    for image, name in zip(images, names, strict=True):
        image = _relettered(image, [each.spec for each, _ in found])
        for earlier, its_name in found:
            _check_axes_are_clear(earlier.spec, image.spec, (its_name, name), ignoring)
            metadata.check_aligned(earlier.spec, image.spec, (its_name, name), ignoring=ignoring)
        found.append((image, name))
    return [image for image, _ in found]


def covering(specs: Sequence[ImageSpec]) -> ImageSpec:
    """The first spec, repeated along any axis on which another is longer, and placed like them."""
    spec = specs[0]
    for other in specs[1:]:
        for letter, length in zip(other.axes, other.shape, strict=True):
            if length == 1 or spec.length(letter) != 1:
                continue
            at = spec.axes.index(letter) if letter in spec.axes else position_of(letter, spec.axes)
            if letter == CHANNEL:
                content = spec.content._replace(channels=spec.content.channels * length)
                spec = metadata.with_new_channels(spec, at, length, other.channels or None)
                spec = dataclasses.replace(spec, content=content)
            else:
                spec = metadata.after_broadcast(spec, other, letter, at)
    return metadata.placed_like(spec, specs[1:])


def _own_names(spec: ImageSpec) -> dict[str, str]:
    """The names, by letter, of the axes whose letters depend on the image, such as "member"."""
    shortest = 1 if frames.has_own_coordinates(spec) else 2  # A TIFF's names are letters.
    pairs = zip(spec.axes, map(str, (n or "" for n in spec.metadata.names or ())), strict=False)
    return {
        letter: name
        for letter, name in pairs
        if len(name) >= shortest and not (has_fixed_letter(name) or _UNNAMED.fullmatch(name))
    }


def _relettered(image: Node, earlier: Sequence[ImageSpec]) -> Node:
    """Give each axis the letter that its name has in an earlier image."""
    known = {name: a for spec in reversed(earlier) for a, name in _own_names(spec).items()}
    axes = image.spec.axes
    new = {a: known[name] for a, name in _own_names(image.spec).items() if name in known}
    taken = _USUAL + axes + "".join(spec.axes for spec in earlier)
    spare = (letter for letter in string.ascii_lowercase if letter not in taken)
    letters = "".join(new.get(a) or (next(spare) if a in new.values() else a) for a in axes)
    if letters == axes:
        return image
    if len(set(letters)) < len(axes) or letters.find(CHANNEL) != axes.find(CHANNEL):
        raise InvalidValueError(
            f"the dimensions {tuple(map(str, image.spec.metadata.names or ()))} are the axes "
            f"{axes} of one image, but {letters} of another. Give both the same with axes= in "
            "pl.open."
        )
    return Node.of(Reletter(letters), image)


def _check_axes_are_clear(
    one: ImageSpec, other: ImageSpec, names: tuple[str, str], ignoring: str
) -> None:
    first, second = _own_names(one), _own_names(other)
    for letter in sorted(first.keys() & second.keys() - {*_USUAL, *ignoring}):
        if first[letter] != second[letter] and 1 not in (one.length(letter), other.length(letter)):
            raise InvalidValueError(
                f"the axis {letter} is {first[letter]} in {names[0]}, but {second[letter]} in "
                f"{names[1]}. If those are the same, give them one name. Otherwise give one of "
                "them another letter, with axes= in pl.open."
            )
    # The pages of a plain TIFF are read as z, but may be a flat field's channels.
    only = (sorted(set(a.axes) - {*b.axes, *ignoring}) for a, b in ((one, other), (other, one)))
    for a, b in itertools.product(*only):
        is_alike = one.shape == other.shape or {a, b} == {CHANNEL, "z"}
        if is_alike and one.length(a) == other.length(b) > 1 and not (a in first and b in second):
            raise InvalidValueError(
                f"{names[0]} has the axes {one.axes} and {names[1]} has {other.axes}, so each {a} "
                f"would be combined with each {b}. If they are the same axis, open one image with "
                f"the other's axes, as in --with '{names[1]}={{input: PATH, axes: "
                f"{other.axes.replace(b, a)}}}'."
            )

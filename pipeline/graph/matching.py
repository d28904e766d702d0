"""Which axes of several images are the same, and the image that covers them all."""

import dataclasses
import itertools
import re
import string
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from pipeline.backends import Counts, Device
from pipeline.core.axes import CHANNEL, USUAL, has_fixed_letter, means
from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.formats.cf import frames
from pipeline.graph import metadata
from pipeline.graph.node import Node, Op
from pipeline.graph.placement import position_of
from pipeline.graph.read import origin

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
    found, examples = list[Node](), dict[Hashable, tuple[Node, str]]()
    for image, name in zip(images, names, strict=True):
        image = _relettered(image, [each for each, _ in examples.values()])
        for earlier, its_name in examples.values():
            _check_names(earlier, image, (its_name, name))
            _check_pages(earlier.spec, image.spec, (its_name, name), ignoring)
            metadata.check_aligned(earlier.spec, image.spec, (its_name, name), ignoring=ignoring)
        found.append(image)
        examples.setdefault(_kind(image), (image, name))
    return found


def _kind(image: Node) -> Hashable:
    """One image of each kind stands for the rest, so a long stack is checked in linear time."""
    is_guessed = origin(image).options.axes is None
    return metadata.what_is_stated(image.spec), is_guessed, *_names(image.spec).items()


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


def _names(spec: ImageSpec) -> dict[str, str]:
    """The names of an image's axes, by letter."""
    shortest = 1 if frames.has_own_coordinates(spec) else 2  # A TIFF's names are letters.
    pairs = zip(spec.axes, (str(name or "") for name in spec.metadata.names or ()), strict=False)
    return {a: name for a, name in pairs if len(name) >= shortest and not _UNNAMED.fullmatch(name)}


def _valid_names(image: Node) -> dict[str, str]:
    """The names count only if the user has not given the axes other letters."""
    source = image.sources[0].spec
    is_default = means(source.metadata.names or (), source.shape, source.axes)
    return _names(image.spec) if is_default else {}


def _own_names(image: Node) -> dict[str, str]:
    """Those names that could have another letter in another image, such as "member"."""
    names = _valid_names(image).items()
    return {a: name for a, name in names if a not in USUAL or not has_fixed_letter(name)}


def _relettered(image: Node, earlier: Sequence[Node]) -> Node:
    """Give each axis the letter that its name has in an earlier image."""
    known = {name: a for each in reversed(earlier) for a, name in _own_names(each).items()}
    axes = image.spec.axes
    new = {a: known[name] for a, name in _valid_names(image).items() if name in known}
    taken = USUAL + axes + "".join(each.spec.axes for each in earlier)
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


def _check_names(one: Node, other: Node, names: tuple[str, str]) -> None:
    """Refuse two dimensions that have one letter only by chance."""
    guessed = [each for each in (one, other) if origin(each).options.axes is None]
    unsure = set(one.spec.axes) - set(USUAL) if len(guessed) == 2 else set()
    for each in guessed:
        if len(each.sources[0].spec.axes) == 1:  # A lone dimension of any unknown name is x.
            unsure |= _own_names(each).keys()
    first, second = _names(one.spec), _names(other.spec)
    for letter in sorted(unsure & first.keys() & second.keys()):
        is_long = 1 not in (one.spec.length(letter), other.spec.length(letter))
        if is_long and first[letter] != second[letter]:
            raise InvalidValueError(
                f"the axis {letter} is {first[letter]} in {names[0]}, but {second[letter]} in "
                f"{names[1]}. Give the images their axes with axes= in pl.open: the same letter if "
                "those are one dimension, and otherwise another."
            )


def _check_pages(one: ImageSpec, other: ImageSpec, names: tuple[str, str], ignoring: str) -> None:
    """The pages of a plain TIFF are read as z, but may be a flat field's channels."""
    only = (sorted(set(a.axes) - {*b.axes, *ignoring}) for a, b in ((one, other), (other, one)))
    for a, b in itertools.product(*only):
        is_alike = one.shape == other.shape or (
            {a, b} == {CHANNEL, "z"} and {*"yx"} <= {*one.axes} & {*other.axes}
        )
        if is_alike and one.length(a) == other.length(b) > 1:
            raise InvalidValueError(
                f"{names[0]} has the axes {one.axes} and {names[1]} has {other.axes}, so each {a} "
                f"would be combined with each {b}. If they are the same axis, open one image with "
                f"the other's axes, as in --with '{names[1]}={{input: PATH, axes: "
                f"{other.axes.replace(b, a)}}}'."
            )

"""What an image's axes mean. Each is one letter: z, y and x are space, c is channel, t is time."""

import re
import string
from collections.abc import Sequence

from pipeline.core.geometry import Shape
from pipeline.errors import InvalidValueError

SPACE = "zyx"
CHANNEL = "c"
USUAL = "tczyx"  # the letters that have a meaning, in their usual order

_NAMES = {
    "t": ("t", "time", "frame"),
    "c": ("c", "ch", "channel", "channels", "band", "bands", "color", "colour", "rgb"),
    "z": ("z", "depth", "plane", "slice"),
    "y": ("y", "lat", "latitude", "northing", "row", "rows", "height"),
    "x": ("x", "lon", "longitude", "easting", "col", "cols", "column", "columns", "width"),
}
_LETTER = {name: letter for letter, names in _NAMES.items() for name in names}
_HEIGHT = "height"  # a picture's rows, unless another dimension is y


class Dimension(str):
    """The name of a dimension whose letter the file states, as CF's `axis` attribute does."""

    letter: str

    @classmethod
    def of(cls, name: str, letter: str) -> "Dimension":
        dimension = cls(name)
        dimension.letter = letter
        return dimension


def letter_of(name: object) -> str | None:
    """Return the axis letter for a dimension name such as "lat", or None if the name is unknown."""
    return name.letter if isinstance(name, Dimension) else _LETTER.get(str(name).lower())


def has_fixed_letter(name: str) -> bool:
    """Return whether a dimension of this name gets its letter whatever the others are called."""
    return name.lower() in _LETTER.keys() - {_HEIGHT}


def space_of(axes: str) -> str:
    return "".join(letter for letter in axes if letter in SPACE)


def letters(value: object, name: str) -> str:
    """Parse "zyx", "z,y,x" or ["z", "y", "x"] as a string of distinct lower-case letters."""
    if isinstance(value, list | tuple) and all(isinstance(v, str) and len(v) == 1 for v in value):
        value = "".join(value)
    text = value.replace(",", "").replace(" ", "").lower() if isinstance(value, str) else ""
    if not (text.isascii() and text.isalpha()) or len(set(text)) != len(text):
        raise InvalidValueError(
            f"{name} must be one distinct letter per axis, such as 'zyx', not {value!r}."
        )
    return text


def resolve(
    shape: Shape, given: object, names: Sequence[str | None] | None
) -> tuple[str, tuple[str, ...]]:
    """Return an image's axes, and notes for the user on what was assumed.

    The axes come from `given` if it is set, else from the dimension `names`, else from the shape.
    """
    if given is not None:
        axes = letters(given, "axes")
        if len(axes) != len(shape):
            raise InvalidValueError(
                f"axes {axes!r} names {len(axes)} axes, but the image has {len(shape)}: {shape}."
            )
        return axes, ()
    if names and len(names) == len(shape) and any(map(letter_of, names)):
        return _from_names(names)
    if len(shape) > len(SPACE):
        example = USUAL[-len(shape) :]
        raise InvalidValueError(
            f"The image has {len(shape)} dimensions {shape} and does not say what they are. "
            f"Name them, as in --axes {example} or axes={example!r}."
        )
    axes, notes = SPACE[-len(shape) :], []
    if len(shape) == 3 and shape[-1] in (3, 4):
        axes = "yxc"
        notes.append(f"The last axis, of {shape[-1]}, is taken as colour; set axes if it is not.")
    if names and any(name and not re.fullmatch(r"dim_\d+", str(name)) for name in names):
        notes.append(f"Dimensions {tuple(names)} are taken as {axes}; set axes if they are not.")
    return axes, tuple(notes)


def means(names: Sequence[str | None], shape: Shape, axes: str) -> bool:
    """Return whether dimensions with these names would be read as `axes`."""
    try:
        return len(names) == len(shape) and resolve(shape, None, names)[0] == axes
    except InvalidValueError:
        return False


def _from_names(names: Sequence[str | None]) -> tuple[str, tuple[str, ...]]:
    texts = [str(name).lower() for name in names]
    spare = (letter for letter in string.ascii_lowercase if letter not in (*_NAMES, *texts))
    wanted = [letter_of(name) or text for name, text in zip(names, texts, strict=True)]
    if wanted.count("y") > 1 and _HEIGHT in texts:
        wanted[texts.index(_HEIGHT)] = "z"
    # Of two dimensions that want one letter, the first whose name says so gets it.
    order = sorted(range(len(names)), key=lambda axis: _LETTER.get(texts[axis]) != wanted[axis])
    owners = {wanted[axis]: axis for axis in reversed(order)}
    axes = ""
    notes = []
    for axis, (name, letter) in enumerate(zip(names, wanted, strict=True)):
        if letter not in set(string.ascii_lowercase) or owners[letter] != axis:
            letter = next(spare, "?")
        if letter not in _NAMES:
            notes.append(
                f"Dimension {name!r} is axis {letter} and is not taken as space; set axes if it is."
            )
        axes += letter
    return axes, tuple(notes)

"""Steps that take a part of an image, join images, or choose which image the next step gets."""

import dataclasses
import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from pipeline.core.axes import letter_of
from pipeline.errors import InvalidValueError
from pipeline.steps.registry import Chain, method, register
from pipeline.steps.step import CURRENT, INPUT, GraphStep, Step, read_channels
from pipeline.util import values

Index = tuple[Any, ...]  # of integers, slices and at most one ellipsis
_SLICE = re.compile(r"([+-]?\d{1,18})?:([+-]?\d{1,18})?(?::([+-]?\d{1,18})?)?")


def read_name(value: object, name: str) -> str:
    """Parse the name of an image, which an expression must be able to use."""
    text = values.text(value, name).strip()
    if not text.isidentifier() or keyword.iskeyword(text) or text.lower() in ("pi", "nan", "inf"):
        raise InvalidValueError(
            f"{name} must be a word that an expression can use, such as flat or dark_1, "
            f"not {values.shown(value)}."
        )
    return text


def read_new_name(value: object, name: str) -> str:
    if (text := read_name(value, name)) in (CURRENT, INPUT):
        raise InvalidValueError(
            f"{name} cannot be {text!r}, since {CURRENT} is the current image and {INPUT} the "
            "job's input. Choose another name."
        )
    return text


def _listed(value: Any) -> Sequence[Any]:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return value if values.is_sequence(value) else [value]


def read_images(value: Any, name: str) -> tuple[Any, ...]:
    """Parse the names of images. In Python, an item may be an image or an array itself."""
    items = [value] if isinstance(value, np.ndarray) else _listed(value)
    return tuple(read_name(item, name) if isinstance(item, str) else item for item in items)


def name_images(step: Step, parameter: str) -> tuple[Step, dict[str, Any]]:
    """Do what `Step.named` does, for a parameter that `read_images` has parsed."""
    names, given = [], dict[str, Any]()
    for number, item in enumerate(getattr(step, parameter) or (), 1):
        names.append(item if isinstance(item, str) else f"{parameter[:-1]}_{number}")
        given |= {} if isinstance(item, str) else {names[-1]: item}
    changes: dict[str, Any] = {parameter: names}
    return dataclasses.replace(step, **changes) if given else step, given


def read_channel_names(value: Any, name: str) -> tuple[str, ...]:
    return tuple(values.text(str(item), name) for item in _listed(value))


def index_text(index: Index) -> str:
    """Write an index as it is typed between brackets."""

    def one(item: Any) -> str:
        if not isinstance(item, slice):
            return "..." if item is Ellipsis else str(item)
        ends = ["" if end is None else str(end) for end in (item.start, item.stop)]
        return ":".join(ends + [str(item.step)] * (item.step not in (None, 1)))

    return ",".join(map(one, index))


def _index_items(value: Any, name: str) -> Index:
    def one(item: Any) -> Any:
        if isinstance(item, slice) or item is Ellipsis:
            return item
        if (text := str(item).replace(" ", "")) == "...":
            return Ellipsis
        if found := _SLICE.fullmatch(text):
            return slice(*(number and int(number) for number in found.groups()))
        if (number := values.as_int(text, max_digits=18)) is None:
            raise InvalidValueError(
                f"{name} is written as in NumPy, such as 3,0:512,::2, not {values.shown(value)}."
            )
        return number

    return tuple(map(one, _listed(value.strip("[] ") if isinstance(value, str) else value)))


@dataclass(frozen=True, eq=False, repr=False)
class Crop(GraphStep):
    """Take a region, or every n-th pixel. In Python, `image[3, 0:512, ::2]` does the same.

    Only what the region needs is read. Later steps take it as the whole image.

    Parameters
    ----------
    index : str
        Integers and slices as in NumPy, one for each axis. An integer drops its axis.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.arange(8, dtype="uint8")).crop("1::3").compute()
    array([1, 4, 7], dtype=uint8)
    """

    index: Annotated[Any, lambda value, name: index_text(_index_items(value, name))]

    @property
    def items(self) -> Index:
        return _index_items(self.index, "index")

    def __repr__(self) -> str:
        return f"[{self.index}]"


class Slice(Crop):
    """A crop that was written in brackets, which `Image.steps` does not list."""


def _one_channel(value: Any, name: str) -> int | str:
    if len(found := read_channels(value, name)) > 1:
        raise InvalidValueError(f"{name} must be one channel. To join several, use stack.")
    return found[0]


@dataclass(frozen=True, eq=False, repr=False)
class Channel(GraphStep):
    """Take one channel. The channel axis goes.

    Parameters
    ----------
    name : str or int
        The channel's name or index.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.zeros((2, 40, 60), "uint8"), axes="cyx").channel(1)
    <Image 40x60 uint8 yx channel:name=1>
    """

    name: Annotated[Any, _one_channel]


def _axis(value: object, name: str) -> str:
    """Parse a letter, or a name that only the image can tell the letter of."""
    axis = letter_of(text := str(value).lower()) or text
    if not (axis.isalpha() or len(axis) > 1):
        raise InvalidValueError(f"{name} must be an axis, such as c, t or z, not {text!r}.")
    return axis


@dataclass(frozen=True, eq=False, repr=False)
class Stack(GraphStep):
    """Join further images to this one along an axis. `pl.stack` does the same for a list.

    Images that lack the axis are given it. Their other axes must agree.

    Parameters
    ----------
    images : sequence of Image or str
        The images that follow this one. As text, they are given by their names.
    along : str, optional
        The axis, such as "c", "t" or "z".
    labels : sequence of str, optional
        The names of the result's channels.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> image = pl.open(np.zeros((40, 60), "uint8"))
    >>> image.stack([image.median(size=3)], labels=["raw", "clean"]).channels
    ('raw', 'clean')
    """

    images: Annotated[Any, read_images]
    along: Annotated[str, _axis] = "c"
    labels: Annotated[Sequence[str] | None, read_channel_names] = None

    def names(self) -> tuple[str, ...]:
        return tuple(self.images)

    def renamed(self, names: Mapping[str, str]) -> Step:
        return dataclasses.replace(self, images=[names.get(each, each) for each in self.images])

    def named(self) -> tuple[Step, dict[str, Any]]:
        return name_images(self, "images")


@dataclass(frozen=True, eq=False, repr=False)
class Keep(GraphStep):
    """Give the current image a name, by which later steps can use it.

    Parameters
    ----------
    name : str
        A word, such as smooth.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> row = pl.open(np.array([0, 0, 9, 0, 0], "uint8"))
    >>> row.apply(["keep:name=raw", "uniform:size=3", "calc:expression=raw-image"]).compute()
    array([ 0., -3.,  6., -3.,  0.], dtype=float32)
    """

    name: Annotated[Any, read_new_name]


@dataclass(frozen=True, eq=False, repr=False)
class Use(GraphStep):
    """Go on with another image: one that was kept, one of --with, or the job's input.

    Parameters
    ----------
    name : str
        The image's name. The job's input is called input.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> row = pl.open(np.array([0, 0, 9, 0, 0], "uint8"))
    >>> steps = ["maximum:size=3", "keep:name=wide", "use:name=input", "calc:expression=wide-image"]
    >>> row.apply(steps).compute()
    array([0., 9., 0., 9., 0.], dtype=float32)
    """

    name: Annotated[Any, read_name]


class SelectionMethods(Chain):
    crop = method(Crop)
    channel = method(Channel)
    stack = method(Stack)


# In Python, variables do what these two do. So they are steps of text alone.
register(Keep)
register(Use)

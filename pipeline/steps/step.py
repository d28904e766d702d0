"""The base classes of steps. A step's method, text form and help all follow from its declaration.

A step is a frozen dataclass. Each field is `Annotated` with the reader that parses and checks it,
and `recipe` returns the step's primitives. The docstring is in numpydoc style. It documents only
the step's own parameters, since `method` adds the inherited ones.
"""

import abc
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import (
    Annotated,
    Any,
    ClassVar,
    Self,
    TypeAlias,
    TypeVar,
    get_type_hints,
)

import numpy as np
from numpy.typing import NDArray

from pipeline.core.axes import space_of
from pipeline.core.axis_names import read_names
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape
from pipeline.core.primitives import MODES, Mode, Primitive
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError, ParameterNameError, PipelineError, suggest
from pipeline.steps.docstrings import StepDoc
from pipeline.steps.edges import Edges
from pipeline.util import values

T = TypeVar("T")

PerAxis: TypeAlias = T | Sequence[T] | Mapping[str, T]
MOST_TAPS = 100_001  # the longest window along one axis

CURRENT, INPUT = "image", "input"  # the names of a step's own image, and of the job's input


@dataclass(frozen=True)
class per_axis:
    """A reader for one value, a list with a value for each filtered axis, or values by axis name.

    If `from_pixels` is given, a value can also be a physical length. Once the length has been
    divided by the spacing, `from_pixels` turns it into the parameter's value, such as an odd size.
    """

    read: values.Reader
    from_pixels: Callable[[float], float] | None = None

    def __call__(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            # YAML reads {y:3}, with no space, as the key "y:3" with no value.
            pairs = (str(k).partition(":")[::2] if v == "" else (k, v) for k, v in value.items())
            return {str(axis).lower(): self._one(item, name) for axis, item in pairs}
        if values.is_sequence(value):
            return tuple(self._one(item, name) for item in value)
        if isinstance(value, str) and re.search(r"\w\s*[, ]\s*[\d.]", value.strip()):
            items = ",".join(re.split(r"\s*,\s*|\s+(?=[\d.])", value.strip("() ")))
            raise InvalidValueError(
                f"{name} is {values.shown(value)}. A value for each axis goes in brackets, as in "
                f"{name.rpartition(' ')[2]}=[{items[:60]}]. In a shell, quote the whole step. "
                "A fraction is written with a point, as in 1.5."
            )
        return self._one(value, name)

    def _one(self, value: Any, name: str) -> Any:
        length = value if isinstance(value, Length) else Length.parse(value)
        if length is None or self.from_pixels is None:
            return self.read(value, name)
        if length.value < 0:
            raise InvalidValueError(f"{name} cannot be negative, as {length} is.")
        return length


def _nearest_odd(pixels: float) -> int:
    return 2 * int(pixels // 2) + 1


SIZE = per_axis(values.integer(1, MOST_TAPS), _nearest_odd)
ORIGIN = per_axis(values.integer(-MOST_TAPS, MOST_TAPS))


def read_channels(value: Any, name: str) -> tuple[int | str, ...]:
    items = value if values.is_sequence(value) else [value]
    if len(items) == 0:
        raise InvalidValueError(f"{name} is empty. Leave it out to filter every channel.")
    are_names = [isinstance(item, str) and values.as_float(item) is None for item in items]
    return tuple(
        values.text(item, name) if is_name else values.integer(0, 2**31)(item, name)
        for item, is_name in zip(items, are_names, strict=True)
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Step(abc.ABC):
    """The base of all steps.

    Parameters
    ----------
    channels : int, str or sequence of them, optional
        The channels to filter, by index or name. The others keep their values. By default, every
        channel but alpha is filtered.
    """

    kind: ClassVar[str]  # its name in a job, such as "gaussian"
    documentation: ClassVar[StepDoc]
    takes_channels: ClassVar[bool] = True
    hidden: ClassVar[frozenset[str]] = frozenset()  # parameters that are neither shown nor recorded

    channels: Annotated[int | str | Sequence[int | str] | None, read_channels] = None

    def __post_init__(self) -> None:
        for field, read in _readers(type(self)):
            value = getattr(self, field.name)
            if value is not field.default:
                object.__setattr__(self, field.name, read(value, f"{self.kind}: {field.name}"))

    @abc.abstractmethod
    def recipe(self, axes: str) -> list[Primitive]:
        """Return the primitives that compute this step on an image with these axes."""

    def recipe_for(self, axes: str, shape: Shape) -> list[Primitive]:
        """Return `recipe`, or cheaper primitives with the same result on an image of this shape."""
        return self.recipe(axes)

    @property
    def is_filter(self) -> bool:
        """Whether `recipe` computes it. Any other step becomes an op of its own in the graph."""
        return True

    def names(self) -> tuple[str, ...]:
        """Return the names by which the step may refer to other images."""
        return ()

    def renamed(self, names: Mapping[str, str]) -> "Step":
        """Return the step with new names for those images."""
        return self

    def named(self) -> tuple["Step", dict[str, Any]]:
        """Return the step with a name in place of each image or array in it, and those by name."""
        return self, {}

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        """Return a channel's dtype after this step. `work` is the working float type."""
        return dtype

    def gain_after(self, gain: float) -> float:
        """Return the chain's gain after this step, given its gain before.

        The gain is the product of all scales and sums of weights. It helps to choose the dtype.
        """
        return gain

    def is_derivative(self, axes: str) -> bool:
        """Return whether the step differentiates, so that any hole in a window gives a hole."""
        return False

    def ambiguous(self, scale: float, offset: float) -> str | None:
        """Return a parameter that is a pixel value, and whose meaning depends on unpacking.

        The image is packed with this scale and offset. They are NaN if they are not known.
        """
        return None

    def unrolled(self) -> tuple["Step", ...]:
        """Return the steps that this one repeats, or else this step alone."""
        return (self,)

    @contextlib.contextmanager
    def prefix_errors(self) -> Iterator[None]:
        """Prefix the step's name to the message of any error that is raised in the block."""
        try:
            yield
        except PipelineError as error:
            message = str(error).removeprefix(f"{self.kind}: ")
            raise type(error)(f"{self.kind}: {message}") from None

    @classmethod
    @functools.cache
    def parameters(cls) -> list[dataclasses.Field[Any]]:
        """Return the step's own parameters, followed by those that it shares with other steps."""
        unused = {"pixel_size", *["channels"] * (not cls.takes_channels)}
        fields = (field for field in dataclasses.fields(cls) if field.name not in unused)
        return sorted(fields, key=lambda f: (f.kw_only, is_shared(f), f.name == "channels"))

    @classmethod
    @functools.cache
    def per_axis_readers(cls) -> dict[str, per_axis]:
        return {field.name: read for field, read in _readers(cls) if isinstance(read, per_axis)}

    @classmethod
    def check_name(cls, key: str) -> None:
        if key not in (known := [field.name for field in cls.parameters()]):
            raise ParameterNameError(f"{cls.kind} has no parameter {key!r}. {suggest(key, known)}")

    @classmethod
    def usage(cls, *, shared: bool = True) -> str:
        """Return the step's name and parameters with their defaults, written as a call."""
        parameters = [
            f.name
            if f.default in (dataclasses.MISSING, None)
            else f"{f.name}={parameter_text(f.default)}"
            for f in cls.parameters()
            if shared or not is_shared(f)
        ]
        return f"{cls.kind}({', '.join(parameters)})"

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> Self:
        for key in given:
            cls.check_name(key)
        for field in cls.parameters():
            if field.default is dataclasses.MISSING and field.name not in given:
                raise ParameterNameError(
                    f"{cls.kind} needs {field.name}, as in {cls.kind}:{field.name}=..."
                )
        return cls(**given)

    def __repr__(self) -> str:
        given = [
            f"{field.name}={parameter_text(value)}"
            for field in self.parameters()
            if (value := getattr(self, field.name)) is not field.default
            and field.name not in self.hidden
        ]
        return f"{self.kind}:{','.join(given)}" if given else self.kind


class GraphStep(Step):
    """A step that needs other images, or gives another shape. It has no recipe."""

    takes_channels = False

    @property
    def is_filter(self) -> bool:
        return False

    def recipe(self, axes: str) -> list[Primitive]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AxesStep(Step):
    """A step that filters along some of the axes.

    Parameters
    ----------
    along : str or sequence of str, optional
        The axes to filter, such as "yx" for each plane by itself. Dimension names work too, as in
        "time" or ["lat", "lon"]. By default, z, y and x.
    """

    along: Annotated[str | Sequence[str] | None, read_names] = None

    def filtered(self, axes: str) -> str:
        """Return the letters of the axes that this step filters, in the image's order.

        Here and below, `with_letters` must have replaced any names of axes.
        """
        chosen = "".join(self.along or space_of(axes))
        if not chosen:
            raise InvalidValueError(f"none of the axes {axes!r} is space. Name some with along.")
        if missing := [letter for letter in chosen if letter not in axes]:
            raise InvalidValueError(f"along names {missing[0]!r}, but the axes are {axes!r}.")
        return "".join(letter for letter in axes if letter in chosen)

    def in_order(self, axes: str, name: str) -> str:
        """Return the filtered axes, and refuse an `along` that lists them in another order.

        The meaning of the parameter `name` depends on that order, so it would be ambiguous.
        """
        filtered = self.filtered(axes)
        if self.along not in (None, filtered):
            raise InvalidValueError(
                f"{name} follows the image's order of axes, so write along={filtered}."
            )
        return filtered

    def spread(self, name: str, axes: str, neutral: T) -> dict[int, T]:
        """Return the per-axis parameter `name` as a value for each filtered axis, by axis index.

        An axis that the parameter does not name gets `neutral`.
        """
        value, filtered = getattr(self, name), self.filtered(axes)
        if isinstance(value, dict):
            if extra := [letter for letter in value if letter not in set(filtered)]:
                raise InvalidValueError(
                    f"{name} names {extra[0]!r}, but the filtered axes are {filtered!r}. "
                    "Choose others with along."
                )
            named = value
        elif isinstance(value, tuple):
            order, space = self.in_order(axes, name), space_of(axes)
            if len(value) == len(space) and set(order) <= set(space):
                order = space
            if len(value) != len(order):
                raise InvalidValueError(
                    f"{name} has {len(value)} values, but the filtered axes are {order!r}."
                )
            named = dict(zip(order, value, strict=True))
        else:
            named = dict.fromkeys(filtered, value)
        return {axes.index(letter): named.get(letter, neutral) for letter in filtered}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class WindowStep(AxesStep):
    """A step that reads a window around each pixel.

    Parameters
    ----------
    mode : {"reflect", "mirror", "nearest", "wrap", "constant"}, or one for each axis, optional
        How the image is extended beyond its edges, as in `scipy.ndimage`. With {"lon": "wrap"},
        that axis wraps and the others reflect.
    cval : float, optional
        The value beyond the edges when `mode` is "constant".
    """

    mode: Annotated[PerAxis[Mode], per_axis(values.choice(MODES))] = "reflect"
    cval: Annotated[float, values.any_number] = 0.0

    def ambiguous(self, scale: float, offset: float) -> str | None:
        modes = self.mode.values() if isinstance(self.mode, Mapping) else np.atleast_1d(self.mode)
        is_used = "constant" in list(modes) and not math.isnan(self.cval)
        return "cval" if is_used and scale * self.cval + offset != self.cval else None

    def edges(self, axes: str) -> Edges:
        modes: dict[int, Mode] = self.spread("mode", axes, "reflect")
        return Edges(modes, self.cval)

    def centre(self, axes: str, shape: Shape, name: str = "the window") -> tuple[int, ...]:
        """Return the index of the centre of a window, as the step's `origin` has moved it."""
        origins = {} if getattr(self, "origin", None) is None else self.spread("origin", axes, 0)
        centre = tuple(taps // 2 + origins.get(axis, 0) for axis, taps in enumerate(shape))
        for letter, index, taps in zip(axes, centre, shape, strict=True):
            if not 0 <= index < taps:
                raise InvalidValueError(
                    f"origin must be from {-(taps // 2)} to {(taps - 1) // 2} along {letter}, "
                    f"where {name} is {taps} long."
                )
        return centre

    def fitted(self, name: str, axes: str) -> NDArray[Any]:
        """Return the array parameter `name`, reshaped to one dimension for each of `axes`."""
        array = np.asarray(getattr(self, name))
        filtered = self.in_order(axes, name)
        if len(filtered) == 1 and array.size in array.shape and array.ndim != len(axes):
            array = array.ravel()  # a text file gives a 1-D kernel as a single row or column
        if array.ndim == len(filtered):
            lengths = dict(zip(filtered, array.shape, strict=True))
            return array.reshape([lengths.get(letter, 1) for letter in axes])
        if array.ndim == len(axes) and all(
            taps == 1 or letter in filtered for letter, taps in zip(axes, array.shape, strict=True)
        ):
            return array
        example = (filtered if array.ndim < len(filtered) else axes)[-array.ndim :]
        fix = f" Choose its axes, as in along={example}." if array.ndim <= len(axes) else ""
        raise InvalidValueError(
            f"{name} has shape {array.shape}, but the filtered axes are {filtered!r}.{fix}"
        )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class GaussianStep(WindowStep):
    """A step whose derivatives are per unit of length if its sigma was given with a unit."""

    # The size of a pixel in that unit, by axis. `in_pixels` sets it, and users cannot.
    pixel_size: Mapping[str, float] | None = None

    @abc.abstractmethod
    def differentiated(self, axes: str) -> str:
        """Return the letters of the axes along which the step takes a derivative."""

    def is_derivative(self, axes: str) -> bool:
        return bool(self.differentiated(axes))


def gaussian_steps(steps: Sequence[Step]) -> list[GaussianStep]:
    return [each for step in steps for each in step.unrolled() if isinstance(each, GaussianStep)]


class Signed(Step):
    """A step that gives floats, because its results can be negative whatever the image."""

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        return work


def is_shared(field: dataclasses.Field[Any]) -> bool:
    """Whether it is `channels`, `along`, `mode` or `cval` as the base classes declare them."""
    return field in dataclasses.fields(WindowStep)


@functools.cache
def _readers(step: type[Step]) -> list[tuple[dataclasses.Field[Any], values.Reader]]:
    hints = get_type_hints(step, include_extras=True)
    return [(field, hints[field.name].__metadata__[0]) for field in step.parameters()]


def parameter_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<{'x'.join(map(str, value.shape))}>"
    if callable(value):
        return str(getattr(value, "__name__", "function"))
    if isinstance(value, tuple):
        return f"[{','.join(map(parameter_text, value))}]"
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{key}: {parameter_text(item)}" for key, item in value.items()) + "}"
        )
    return f"{value:.15g}" if isinstance(value, float) else str(value)

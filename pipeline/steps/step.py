"""How a step is declared. Its method, its text form and its help all follow from the declaration.

A step is a frozen dataclass. Each field is `Annotated` with the reader that checks it, the
docstring is its help, and `recipe` gives its primitives.
"""

import abc
import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import (
    Annotated,
    Any,
    ClassVar,
    Concatenate,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    get_type_hints,
)

import numpy as np
from numpy.typing import NDArray

from pipeline.core.axes import letters, space_of
from pipeline.core.dtypes import DType
from pipeline.core.primitives import MODES, Mode, Primitive
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError, ParameterNameError, PipelineError, suggest
from pipeline.util import values

T = TypeVar("T")
P = ParamSpec("P")
C = TypeVar("C", bound="Chain")

PerAxis: TypeAlias = T | Sequence[T] | Mapping[str, T]
MOST_TAPS = 100_001  # along one axis

_STEPS: dict[str, type["Step"]] = {}


def catalogue() -> Mapping[str, type["Step"]]:
    return _STEPS


@dataclass(frozen=True)
class per_axis:
    """A reader for one value, a list with one for each filtered axis, or values by axis letter.

    With `from_pixels`, a value can be a physical length. That makes it a value of the usual kind.
    """

    read: values.Reader
    from_pixels: Callable[[float], float] | None = None

    def __call__(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            # To YAML, {y:3} with no space is the key "y:3" with no value.
            pairs = (str(k).partition(":")[::2] if v == "" else (k, v) for k, v in value.items())
            return {str(axis).lower(): self._one(item, name) for axis, item in pairs}
        if values.is_sequence(value):
            return tuple(self._one(item, name) for item in value)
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


def _channels(value: Any, name: str) -> tuple[int | str, ...]:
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
    name: ClassVar[str]

    channels: Annotated[int | str | Sequence[int | str] | None, _channels] = None

    def __post_init__(self) -> None:
        for field, read in _readers(type(self)):
            value = getattr(self, field.name)
            if value is not field.default:
                object.__setattr__(self, field.name, read(value, f"{self.name}: {field.name}"))

    @abc.abstractmethod
    def recipe(self, axes: str) -> list[Primitive]:
        """The primitives for an image with these axes."""

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        """The dtype of a channel after this step, given its dtype before and the working float."""
        return dtype

    def gain_after(self, gain: float) -> float:
        """The product of the chain's sums of weights and scales, given that before this step."""
        return gain

    def is_derivative(self, axes: str) -> bool:
        """Whether the result is a hole wherever its window holds one."""
        return False

    def unrolled(self) -> tuple["Step", ...]:
        """This step, or the steps that it repeats."""
        return (self,)

    @contextlib.contextmanager
    def prefix_errors(self) -> Iterator[None]:
        """Put the step's name before the message of an error that is raised in the block."""
        try:
            yield
        except PipelineError as error:
            raise type(error)(f"{self.name}: {error}") from None

    @classmethod
    @functools.cache
    def parameters(cls) -> list[dataclasses.Field[Any]]:
        """The step's own parameters, then those that it shares with others."""
        fields = (field for field in dataclasses.fields(cls) if field.name != "pixel_size")
        return sorted(fields, key=lambda f: (f.name in _SHARED, f.name == "channels"))

    @classmethod
    @functools.cache
    def per_axis_readers(cls) -> dict[str, per_axis]:
        return {field.name: read for field, read in _readers(cls) if isinstance(read, per_axis)}

    @classmethod
    def check_name(cls, key: str) -> None:
        if key not in (known := [field.name for field in cls.parameters()]):
            raise ParameterNameError(f"{cls.name} has no parameter {key!r}. {suggest(key, known)}")

    @classmethod
    def usage(cls, *, shared: bool = True) -> str:
        """The name and parameters, with their defaults."""
        parameters = [
            f.name if f.default in (dataclasses.MISSING, None) else f"{f.name}={_text(f.default)}"
            for f in cls.parameters()
            if shared or f.name not in _SHARED
        ]
        return f"{cls.name}({', '.join(parameters)})"

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> Self:
        for key in given:
            cls.check_name(key)
        for field in cls.parameters():
            if field.default is dataclasses.MISSING and field.name not in given:
                raise ParameterNameError(
                    f"{cls.name} needs {field.name}, as in {cls.name}:{field.name}=..."
                )
        return cls(**given)

    def __repr__(self) -> str:
        given = [
            f"{field.name}={_text(value)}"
            for field in self.parameters()
            if (value := getattr(self, field.name)) is not field.default
        ]
        return f"{self.name}:{','.join(given)}" if given else self.name


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AxesStep(Step):
    """A step that looks along some of the axes."""

    along: Annotated[str | Sequence[str] | None, letters] = None

    def filtered(self, axes: str) -> str:
        """The axes that this step filters, in the image's order."""
        chosen = "".join(self.along or space_of(axes))
        if not chosen:
            raise InvalidValueError(f"none of the axes {axes!r} is space. Name some with along.")
        if missing := [letter for letter in chosen if letter not in axes]:
            raise InvalidValueError(f"along names {missing[0]!r}, but the axes are {axes!r}.")
        return "".join(letter for letter in axes if letter in chosen)

    def in_order(self, axes: str, name: str) -> str:
        """As `filtered`, for a parameter whose meaning depends on the axes' order."""
        filtered = self.filtered(axes)
        if self.along not in (None, filtered):
            raise InvalidValueError(
                f"{name} follows the image's order of axes, so write along={filtered}."
            )
        return filtered

    def spread(self, name: str, axes: str, neutral: T) -> dict[int, T]:
        """The per-axis parameter `name`, for the index of each filtered axis."""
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
    """A step that reads a window around each pixel."""

    mode: Annotated[Mode, values.choice(MODES)] = "reflect"
    cval: Annotated[float, values.any_number] = 0.0

    def fitted(self, name: str, axes: str) -> NDArray[Any]:
        """The array parameter `name`, with one dimension for each of `axes`."""
        array = np.asarray(getattr(self, name))
        filtered = self.in_order(axes, name)
        if len(filtered) == 1 and array.size in array.shape and array.ndim != len(axes):
            array = array.ravel()  # a file's single row or column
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

    # The size of a pixel in that unit, by axis. It is no parameter: `in_pixels` sets it.
    pixel_size: Mapping[str, float] | None = None

    @abc.abstractmethod
    def differentiated(self, axes: str) -> str:
        """The axes along which it takes a derivative."""

    def is_derivative(self, axes: str) -> bool:
        return bool(self.differentiated(axes))


def gaussian_steps(steps: Sequence[Step]) -> list[GaussianStep]:
    return [each for step in steps for each in step.unrolled() if isinstance(each, GaussianStep)]


class Signed(Step):
    """A step whose results can be negative whatever the image, so that it gives floats."""

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        return work


_SHARED = {field.name for field in dataclasses.fields(WindowStep)}


@functools.cache
def _readers(step: type[Step]) -> list[tuple[dataclasses.Field[Any], values.Reader]]:
    hints = get_type_hints(step, include_extras=True)
    return [(field, hints[field.name].__metadata__[0]) for field in step.parameters()]


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<{'x'.join(map(str, value.shape))}>"
    if callable(value):
        return str(getattr(value, "__name__", "function"))
    if isinstance(value, tuple):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_text(item)}" for key, item in value.items()) + "}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


class Chain(abc.ABC):
    """Something that steps can be added to."""

    @abc.abstractmethod
    def _then(self, step: Step) -> Self: ...


def method(step: Callable[P, Step]) -> Callable[Concatenate[C, P], C]:
    """Enter `step` in the catalogue, and give the method that adds it to a chain."""
    assert isinstance(step, type) and issubclass(step, Step)
    cls: type[Step] = step
    cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
    _STEPS[cls.name] = cls
    fields = inspect.signature(cls).parameters
    hints = get_type_hints(cls)
    parameters = [fields[f.name].replace(annotation=hints[f.name]) for f in cls.parameters()]
    positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]

    def add(self: C, /, *args: P.args, **kwargs: P.kwargs) -> C:
        given = dict(zip(positional, args, strict=False))
        if len(given) < len(args) or given.keys() & kwargs.keys():
            raise ParameterNameError(f"{cls.name} got too many values. Give each once, by name.")
        return self._then(cls.from_keywords({**given, **kwargs}))

    add.__name__ = add.__qualname__ = cls.name
    add.__doc__ = cls.__doc__
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    add.__dict__["__signature__"] = inspect.Signature([this, *parameters])
    return add

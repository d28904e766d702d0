"""The step behind `Image.map`. It is not in the catalogue, so no text can name it."""

import dataclasses
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from numpy.typing import DTypeLike

from pipeline.core.dtypes import DType, supported
from pipeline.core.primitives import Function, Primitive
from pipeline.errors import InvalidTypeError, InvalidValueError
from pipeline.steps.selection import name_images, read_channel_names, read_images
from pipeline.steps.step import MOST_TAPS, AxesStep, PerAxis, Step, per_axis
from pipeline.util import values

_GUESSED_BYTES = 12  # for each pixel: a few float arrays
_MOST_BYTES_PER_PIXEL = 2**20
_MOST_CHANNELS = 2**16


def _callable(value: Any, name: str) -> Any:
    if not callable(value):
        raise InvalidTypeError(f"{name} must be callable, not {values.shown(value)}.")
    return value


def _out_channels(value: Any, name: str) -> int | tuple[str, ...]:
    if values.as_float(value) is not None or (values.is_sequence(value) and not len(value)):
        return values.integer(1, _MOST_CHANNELS)(value, name)
    return read_channel_names(value, name)


def _blend(value: Any, name: str) -> int | bool:
    return value if isinstance(value, bool) else values.integer(0, MOST_TAPS)(value, name)


@dataclass(eq=False)
class Setup:
    """A function whose result each worker keeps, while the files that it names stay the same.

    Copies of a step share it. Each job notes the `files` as it starts, with their SHA-256.
    """

    function: Callable[..., Any]
    token: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    files: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return str(getattr(self.function, "__name__", "function"))


def _setup(value: Any, name: str) -> Setup:
    return value if isinstance(value, Setup) else Setup(_callable(value, name))


@dataclass(frozen=True, eq=False, repr=False)
class Map(AxesStep):
    """`Image.map` documents the parameters."""

    kind = "map"
    hidden = frozenset({"memory", "check"})

    function: Annotated[Callable[..., Any], _callable]
    halo: Annotated[PerAxis[int | str], per_axis(values.integer(0, MOST_TAPS), math.ceil)] = 0
    dtype: Annotated[DTypeLike | None, supported] = None
    inputs: Annotated[Any, read_images] = None
    setup: Annotated[Any, _setup] = None
    block: Annotated[PerAxis[int] | None, per_axis(values.integer(1, 2**31))] = None
    out_channels: Annotated[int | Sequence[str] | None, _out_channels] = None
    blend: Annotated[PerAxis[int] | None, per_axis(_blend)] = None
    position: Annotated[bool | None, values.flag] = None
    memory: Annotated[Any, values.byte_count] = None
    check: Annotated[bool, values.flag] = False  # whether a job has yet to test the function

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block is None and self.blend is not None:
            raise InvalidValueError(
                "map: blend needs block, so that the overlaps do not depend on the tiles."
            )
        if self.block is None and (self.memory or 0) > _MOST_BYTES_PER_PIXEL:
            raise InvalidValueError(
                "map: without block, memory is the bytes for each pixel. Give block to declare "
                "the memory of one call."
            )
        if self.channels is not None and self.out_channels is not None:
            raise InvalidValueError("map: give channels or out_channels, not both.")

    @property
    def is_filter(self) -> bool:
        options = self.inputs, self.setup, self.block, self.out_channels, self.position
        return all(option is None for option in options)

    def call_bytes(self, pixels: int) -> int:
        """The memory that the function takes for a block of so many pixels."""
        if self.memory and self.block is not None:
            return int(self.memory)
        return int(self.memory or _GUESSED_BYTES) * pixels

    def recipe(self, axes: str) -> list[Primitive]:
        halo = {axis: reach for axis, reach in self.spread("halo", axes, 0).items() if reach}
        dtype = None if self.dtype is None else supported(self.dtype)
        return [Function(self.function, halo, dtype, temporaries=math.ceil(self.call_bytes(1) / 4))]

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        return work if self.dtype is None else supported(self.dtype)

    def gain_after(self, gain: float) -> float:
        return 1.0

    def names(self) -> tuple[str, ...]:
        return tuple(self.inputs or ())

    def renamed(self, names: Mapping[str, str]) -> Step:
        return dataclasses.replace(self, inputs=[names.get(each, each) for each in self.inputs])

    def named(self) -> tuple[Step, dict[str, Any]]:
        return name_images(self, "inputs")

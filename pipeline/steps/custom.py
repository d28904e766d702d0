"""The step behind `Image.map`. It is not in the catalogue, so no text can name it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from numpy.typing import DTypeLike

from pipeline.core.dtypes import DType, supported
from pipeline.core.primitives import Function, Primitive
from pipeline.errors import InvalidTypeError
from pipeline.steps.step import MOST_TAPS, AxesStep, PerAxis, per_axis
from pipeline.util import values


def _callable(value: Any, name: str) -> Any:
    if not callable(value):
        raise InvalidTypeError(f"{name} must be callable, not {values.shown(value)}.")
    return value


@dataclass(frozen=True, eq=False, repr=False)
class Map(AxesStep):
    name = "map"

    function: Annotated[Callable[[Any], Any], _callable]
    halo: Annotated[PerAxis[int], per_axis(values.integer(0, MOST_TAPS))] = 0
    dtype: Annotated[DTypeLike | None, supported] = None

    def recipe(self, axes: str) -> list[Primitive]:
        halo = {axis: reach for axis, reach in self.spread("halo", axes, 0).items() if reach}
        return [
            Function(self.function, halo, None if self.dtype is None else supported(self.dtype))
        ]

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        return work if self.dtype is None else supported(self.dtype)

    def gain_after(self, gain: float) -> float:
        return 1.0

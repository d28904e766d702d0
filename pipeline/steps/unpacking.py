"""The step behind `unpack=True`. It is not in the catalogue, so no text can name it."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.core.dtypes import FLOAT64, DType, supported
from pipeline.core.primitives import Primitive, Unpacking
from pipeline.steps.step import Step
from pipeline.util import values

Line = tuple[float, float]  # a scale and an offset


def _one_or_each(value: Any, name: str) -> float | tuple[float, ...]:
    items = tuple(values.number()(each, name) for each in np.atleast_1d(value))
    return items[0] if len(set(items)) == 1 else items


@dataclass(frozen=True, eq=False, repr=False)
class Unpack(Step):
    """Turn stored values into physical ones, which are floats of `dtype`.

    It comes first in a chain, so the pixels go to the device as they are stored. `scale` and
    `offset` are one number, or have one for each channel that the step takes.
    """

    kind = "unpack"

    scale: Annotated[float | tuple[float, ...], _one_or_each]
    offset: Annotated[float | tuple[float, ...], _one_or_each]
    dtype: Annotated[DTypeLike, supported]

    def lines(self, count: int) -> dict[int, Line]:
        """Return the line of each channel that the step takes, in an image of `count` channels."""
        chosen = np.atleast_1d(self.channels or range(count))
        columns = (each.tolist() for each in np.broadcast_arrays(chosen, self.scale, self.offset))
        return {channel: (scale, offset) for channel, scale, offset in zip(*columns, strict=True)}

    def recipe(self, axes: str) -> list[Primitive]:
        groups: dict[Line, set[int]] = {}
        for channel, line in self.lines(max(np.size(self.scale), np.size(self.offset))).items():
            groups.setdefault(line, set()).add(channel)
        precise, is_shared = np.dtype(self.dtype) == FLOAT64, len(groups) == 1
        return [
            Unpacking(*line, channels=None if is_shared else frozenset(own), precise=precise)
            for line, own in groups.items()
        ]

    def result_dtype(self, dtype: DType, work: DType) -> DType:
        return supported(self.dtype)

    def __repr__(self) -> str:
        """Lists are cut after four items, since an image can have hundreds of bands."""
        return re.sub(r"(\[(?:[^,\]]+,){4})[^\]]+", r"\1...", super().__repr__())

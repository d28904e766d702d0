"""Steps that sort a window: ranks, and flat grey morphology."""

import math
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.core.primitives import Combine, Primitive, Rank, rank_at
from pipeline.errors import InvalidValueError, ParameterNameError
from pipeline.steps.kernels import middle
from pipeline.steps.step import SIZE, Chain, PerAxis, WindowStep, method
from pipeline.steps.weights import check_window_size, read_weights
from pipeline.util.values import number

_MOST_WHOLE_TAPS = 27  # up to here, a box's extremum is faster in one pass than in lines


def _footprint(value: Any, name: str) -> NDArray[np.bool_]:
    footprint: NDArray[np.bool_] = read_weights(value, name) != 0
    if not footprint.any():
        raise InvalidValueError(f"{name} is all zeros, so its window is empty.")
    return footprint


Size = Annotated[PerAxis[int | str] | None, SIZE]
Footprint = Annotated[ArrayLike | PathLike[str] | None, _footprint]


class _Sorting(WindowStep):
    """Its subclasses have the fields `size` and `footprint`."""

    size: Size
    footprint: Footprint

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.size is None) == (self.footprint is None):
            raise ParameterNameError(
                f"{self.name} needs either size or footprint, as in {self.name}:size=3."
            )

    def _shape(self, axes: str) -> list[int]:
        sizes = self.spread("size", axes, 1)
        return [sizes.get(axis, 1) for axis in range(len(axes))]

    def window(self, axes: str) -> NDArray[np.bool_]:
        if self.footprint is not None:
            return self.fitted("footprint", axes)
        check_window_size(math.prod(self._shape(axes)))
        return np.ones(self._shape(axes), bool)

    def ranked(self, axes: str, percent: float) -> list[Primitive]:
        window = self.window(axes)
        taps = int(np.count_nonzero(window))
        rank = rank_at(percent, taps)
        if rank in (0, taps - 1):
            return self.extremum(axes, highest=rank > 0)
        return [Rank(window, middle(window.shape), self.mode, self.cval, rank, percent)]

    def extremum(self, axes: str, *, highest: bool, mirrored: bool = False) -> list[Primitive]:
        """A large box is taken line by line, at a cost that hardly depends on its size."""
        shape = self._shape(axes) if self.footprint is None else self.window(axes).shape
        if math.prod(shape) > _MOST_WHOLE_TAPS and (
            self.footprint is None or self.window(axes).all()
        ):
            windows = [
                np.ones([taps if other == axis else 1 for other in range(len(axes))], bool)
                for axis, taps in enumerate(shape)
                if taps > 1
            ]
        else:
            windows = [self.window(axes)]
        primitives: list[Primitive] = []
        for window in windows:
            before = tuple((taps - mirrored) // 2 for taps in window.shape)
            rank = (int(np.count_nonzero(window)) - 1) * highest
            primitives.append(
                Rank(np.flip(window) if mirrored else window, before, self.mode, self.cval, rank)
            )
        return primitives

    def erosion(self, axes: str) -> tuple[Primitive, ...]:
        return tuple(self.extremum(axes, highest=False))

    def dilation(self, axes: str) -> tuple[Primitive, ...]:
        return tuple(self.extremum(axes, highest=True, mirrored=True))


@dataclass(frozen=True, eq=False, repr=False)
class _Sized(_Sorting):
    size: Size = None
    _: KW_ONLY
    footprint: Footprint = None


class Median(_Sized):
    """The middle value of a window; of an even window, the higher of the two.

    size: the length of a box in pixels.
    footprint: in place of size, an array or a file whose non-zero values are the window.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return self.ranked(axes, 50)


@dataclass(frozen=True, eq=False, repr=False)
class Percentile(_Sorting):
    """The value below which a share of a window lies.

    q: the share, from 0 to 100. A negative one counts down from 100.
    size, footprint: as for median.
    """

    q: Annotated[float, number(-100, 100)]
    size: Size = None
    _: KW_ONLY
    footprint: Footprint = None

    def recipe(self, axes: str) -> list[Primitive]:
        return self.ranked(axes, self.q + 100 * (self.q < 0))


class Minimum(_Sized):
    """The lowest value of a window.

    size, footprint: as for median.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return self.extremum(axes, highest=False)


class Maximum(_Sized):
    """The highest value of a window.

    size, footprint: as for median.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return self.extremum(axes, highest=True)


class Opening(_Sized):
    """Erosion, then dilation: removes bright things that the window does not fit into.

    size, footprint: as for median.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return [*self.erosion(axes), *self.dilation(axes)]


class Closing(_Sized):
    """Dilation, then erosion: fills dark things that the window does not fit into.

    size, footprint: as for median.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return [*self.dilation(axes), *self.erosion(axes)]


class WhiteTophat(Opening):
    """The image less its opening: the small bright things alone.

    size, footprint: as for median.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return [Combine(((), tuple(super().recipe(axes))), "sum", (1, -1))]


class BlackTophat(Closing):
    """The closing less the image: the small dark things alone, made bright.

    size, footprint: as for median.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return [Combine((tuple(super().recipe(axes)), ()), "sum", (1, -1))]


class RankMethods(Chain):
    median = method(Median)
    percentile = method(Percentile)
    minimum = method(Minimum)
    maximum = method(Maximum)
    opening = method(Opening)
    closing = method(Closing)
    white_tophat = method(WhiteTophat)
    black_tophat = method(BlackTophat)

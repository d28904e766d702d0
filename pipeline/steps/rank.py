"""Rank filters and grey morphology with flat footprints."""

import math
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.core.primitives import Combine, Primitive, Rank, rank_at
from pipeline.errors import InvalidValueError, ParameterNameError
from pipeline.steps.kernels import middle
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import SIZE, PerAxis, WindowStep
from pipeline.steps.weights import check_window_size, read_weights
from pipeline.util.values import number

_MAX_SINGLE_PASS_TAPS = 27  # up to this size, one pass over a box beats a 1-D pass per axis


def _footprint(value: Any, name: str) -> NDArray[np.bool_]:
    footprint: NDArray[np.bool_] = read_weights(value, name) != 0
    if not footprint.any():
        raise InvalidValueError(f"{name} is all zeros, so its window is empty.")
    return footprint


Size = Annotated[PerAxis[int | str] | None, SIZE]
Footprint = Annotated[ArrayLike | PathLike[str] | None, _footprint]


class _RankStep(WindowStep):
    """A step that ranks the pixels of a window. Subclasses declare the two fields.

    Parameters
    ----------
    size : int, str, or one for each axis, optional
        The length of a box-shaped window, in pixels or as a length such as "1um".
    footprint : array_like or path, optional
        An array or a file whose non-zero values are the window. Give either this or `size`.
    """

    size: Size
    footprint: Footprint

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.size is None) == (self.footprint is None):
            raise ParameterNameError(
                f"{self.kind} needs either size or footprint, as in {self.kind}:size=3."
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
        """Return the primitives of a minimum or maximum filter.

        A large box is split into a 1-D pass for each axis, whose cost hardly depends on its size.
        """
        shape = self._shape(axes) if self.footprint is None else self.window(axes).shape
        if math.prod(shape) > _MAX_SINGLE_PASS_TAPS and (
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
class _Sized(_RankStep):
    size: Size = None
    _: KW_ONLY
    footprint: Footprint = None


class Median(_Sized):
    """Replace each pixel with the median of its window. Of two middle values, take the higher.

    A window that holds holes uses its valid pixels only, and averages two middle values.

    Examples
    --------
    The outlier is removed, and the edge stays sharp:

    >>> import numpy as np, pipeline as pl
    >>> noisy = pl.open(np.array([1, 1, 9, 1, 1, 5, 5, 5], "float32"))
    >>> noisy.median(size=3).compute()
    array([1., 1., 1., 1., 1., 5., 5., 5.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return self.ranked(axes, 50)


@dataclass(frozen=True, eq=False, repr=False)
class Percentile(_RankStep):
    """Replace each pixel with a percentile of its window.

    The result is one of the window's values; nothing is interpolated.

    Parameters
    ----------
    q : float
        The percentile, from 0 to 100. A negative one counts down from 100.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> ramp = pl.open(np.array([1, 2, 3, 4, 5, 6, 7], "float32"))
    >>> ramp.percentile(q=25, size=5).compute()
    array([1., 1., 2., 3., 4., 5., 6.], dtype=float32)
    """

    q: Annotated[float, number(-100, 100)]
    size: Size = None
    _: KW_ONLY
    footprint: Footprint = None

    def recipe(self, axes: str) -> list[Primitive]:
        return self.ranked(axes, self.q + 100 * (self.q < 0))


class Minimum(_Sized):
    """Replace each pixel with the lowest value in its window.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> bar = pl.open(np.array([0, 5, 5, 5, 0], "float32"))
    >>> bar.minimum(size=3).compute()
    array([0., 0., 5., 0., 0.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return self.extremum(axes, highest=False)


class Maximum(_Sized):
    """Replace each pixel with the highest value in its window.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([0, 0, 5, 0, 0], "float32"))
    >>> spot.maximum(size=3).compute()
    array([0., 5., 5., 5., 0.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return self.extremum(axes, highest=True)


class Opening(_Sized):
    """Erode and then dilate, which removes bright features that the window does not fit into.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> peaks = pl.open(np.array([1, 9, 1, 1, 5, 5, 5, 1, 1], "float32"))
    >>> peaks.opening(size=3).compute()
    array([1., 1., 1., 1., 5., 5., 5., 1., 1.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return [*self.erosion(axes), *self.dilation(axes)]


class Closing(_Sized):
    """Dilate and then erode, which fills dark features that the window does not fit into.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pits = pl.open(np.array([9, 1, 9, 9, 5, 5, 5, 9, 9], "float32"))
    >>> pits.closing(size=3).compute()
    array([9., 9., 9., 9., 5., 5., 5., 9., 9.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return [*self.dilation(axes), *self.erosion(axes)]


class WhiteTophat(Opening):
    """Subtract the opening from the image, which leaves only the small bright features.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> peaks = pl.open(np.array([1, 9, 1, 1, 5, 5, 5, 1, 1], "float32"))
    >>> peaks.white_tophat(size=3).compute()
    array([0., 8., 0., 0., 0., 0., 0., 0., 0.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return [Combine(((), tuple(super().recipe(axes))), "sum", (1, -1))]


class BlackTophat(Closing):
    """Subtract the image from its closing, which leaves the small dark features, made bright.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pits = pl.open(np.array([9, 1, 9, 9, 5, 5, 5, 9, 9], "float32"))
    >>> pits.black_tophat(size=3).compute()
    array([0., 8., 0., 0., 0., 0., 0., 0., 0.], dtype=float32)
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

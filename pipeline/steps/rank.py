"""Rank filters, and the parameters that give their windows."""

from dataclasses import dataclass
from os import PathLike
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.core import primitives
from pipeline.core.primitives import Primitive
from pipeline.errors import InvalidValueError, ParameterNameError
from pipeline.steps.footprints import RADIUS, Footprint, ellipsoid
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import ORIGIN, SIZE, PerAxis, WindowStep
from pipeline.steps.weights import read_weights
from pipeline.util.values import number


def _footprint(value: Any, name: str) -> NDArray[np.bool_]:
    footprint: NDArray[np.bool_] = read_weights(value, name) != 0
    if not footprint.any():
        raise InvalidValueError(f"{name} is all zeros, so its window is empty.")
    return footprint


Size = Annotated[PerAxis[int | str] | None, SIZE]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _RankParameters(WindowStep):
    """The parameters of a window. Subclasses declare `size`, so that it can follow their own.

    Parameters
    ----------
    size : int, str, or one for each axis, optional
        The length of a box-shaped window, in pixels or as a length such as "1um".
    radius : float, str, or one for each axis, optional
        The radius of a disk or ball, in place of `size`. A length such as "1um" makes it round in
        physical space, whatever the shape of a pixel.
    footprint : array_like or path, optional
        An array, a .npy, .csv or .txt file, or any image that `pl.open` reads. Its non-zero values
        are the window, in place of `size`.
    origin : int, or one for each axis, optional
        The offset of the window's centre from its middle element.
    """

    radius: Annotated[PerAxis[float | str] | None, RADIUS] = None
    footprint: Annotated[ArrayLike | PathLike[str] | None, _footprint] = None
    origin: Annotated[PerAxis[int] | None, ORIGIN] = None


class _RankStep(_RankParameters):
    """A step that chooses among the pixels of a window."""

    size: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        given = sum(each is not None for each in (self.size, self.radius, self.footprint))
        if given > 1 or not (given or self.has_own_window()):
            raise ParameterNameError(
                f"{self.kind} needs either size or footprint or radius, as in {self.kind}:size=3."
            )

    def has_own_window(self) -> bool:
        """Return whether another parameter can stand in for `size`, `radius` and `footprint`."""
        return False

    def window(self, axes: str, heights: NDArray[np.float64] | None = None) -> Footprint:
        pixels = None
        if self.footprint is not None:
            pixels = self.fitted("footprint", axes)
        elif self.radius is not None:
            pixels, _ = ellipsoid(self.spread("radius", axes, 0.0), len(axes), {})
        if (array := heights if pixels is None and self.size is None else pixels) is not None:
            shape = array.shape
        else:
            sizes = self.spread("size", axes, 1)
            shape = tuple(sizes.get(axis, 1) for axis in range(len(axes)))
        return Footprint(shape, self.centre(axes, shape), self.edges(axes), pixels, heights)


@dataclass(frozen=True, eq=False, repr=False)
class SizedStep(_RankStep):
    size: Size = None


class Median(SizedStep):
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
        return self.window(axes).ranked(50)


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

    def recipe(self, axes: str) -> list[Primitive]:
        return self.window(axes).ranked(self.q + 100 * (self.q < 0))


class Majority(SizedStep):
    """Replace each pixel with the commonest value in its window. In a tie, take the lowest.

    It smooths labels, classes and masks without making up a value. Holes have no vote.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> classes = pl.open(np.array([7, 7, 2, 7, 7, 4, 4, 9, 4, 4], "uint8"))
    >>> classes.majority(size=5).compute()
    array([7, 7, 7, 7, 4, 4, 4, 4, 4, 4], dtype=uint8)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        footprint = self.window(axes)
        return [footprint.edges.window(primitives.Majority, footprint.window, footprint.centre)]


class RankMethods(Chain):
    median = method(Median)
    percentile = method(Percentile)
    majority = method(Majority)

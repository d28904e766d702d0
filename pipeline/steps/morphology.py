"""Grey morphology: minima and maxima, the steps that are made of them, and the rolling ball."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.core.geometry import Shape
from pipeline.core.primitives import Combine, NonFlat, Primitive
from pipeline.errors import InvalidValueError
from pipeline.steps.footprints import RADIUS, Footprint, ellipsoid
from pipeline.steps.kernels import middle
from pipeline.steps.rank import SizedStep
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import AxesStep, PerAxis
from pipeline.steps.weights import read_weights
from pipeline.util.values import number


def _structure(value: Any, name: str) -> NDArray[np.float64]:
    if getattr(value, "dtype", None) == np.bool_:
        raise InvalidValueError(
            f"{name} holds heights, not booleans. Give the shape of a flat window as footprint."
        )
    return read_weights(value, name)


@dataclass(frozen=True, eq=False, repr=False)
class _Sized(SizedStep):
    """A step that takes only the lowest and highest values of windows.

    Parameters
    ----------
    structure : array_like or path, optional
        The heights of a non-flat window, as in `scipy.ndimage.grey_erosion`. An erosion subtracts
        them from the pixels, and a dilation adds them. They are given as `footprint` is, and
        without one the window is their whole box.
    """

    _: KW_ONLY
    structure: Annotated[ArrayLike | PathLike[str] | None, _structure] = None

    def has_own_window(self) -> bool:
        return self.structure is not None

    def ambiguous(self, scale: float, offset: float) -> str | None:
        is_scaled = (
            self.structure is not None and abs(scale) != 1 and np.asarray(self.structure).any()
        )
        return "structure" if is_scaled else super().ambiguous(scale, offset)

    def with_heights(self, axes: str) -> Footprint:
        heights = None if self.structure is None else self.fitted("structure", axes)
        footprint = self.window(axes, heights)
        if heights is not None and footprint.shape != heights.shape:
            raise InvalidValueError(
                f"structure has shape {heights.shape} along {axes}, but the window has "
                f"{footprint.shape}. They must be the same."
            )
        return footprint

    def erosion(self, axes: str) -> tuple[Primitive, ...]:
        return tuple(self.with_heights(axes).extremum(highest=False))

    def dilation(self, axes: str) -> tuple[Primitive, ...]:
        return tuple(self.with_heights(axes).mirrored().extremum(highest=True))

    def recipe_for(self, axes: str, shape: Shape) -> list[Primitive]:
        """Cut a ball off where it is longer than the image, as it finds no new values there."""
        if self.radius is None or self.structure is not None or self.origin is not None:
            return self.recipe(axes)
        modes = self.edges(axes).modes
        most = {axis: max(shape[axis] - (mode != "constant"), 0) for axis, mode in modes.items()}
        ball, _ = ellipsoid(self.spread("radius", axes, 0.0), len(axes), most)
        ball = ball.reshape([ball.shape[axis] for axis in sorted(modes)])
        return replace(self, radius=None, footprint=ball).recipe(axes)


class Minimum(_Sized):
    """Replace each pixel with the lowest value in its window, which is an erosion.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> bar = pl.open(np.array([0, 5, 5, 5, 0], "float32"))
    >>> bar.minimum(size=3).compute()
    array([0., 0., 5., 0., 0.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return [*self.erosion(axes)]


class Maximum(_Sized):
    """Replace each pixel with the highest value in its window.

    With a `structure` it is `scipy.ndimage.grey_dilation`, which mirrors the window.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([[0, 0, 0], [0, 5, 0], [0, 0, 0]], "uint8"))
    >>> spot.maximum(radius=1).compute()
    array([[0, 5, 0],
           [5, 5, 5],
           [0, 5, 0]], dtype=uint8)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        is_flat = self.structure is None
        return self.window(axes).extremum(highest=True) if is_flat else [*self.dilation(axes)]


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


@dataclass(frozen=True, eq=False, repr=False)
class RollingBall(AxesStep):
    """Subtract the background that a ball traces when it rolls under the image.

    The background is that of `skimage.restoration.rolling_ball`. The ball touches only pixels
    within the image, so the step has no edge mode.

    Parameters
    ----------
    radius : float, str, or one for each axis
        The radius of the ball, in pixels or as a length such as "1um". Make it larger than the
        features that you want to keep.
    height : float, optional
        The radius of the ball in pixel values. By default it is the largest radius in pixels,
        which suits 8-bit images. Scale it with the image's range of values.

    References
    ----------
    .. [1] S. R. Sternberg, "Biomedical image processing", Computer 16(1), 22-34 (1983).
           https://doi.org/10.1109/MC.1983.1654163

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([50, 50, 50, 90, 50, 50, 50], "uint8"))
    >>> spot.rolling_ball(radius=3).compute()
    array([ 0,  0,  0, 40,  0,  0,  0], dtype=uint8)
    """

    radius: Annotated[PerAxis[float | str], RADIUS]
    _: KW_ONLY
    height: Annotated[float | None, number(0, 1e30)] = None

    def ambiguous(self, scale: float, offset: float) -> str | None:
        if abs(scale) == 1 or self.height == 0:
            return None
        return "radius" if self.height is None else "height"

    def recipe(self, axes: str) -> list[Primitive]:
        return self._less_background(axes, {})

    def recipe_for(self, axes: str, shape: Shape) -> list[Primitive]:
        return self._less_background(axes, {a: max(n - 1, 0) for a, n in enumerate(shape)})

    def _less_background(self, axes: str, most: dict[int, int]) -> list[Primitive]:
        radii = {a: r for a, r in self.spread("radius", axes, 0.0).items() if most.get(a, 1)}
        window, squares = ellipsoid(radii, len(axes), most)
        height = max(radii.values(), default=0.0) if self.height is None else self.height
        # This is 1 - sqrt(1 - squares), in a form that keeps its digits near the ball's top.
        squares = np.where(squares > 1 - 1e-11, window, squares)
        drop = height * squares / (1 + np.sqrt(1 - squares))
        ball = NonFlat(window, middle(window.shape), "constant", math.inf, drop, is_highest=False)
        return [Combine(((), (ball,)), "sum", (1, -1))]


class MorphologyMethods(Chain):
    minimum = method(Minimum)
    maximum = method(Maximum)
    opening = method(Opening)
    closing = method(Closing)
    white_tophat = method(WhiteTophat)
    black_tophat = method(BlackTophat)
    rolling_ball = method(RollingBall)

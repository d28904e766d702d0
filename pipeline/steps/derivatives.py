"""Steps that find edges and blobs."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np

from pipeline.core.axis_names import read_names
from pipeline.core.primitives import Affine, Combine, Primitive
from pipeline.errors import InvalidValueError
from pipeline.steps.kernels import (
    CORRECTED_BELOW,
    GAUSSIAN_RADIUS,
    SIGMA,
    TRUNCATE,
    gaussian,
    mask,
    middle,
    separable,
)
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import GaussianStep, PerAxis, Signed, WindowStep
from pipeline.util import values


def _magnitude(components: Sequence[Sequence[Primitive]]) -> list[Primitive]:
    zero = [[Affine(0.0, 0.0)]] if len(components) == 1 else []
    return [Combine(tuple(map(tuple, [*zero, *components])), "length")]


def _axis(value: Any, name: str) -> str | int:
    if values.as_float(value) is not None:
        return values.integer(-64, 64)(value, name)
    given = read_names(value, name)
    if not isinstance(given, str) and len(given) > 1:
        raise InvalidValueError(f"{name} is one axis, such as x, not {value!r}.")
    return "".join(given)


class _Difference(Signed, WindowStep):
    def is_derivative(self, axes: str) -> bool:
        return True


@dataclass(frozen=True, eq=False, repr=False)
class Sobel(_Difference):
    """Compute the Sobel derivative along one axis, or the magnitude of the Sobel gradient.

    As in `scipy.ndimage.sobel`, the weights are not normalised. The result is a float.

    Parameters
    ----------
    axis : str or int, optional
        The axis of the derivative, as a letter, a name or an index among the image's axes. Without
        it, the result is the gradient's magnitude.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> edge = pl.open(np.array([0, 0, 0, 10, 10, 10], "float32"))
    >>> edge.sobel(axis="x").compute()
    array([ 0.,  0., 10., 10.,  0.,  0.], dtype=float32)
    """

    axis: Annotated[str | int | None, _axis] = None

    def recipe(self, axes: str) -> list[Primitive]:
        filtered = self.filtered(axes)

        def derivative(letter: str) -> list[Primitive]:
            lines = {axes.index(letter): np.array([-1.0, 0, 1])}
            lines |= {axes.index(a): np.array([1.0, 2, 1]) for a in filtered if a != letter}
            return separable(self, axes, lines)

        if self.axis is None:
            return _magnitude([derivative(letter) for letter in filtered])
        by_index = isinstance(self.axis, int) and -len(axes) <= self.axis < len(axes)
        letter = axes[int(self.axis)] if by_index else str(self.axis)
        if letter not in set(filtered):
            raise InvalidValueError(f"axis is {letter}, but the filtered axes are {filtered!r}.")
        return derivative(letter)


@dataclass(frozen=True, eq=False, repr=False)
class Laplace(_Difference):
    """Compute the Laplacian: the sum of the second differences along each axis.

    The result is a float.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([0, 0, 1, 0, 0], "float32"))
    >>> spot.laplace().compute()
    array([ 0.,  1., -2.,  1.,  0.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        filtered = self.filtered(axes)
        cross = np.zeros([3 if letter in filtered else 1 for letter in axes])
        centre = middle(cross.shape)
        for axis in map(axes.index, filtered):
            line: tuple[Any, ...] = (*centre[:axis], slice(None), *centre[axis + 1 :])
            cross[line] += (1, -2, 1)
        return mask(self, axes, cross, centre)


@dataclass(frozen=True, eq=False, repr=False)
class _GaussianDerivatives(Signed, GaussianStep):
    """A step that combines Gaussian derivatives along each axis.

    Parameters
    ----------
    sigma : float, str, or one for each axis
        The standard deviation of the Gaussian, in pixels or as a length such as "1um". It must be
        above 0.
    truncate : float, optional
        The radius of the window, in standard deviations.
    radius : int, str, or one for each axis, optional
        The radius of the window, in pixels or as a length such as "1um". It overrides `truncate`.
    """

    sigma: Annotated[PerAxis[float | str], SIGMA]
    _: KW_ONLY
    truncate: Annotated[float, TRUNCATE] = 4.0
    radius: Annotated[PerAxis[int | str | None], GAUSSIAN_RADIUS] = None

    def differentiated(self, axes: str) -> str:
        return "".join(axes[axis] for axis in self.sigmas(axes))

    def sigmas(self, axes: str) -> dict[int, float]:
        sigmas = self.spread("sigma", axes, 0.0)
        if isinstance(self.sigma, Mapping):
            sigmas = {axis: sigma for axis, sigma in sigmas.items() if axes[axis] in self.sigma}
        if min(sigmas.values(), default=0) <= 1e-15:
            # SciPy would add the image itself in place of that axis's derivative.
            raise InvalidValueError("sigma must be above 0. To leave an axis out, use along.")
        return sigmas

    def each_axis(self, axes: str, order: int, *, corrected: bool = False) -> list[list[Primitive]]:
        sigmas = self.sigmas(axes)
        radii: dict[int, int | None] = self.spread("radius", axes, None)
        return [
            gaussian(
                self,
                axes,
                sigmas,
                {axis: order},
                self.truncate,
                always_corrected=corrected,
                radii=radii,
            )
            for axis in sigmas
        ]


class GaussianLaplace(_GaussianDerivatives):
    """Compute the Laplacian of a Gaussian blur. Bright blobs come out negative.

    The result is a float. It is per pixel, or per unit of length if `sigma` has a unit.

    References
    ----------
    .. [1] D. Marr and E. Hildreth, "Theory of edge detection", Proc. R. Soc. Lond. B 207, 187-217
           (1980). https://doi.org/10.1098/rspb.1980.0020

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([0, 0, 0, 100, 0, 0, 0], "float32"))
    >>> spot.gaussian_laplace(sigma=1.2).compute().round()
    array([  6.,  10.,  -5., -23.,  -5.,  10.,   6.], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        # The sum is 0 on a constant only if every term is, so all are corrected or none.
        is_narrow = min(self.sigmas(axes).values()) < CORRECTED_BELOW
        terms = self.each_axis(axes, 2, corrected=is_narrow)
        return terms[0] if len(terms) == 1 else [Combine(tuple(map(tuple, terms)))]


class GaussianGradientMagnitude(_GaussianDerivatives):
    """Compute the gradient magnitude of a Gaussian blur.

    The result is a float. It is per pixel, or per unit of length if `sigma` has a unit.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> edge = pl.open(np.array([0, 0, 0, 10, 10, 10], "float32"))
    >>> edge.gaussian_gradient_magnitude(sigma=1).compute().round(1)
    array([0.1, 1.2, 3.6, 3.6, 1.2, 0.1], dtype=float32)
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return _magnitude(self.each_axis(axes, 1))


@dataclass(frozen=True, eq=False, repr=False)
class DifferenceOfGaussians(Signed, WindowStep):
    """Subtract one Gaussian blur from another, which makes a band-pass filter.

    The result is a float.

    Parameters
    ----------
    low_sigma : float, str, or one for each axis
        The standard deviation of the narrower blur, in pixels or as a length such as "1um".
    high_sigma : float, str, or one for each axis
        The standard deviation of the wider blur, which is subtracted.

    References
    ----------
    .. [1] D. Marr and E. Hildreth, "Theory of edge detection", Proc. R. Soc. Lond. B 207, 187-217
           (1980). https://doi.org/10.1098/rspb.1980.0020

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> spot = pl.open(np.array([0, 0, 0, 100, 0, 0, 0], "float32"))
    >>> spot.difference_of_gaussians(low_sigma=1, high_sigma=2).compute().round()
    array([-9., -8.,  6., 20.,  6., -8., -9.], dtype=float32)
    """

    low_sigma: Annotated[PerAxis[float | str], SIGMA]
    high_sigma: Annotated[PerAxis[float | str], SIGMA]

    def recipe(self, axes: str) -> list[Primitive]:
        sigmas = (self.spread(name, axes, 0.0) for name in ("low_sigma", "high_sigma"))
        return [
            Combine(tuple(tuple(gaussian(self, axes, each)) for each in sigmas), "sum", (1, -1))
        ]


class DerivativeMethods(Chain):
    sobel = method(Sobel)
    laplace = method(Laplace)
    gaussian_laplace = method(GaussianLaplace)
    gaussian_gradient_magnitude = method(GaussianGradientMagnitude)
    difference_of_gaussians = method(DifferenceOfGaussians)

"""Steps that find edges and blobs."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any

import numpy as np

from pipeline.core.axes import letters
from pipeline.core.primitives import Affine, Combine, Primitive
from pipeline.errors import InvalidValueError
from pipeline.steps.kernels import (
    CORRECTED_BELOW,
    SIGMA,
    TRUNCATE,
    gaussian,
    gaussian_derivative,
    mask,
    middle,
    separable,
)
from pipeline.steps.step import Chain, GaussianStep, PerAxis, Signed, WindowStep, method
from pipeline.util import values


def _length(components: Sequence[Sequence[Primitive]]) -> list[Primitive]:
    zero = [[Affine(0.0, 0.0)]] if len(components) == 1 else []
    return [Combine(tuple(map(tuple, [*zero, *components])), "length")]


def _axis(value: Any, name: str) -> str | int:
    if values.as_float(value) is not None:
        return values.integer(-64, 64)(value, name)
    if len(letter := letters(value, name)) > 1:
        raise InvalidValueError(f"{name} is one axis, such as x, not {value!r}.")
    return letter


class _Difference(Signed, WindowStep):
    def is_derivative(self, axes: str) -> bool:
        return True


@dataclass(frozen=True, eq=False, repr=False)
class Sobel(_Difference):
    """The Sobel derivative along one axis, or with none the length of the gradient.

    axis: a letter, or an index among the image's axes.
    """

    axis: Annotated[str | int | None, _axis] = None

    def recipe(self, axes: str) -> list[Primitive]:
        filtered = self.filtered(axes)

        def derivative(letter: str) -> list[Primitive]:
            lines = {axes.index(letter): np.array([-1.0, 0, 1])}
            lines |= {axes.index(a): np.array([1.0, 2, 1]) for a in filtered if a != letter}
            return separable(self, len(axes), lines)

        if self.axis is None:
            return _length([derivative(letter) for letter in filtered])
        by_index = isinstance(self.axis, int) and -len(axes) <= self.axis < len(axes)
        letter = axes[int(self.axis)] if by_index else str(self.axis)
        if letter not in set(filtered):
            raise InvalidValueError(f"axis is {letter}, but the filtered axes are {filtered!r}.")
        return derivative(letter)


@dataclass(frozen=True, eq=False, repr=False)
class Laplace(_Difference):
    """The sum of the second differences along each axis."""

    def recipe(self, axes: str) -> list[Primitive]:
        filtered = self.filtered(axes)
        cross = np.zeros([3 if letter in filtered else 1 for letter in axes])
        centre = middle(cross.shape)
        for axis in map(axes.index, filtered):
            line: tuple[Any, ...] = (*centre[:axis], slice(None), *centre[axis + 1 :])
            cross[line] += (1, -2, 1)
        return mask(self, cross, centre)


@dataclass(frozen=True, eq=False, repr=False)
class _GaussianDerivatives(Signed, GaussianStep):
    sigma: Annotated[PerAxis[float | str], SIGMA]
    _: KW_ONLY
    truncate: Annotated[float, TRUNCATE] = 4.0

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
        return [
            gaussian_derivative(
                self, axes, sigmas, {axis: order}, self.truncate, always_corrected=corrected
            )
            for axis in sigmas
        ]


class GaussianLaplace(_GaussianDerivatives):
    """The Laplacian of a Gaussian blur. Bright blobs come out negative.

    sigma: the standard deviation in pixels.
    truncate: the window's radius, in sigmas.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        # The sum is 0 on a constant only if every term is, so all are corrected or none.
        is_narrow = min(self.sigmas(axes).values()) < CORRECTED_BELOW
        terms = self.each_axis(axes, 2, corrected=is_narrow)
        return terms[0] if len(terms) == 1 else [Combine(tuple(map(tuple, terms)))]


class GaussianGradientMagnitude(_GaussianDerivatives):
    """The length of the gradient of a Gaussian blur.

    sigma: the standard deviation in pixels.
    truncate: the window's radius, in sigmas.
    """

    def recipe(self, axes: str) -> list[Primitive]:
        return _length(self.each_axis(axes, 1))


@dataclass(frozen=True, eq=False, repr=False)
class DifferenceOfGaussians(Signed, WindowStep):
    """One Gaussian blur less another: a band-pass filter.

    low_sigma: that of the blur that is kept, in pixels.
    high_sigma: that of the blur that is taken away.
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

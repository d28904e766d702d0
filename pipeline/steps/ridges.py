"""Steps that enhance tubes and lines."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, TypeAlias

from pipeline.errors import InvalidValueError
from pipeline.steps.kernels import SIGMA
from pipeline.steps.pointwise import StatisticStep
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import GraphStep, PerAxis, WindowStep
from pipeline.util import values

Scales: TypeAlias = float | str | Mapping[str, float | str] | Sequence[PerAxis[float | str]]

_MOST_SCALES = 100
_SENSITIVITY = values.number(1e-6, 1e6)


def _scales(value: Any, name: str) -> tuple[Any, ...]:
    items = value if values.is_sequence(value) else [value]
    if not 0 < len(items) <= _MOST_SCALES:
        raise InvalidValueError(f"{name} must have 1 to {_MOST_SCALES} scales, not {len(items):,}.")
    return tuple(SIGMA(item, name) for item in items)


@dataclass(frozen=True, eq=False, repr=False)
class RidgeStep(GraphStep, WindowStep):
    """A step that looks at the Hessian's eigenvalues at several scales.

    Parameters
    ----------
    sigmas : float, str, or a sequence of them
        The scales, as standard deviations in pixels or as lengths such as "1um". A tube responds
        most at about its radius. A scale can have a value for each axis, as in {"z": 1, "y": 3,
        "x": 3}.
    black_ridges : bool, optional
        Whether to find dark ridges on a bright background. By default they are bright, which is
        the opposite of scikit-image's default.
    truncate : float, optional
        The radius of the window, in standard deviations. At 4, a flat background counts as a
        curvature of up to 0.1% of its value, as in SciPy. Use 6 if the ridges are that faint.
    """

    takes_channels = True

    sigmas: Annotated[Scales, _scales]
    _: KW_ONLY
    black_ridges: Annotated[bool, values.flag] = False
    truncate: Annotated[float, values.number(3, 1000)] = 4.0

    def is_derivative(self, axes: str) -> bool:
        return True


class Sato(RidgeStep):
    """Enhance tubes and lines with Sato's filter, in two or three dimensions.

    The result is a float in the image's own units: the curvature across the ridge times sigma
    squared, at the scale where that is largest. In a volume, it is the geometric mean of two
    curvatures.

    References
    ----------
    .. [1] Y. Sato et al., "Three-dimensional multi-scale line filter for segmentation and
           visualization of curvilinear structures in medical images", Medical Image Analysis 2,
           143-168 (1998). https://doi.org/10.1016/S1361-8415(98)80009-1

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> line = np.zeros((5, 9), "uint8")
    >>> line[:, 4] = 100
    >>> pl.open(line).sato(sigmas=[1, 2]).compute()[2].round()
    array([ 0.,  0.,  0., 13., 40., 13.,  0.,  0.,  0.], dtype=float32)
    """


@dataclass(frozen=True, eq=False, repr=False)
class Frangi(RidgeStep, StatisticStep):
    """Enhance tubes and lines with Frangi's vesselness, in two or three dimensions.

    The result is a float from 0 to 1, at the scale where it is largest. Unlike `sato`, it is low
    for blobs.

    Parameters
    ----------
    alpha : float, optional
        A larger value suppresses plates more. It matters only in three dimensions.
    beta : float, optional
        A smaller value suppresses blobs more.
    gamma : float, optional
        The contrast below which a structure counts as noise, in the image's units. By default it
        is half of the Hessian's largest norm in the whole image at the first scale, which takes a
        pass to find.

    References
    ----------
    .. [1] A. F. Frangi et al., "Multiscale vessel enhancement filtering", MICCAI, 130-137 (1998).
           https://doi.org/10.1007/BFb0056195

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> line = np.zeros((5, 9), "uint8")
    >>> line[:, 4] = 100
    >>> pl.open(line).frangi(sigmas=[1, 2]).compute()[2].round(1)
    array([0. , 0. , 0. , 0.2, 0.9, 0.2, 0. , 0. , 0. ], dtype=float32)
    """

    _: KW_ONLY
    alpha: Annotated[float, _SENSITIVITY] = 0.5
    beta: Annotated[float, _SENSITIVITY] = 0.5
    gamma: Annotated[float | None, values.number(1e-30, 1e30)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gamma is not None and self.per is not None:
            raise InvalidValueError("frangi: per is for finding gamma, but gamma is given.")

    def ambiguous(self, scale: float, offset: float) -> str | None:
        is_scaled = self.gamma is not None and abs(scale) != 1
        return "gamma" if is_scaled else super().ambiguous(scale, offset)


class RidgeMethods(Chain):
    frangi = method(Frangi)
    sato = method(Sato)

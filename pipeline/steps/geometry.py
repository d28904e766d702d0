"""Steps that give an image another shape. Every point keeps its place in the world."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np

from pipeline.core.axis_names import read_names
from pipeline.errors import InvalidValueError, ParameterNameError
from pipeline.steps.calibration import read_spacing
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import AxesStep, GraphStep, PerAxis, per_axis
from pipeline.util import values

METHODS = "max", "min", "mean", "sum", "median"
Method = Literal["max", "min", "mean", "sum", "median"]
_LARGEST_FACTOR = 2**20


def _order(value: object, name: str) -> int:
    if values.as_float(value) not in (0, 1, 3):
        raise InvalidValueError(
            f"{name} must be 0 (nearest), 1 (linear) or 3 (cubic), not {values.shown(value)}."
        )
    return values.integer(0, 3)(value, name)


def _numbers(value: Any, name: str) -> Any:
    """Parse a number, a list of numbers or a list of such lists into nested tuples."""
    if values.is_sequence(value := np.asarray(value) if isinstance(value, np.matrix) else value):
        return tuple(_numbers(item, name) for item in value)
    return values.number()(value, name)


def _angle(value: object, name: str) -> float:
    if not 0 < (angle := values.number()(value, name)) < 180:
        raise InvalidValueError(
            f"{name} must be between 0 and 180 degrees, not {angle:g}. If the stage moved the "
            "other way, give 180 minus the angle."
        )
    return angle


@dataclass(frozen=True, eq=False, repr=False)
class Project(GraphStep):
    """Combine the pixels along an axis into one, as a maximum-intensity projection does.

    The axis goes. Holes are left out. "max" and "min" keep the dtype, and the others give floats.

    Parameters
    ----------
    method : {"max", "min", "mean", "sum", "median"}
        How the pixels are combined.
    along : str, optional
        The axis, by its letter or its name, such as "time".

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> stack = pl.open(np.array([[[1, 8]], [[5, 2]]], "uint8"))
    >>> stack.project("max", along="z").compute()
    array([[5, 8]], dtype=uint8)
    """

    method: Annotated[Method, values.choice(METHODS)]
    along: Annotated[str, read_names] = "z"


@dataclass(frozen=True, eq=False, repr=False)
class Bin(GraphStep, AxesStep):
    """Combine each box of pixels into one pixel.

    If the factor does not divide an axis, its last box is smaller. Holes are left out.

    Parameters
    ----------
    factor : int, or one for each axis
        The length of a box.
    method : {"mean", "sum", "max", "min", "median"}, optional
        How the pixels of a box are combined. "sum" gives floats, and the others keep the dtype.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.array([1, 3, 5, 7, 9], "uint8")).bin(2).compute()
    array([2, 6, 9], dtype=uint8)
    """

    factor: Annotated[PerAxis[int], per_axis(values.integer(1, _LARGEST_FACTOR))]
    method: Annotated[Method, values.choice(METHODS)] = "mean"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Interpolating(GraphStep, AxesStep):
    """A step that takes values from between the pixels.

    Parameters
    ----------
    order : {0, 1, 3}, optional
        The interpolation: the nearest pixel, linear, or a cubic spline. Masks and labels always
        take the nearest pixel.
    """

    order: Annotated[int, _order] = 1


@dataclass(frozen=True, eq=False, repr=False)
class Resample(Interpolating):
    """Interpolate the image on finer or coarser pixels, as scikit-image's `rescale` does.

    Along an axis that shrinks, the image is smoothed first, unless `order` is 0.

    Parameters
    ----------
    spacing : str, or one for each axis, optional
        The new size of a pixel, such as "0.5um" or {"z": "0.5um"}. Give this or `factor`.
    factor : float, or one for each axis, optional
        How many times as many pixels an axis gets. So 2 doubles it, and 0.5 halves it.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> volume = pl.open(np.zeros((10, 40, 40), "uint8"), spacing=["2um", "0.5um", "0.5um"])
    >>> volume.resample(spacing="1um").shape
    (20, 20, 20)
    """

    spacing: Annotated[PerAxis[str] | None, per_axis(read_spacing)] = None
    factor: Annotated[
        PerAxis[float] | None, per_axis(values.number(1 / _LARGEST_FACTOR, _LARGEST_FACTOR))
    ] = None

    def __post_init__(self) -> None:
        if (number := values.as_float(self.spacing)) is not None:
            raise InvalidValueError(
                f"resample: spacing needs a unit, as in {number:g}um. For {number:g} times as many "
                f"pixels, give factor={number:g}."
            )
        if isinstance(self.spacing, str):  # it may be a list, as in 2,0.5,0.5um
            object.__setattr__(self, "spacing", read_spacing(self.spacing, "resample: spacing"))
        super().__post_init__()
        if (self.spacing is None) == (self.factor is None):
            raise ParameterNameError("resample needs either spacing or factor.")


@dataclass(frozen=True, eq=False, repr=False)
class Affine(Interpolating):
    """Rotate, scale, shear or shift the image, as `scipy.ndimage.affine_transform` does.

    The result's pixel at the index i is taken from the index matrix @ i + offset of the input.

    Parameters
    ----------
    matrix : array
        A square matrix over the axes of `along`, or just its diagonal. It may have the offset as
        a further column, and then also a last row for homogeneous coordinates.
    offset : float or sequence of float, optional
        The index in the input of the result's first pixel.
    shape : sequence of int, optional
        The result's lengths along those axes. The default is the input's.
    cval : float, optional
        The value of pixels that lie outside the input. By default they are holes if the image has
        holes, and 0 otherwise. NaN makes them holes in any image, as `where` would.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> image = pl.open(np.array([[1, 2, 3], [4, 5, 6]], "uint8"))
    >>> image.affine([[0, 1], [-1, 0]], offset=(0, 2), shape=(3, 2)).compute()
    array([[3, 6],
           [2, 5],
           [1, 4]], dtype=uint8)
    """

    matrix: Annotated[Any, _numbers]
    offset: Annotated[float | Sequence[float] | None, _numbers] = None
    shape: Annotated[Sequence[int] | None, values.shape] = None
    cval: Annotated[float | None, values.any_number] = None

    def transform(self, count: int) -> tuple[Any, Any]:
        """Return the square matrix and the offset for `count` axes, or refuse them."""
        try:
            matrix, offset = np.array(self.matrix, float), np.array(self.offset or 0, float)
        except ValueError:
            raise InvalidValueError("the rows of matrix differ in length.") from None
        if matrix.shape in ((), (count,)):
            matrix = np.eye(count) * matrix
        if matrix.shape == (count + 1, count + 1) and list(matrix[-1]) == [0] * count + [1]:
            matrix = matrix[:-1]
        if matrix.shape == (count, count + 1):
            if self.offset is not None:
                raise InvalidValueError("the last column of matrix is an offset, so give no other.")
            matrix, offset = matrix[:, :-1], matrix[:, -1]
        if matrix.shape != (count, count) or offset.shape not in ((), (count,)):
            raise InvalidValueError(
                f"matrix has shape {np.shape(self.matrix)} and offset {offset.shape}, but {count} "
                f"axes need {(count, count)} and {(count,)}. Choose other axes with along."
            )
        if np.linalg.matrix_rank(matrix) < count:
            raise InvalidValueError(
                "matrix is singular, so it would smear one slice of the input over the result."
            )
        return matrix, offset * np.ones(count)


@dataclass(frozen=True, eq=False, repr=False)
class Deskew(Interpolating):
    """Undo the shear of a light-sheet stack that was taken by moving the stage.

    The spacing along z must be the stage's step. Plane k is moved by k * step * cos(angle), and
    the planes then lie step * sin(angle) apart.

    Parameters
    ----------
    angle : float
        The angle between the light sheet and the coverslip, in degrees. If the stage moved the
        other way, give 180 minus that angle.
    rotate : bool, optional
        Whether to also turn the volume, so that its planes are parallel to the coverslip. All
        its pixels then have the size that they have along the sheared axis.
    along : str, optional
        The axis of a plane along which the sample moves: "x" or "y".

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> raw = pl.open(np.ones((3, 1, 2), "uint8"), spacing=["2um", "1um", "1um"])
    >>> raw.deskew(angle=60).compute()[:, 0]
    array([[1, 1, 0, 0],
           [0, 1, 1, 0],
           [0, 0, 1, 1]], dtype=uint8)
    """

    angle: Annotated[float, _angle]
    rotate: Annotated[bool, values.flag] = False
    along: Annotated[str, read_names] = field(default="x", kw_only=True)

    @property
    def direction(self) -> tuple[float, float]:
        """The angle's cosine and sine, rounded so that a whole shift is exactly whole."""
        angle = math.radians(self.angle)
        return round(math.cos(angle), 14), round(math.sin(angle), 14)


class GeometryMethods(Chain):
    project = method(Project)
    bin = method(Bin)
    resample = method(Resample)
    affine = method(Affine)
    deskew = method(Deskew)

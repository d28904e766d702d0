"""The steps that find objects in a mask. Each depends on the whole image, whatever the tiles."""

import re
import unicodedata
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, get_args

from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.steps.footprints import RADIUS
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import AxesStep, GraphStep, PerAxis
from pipeline.util import values

LabelType = Literal["uint32", "uint64"]

_CONNECTIVITY, _LABEL_TYPE = values.integer(1, 3), values.choice(get_args(LabelType))
_POWER = re.compile(r"(.*?[^\d\s^*])\s*(?:\^|\*\*)?\s*([23²³])\s*")


def measure_of(text: str) -> tuple[Length, int] | None:
    """Parse a length, an area or a volume. "20um2" gives the length 20um and the power 2."""
    written = _POWER.fullmatch(text)
    length = Length.parse(written[1] if written else text)
    return (length, unicodedata.digit(written[2]) if written else 1) if length else None


def _size(value: Any, name: str) -> int | str:
    if not isinstance(value, str) or values.as_float(value) is not None:
        return values.integer(0, 2**62)(value, name)
    if not (found := measure_of(value)) or found[0].value < 0:
        raise InvalidValueError(
            f"{name} must be a number of pixels, or a size such as 20um2 or 50um3, not "
            f"{values.shown(value)}."
        )
    return f"{found[0]}{found[1] if found[1] > 1 else ''}"


class ObjectStep(GraphStep, AxesStep):
    """A step whose result can depend on pixels that are any distance away."""


@dataclass(frozen=True, eq=False, repr=False)
class Label(ObjectStep):
    """Give each connected object of a mask its own number, as `scipy.ndimage.label` does.

    The numbers run from 1, in raster order of each object's first pixel. An object never spans
    channels or time points, and no number is used twice.

    Parameters
    ----------
    connectivity : {1, 2, 3}, optional
        Along how many axes two pixels may differ and still touch. With 1 they must share a face.
        With 2 in a plane or 3 in a volume, a corner is enough.
    dtype : {"uint32", "uint64"}, optional
        The type of the labels. Only more than 4,294,967,295 objects need "uint64".

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.array([7, 9, 0, 0, 8, 1, 6], "uint8")).threshold(5).label().compute()
    array([1, 1, 0, 0, 2, 0, 3], dtype=uint32)
    """

    connectivity: Annotated[int, _CONNECTIVITY] = 1
    _: KW_ONLY
    dtype: Annotated[LabelType, _LABEL_TYPE] = "uint32"


@dataclass(frozen=True, eq=False, repr=False)
class FillHoles(ObjectStep):
    """Fill the background that a mask encloses, as `scipy.ndimage.binary_fill_holes` does.

    In a volume, a tube that is open at one end is not enclosed. To fill each plane by itself, give
    along="yx".

    Parameters
    ----------
    connectivity : {1, 2, 3}, optional
        The connectivity of the background, as in `label`. A higher one fills less.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.array([0, 1, 0, 0, 1, 0], bool)).fill_holes().compute()
    array([0, 1, 1, 1, 1, 0], dtype=uint8)
    """

    connectivity: Annotated[int, _CONNECTIVITY] = 1


@dataclass(frozen=True, eq=False, repr=False)
class RemoveSmall(ObjectStep):
    """Remove the small objects of a mask or a label image. The other labels keep their numbers.

    Parameters
    ----------
    min_size : int or str
        The smallest object that stays, as a number of pixels, an area such as "20um2" or a volume
        such as "50um3".
    connectivity : {1, 2, 3}, optional
        Which pixels of a mask form one object, as in `label`.

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.array([1, 0, 1, 1, 0, 1], bool)).remove_small(2).compute()
    array([0, 0, 1, 1, 0, 0], dtype=uint8)
    """

    min_size: Annotated[int | str, _size]
    connectivity: Annotated[int, _CONNECTIVITY] = 1


@dataclass(frozen=True, eq=False, repr=False)
class Distance(ObjectStep):
    """Give each pixel of a mask its exact Euclidean distance to the nearest background pixel.

    This is `scipy.ndimage.distance_transform_edt` as float32. It is in the image's unit if the
    pixels have a size, and otherwise in pixels. Where there is no background at all, it is inf.

    References
    ----------
    .. [1] P. F. Felzenszwalb and D. P. Huttenlocher, "Distance transforms of sampled functions",
           Theory of Computing 8, 415-428 (2012). https://doi.org/10.4086/toc.2012.v008a019

    Examples
    --------
    >>> import numpy as np, pipeline as pl
    >>> pl.open(np.array([0, 1, 1, 1, 0], bool), spacing="0.5um").distance().compute()
    array([0. , 0.5, 1. , 0.5, 0. ], dtype=float32)
    """


@dataclass(frozen=True, eq=False, repr=False)
class Split(ObjectStep):
    """Label the objects of a mask, and part those that touch, by a watershed of the distance map.

    Each summit of the distance map gives one object, unless a higher pixel is in sight within
    `min_distance`. The labels are numbered as in `label`.

    Parameters
    ----------
    min_distance : float, str, or one for each axis
        How close two objects' centres can be, in pixels or as a length such as "5um". Start with
        the radius of a small object. If single objects are cut up, raise it.
    dtype : {"uint32", "uint64"}, optional
        The type of the labels, as in `label`.

    Examples
    --------
    Two disks that overlap are one object to `label`, and two to `split`:

    >>> import numpy as np, pipeline as pl
    >>> y, x = np.ogrid[:21, :35]
    >>> disks = pl.open((np.hypot(y - 10, x - 10) < 9) | (np.hypot(y - 10, x - 24) < 9))
    >>> int(disks.label().compute().max()), int(disks.split(min_distance=5).compute().max())
    (1, 2)
    """

    min_distance: Annotated[PerAxis[float | str], RADIUS]
    _: KW_ONLY
    dtype: Annotated[LabelType, _LABEL_TYPE] = "uint32"


class ObjectMethods(Chain):
    label = method(Label)
    fill_holes = method(FillHoles)
    remove_small = method(RemoveSmall)
    distance = method(Distance)
    split = method(Split)

"""The step that compares each pixel with a threshold from its window."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal, get_args

import numpy as np

from pipeline.core.primitives import MODES, Mode, Primitive
from pipeline.errors import InvalidValueError
from pipeline.steps.edges import Edges
from pipeline.steps.kernels import separable
from pipeline.steps.pointwise import StatisticStep
from pipeline.steps.registry import Chain, method
from pipeline.steps.step import SIZE, GraphStep, PerAxis, WindowStep, per_axis
from pipeline.util import values

Method = Literal["sauvola", "niblack", "mean"]

_USUAL_K = 0.2


@dataclass(frozen=True, eq=False, repr=False)
class ThresholdLocal(GraphStep, WindowStep, StatisticStep):
    """Make a uint8 mask that is 1 where a pixel is above a threshold from the box around it.

    The threshold follows uneven lighting. It is computed as in scikit-image, from the box's mean m
    and standard deviation s.

    Parameters
    ----------
    size : int, str, or one for each axis
        The length of the box, in pixels or as a length such as "10um". Make it larger than the
        objects.
    method : {"sauvola", "niblack", "mean"}, optional
        The threshold is m * (1 + k * (s / r - 1)), m - k * s, or m. With Sauvola's, flat regions
        give 1, which suits dark objects such as ink. For bright objects, make `k` negative.
    k : float, optional
        The weight of the standard deviation.
    r : float, optional
        Sauvola's largest standard deviation. By default it is half of the range that the image
        uses: 127.5 for 8 bits, and 2047.5 for 12-bit values in uint16. For floats, it is half the
        span of the values and 0. Except for 8 bits, finding it takes a pass over the image.
    offset : float, optional
        A value that is subtracted from the threshold.
    mode : {"reflect", "mirror", "nearest", "wrap", "constant"}, or one for each axis, optional
        How the image is extended beyond its edges, as in `scipy.ndimage`. As in scikit-image, the
        default is "reflect" for the mean, and "mirror" for the other methods.

    References
    ----------
    .. [1] J. Sauvola and M. Pietikainen, "Adaptive document image binarization", Pattern
           Recognition 33, 225-236 (2000). https://doi.org/10.1016/S0031-3203(99)00055-2
    .. [2] W. Niblack, "An Introduction to Digital Image Processing", Prentice-Hall (1986).

    Examples
    --------
    Both dark marks are found, though one is brighter than the paper around the other:

    >>> import numpy as np, pipeline as pl
    >>> page = pl.open(np.array([60, 20, 70, 90, 120, 150, 180, 90, 200], "uint8"))
    >>> page.threshold_local(size=3).compute()
    array([1, 0, 1, 1, 1, 1, 1, 0, 1], dtype=uint8)
    """

    takes_channels = True

    size: Annotated[PerAxis[int | str], SIZE]
    method: Annotated[Method, values.choice(get_args(Method))] = "sauvola"
    _: KW_ONLY
    k: Annotated[float, values.number(-1e6, 1e6)] = _USUAL_K
    r: Annotated[float | None, values.number(1e-100, 1e100)] = None
    offset: Annotated[float, values.number()] = 0.0
    mode: Annotated[PerAxis[Mode] | None, per_axis(values.choice(MODES))] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        with self.prefix_errors():
            if self.method == "mean" and self.k != _USUAL_K:
                raise InvalidValueError("the mean has no k. To move its threshold, give offset.")
            if self.method != "sauvola" and self.r is not None:
                raise InvalidValueError(f"r is for sauvola, and the method is {self.method}.")
            if self.per is not None and not self.finds_range:
                raise InvalidValueError("per is only for finding Sauvola's r.")

    @property
    def finds_range(self) -> bool:
        return self.method == "sauvola" and self.r is None

    def edges(self, axes: str) -> Edges:
        usual: Mode = "reflect" if self.method == "mean" else "mirror"
        modes = self.spread("mode", axes, usual)
        return Edges({axis: mode or usual for axis, mode in modes.items()}, self.cval)

    def recipe(self, axes: str) -> list[Primitive]:
        """Return the box's mean, by which a `size` with a unit is checked. An op does the work."""
        sizes = self.spread("size", axes, 1)
        return separable(self, axes, {axis: np.full(n, 1 / n) for axis, n in sizes.items()})

    def ambiguous(self, scale: float, offset: float) -> str | None:
        if not scale > 0 or (self.method == "sauvola" and offset != 0):
            return "the image"
        if scale != 1 and (self.r or self.offset):
            return "r" if self.r else "offset"
        return super().ambiguous(scale, offset)


class LocalThresholdMethods(Chain):
    threshold_local = method(ThresholdLocal)

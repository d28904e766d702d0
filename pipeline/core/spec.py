"""`ImageSpec`: everything that is known about an image without reading a pixel."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pipeline.core.axes import CHANNEL
from pipeline.core.axis_names import AxisNames
from pipeline.core.content import Content
from pipeline.core.dtypes import DType
from pipeline.core.geometry import Shape
from pipeline.core.holes import Nodata
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length

if TYPE_CHECKING:
    from pipeline.storage import Layout


@dataclass(frozen=True)
class ImageSpec:
    """Each op infers the spec of its result, and the output formats write what the last one says.

    So no format has to know what a step does to a scale, a display window or a position.
    """

    shape: Shape
    dtype: DType
    axes: str
    content: Content
    spacing: Mapping[str, Length] = field(default_factory=dict)
    is_categorical: bool = False
    was_categorical: bool = False  # whether the input held labels, and these values no longer are
    nodata: float | None = None  # the value that marks a hole in these pixels
    holes: Nodata | None = None  # how further steps recognise holes
    # The input's mask, as an array or a Reader that is 0 in the holes. An axis may have length 1.
    valid: Any = None
    # Results pass from step to step without being rounded to `dtype`. This is the dtype that they
    # pass in, or None if the pixels are stored values.
    unrounded: DType | None = None
    metadata: Metadata = field(default_factory=Metadata)
    layout: "Layout | None" = None  # the input's chunks, codecs and attributes

    @classmethod
    def plain(cls, shape: Shape, dtype: DType, axes: str) -> "ImageSpec":
        """The spec of an array of intensities that has no holes and no metadata."""
        channels = shape[axes.index(CHANNEL)] if CHANNEL in axes else 1
        return cls(shape, dtype, axes, Content.of(dtype, channels))

    def length(self, letter: str) -> int:
        """The length of an axis, which is 1 if the image lacks it."""
        return self.shape[self.axes.index(letter)] if letter in self.axes else 1

    @property
    def passed(self) -> DType:
        """The dtype in which the next op gets the pixels."""
        return self.dtype if self.unrounded is None else self.unrounded

    @property
    def axis_names(self) -> AxisNames:
        return AxisNames(self.axes, self.metadata.names)

    @property
    def channels(self) -> tuple[str, ...]:
        """The channels' names. It is empty unless every channel has one."""
        return self.metadata.channel_names(self.length(CHANNEL))

    @property
    def position(self) -> dict[str, float]:
        """How many pixels from the origin the first one lies, along the axes where that isn't 0."""
        starts = zip(self.axes, self.metadata.position or (), strict=False)
        return {letter: start for letter, start in starts if start and letter != CHANNEL}

    @property
    def alpha(self) -> int | None:
        """The index of the alpha channel."""
        alpha = self.metadata.alpha
        return alpha if alpha and alpha < self.length(CHANNEL) else None

    @property
    def masks(self) -> tuple[int, ...]:
        """The indices of the channels that are masks, such as `threshold` gives."""
        return self.content.of_kind("mask")

    @property
    def is_masked(self) -> bool:
        """Whether `valid` marks every hole. It misses the holes that a derivative adds."""
        return bool(self.holes and self.holes.masked) and not self.content.has_new_holes

    @property
    def new_spacing(self) -> dict[str, Length]:
        """The pixel sizes that the user has given in place of the input's."""
        stated = dict(zip(self.axes, self.metadata.spacing or (), strict=False))
        return {letter: size for letter, size in self.spacing.items() if size != stated.get(letter)}

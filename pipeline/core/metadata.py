"""What is known about an image apart from its pixels, shape and dtype."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.core.geometry import Shape
from pipeline.core.units import Length

if TYPE_CHECKING:
    from pipeline.storage import Folder

# The kinds of metadata. Each is worded for the message that lists what an output has dropped.
SPACING, INTERVAL = "the size of a pixel", "the time between frames"
POSITION = "the position"
CHANNELS, COLOURS = "channel names", "channel colours"
NODATA, MASK = "the nodata value", "the mask (--nodata would mark its holes)"
NODATA_BY_BAND = "the bands' own nodata values"  # its extra is a sentence that lists them
ALPHA, LEVELS = "which channel is alpha", "the smaller levels"
CATEGORICAL = "that the values are labels"
ATTRIBUTES, PALETTE = "Zarr attributes", "the palette"
TRANSPARENCY = "the transparent colours"

RGBA = "red", "green", "blue", "alpha"
RGB_COLOURS = "FF0000", "00FF00", "0000FF"


class Coordinate(NamedTuple):
    """The coordinate along one axis of an image that xarray has not described."""

    indices: range | int  # into the input's axis; a single one once an index has taken the axis
    line: tuple[float, float] | None = None  # the value at index 0, and the step to the next
    unit: str | None = None
    names: tuple[str, ...] = ()  # of the channels

    @property
    def is_axis(self) -> bool:
        return isinstance(self.indices, range)

    def selected(self, item: int | slice) -> "Coordinate":
        assert isinstance(self.indices, range)
        return self._replace(indices=self.indices[item])

    def values(self) -> Any:
        """An array, or None if the axis has neither names nor a calibration."""
        indices = np.array(self.indices, int)
        if self.names:
            return np.array(self.names)[indices]
        return self.line and self.line[0] + self.line[1] * indices


@dataclass(frozen=True)
class Metadata:
    format: str = "array"
    codec: str = "none"
    names: tuple[str | None, ...] | None = None  # of the dimensions
    spacing: tuple[Length | None, ...] | None = None  # the size of a pixel along each axis
    why_no_spacing: str | None = None  # a sentence, if a map's pixels have no one size in metres
    # How many pixels from the origin the first one lies, along each axis. GeoTIFF and xarray state
    # a position in their own terms instead.
    position: tuple[float, ...] | None = None
    interval: float | None = None  # the seconds between frames
    channels: tuple[str, ...] = ()
    colours: tuple[str | None, ...] = ()  # RRGGBB
    is_rgb: bool = False
    alpha: int | None = None  # the index of the alpha channel
    nodata: float | None = None
    categorical: bool = False  # whether the file says that it holds labels, or a palette's indices
    is_boolean: bool = False  # whether the pixels were booleans, and so are a mask
    levels: tuple[Shape, ...] = ()  # the shapes of the pyramid's smaller levels
    notes: tuple[str, ...] = ()
    record: object = None  # of the job that wrote the image, if it is one of our outputs
    group: "Folder | None" = None  # the Zarr group that was opened to get at the array
    frame: Any = None  # a DataArray with the image's coordinates and attributes
    # Metadata that only some formats can hold, by kind. A value of None only marks that the input
    # has that kind, so that an output can name it as dropped.
    extras: Mapping[str, Any] = field(default_factory=dict)

    # Ops set the following.
    coordinates: Mapping[str, Coordinate] | None = None  # by name, once the image has been cropped
    # The attributes that have an entry for each channel. After a crop, a length may hide it.
    per_channel: frozenset[str] = frozenset()
    has_new_range: bool = False  # whether steps may have taken values outside the input's range
    untrue: tuple[str, ...] = ()  # the names of what has been dropped because it may not hold

    def noting(self, note: str, **fields: Any) -> "Metadata":
        """A copy with one more note, and with these fields replaced."""
        return replace(self, notes=(*self.notes, note), **fields)

    def channel_names(self, count: int) -> tuple[str, ...]:
        """The names of `count` channels. It is empty if the file names another number of them."""
        if self.channels or not self.is_rgb:
            return self.channels if len(self.channels) == count else ()
        return RGBA[:count] if count == 3 or (count, self.alpha) == (4, 3) else ()

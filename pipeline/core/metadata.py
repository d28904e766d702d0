"""What an input says about its pixels."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pipeline.core.geometry import Shape
from pipeline.core.units import Length

if TYPE_CHECKING:
    from pipeline.storage import Folder

# The kinds of metadata, as a user is told of those that an output drops.
SPACING, INTERVAL = "the size of a pixel", "the time between frames"
CHANNELS, COLOURS = "channel names", "channel colours"
NODATA, MASK = "the nodata value", "the mask (--nodata would mark its holes)"
NODATA_BY_BAND = "the bands' own nodata values"  # as an extra, a sentence that says what they are
ALPHA, LEVELS = "which channel is alpha", "the smaller levels"
CATEGORICAL = "that the values are labels"
ATTRIBUTES, PALETTE = "Zarr attributes", "the palette"
TRANSPARENCY = "the transparent colours"

RGBA = "red", "green", "blue", "alpha"
RGB_COLOURS = "FF0000", "00FF00", "0000FF"


@dataclass(frozen=True)
class Metadata:
    format: str = "array"
    codec: str = "none"
    names: tuple[str | None, ...] | None = None  # of the dimensions
    spacing: tuple[Length | None, ...] | None = None  # of the pixels along each axis
    interval: float | None = None  # seconds
    channels: tuple[str, ...] = ()
    colours: tuple[str | None, ...] = ()  # RRGGBB
    is_rgb: bool = False
    alpha: int | None = None  # the channel
    nodata: float | None = None
    categorical: bool = False  # the values are labels, or indices into a palette
    levels: tuple[Shape, ...] = ()  # the smaller ones
    notes: tuple[str, ...] = ()
    record: object = None  # of how it was made, if by us
    group: "Folder | None" = None  # that holds the array, if that was what was opened
    frame: Any = None  # the DataArray that the pixels came in
    # What only some formats have a place for, by kind. With None, that is none of them.
    extras: Mapping[str, Any] = field(default_factory=dict)

    def channel_names(self, count: int) -> tuple[str, ...]:
        """None at all unless there is one for each, as after axes that were named anew."""
        if self.channels or not self.is_rgb:
            return self.channels if len(self.channels) == count else ()
        return RGBA[:count] if count == 3 or (count, self.alpha) == (4, 3) else ()

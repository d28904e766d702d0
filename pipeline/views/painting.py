"""Turn a plane's values into colours. A plane is (channel, row, column), with NaN for holes."""

import io
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.dtypes import Array
from pipeline.core.metadata import PALETTE, RGB_COLOURS, RGBA
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MOST_CHANNELS = 6
_DEFAULT_COLOURS = "00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF"
_COLOURS_BY_NAME = dict(zip(RGBA, RGB_COLOURS, strict=False))
_BLUE, _RED = np.array([33, 102, 172]), np.array([178, 24, 43])
_SATURATED_PERCENT = 0.2  # the percentage of pixels that saturate at each end of the display range
_TINT = 0.35  # the share of a label's colour in the pixels of its object
_HATCHING = 5  # pixels between its lines
_MAX_SAMPLED = 2**16
_UNITS = {3: "km", 0: "m", -3: "mm", -6: "µm", -9: "nm", -12: "pm"}


@dataclass(frozen=True)
class Colouring:
    """The colours in which some channels of an image are shown."""

    channels: tuple[int, ...]
    names: tuple[str, ...]
    colours: Array  # each channel's red, green and blue, from 0 to 1
    is_rgb: bool
    labels: Array | None  # a colour for each value, if the image is categorical

    @classmethod
    def of(cls, spec: ImageSpec, channels: tuple[int, ...] | None = None) -> Self:
        metadata, axes, count = spec.metadata, spec.axes, spec.length(CHANNEL)
        looks_like_rgb = (
            axes[-1] == CHANNEL and count in (3, 4) and not (metadata.channels or metadata.colours)
        )
        is_rgb = count >= 3 and (metadata.is_rgb or looks_like_rgb)
        usual = [c for c in range(3 if is_rgb else count) if not c or c != metadata.alpha]
        channels = channels or tuple(usual[: 1 if spec.is_categorical else MOST_CHANNELS])
        names, stated = metadata.channel_names(count), metadata.colours or RGB_COLOURS * is_rgb
        stated = stated or tuple(_COLOURS_BY_NAME.get(name.lower()) for name in names)
        given = [stated[c] if c < len(stated) else None for c in channels]
        if len(set(given)) < len(given) or None in given:
            given = [*(_DEFAULT_COLOURS * len(channels) if len(channels) > 1 else ("FFFFFF",))]
        colours = np.array([list(bytes.fromhex(str(each))) for each in given[: len(channels)]])
        labels = None
        if spec.is_categorical:
            labels = np.random.default_rng(0).integers(60, 256, (4096, 3))
            labels[0] = 0
            labels = metadata.extras[PALETTE].T // 257 if PALETTE in metadata.extras else labels
        own = tuple((names and names[c]) or f"channel {c}" * (count > 1) for c in channels)
        return cls(channels, own, colours / 255, is_rgb and channels == (0, 1, 2), labels)

    def contrast(self, *planes: Array) -> Array:
        """Return each channel's display range, as (low, high), to cover all of `planes`."""
        ends = np.array([[_display_range(channel) for channel in plane] for plane in planes])
        low, high = np.fmin.reduce(ends[..., 0]), np.fmax.reduce(ends[..., 1])
        if self.is_rgb:  # the channels share one range, so that hues do not change
            low[:], high[:] = np.fmin(np.fmin.reduce(low), 0), np.fmax.reduce(high)
        return np.nan_to_num(np.stack([low, high], axis=1))

    def paint(self, plane: Array, contrast: Array) -> Array:
        if self.labels is not None:
            indices = np.nan_to_num(plane[0], posinf=0, neginf=0) % len(self.labels)
            return _with_holes(self.labels[indices.astype(int)], plane)
        low, high = contrast.T[..., None, None]
        with np.errstate(all="ignore"):  # a constant channel is black or fully bright
            shares = np.where(high > low, (plane - low) / (high - low), plane > np.minimum(low, 0))
        light = np.tensordot(np.nan_to_num(shares).clip(0, 1), self.colours, (0, 0))
        return _with_holes(255 * light, plane)


def _display_range(values: Array) -> tuple[float, float]:
    values = values[np.isfinite(values)]
    if not values.size:
        return math.nan, math.nan
    low, high = np.percentile(
        values[:: values.size // _MAX_SAMPLED | 1], (_SATURATED_PERCENT, 100 - _SATURATED_PERCENT)
    )
    return (low, high) if high > low else (values.min(), values.max())


def paint_difference(plane: Array) -> tuple[Array, float]:
    """Paint a difference in blue and red, and return it with the value of a full colour.

    Each pixel shows the channel that has changed most.
    """
    sizes = np.nan_to_num(np.abs(plane), nan=-1)
    largest = np.take_along_axis(plane, sizes.argmax(axis=0)[None], 0)[0]
    limit = float(np.nan_to_num(_display_range(np.abs(largest))[1]))
    shares = np.nan_to_num(largest / (limit or 1)).clip(-1, 1)[..., None]
    colour = np.where(shares < 0, _BLUE, _RED)
    return _with_holes(255 + np.abs(shares) * (colour - 255), plane), limit


def overlaid(image: Array, colours: Array, labels: Array, is_marked: Array) -> Array:
    """Tint each object, and outline it. One that `is_marked` is outlined and hatched in white."""
    around = np.pad(labels, 1, mode="edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    is_edge = np.any([each != labels for each in neighbours], axis=0)
    is_edge |= is_marked & (np.add(*np.indices(labels.shape)) % _HATCHING == 0)
    shares = (np.where(is_edge, 1, _TINT) * (labels != 0))[..., None]
    colours = np.where((is_edge & is_marked)[..., None], 255, colours)
    return (image * (1 - shares) + colours * shares).round().astype(np.uint8)


def _with_holes(rgb: Array, plane: Array) -> Array:
    rows, columns = np.ogrid[: plane.shape[1], : plane.shape[2]]
    chequerboard = 110 + 40 * ((rows // 8 + columns // 8) % 2)
    rgb = np.where(np.isnan(plane).all(axis=0)[..., None], chequerboard[..., None], rgb)
    return rgb.clip(0, 255).round().astype(np.uint8)


def scaled(rgb: Array, sizes: list[Length | None], least: int, most: int) -> "Picture":
    """Resize to the aspect ratio of pixels of these `sizes`, with the longer side within bounds."""
    from PIL import Image

    stretch = min(max(sizes[0] / sizes[1], 1 / 50), 50) if sizes[0] and sizes[1] else 1
    height, width = rgb.shape[0] * max(stretch, 1), rgb.shape[1] / min(stretch, 1)
    factor = min(max(least // max(height, width), 1), most / max(height, width))
    size = max(round(width * factor), 1), max(round(height * factor), 1)
    if len(rgb) == 1:  # a line is easier to see as a band
        size = size[0], max(size[1], 32)
    method = Image.Resampling.NEAREST if factor >= 1 else Image.Resampling.BOX
    return Image.fromarray(rgb).resize(size, method)


def scale_bar(pixels: int, size: Length | None) -> tuple[float, str]:
    """Choose a round length of up to a quarter of `pixels`. Return its fraction and its label."""
    width = pixels * (size.to(0) if size else 1)
    power = math.floor(math.log10(width / 4 if size else max(width / 4, 1)))
    length = max(n for n in (1, 2, 5) if n == 1 or n * 10.0**power <= width / 4) * 10.0**power
    if size is None:
        return length / width, f"{length:.0f} px"
    exponent = min(max(power // 3 * 3, min(_UNITS)), max(_UNITS))
    return length / width, f"{length / 10.0**exponent:g} {_UNITS[exponent]}"


def png(picture: "Picture", **options: Any) -> bytes:
    picture.save(stream := io.BytesIO(), "PNG", compress_level=1, **options)
    return stream.getvalue()

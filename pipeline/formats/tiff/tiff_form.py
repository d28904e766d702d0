"""Choose which kind of TIFF a result becomes, and how its axes are laid out in pages."""

import math
from typing import Any

import numpy as np

from pipeline.core import metadata as kinds
from pipeline.core.axes import CHANNEL, SPACE
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError
from pipeline.formats.maps import geotiff
from pipeline.formats.output_format import axis_order
from pipeline.formats.tiff import imagej, ome_xml
from pipeline.storage import Reader
from pipeline.util.text import shape_text


class TiffForm:
    format: str  # "GeoTIFF", "ImageJ TIFF", "OME-TIFF" or "TIFF"
    plane: str  # the letters of a page's rows and columns
    pages: str  # the letters of the axes that count pages, or planar samples
    stored: str  # the letters of the axes that the file states, in its order
    letters: str  # all the result's axes in that order, also those of length one

    def __init__(self, result: ImageSpec, *, must_be_ome: bool) -> None:
        self.result, metadata, axes = result, result.metadata, result.axes
        self.plane = "yx" if {"y", "x"} <= set(axes) else "".join(a for a in axes if a in SPACE)
        if len(self.plane) != 2 or not all(result.shape):
            raise InvalidValueError(
                f"A TIFF needs rows and columns, which {shape_text(result.shape)} {axes} has not. "
                "End the output in .zarr."
            )
        pages = "".join(a for a in axes if a not in self.plane and result.length(a) > 1)
        channels = result.length(CHANNEL)
        self.is_rgb = channels >= 3 and (
            metadata.is_rgb
            or (metadata.format == "array" and axes[-1] == CHANNEL and channels <= 4)
        )
        self.format = self._flavour(pages, must_be_ome)
        # Channels are interleaved samples, planar samples, or separate pages.
        is_for_gdal = self.format in ("GeoTIFF", "TIFF")
        self.is_interleaved = channels > 1 and (axes[-1] == CHANNEL if is_for_gdal else self.is_rgb)
        self.is_planar = is_for_gdal and pages[-1:] == CHANNEL and not self.is_interleaved
        self.is_rgb &= self.is_interleaved or self.is_planar
        pages = pages.replace(CHANNEL, "") if self.is_interleaved else pages
        self.pages = (
            "".join(sorted(pages, key="tzc".find)) if self.format == "ImageJ TIFF" else pages
        )
        self.stored = self.pages + self.plane + CHANNEL * self.is_interleaved
        self.order = axis_order(result, self.stored)
        self.letters = "".join(axes[axis] for axis in self.order or range(len(axes)))
        self.has_samples = self.is_interleaved or self.is_planar
        self.palette = self._colormap()

    def _flavour(self, pages: str, must_be_ome: bool) -> str:
        result, metadata = self.result, self.result.metadata
        is_usual = set(pages) <= set("tzc") and self.plane == "yx"
        can_be_ome = is_usual and result.dtype.name in ome_xml.TYPES
        if must_be_ome and not can_be_ome:
            raise InvalidValueError(
                f"OME-TIFF cannot hold {result.dtype} along the axes {result.axes}. Give --dtype "
                "or --axes, or end the output in plain .tif."
            )
        if must_be_ome:
            return "OME-TIFF"
        if (
            metadata.format == "ImageJ TIFF"
            and is_usual
            and (
                not result.spacing or result.spacing.keys() >= {"y", "x"}
            )  # ImageJ has one unit for all axes
            and result.dtype.name in imagej.DTYPES[: 1 if self.is_rgb else None]
            and math.prod(result.shape) * result.dtype.itemsize <= imagej.MOST_BYTES
        ):
            return "ImageJ TIFF"
        is_calibrated = (
            result.spacing or metadata.interval or metadata.channels or any(metadata.colours)
        )
        is_ome = can_be_ome and (is_calibrated or metadata.format == "OME-TIFF")
        has_holes = result.is_masked or result.nodata is not None
        is_geo = metadata.extras.keys() & {geotiff.GEO, geotiff.GDAL} or isinstance(
            result.valid, Reader
        )
        if pages in ("", CHANNEL) and (is_geo or (has_holes and not is_ome)):
            return "GeoTIFF"
        return "OME-TIFF" if is_ome else "TIFF"

    def _colormap(self) -> Any:
        result = self.result
        if (palette := result.metadata.extras.get(kinds.PALETTE)) is None:
            return None
        if result.dtype not in (np.uint8, np.uint16) or self.has_samples:
            return None
        count = 256**result.dtype.itemsize
        return np.pad(palette[:, :count], ((0, 0), (0, max(count - palette.shape[1], 0))))

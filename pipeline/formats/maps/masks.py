"""Find the pixels that GDAL treats as missing, other than those equal to the nodata value."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.core.dtypes import Array
from pipeline.core.geometry import Box, shape_of
from pipeline.core.holes import held
from pipeline.core.metadata import Metadata
from pipeline.formats.maps.gdal_metadata import JOINT_NODATA
from pipeline.formats.source import Source
from pipeline.formats.tiff import tiff_reader
from pipeline.storage import Folder, Reader
from pipeline.storage.reader import Rearranged, Wrapped

_SIX_DIGITS = 3e-6  # how far printing with %g can move a float's limit


def beside(sidecars: Mapping[str, Folder]) -> Reader | None:
    """Return a reader for the .msk file among an image's sidecars, or None if there is none."""
    if not (place := sidecars.get(".tif.msk")):
        return None
    with tiff_reader.parsed(place) as (tiff, companions):
        if not tiff.series:
            raise ValueError(f"{place.name} holds no mask")
        return tiff_reader.series_reader(place, tiff, (0,), companions, 0)


def source(reader: Reader, axes: str, metadata: Metadata, mask: Reader | None) -> Source:
    """Return a source with the holes that GDAL would see: by mask, or by joint nodata values.

    In `axes`, Y and X are the rows and columns of a page, and S is its bands.
    """
    extras = dict(metadata.extras)
    joint = extras.pop(JOINT_NODATA, None)
    if mask:
        plane = tuple(n if a in "YX" else 1 for a, n in zip(axes, reader.shape, strict=True))
        if math.prod(mask.shape) != math.prod(plane):
            raise ValueError("its mask is not one plane of its size, for all the bands")
        mask = Rearranged(mask, plane)
    elif joint:
        mask = _JointNodataMask(reader, axes.index("S"), joint)
    if reader.dtype.kind == "f" and metadata.nodata and metadata.record is None:
        limits = (float(np.finfo(dtype).max) for dtype in (np.float32, np.float64))
        is_at_limit = any(abs(abs(metadata.nodata) / each - 1) < _SIX_DIGITS for each in limits)
        if is_at_limit and (nodata := held(metadata.nodata, reader.dtype)):
            reader = _SnappedToNodata(reader, nodata)
    return Source(reader, metadata=dataclasses.replace(metadata, extras=extras), valid=mask)


class _JointNodataMask(Wrapped):
    """A mask that is 0 where every band equals its own entry of `values`."""

    def __init__(self, inner: Reader, axis: int, values: Sequence[float]) -> None:
        super().__init__(inner)
        self._axis, self._values = axis, [held(value, inner.dtype) for value in values]
        self.shape, self.chunks = (
            (*each[:axis], 1, *each[axis + 1 :]) for each in (inner.shape, inner.chunks)
        )
        self.dtype, self.makes_copies = np.dtype("uint8"), True
        self.description = repr(self._values)

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        axis = self._axis
        box = (*box[:axis], range(len(self._values)), *box[axis + 1 :])
        pixels = np.empty(shape_of(box), self.inner.dtype)
        decoded = self.inner.read(box, pixels)
        out[...] = 0
        for band, value in zip(np.split(pixels, len(box[axis]), axis), self._values, strict=True):
            out |= band != value
        return decoded


class _SnappedToNodata(Wrapped):
    """Reads values near the float type's limit as `nodata`.

    That limit is often printed with too few digits, in the file's tag or on the way to its pixels,
    so the two may not match exactly.
    """

    def __init__(self, inner: Reader, nodata: float) -> None:
        super().__init__(inner)
        self._nodata, largest = nodata, float(np.finfo(inner.dtype).max)
        ends = (min(abs(nodata) * (1 + side * _SIX_DIGITS), largest) for side in (-1, 1))
        self._low, self._high = sorted(math.copysign(end, nodata) for end in ends)

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        decoded = self.inner.read(box, out, gaps)
        np.copyto(out, self._nodata, where=(out >= self._low) & (out <= self._high))
        return decoded

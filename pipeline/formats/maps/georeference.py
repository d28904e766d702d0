"""Where an image lies on the Earth, and how large its pixels are on the ground."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.core.units import Length

GEO = "the CRS and transform"  # the key of a `Georeference` in `Metadata.extras`

# The corner of column i, row j lies at (a*i + b*j + c, d*i + e*j + f), as in rasterio's `Affine`.
Transform = tuple[float, float, float, float, float, float]
ControlPoint = tuple[float, float, float, float, float]  # row, column, x, y and z

_MOST_VARIATION = 0.1  # of a pixel's size across the image
# Projections for a region, such as UTM, are true to this share, so their metres count as they are.
_TRUE_ENOUGH = 0.01
_SAMPLES = 9  # along each side of the image


@dataclass(frozen=True)
class Georeference:
    crs: str | None = None  # as WKT
    transform: Transform | None = None
    control_points: tuple[ControlPoint, ...] = ()  # only if there is no transform
    # The rational polynomial coefficients, in GDAL's terms.
    rpcs: Mapping[str, str] | None = dataclasses.field(default=None, hash=False)
    # Whether a value is a sample at its pixel's centre. This does not shift `transform`.
    is_point: bool = False

    def moved(self, column: float, row: float) -> "Georeference":
        """Return the georeference of a crop that starts at this column and row."""
        transform, rpcs = self.transform, self.rpcs
        if transform:
            a, b, c, d, e, f = transform
            transform = a, b, c + (a * column + b * row), d, e, f + (d * column + e * row)
        if rpcs:
            starts = {"SAMP_OFF": column, "LINE_OFF": row}
            rpcs = {**rpcs, **{k: repr(float(rpcs[k].split()[0]) - n) for k, n in starts.items()}}
        points = tuple((j - row, i - column, x, y, z) for j, i, x, y, z in self.control_points)
        return dataclasses.replace(self, transform=transform, control_points=points, rpcs=rpcs)

    def regridded(self, pixels: Transform) -> "Georeference":
        """Return the georeference of a new grid. `pixels` takes its columns and rows to the old.

        RPCs cannot state a rotation or a shear, so either leaves none.
        """
        p, q, column, r, s, row = pixels
        moved = self.moved(column, row)
        if (p, q, r, s) == (1, 0, 0, 1):
            return moved
        transform, rpcs = moved.transform, None
        if transform:
            a, b, c, d, e, f = transform
            transform = a * p + b * r, a * q + b * s, c, d * p + e * r, d * q + e * s, f
        if moved.rpcs and not (q or r):
            rpcs = dict(moved.rpcs)
            for name, step in (("SAMP", p), ("LINE", s)):  # RPCs count from a pixel's centre
                rpcs[f"{name}_OFF"] = repr((float(rpcs[f"{name}_OFF"]) + 0.5) / step - 0.5)
                rpcs[f"{name}_SCALE"] = repr(float(rpcs[f"{name}_SCALE"].split()[0]) / step)
        area = p * s - q * r
        points = tuple(
            ((p * j - r * i) / area, (s * i - q * j) / area, x, y, z)
            for j, i, x, y, z in moved.control_points
        )
        return dataclasses.replace(self, transform=transform, control_points=points, rpcs=rpcs)

    @property
    def crs_name(self) -> str | None:
        """The CRS's code, such as "EPSG:32610", or else its WKT, which varies between releases."""
        code = re.search(r'(?:ID|AUTHORITY)\["(\w+)","?(\w+)"?\]\]$', self.crs or "")
        return f"{code[1]}:{code[2]}" if code else self.crs

    def centres(self) -> dict[str, tuple[float, float]]:
        """Return the first pixel's centre and the step along y and x. It is {} if rotated."""
        if not self.transform or self.transform[1] or self.transform[3]:
            return {}
        a, _, c, _, e, f = self.transform
        return {"y": (f + e / 2, e), "x": (c + a / 2, a)}

    def ground_spacing(self, rows: int, columns: int) -> tuple[dict[str, Length], str | None]:
        """Return a pixel's size on the ground along y and x, at the centre of such an image.

        If the image has no single size, the sizes are {} and the sentence says why.
        """
        if not (self.crs and self.transform):
            return {}, None
        sizes, why = _ground_spacing(self.crs, self.transform, rows, columns)
        return dict(sizes), why


@functools.lru_cache(maxsize=16)  # the planes of a stack share one grid
def _ground_spacing(
    wkt: str, transform: Transform, rows: int, columns: int
) -> tuple[dict[str, Length], str | None]:
    crs, (a, b, _, d, e, _) = _flat_crs(wkt), transform
    if not crs.axis_info:
        return {}, None
    unit = crs.axis_info[0].unit_conversion_factor
    on_map = {"y": math.hypot(b, e), "x": math.hypot(a, d)}
    stated = {k: size for k, n in on_map.items() if (size := Length.in_units(n, unit))}
    if crs.geodetic_crs is None:  # a local grid, such as a building site's
        return stated, None
    on_ground = _measured(wkt, transform, rows, columns)
    if not all(np.isfinite(each).all() and each.all() for each in on_ground.values()):
        return {}, "Part of it lies off the Earth or at a pole, so its pixels have no one size."
    if not crs.is_geographic and all(
        np.abs(on_ground[k] / (on_map[k] * unit) - 1).max() <= _TRUE_ENOUGH for k in on_map
    ):
        return stated, None
    for sizes in on_ground.values():
        if sizes.max() / sizes.min() - 1 > _MOST_VARIATION:
            return {}, (
                f"On the ground its pixels measure from {sizes.min():.4g} to {sizes.max():.4g} m, "
                f"which differ by over {_MOST_VARIATION:.0%}."
            )
    middle = _SAMPLES // 2
    return {k: Length(float(f"{n[middle, middle]:.6g}"), 0) for k, n in on_ground.items()}, None


@functools.lru_cache(maxsize=16)  # the images of a batch often share a CRS
def _flat_crs(wkt: str) -> Any:
    from pyproj import CRS

    return CRS.from_wkt(wkt).to_2d()


@functools.lru_cache(maxsize=16)
def _ellipsoid(wkt: str) -> tuple[Any, Any]:
    """Return a CRS's ellipsoid, and the function that gives longitudes and latitudes on it."""
    from pyproj import CRS, Transformer

    geod = _flat_crs(wkt).get_geod()
    degrees = CRS.from_dict({"proj": "longlat", "a": geod.a, "b": geod.b})
    return geod, Transformer.from_crs(_flat_crs(wkt), degrees, always_xy=True).transform


def _measured(wkt: str, transform: Transform, rows: int, columns: int) -> dict[str, Any]:
    """Return the height and width in metres of a grid of pixels that spans the image."""
    a, b, c, d, e, f = transform
    j, i = np.meshgrid(*(np.linspace(0.5, n - 0.5, _SAMPLES) for n in (rows, columns)))
    geod, to_degrees = _ellipsoid(wkt)

    def place(i: Any, j: Any) -> Any:
        return to_degrees(a * i + b * j + c, d * i + e * j + f)

    step = 0.25  # of a pixel to each side, which stays short of a pole at the image's edge
    return {
        letter: geod.inv(*place(i - di, j - dj), *place(i + di, j + dj))[2] / (2 * step)
        for letter, (di, dj) in {"y": (0, step), "x": (step, 0)}.items()
    }

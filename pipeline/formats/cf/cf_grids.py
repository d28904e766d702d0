"""A `Georeference` as a CF grid mapping, in the form that rioxarray reads and writes."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.core.axes import letter_of
from pipeline.core.geometry import Selection
from pipeline.core.metadata import Metadata
from pipeline.formats.cf import cf_axes
from pipeline.formats.cf.cf_axes import Line
from pipeline.formats.cf.variables import Held, Variable
from pipeline.formats.maps.georeference import GEO, Georeference, Transform
from pipeline.formats.source import Source

MAPPING = "spatial_ref"  # rioxarray's name for the grid mapping
# Where a plain Zarr array has its grid, by the `proj` and `spatial` conventions of Zarr.
_WKT, _TRANSFORM, _DIMENSIONS = "proj:wkt2", "spatial:transform", "spatial:dimensions"
_CRS_KEYS = "crs", _WKT, "proj:code", "proj:epsg"
_IDENTITY = 1.0, 0.0, 0.0, 0.0, 1.0, 0.0
_SAME_PLACE, _MOST_DRIFT = 1e-3, 0.05  # of a pixel
_UNREADABLE = TypeError, ValueError, LookupError, RuntimeError  # pyproj's error is the last


def mapping_name(image: Variable, plane: tuple[str, ...]) -> str:
    """Return the name of the grid mapping. CF's long form lists several, each with coordinates."""
    stated = str(image.attributes.get("grid_mapping", MAPPING))
    listed = re.findall(r"(\S+):((?:\s+[^\s:]+(?!\S))*)", stated)
    own = (name for name, names in listed if set(plane) <= set(names.split()))
    return str(next(own, listed[0][0] if listed else stated.strip()))


def described(
    metadata: Metadata,
    image: Variable,
    coordinates: Mapping[str, Variable],
    plane: tuple[str, str],
    lines: Mapping[str, Line | None],
) -> Metadata:
    """Add the georeference, if there is one. `plane` names the dimensions of y and x.

    `lines` has an entry for each dimension with a coordinate, which is None if that is uneven.
    """
    mapping = coordinates.get(mapping_name(image, plane))
    stated = mapping.attributes if mapping else {}
    try:
        crs = _crs(stated, image.attributes)
        if not (crs or "grid_mapping" in image.attributes) and _is_lat_lon(plane, coordinates):
            crs = _crs({}, {"crs": "EPSG:4326"})
            metadata = metadata.noting("It names no CRS, so its degrees are taken as WGS 84.")
        geo = _georeference(crs, stated, image, coordinates, plane, lines)
    except _UNREADABLE as error:
        note = f"Its grid mapping cannot be read ({str(error)[:80]})."
        return metadata.noting(note, extras={**metadata.extras, GEO: None})
    if geo is None:
        return metadata
    metadata = dataclasses.replace(metadata, extras={**metadata.extras, GEO: geo})
    sizes, why = geo.ground_spacing(*(image.shape[image.dims.index(name)] for name in plane))
    if sizes or why:
        own = {name: sizes.get(letter) for name, letter in zip(plane, "yx", strict=True)}
        old = zip(image.dims, metadata.spacing or [None] * len(image.dims), strict=True)
        metadata = dataclasses.replace(metadata, spacing=tuple(own.get(*each) for each in old))
    return metadata.noting(why, why_no_spacing=why) if why else metadata


def _crs(mapping: Mapping[str, Any], attributes: Mapping[str, Any]) -> str | None:
    """Return the CRS as WKT, from the places where rioxarray looks and in its order."""
    given = mapping.get("spatial_ref") or mapping.get("crs_wkt")
    if not (given or "grid_mapping_name" in mapping):
        given = next((attributes[key] for key in _CRS_KEYS if attributes.get(key)), None)
        if not given:
            return None
    from pyproj import CRS

    crs = CRS.from_user_input(given) if given else CRS.from_cf(dict(mapping))
    return given if isinstance(given, str) and given.endswith("]") else str(crs.to_wkt())


def _is_lat_lon(plane: tuple[str, str], coordinates: Mapping[str, Variable]) -> bool:
    def is_angle(name: str, letter: str, start: str) -> bool:
        if not (own := cf_axes.along(name, coordinates)):
            return False
        is_named = name.lower().startswith(start) and own.text("units") in ("", "degrees", "degree")
        return is_named or cf_axes.in_degrees(own) == letter

    return is_angle(plane[0], "y", "lat") and is_angle(plane[1], "x", "lon")


def _georeference(
    crs: str | None,
    stated: Mapping[str, Any],
    image: Variable,
    coordinates: Mapping[str, Variable],
    plane: tuple[str, str],
    lines: Mapping[str, Line | None],
) -> Georeference | None:
    transform, is_point = None, image.text("AREA_OR_POINT") == "point"
    points, rpcs = _control_points(stated), _rpcs(stated)
    if "GeoTransform" in stated:
        c, a, b, f, d, e = map(float, stated["GeoTransform"].split())
        transform = a, b, c, d, e, f
    elif crs and (key := next(iter(image.attributes.keys() & {_TRANSFORM, "transform"}), None)):
        a, b, c, d, e, f = map(float, tuple(image.attributes[key])[:6])
        transform = a, b, c, d, e, f
    old = transform
    # The identity is GDAL's way to state no transform. A crop shifts it, and it then only tells
    # which coordinates the pixels had when the control points or RPCs were written.
    is_shift = old and (old[0], old[1], old[3], old[4]) == (1, 0, 0, 1)
    has_unit = any(line and line.unit for line in map(lines.get, plane))
    counts_pixels = is_shift and not has_unit and (points or rpcs)
    if old and (old[1] or old[3]):
        transform = _of_rotated(old, coordinates, plane)
    elif (old or (crs and not points)) and lines.keys() >= set(plane):
        transform = _of_lines(old, crs, stated, image, [(n, lines[n]) for n in plane])
    geo = Georeference(crs, transform, points, rpcs, is_point)
    if old and old != transform and (points or rpcs):
        if not transform:
            raise ValueError("the pixels have been picked unevenly since it was written")
        geo = _following(geo, old, transform)
    if counts_pixels or (old == _IDENTITY and not crs):
        geo = dataclasses.replace(geo, transform=None)
    if geo.transform:
        return dataclasses.replace(geo, control_points=())
    return geo if points or rpcs else None


def _following(geo: Georeference, old: Transform, new: Transform) -> Georeference:
    """Renew control points and RPCs after xarray has sliced, thinned or flipped their image."""
    from rasterio import Affine

    across, _, column, _, down, row = (round(n, 6) for n in (~Affine(*old) @ Affine(*new))[:6])
    points = tuple(
        ((j - row) / down, (i - column) / across, x, y, z) for j, i, x, y, z in geo.control_points
    )
    rpcs = geo.rpcs and dict(geo.rpcs)
    for name, start, step in (("SAMP", column, across), ("LINE", row, down)):
        if isinstance(rpcs, dict):  # RPCs count from the first pixel's centre
            rpcs[f"{name}_OFF"] = repr((float(rpcs[f"{name}_OFF"]) + 0.5 - start) / step - 0.5)
            rpcs[f"{name}_SCALE"] = repr(float(rpcs[f"{name}_SCALE"]) / step)
    return dataclasses.replace(geo, control_points=points, rpcs=rpcs)


def _of_lines(
    stated: Transform | None,
    crs: str | None,
    mapping: Mapping[str, Any],
    image: Variable,
    lines: list[tuple[str, Line | None]],
) -> Transform | None:
    """Return the transform that the coordinates give, or None if they lie on no regular grid.

    A slice or a flip in xarray leaves the stated one stale. It only supplies the exact numbers
    where it agrees, and the step along an axis with one pixel.
    """
    found = []
    edges = [(stated[5], stated[4]), (stated[2], stated[0])] if stated else [(0.0, 0.0)] * 2
    for (name, line), (old_edge, old_step) in zip(lines, edges, strict=True):
        if line is None:
            return None
        factor, count = _in_units_of(crs, mapping, line.unit), image.shape[image.dims.index(name)]
        step = line.step * factor if line.step else old_step
        close = _SAME_PLACE * abs(step) + line.error * factor
        if not step or line.drift * factor > _MOST_DRIFT * abs(step) + close:
            return None
        if abs(abs(step) - abs(old_step)) * max(count - 1, 1) <= close:
            step = math.copysign(old_step, step)
        edge = line.start * factor - step / 2
        if old_step:
            nearest = old_edge + round((edge - old_edge) / old_step) * old_step
            edge = nearest if abs(nearest - edge) <= close else edge
        found.append((edge, step))
    (f, e), (c, a) = found
    return a, 0.0, c, 0.0, e, f


def _in_units_of(crs: str | None, mapping: Mapping[str, Any], unit: str) -> float:
    """Return the factor that takes a coordinate to the unit of the CRS."""
    if not crs:
        return 1.0
    from pyproj import CRS

    system, metres = CRS.from_wkt(crs), cf_axes.length_of(unit)
    if unit in ("rad", "radian", "radians"):  # a geostationary satellite's grid has scan angles
        metres = float(mapping.get("perspective_point_height", 0))
        if system.is_geographic:
            return math.degrees(1)
    if not metres or system.is_geographic or not system.axis_info:
        return 1.0
    return float(f"{metres / system.axis_info[0].unit_conversion_factor:.12g}")


def _of_rotated(
    stated: Transform, coordinates: Mapping[str, Variable], plane: tuple[str, str]
) -> Transform | None:
    """Renew a rotated transform from rioxarray's `xc` and `yc`, which follow slices and flips."""
    if not all(set(plane) == set(getattr(coordinates.get(n), "dims", ())) for n in ("xc", "yc")):
        return stated
    found: list[float] = []
    for own, (a, b, c) in ((coordinates["xc"], stated[:3]), (coordinates["yc"], stated[3:])):
        rows, columns = (own.shape[own.dims.index(name)] - 1 for name in plane)

        def at(row: int, column: int, own: Variable = own) -> float:
            index = (row if name == plane[0] else column for name in own.dims)
            return float(own.values(Selection(tuple(range(i, i + 1) for i in index), ())))

        first, close = at(0, 0), _SAME_PLACE * math.hypot(a, b)
        across, down = at(0, columns) - first, at(rows, 0) - first
        a = a if abs(across - a * columns) <= close else across / columns
        b = b if abs(down - b * rows) <= close else down / rows
        if abs(at(rows // 2, columns // 2) - first - a * (columns // 2) - b * (rows // 2)) > close:
            return None
        edge = first - (a + b) / 2
        found += a, b, c if abs(edge - c) <= close else edge
    a, b, c, d, e, f = found
    return a, b, c, d, e, f


def _control_points(stated: Mapping[str, Any]) -> tuple[Any, ...]:
    features = json.loads(stated["gcps"])["features"] if "gcps" in stated else ()
    return tuple(
        (each["properties"]["row"], each["properties"]["col"], *[*place, 0.0][:3])
        for each in features
        if (place := each["geometry"]["coordinates"])
    )


def _rpcs(stated: Mapping[str, Any]) -> dict[str, str] | None:
    if "rpcs" not in stated:
        return None
    from rasterio.rpc import RPC

    return dict(RPC(**json.loads(stated["rpcs"])).to_gdal())


def grid_mapping(geo: Georeference) -> dict[str, Any]:
    """Return the attributes of the grid mapping variable."""
    stated: dict[str, Any] = {}
    if geo.crs:
        from pyproj import CRS

        with contextlib.suppress(KeyError):  # CF has no words for some projections
            stated = CRS.from_wkt(geo.crs).to_cf()
        stated |= {"crs_wkt": geo.crs, "spatial_ref": geo.crs}
    return stated | placing(geo)


def placing(geo: Georeference) -> dict[str, str]:
    """Return the attributes of a grid mapping that depend on where the first pixel lies."""
    a, b, c, d, e, f = map(float, geo.transform or _IDENTITY)
    return {"GeoTransform": " ".join(map(repr, (c, a, b, f, d, e)))} | _points_and_rpcs(geo)


def pixel_centres(lengths: Mapping[str, int]) -> dict[str, Any]:
    """Return the coordinates of a map without a transform, by which a later slice is noticed."""
    return {name: np.arange(length) + 0.5 for name, length in lengths.items()}


def _points_and_rpcs(geo: Georeference) -> dict[str, str]:
    stated = {}
    if geo.control_points:
        features = [
            {
                "type": "Feature",
                "properties": {"id": str(number), "info": "", "row": row, "col": column},
                "geometry": {"type": "Point", "coordinates": place},
            }
            for number, (row, column, *place) in enumerate(geo.control_points, 1)
        ]
        stated["gcps"] = json.dumps({"type": "FeatureCollection", "features": features})
    if geo.rpcs:
        from rasterio.rpc import RPC

        stated["rpcs"] = json.dumps(RPC.from_gdal(geo.rpcs).to_dict())
    return stated


def regridded(stated: Mapping[str, Any], pixels: Transform | None) -> dict[str, Any]:
    """Return a grid mapping with the control points and RPCs of a new grid, where they hold.

    `pixels` is as for `Georeference.regridded`, or None if no transform describes the new grid.
    """
    renewed: Mapping[str, Any] = {}
    with contextlib.suppress(*_UNREADABLE):
        geo = Georeference(control_points=_control_points(stated), rpcs=_rpcs(stated))
        if pixels:
            renewed = stated if pixels == _IDENTITY else _points_and_rpcs(geo.regridded(pixels))
    kept = (key for key in stated if key in renewed or key not in ("gcps", "rpcs"))
    return {key: renewed.get(key, stated[key]) for key in kept}


def axis_attributes(geo: Georeference) -> dict[str, dict[str, str]]:
    """Return the CF attributes of the coordinates along y and x, by letter."""
    if not (geo.crs and geo.transform):
        return {}
    from pyproj import CRS

    return {each["axis"].lower(): each for each in CRS.from_wkt(geo.crs).cs_to_cf()}


def array_attributes(geo: Georeference, plane: tuple[str, ...]) -> dict[str, Any]:
    """Return the attributes that place a plain Zarr array, which can have no grid mapping."""
    if not (geo.crs and geo.transform):
        return {}
    from pyproj import CRS

    wkt = CRS.from_wkt(geo.crs).to_wkt()
    return {_WKT: wkt, _TRANSFORM: list(geo.transform), _DIMENSIONS: list(plane)}


def with_stated_grid(source: Source) -> Source:
    """Add the georeference that `array_attributes` gave a plain Zarr array."""
    assert source.layout
    names, attributes = tuple(map(str, source.metadata.names or ())), source.layout.attributes
    plane = {letter_of(name): name for name in names}
    if not (_TRANSFORM in attributes and plane.keys() >= set("yx")):
        return source
    image = Held.of(names, np.broadcast_to(0, source.shape), attributes)
    metadata = described(source.metadata, image, {}, (plane["y"], plane["x"]), {})
    return dataclasses.replace(source, metadata=metadata)

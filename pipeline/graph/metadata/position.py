"""Where a crop lies. Transforms are moved, so that every pixel keeps its place in the world."""

import contextlib
import dataclasses
import re
from typing import Any

import numpy as np

from pipeline.core.axes import CHANNEL, SPACE, space_of
from pipeline.core.spec import ImageSpec
from pipeline.formats.cf import xarrays
from pipeline.formats.maps import geotiff
from pipeline.formats.source import UNUSABLE_POSITION
from pipeline.formats.tiff import imagej
from pipeline.formats.volumes import nifti
from pipeline.formats.zarr import ome_zarr
from pipeline.graph.metadata import editing, pyramids
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.editing import Attributes

_TRANSFORM = re.compile(r"(proj:|spatial:|geo_?)?transform|affine", re.IGNORECASE)
_ORIGIN = re.compile(r"offset|origin|translation", re.IGNORECASE)
# Attributes that tell how far the image extends, by the axes along which they do.
_EXTENTS = {
    "yx": r"(proj:|spatial:)?(bounds|bbox|geometry|centroid)|bounding_?box|extent|footprint"
    r"|geospatial_(bounds.*|(lat|lon)_(min|max))|(north|south|east|west)(ern)?_?(most|bound).*"
    r"|(lat|lon|x|y)_?(min|max)|width|height",
    "z": r"geospatial_vertical_(min|max)|z_?(min|max)",
    "t": r"time_coverage_(start|end|duration)",
    "tczyx": r"(proj:|spatial:)?shape",
}
_OVERLAYS = "ROI", "Overlays"
_NOTHING_TO_NAME: list[object] = []  # an output does not name an empty extra as dropped


def after_crop(spec: ImageSpec, cut: Cut) -> ImageSpec:
    spec = _first_pixel(spec, cut)
    spec = editing.with_attributes(spec, lambda given: of_attributes(given, cut))
    spec = editing.with_gdal_items(spec, lambda item, _: of_attributes(item, cut))
    extras = spec.metadata.extras
    if extras.get(geotiff.GEO):
        is_placed = set("yx") <= set(spec.axes) and not cut.removes("yx")
        spec = _georeference(spec, cut) if is_placed else editing.dropping(spec, geotiff.GEO)
    if (settings := extras.get(imagej.SETTINGS)) and cut.shortens(spec.axes):
        kept = {key: value for key, value in settings.items() if key not in _OVERLAYS}
        spec = editing.with_extra(spec, imagej.SETTINGS, kept)
        spec = editing.naming(spec, ["ImageJ's overlays"] * (len(kept) < len(settings)))
    return pyramids.after_crop(spec, cut) if ome_zarr.PYRAMID in extras else spec


def _georeference(spec: ImageSpec, cut: Cut) -> ImageSpec:
    """Move the georeference. On the ground, a crop's pixels may have a size of their own."""
    rows, columns, given = cut.span("y"), cut.span("x"), spec.metadata.extras[geotiff.GEO]
    moved = given.moved(columns.start, rows.start)
    spec = editing.with_extra(spec, geotiff.GEO, moved)
    sizes, why = moved.ground_spacing(len(rows), len(columns))
    if not (sizes or why):
        return spec
    stated = zip(spec.axes, spec.metadata.spacing or (), strict=False)
    own = {letter: size for letter, size in stated if size and letter not in "yx"} | sizes
    spec = dataclasses.replace(spec, spacing=own | spec.new_spacing)
    return editing.with_metadata(spec, spacing=tuple(map(own.get, spec.axes)), why_no_spacing=why)


def _first_pixel(spec: ImageSpec, cut: Cut) -> ImageSpec:
    """Move `Metadata.position` along each axis that is calibrated."""
    metadata = spec.metadata
    if UNUSABLE_POSITION in metadata.extras:
        return spec
    if _has_own_position(spec):
        # This crop may drop that position, and the next must not then count from the origin.
        return editing.with_extra(spec, UNUSABLE_POSITION, _NOTHING_TO_NAME)
    letters = {*spec.spacing, *"t" * bool(metadata.interval)}
    if metadata.format == imagej.FORMAT or ome_zarr.PYRAMID in metadata.extras:
        letters |= set(SPACE)  # these formats can state a position in pixels
    moved = [spec.position.get(a, 0.0) + cut.span(a).start * (a in letters) for a in spec.axes]
    position = cut.selection.of_axes(moved)
    return editing.with_metadata(spec, position=position if any(position) else None)


def _has_own_position(spec: ImageSpec) -> bool:
    """Whether the image states a position in other terms than `Metadata.position`."""
    metadata = spec.metadata
    if metadata.frame is not None or metadata.extras.keys() & {geotiff.GEO, xarrays.DATASET}:
        return True
    if not spec.layout or ome_zarr.PYRAMID in metadata.extras:
        return False
    return any(
        _TRANSFORM.fullmatch(key)
        or key == nifti.AFFINE
        or (_is_origin(key, value, spec) and any(editing.as_numbers(value) or [True]))
        for key, value in spec.layout.attributes.items()
    )


def _is_origin(key: str, value: Any, spec: ImageSpec) -> bool:
    is_listed = bool(_ORIGIN.fullmatch(key)) and editing.is_list(value)
    return is_listed and not editing.may_calibrate(key, value, spec)


def of_attributes(given: Attributes, cut: Cut) -> Attributes:
    """Move the transforms among `given`, and leave out the extents and origins that are untrue."""
    kept = {}
    for key, value in given.items():
        if key == nifti.AFFINE:
            if (moved := _nifti_affine(value, cut)) is not None:
                kept[key] = moved
        elif _TRANSFORM.fullmatch(str(key)):
            if (moved := _transform(str(key), value, cut)) is not None:
                kept[key] = moved
        elif not _is_untrue(str(key), value, cut):
            kept[key] = value
    return kept


def _is_untrue(key: str, value: Any, cut: Cut) -> bool:
    if _ORIGIN.fullmatch(key):
        return _is_origin(key, value, cut.source) and _moves(
            cut, cut.source.axes.replace(CHANNEL, "")
        )
    if key == "bounds" and isinstance(value, str) and re.fullmatch(r"[^\W\d]\w*", value):
        return False  # in the CF conventions, this is the name of another variable
    return any(
        re.fullmatch(pattern, key, re.IGNORECASE) and (cut.shortens(letters) or cut.removes("yx"))
        for letters, pattern in _EXTENTS.items()
    )


def _moves(cut: Cut, letters: str) -> bool:
    return cut.removes(letters) or any(cut.span(letter).start for letter in letters)


def _transform(key: str, value: Any, cut: Cut) -> Any:
    """An affine transform of y and x, as GDAL or rasterio lists it. None if it cannot be moved."""
    numbers = _numbers(value)
    if not (order := _order(key, numbers)) or not set("yx") <= set(cut.source.axes):
        return None if _moves(cut, cut.source.axes) else value
    if cut.removes("yx") or not _moves(cut, "yx"):
        return None if cut.removes("yx") else value
    column, row = cut.span("x").start, cut.span("y").start
    for start, per_column, per_row in order:
        numbers[start] += column * numbers[per_column] + row * numbers[per_row]
    if isinstance(value, str):
        return (", " if "," in value else " ").join(map(repr, numbers))
    if hasattr(value, "to_gdal"):  # rasterio's Affine
        return type(value)(*numbers[:6])
    return tuple(numbers) if isinstance(value, tuple) else numbers


def _nifti_affine(value: Any, cut: Cut) -> Any:
    """The affine of the crop, or None if the crop has lost an axis of space."""
    if space_of(cut.source.axes) in (SPACE, "yx") and not cut.removes(SPACE):
        with contextlib.suppress(TypeError, ValueError):
            affine = np.array(value, float).reshape(4, 4)
            affine[:, 3] = affine @ [*(cut.span(letter).start for letter in "xyz"), 1]
            return affine.tolist()
    return None


def _numbers(value: Any) -> list[float]:
    with contextlib.suppress(TypeError, ValueError):
        return [*map(float, value.replace(",", " ").split() if isinstance(value, str) else value)]
    return []


def _order(key: str, numbers: list[float]) -> tuple[tuple[int, int, int], ...]:
    """For x and for y, the indices of the start and of the steps per column and per row."""
    of_gdal, of_rasterio = ((0, 1, 2), (3, 4, 5)), ((2, 0, 1), (5, 3, 4))
    if numbers[6:] == [0, 0, 1] or (len(numbers) == 6 and ":" in key):
        return of_rasterio
    if len(numbers) != 6:
        return ()
    if key.lower().startswith("geo"):
        return of_gdal
    # Both orders go by the name "transform". They can be told apart only if north is up.
    for order in (of_rasterio, of_gdal):
        (_, a, b), (_, d, e) = order
        if numbers[a] and numbers[e] and not (numbers[b] or numbers[d]):
            return order
    return ()

"""Where a crop or a new grid lies. Transforms follow, so that every point keeps its place."""

import contextlib
import dataclasses
import re
from typing import Any

import numpy as np

from pipeline.core.axes import CHANNEL, SPACE, space_of
from pipeline.core.metadata import POSITION
from pipeline.core.spec import ImageSpec
from pipeline.formats.cf import frames, xarrays
from pipeline.formats.maps import geotiff
from pipeline.formats.maps.georeference import Georeference
from pipeline.formats.source import UNUSABLE_POSITION
from pipeline.formats.tiff import imagej
from pipeline.formats.volumes import nifti
from pipeline.formats.zarr import ome_zarr
from pipeline.graph.metadata import editing, pyramids
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.editing import Attributes
from pipeline.graph.metadata.regrids import Move, Regrid

# The key of an extra that marks a position as counted from an input that stated none.
RELATIVE = "a position within the input"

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
    spec = _own_terms(_first_pixel(spec, cut), cut)
    return pyramids.after_crop(spec, cut) if ome_zarr.PYRAMID in spec.metadata.extras else spec


def after_regrid(spec: ImageSpec, grid: Regrid) -> ImageSpec:
    """`spec` has its new spacing already."""
    spec = _own_terms(_first_of_grid(spec, grid), grid)
    return pyramids.after_regrid(spec, grid) if ome_zarr.PYRAMID in spec.metadata.extras else spec


def _own_terms(spec: ImageSpec, move: Move) -> ImageSpec:
    """Renew what states a place in other terms than `Metadata.position`."""
    spec = editing.with_attributes(spec, lambda given: of_attributes(given, move))
    spec = editing.with_gdal_items(spec, lambda item, _: of_attributes(item, move))
    extras = spec.metadata.extras
    if extras.get(geotiff.GEO):
        spec = _georeference(spec, move)
    if (settings := extras.get(imagej.SETTINGS)) and move.alters(spec.axes):
        kept = {key: value for key, value in settings.items() if key not in _OVERLAYS}
        spec = editing.with_extra(spec, imagej.SETTINGS, kept)
        spec = editing.naming(spec, ["ImageJ's overlays"] * (len(kept) < len(settings)))
    return spec


def _georeference(spec: ImageSpec, move: Move) -> ImageSpec:
    """Move the georeference. On the ground, the new pixels may have a size of their own."""
    given, pixels = spec.metadata.extras[geotiff.GEO], move.plane()
    if not (pixels and set("yx") <= set(spec.axes)):
        return editing.dropping(spec, geotiff.GEO)
    moved = given.regridded(pixels)
    if given.rpcs and not moved.rpcs:
        spec = editing.naming(spec, ["the RPCs"])
        if not (moved.transform or moved.control_points):
            return editing.without_extra(spec, geotiff.GEO)
    spec = editing.with_extra(spec, geotiff.GEO, moved)
    sizes, why = moved.ground_spacing(move.length("y"), move.length("x"))
    if not (sizes or why):
        return spec
    stated = zip(spec.axes, spec.metadata.spacing or (), strict=False)
    own = {letter: size for letter, size in stated if size and letter not in "yx"} | sizes
    spec = dataclasses.replace(spec, spacing=own | spec.new_spacing)
    return editing.with_metadata(spec, spacing=tuple(map(own.get, spec.axes)), why_no_spacing=why)


def _first_pixel(spec: ImageSpec, cut: Cut) -> ImageSpec:
    """Move `Metadata.position` along each axis that is calibrated."""
    if UNUSABLE_POSITION in spec.metadata.extras or has_own_position(spec):
        return _never_from_origin(spec)
    letters = _calibrated(spec)
    moved = [spec.position.get(a, 0.0) + cut.span(a).start * (a in letters) for a in spec.axes]
    return placed(spec, cut.selection.of_axes(moved))


def _first_of_grid(spec: ImageSpec, grid: Regrid) -> ImageSpec:
    """`Metadata.position` cannot state a rotation, a shear or a flip, so these drop it."""
    source = grid.source
    if UNUSABLE_POSITION in source.metadata.extras or has_own_position(source):
        spec = _never_from_origin(spec)
        if source.metadata.position is None:
            return spec
    letters = "".join({*_calibrated(source), *source.position} & set(spec.axes))
    is_lost = grid.turns(space_of(letters))
    if not frames.has_own_coordinates(spec):
        lost = {
            POSITION: is_lost,
            "the time of the first frame": "t" in letters and grid.turns("t"),
        }
        spec = editing.naming(spec, filter(lost.get, lost))
    if is_lost:
        return editing.with_metadata(_never_from_origin(spec), position=None)
    lines = {a: line for a in letters if (line := grid.line(a)) and line[1] > 0}
    starts = {a: (source.position.get(a, 0.0) + at) / step for a, (at, step) in lines.items()}
    position = tuple(starts.get(letter, 0.0) for letter in spec.axes)
    if frames.has_own_coordinates(spec):  # a crop moves this only if it is not None
        return editing.with_metadata(spec, position=position)
    return placed(spec, position)


def placed(spec: ImageSpec, position: tuple[float, ...]) -> ImageSpec:
    """Set `Metadata.position`, and note if the image has had none so far."""
    if any(position) and not spec.position.keys() & set(SPACE):
        spec = editing.with_extra(spec, RELATIVE, _NOTHING_TO_NAME)
    return editing.with_metadata(spec, position=position if any(position) else None)


def _never_from_origin(spec: ImageSpec) -> ImageSpec:
    """This op may drop the image's position, and the next must not then count from the origin."""
    if UNUSABLE_POSITION in spec.metadata.extras:
        return spec
    return editing.with_extra(spec, UNUSABLE_POSITION, _NOTHING_TO_NAME)


def _calibrated(spec: ImageSpec) -> set[str]:
    metadata = spec.metadata
    letters = {*spec.spacing, *"t" * bool(metadata.interval)}
    if metadata.format == imagej.FORMAT or ome_zarr.PYRAMID in metadata.extras:
        letters |= set(SPACE)  # these formats can state a position in pixels
    return letters


def is_transform(key: object) -> bool:
    return key == nifti.AFFINE or bool(_TRANSFORM.fullmatch(str(key)))


def has_own_position(spec: ImageSpec) -> bool:
    """Whether the image states a position in other terms than `Metadata.position`."""
    metadata = spec.metadata
    if metadata.frame is not None or metadata.extras.keys() & {geotiff.GEO, xarrays.DATASET}:
        return True
    if not spec.layout or ome_zarr.PYRAMID in metadata.extras:
        return False
    return any(
        is_transform(key)
        or (_is_origin(key, value, spec) and any(editing.as_numbers(value) or [True]))
        for key, value in spec.layout.attributes.items()
    )


def _is_origin(key: str, value: Any, spec: ImageSpec) -> bool:
    is_listed = bool(_ORIGIN.fullmatch(key)) and editing.is_list(value)
    return is_listed and not editing.may_calibrate(key, value, spec)


def of_attributes(given: Attributes, move: Move) -> Attributes:
    """Move the transforms among `given`, and leave out the extents and origins that are untrue."""
    kept = {}
    for key, value in given.items():
        if key == nifti.AFFINE:
            if (moved := _nifti_affine(value, move)) is not None:
                kept[key] = moved
        elif _TRANSFORM.fullmatch(str(key)):
            if (moved := _transform(str(key), value, move)) is not None:
                kept[key] = moved
        elif not _is_untrue(str(key), value, move):
            kept[key] = value
    return kept


def _is_untrue(key: str, value: Any, move: Move) -> bool:
    source = move.source
    if _ORIGIN.fullmatch(key):
        return _is_origin(key, value, source) and move.moves(source.axes.replace(CHANNEL, ""))
    if key == "bounds" and isinstance(value, str) and re.fullmatch(r"[^\W\d]\w*", value):
        return False  # in the CF conventions, this is the name of another variable
    return any(
        re.fullmatch(pattern, key, re.IGNORECASE) and (move.alters(letters) or move.removes("yx"))
        for letters, pattern in _EXTENTS.items()
    )


def _transform(key: str, value: Any, move: Move) -> Any:
    """An affine transform of y and x, as GDAL or rasterio lists it. None if it cannot be moved."""
    numbers = _numbers(value)
    if not (order := _order(key, numbers)) or not set("yx") <= set(move.source.axes):
        return None if move.moves(move.source.axes) else value
    if not ((pixels := move.plane()) and move.moves("yx")):
        return pixels and value
    places = [index for start, *steps in order for index in (*steps, start)]
    a, b, c, d, e, f = (numbers[index] for index in places)
    moved = Georeference(transform=(a, b, c, d, e, f)).regridded(pixels).transform
    for index, number in zip(places, moved or (), strict=True):
        numbers[index] = number
    if _order(key, numbers) != order:  # a reader could no longer tell the order either
        return None
    if isinstance(value, str):
        return (", " if "," in value else " ").join(map(repr, numbers))
    if hasattr(value, "to_gdal"):  # rasterio's Affine
        return type(value)(*numbers[:6])
    return tuple(numbers) if isinstance(value, tuple) else numbers


def _nifti_affine(value: Any, move: Move) -> Any:
    """The affine of the new grid, or None if that has lost an axis of space."""
    if space_of(move.source.axes) in (SPACE, "yx") and (pixels := move.mapping("xyz")) is not None:
        with contextlib.suppress(TypeError, ValueError):
            affine = np.array(value, float).reshape(4, 4)
            affine[:, 3] = affine @ pixels[:, 3].tolist()
            if (pixels[:3, :3] != np.eye(3)).any():
                affine[:, :3] = affine @ pixels[:, :3]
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

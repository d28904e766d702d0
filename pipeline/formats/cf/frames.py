"""A *frame* is a DataArray with an image's coordinates and attributes, whose values do not count.

A DataArray is its own. A store's or a file's variable gets one from its `Dataset`, and any other
image from its calibration.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.core.axes import CHANNEL, means
from pipeline.core.geometry import Selection, whole
from pipeline.core.metadata import Coordinate
from pipeline.core.spec import ImageSpec
from pipeline.errors import MissingPackageError
from pipeline.formats.cf import cf_axes, cf_bands, cf_grids
from pipeline.formats.cf.datasets import DATASET, Dataset
from pipeline.formats.cf.variables import REFERENCES, Variable
from pipeline.formats.maps import geotiff
from pipeline.formats.maps.georeference import GEO, Georeference
from pipeline.storage import zarr_metadata
from pipeline.storage.layout import AXES_ATTRIBUTE, DIMENSIONS
from pipeline.storage.output import RECORD_ATTRIBUTE

_BLOCK = 2048  # the side of a block of a coordinate that is as large as the image


def has_own_coordinates(spec: ImageSpec) -> bool:
    return spec.metadata.frame is not None or bool(spec.metadata.extras.get(DATASET))


def dimensions(spec: ImageSpec) -> tuple[str, ...]:
    """The input's names for the axes if they still mean the same, and otherwise their letters."""
    if spec.metadata.coordinates is not None:
        return tuple(name for name, each in spec.metadata.coordinates.items() if each.is_axis)
    names = spec.metadata.names
    are_distinct = names and len(set(names) - {None}) == len(names)
    has_names = names and are_distinct and means(names, spec.shape, spec.axes)
    return tuple(map(str, (has_names and names) or spec.axes))


def from_calibration(spec: ImageSpec) -> Mapping[str, Coordinate]:
    """The coordinate of each axis in order, and of those that an index has taken away."""
    if spec.metadata.coordinates is not None:
        return spec.metadata.coordinates
    return {n: _along(spec, a) for n, a in zip(dimensions(spec), spec.axes, strict=True)}


def _along(spec: ImageSpec, letter: str) -> Coordinate:
    indices, start = range(spec.length(letter)), spec.position.get(letter, 0.0)
    if letter == CHANNEL and spec.channels:
        return Coordinate(indices, names=spec.channels)
    if letter in "yx" and (geo := spec.metadata.extras.get(GEO)):
        return Coordinate(indices, geo.centres().get(letter))
    if size := spec.spacing.get(letter):
        return Coordinate(indices, (start * size.value, size.value), size.unit)
    if letter == "t" and (interval := spec.metadata.interval):
        return Coordinate(indices, (start * interval, interval), "s")
    return Coordinate(indices)


def frame_of(spec: ImageSpec, purpose: str) -> Any:
    """Return the frame of any image. `purpose` says what needs it, in case xarray is missing."""
    try:
        import xarray
    except ImportError:
        raise MissingPackageError(f"{purpose} needs xarray: pip install xarray") from None

    if spec.metadata.frame is not None:
        return spec.metadata.frame
    own = (DIMENSIONS, AXES_ATTRIBUTE, RECORD_ATTRIBUTE, *REFERENCES)
    given = dict(spec.layout.attributes) if spec.layout else {}
    attributes = {key: value for key, value in given.items() if key not in own}
    blank = np.broadcast_to(0, spec.shape)
    if dataset := spec.metadata.extras.get(DATASET):
        dims = tuple(name for name in dataset.dims if not isinstance(dataset.spans.get(name), int))
        frame = xarray.DataArray(blank, _of_dataset(dataset, dims), dims, dataset.variable)
        frame.attrs = attributes
        frame.encoding = {key: given[key] for key in given.keys() & {"grid_mapping"}}
        return frame
    variables: dict[str, Any] = {
        name: ((name,) * each.is_axis, values, _attributes(each))
        for name, each in from_calibration(spec).items()
        if (values := each.values()) is not None
    }
    if any(colours := spec.metadata.colours) and len(colours) == spec.length(CHANNEL):
        along = [n for n, a in zip(dimensions(spec), spec.axes, strict=True) if a == CHANNEL]
        texts = [f"#{each}" if each else "" for each in colours]
        variables[cf_axes.COLOUR] = along, texts if along else texts[0], {}
    frame = xarray.DataArray(blank, variables, dimensions(spec))
    frame.attrs = attributes | band_attributes(spec)[0]
    geo = spec.metadata.extras.get(GEO)
    return _on_the_map(frame, spec, geo) if geo else frame


def band_attributes(spec: ImageSpec) -> tuple[dict[str, Any], bool]:
    """Return GDAL's items as attributes, and whether those state them all."""
    extras = spec.metadata.extras
    items = [*(extras.get(geotiff.GDAL) or ()), *(extras.get(geotiff.STATISTICS) or ())]
    letters = dict(zip(spec.metadata.names or (), spec.axes, strict=False))
    return cf_bands.attributes_of(items, spec.length(letters.get("s") or letters.get("c", "?")))


def _attributes(coordinate: Coordinate) -> dict[str, Any]:
    if not (coordinate.unit and coordinate.line):
        return {}
    is_single = isinstance(coordinate.indices, range) and len(coordinate.indices) == 1
    return {"units": coordinate.unit} | ({cf_axes.STEP: coordinate.line[1]} if is_single else {})


def _on_the_map(frame: Any, spec: ImageSpec, geo: Georeference) -> Any:
    """Add what `rioxarray.open_rasterio` would: the grid mapping, and the numbers of the bands."""
    names = dict(zip(spec.axes, frame.dims, strict=True))
    if not names.keys() >= set("yx"):
        return frame
    added: dict[str, Any] = {cf_grids.MAPPING: ((), 0, cf_grids.grid_mapping(geo))}
    bands = next((c for name, c in from_calibration(spec).items() if name == CHANNEL), None)
    if "band" not in (*frame.dims, *frame.coords) and (bands or frame.ndim == 2):
        numbers = np.array(bands.indices) + 1 if bands else 1
        added["band"] = (CHANNEL,) * np.ndim(numbers), numbers
    if geo.transform and not geo.centres():
        import dask.array as da

        rows, columns = (da.arange(spec.length(a), chunks=_BLOCK) + 0.5 for a in "yx")
        for name, (a, b, c) in (("xc", geo.transform[:3]), ("yc", geo.transform[3:])):
            added[name] = (names["y"], names["x"]), a * columns + b * rows[:, None] + c
    if not geo.transform:
        added |= cf_grids.pixel_centres({names[a]: spec.length(a) for a in "yx"})
    frame = frame.assign_coords(added)
    for letter, stated in cf_grids.axis_attributes(geo).items():
        if letter in "yx" and names[letter] in frame.coords:
            frame[names[letter]].attrs = stated
    frame.attrs = {k: v for k, v in frame.attrs.items() if not k.startswith(("proj:", "spatial:"))}
    frame.attrs["AREA_OR_POINT"] = "Point" if geo.is_point else "Area"
    frame.encoding = {"grid_mapping": cf_grids.MAPPING}
    return frame


def _of_dataset(dataset: Dataset, dims: tuple[str, ...]) -> dict[str, Any]:
    """Return the coordinates of a variable with these dimensions, decoded as xarray does."""
    import xarray

    found = {}
    for name, each in dataset.coordinates.items():
        part = dataset.selection(name) or Selection(whole(each.shape), tuple(range(len(each.dims))))
        own = part.of_axes(each.dims)
        if not set(own) <= set(dims):
            continue
        values = _lazy(each)[part.index] if len(own) > 1 and each.is_numeric else each.values(part)
        stated = each.cf_attributes()
        references = {key: stated.pop(key) for key in stated.keys() & REFERENCES}
        raw = xarray.Dataset({"raw": (own, values, stated)})
        with zarr_metadata.quietly():
            try:
                found[name] = xarray.decode_cf(raw, concat_characters=False).variables["raw"]
            except ValueError:  # a time in months, or a calendar that needs cftime
                found[name] = xarray.decode_cf(raw, False, decode_times=False).variables["raw"]
        found[name].encoding |= {k: v for k, v in references.items() if k == "grid_mapping"}
    return found


@dataclasses.dataclass(frozen=True)
class _Blocks:
    variable: Variable

    def __call__(self, block_info: Any) -> Any:
        box = tuple(range(*ends) for ends in block_info[None]["array-location"])
        return self.variable.values(Selection(box, tuple(range(len(box)))))


def _lazy(variable: Variable) -> Any:
    import dask.array as da

    sides = (1,) * (len(variable.shape) - 2) + (_BLOCK, _BLOCK)
    chunks = da.core.normalize_chunks(sides, variable.shape)
    example = np.empty((0,) * len(sides), variable.dtype)
    return da.map_blocks(_Blocks(variable), chunks=chunks, dtype=variable.dtype, meta=example)

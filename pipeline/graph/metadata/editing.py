"""How the rules edit a spec, and the places in which an image has free-form attributes."""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from pipeline.core.axes import CHANNEL, SPACE
from pipeline.core.geometry import Shape
from pipeline.core.spec import ImageSpec
from pipeline.formats import pictures
from pipeline.formats.cf import datasets
from pipeline.formats.maps import geotiff
from pipeline.formats.zarr import ome_zarr
from pipeline.util.values import as_float

Attributes = dict[str, Any]


def describes_values(spec: ImageSpec) -> bool:
    """Whether the image has any metadata that a step could make untrue. This has to be quick."""
    metadata = spec.metadata
    return bool(
        spec.is_categorical
        or (spec.layout and spec.layout.attributes)
        or (metadata.frame is not None and metadata.frame.attrs)
        or (metadata.extras and any(value is not None for value in metadata.extras.values()))
    )


def is_bare(spec: ImageSpec) -> bool:
    """Whether the image has no metadata that depends on its grid. This has to be quick."""
    own = spec.metadata
    if spec.layout or spec.spacing or own.extras or own.frame is not None or own.is_rgb:
        return False
    if own.names or own.spacing or own.position or own.interval or own.levels or own.record:
        return False
    if own.channels or own.colours or own.alpha or own.untrue:
        return False
    return not (own.coordinates and any(each.line for each in own.coordinates.values()))


def bare(spec: ImageSpec, shape: Shape, axes: str) -> ImageSpec:
    """Give an image that `is_bare` another shape."""
    spec = with_metadata(spec, coordinates=None) if spec.metadata.coordinates else spec
    return dataclasses.replace(spec, shape=shape, axes=axes)


def with_metadata(spec: ImageSpec, **fields: Any) -> ImageSpec:
    return dataclasses.replace(spec, metadata=dataclasses.replace(spec.metadata, **fields))


def with_extra(spec: ImageSpec, kind: str, value: Any) -> ImageSpec:
    return with_metadata(spec, extras={**spec.metadata.extras, kind: value})


def without_extra(spec: ImageSpec, kind: str) -> ImageSpec:
    return with_metadata(spec, extras={k: v for k, v in spec.metadata.extras.items() if k != kind})


def naming(spec: ImageSpec, names: Iterable[str]) -> ImageSpec:
    """Add to the names of what has been dropped as untrue."""
    untrue = tuple(dict.fromkeys([*spec.metadata.untrue, *names]))
    return spec if untrue == spec.metadata.untrue else with_metadata(spec, untrue=untrue)


def dropping(spec: ImageSpec, kind: str) -> ImageSpec:
    """Drop one of the extras and name it, if the image has it."""
    return naming(without_extra(spec, kind), [kind]) if kind in spec.metadata.extras else spec


def ome_of(spec: ImageSpec, key: str) -> Attributes:
    """One of the documents that the OME-Zarr specification defines, such as `omero`."""
    pyramid = spec.metadata.extras.get(ome_zarr.PYRAMID)
    return ome_zarr.mapping(pyramid.group.ome.get(key)) if pyramid else {}


def with_ome(spec: ImageSpec, key: str, document: Attributes | None) -> ImageSpec:
    """Replace such a document. `None` removes it."""
    pyramid = spec.metadata.extras[ome_zarr.PYRAMID]
    ome = {k: v for k, v in (pyramid.group.ome | {key: document}).items() if v is not None}
    return with_extra(spec, ome_zarr.PYRAMID, pyramid.with_group(ome=ome))


def with_attributes(spec: ImageSpec, rule: Callable[[Attributes], Attributes]) -> ImageSpec:
    """Apply `rule` to each set of attributes, and name those that it leaves out.

    The sets are those of a Zarr array, of the group around it, of a DataArray, and a PNG's text.
    """
    if not describes_values(spec):
        return spec
    lost: list[str] = []

    def renewed(attributes: Mapping[str, Any]) -> Attributes:
        kept = rule(dict(attributes))
        lost.extend(str(key) for key in attributes if key not in kept)
        return kept

    layout, frame, extras = spec.layout, spec.metadata.frame, dict(spec.metadata.extras)
    if layout and layout.attributes:
        layout = dataclasses.replace(layout, attributes=renewed(layout.attributes))
    if frame is not None and frame.attrs:
        frame = frame.copy(deep=False)
        frame.attrs = renewed(frame.attrs)
    if dataset := extras.get(datasets.DATASET):
        attributes = renewed(dataset.attributes)
        extras[datasets.DATASET] = dataclasses.replace(dataset, attributes=attributes)
    if pyramid := extras.get(ome_zarr.PYRAMID):
        extras[ome_zarr.PYRAMID] = pyramid.with_group(others=renewed(pyramid.group.others))
    if text := extras.get(pictures.TEXT):
        extras[pictures.TEXT] = renewed(text)
    spec = with_metadata(dataclasses.replace(spec, layout=layout), frame=frame, extras=extras)
    return naming(spec, lost)


def attributes_of(spec: ImageSpec) -> list[Attributes]:
    """The sets of attributes that `with_attributes` edits. The image's own come first."""
    found = []

    def noted(given: Attributes) -> Attributes:
        found.append(given)
        return given

    with_attributes(spec, noted)
    return found


def with_gdal_items(
    spec: ImageSpec, rule: Callable[[Attributes, int | None], Attributes]
) -> ImageSpec:
    """Apply a rule for attributes to GDAL's free-form items, whose values are text.

    The rule gets one item at a time, and its band. An item that it does not give back as text is
    dropped and named.
    """
    if not (items := spec.metadata.extras.get(geotiff.GDAL)):
        return spec
    kept, lost = list[Element](), []
    for item in items:
        name = item.get("name", "")
        key = name.rpartition("#")[2]  # GDAL writes a netCDF attribute as variable#attribute
        text = item.text or ""
        new = text if item.get("role") else rule({key: text}, band_of(item)).get(key)
        if isinstance(new, str):
            kept.append(item if new == text else copy.deepcopy(item))
            kept[-1].text = item.text if new == text else new
        else:
            lost.append(name)
    return naming(with_extra(spec, geotiff.GDAL, kept), lost)


def with_band_items(spec: ImageSpec, items: list[Element]) -> ImageSpec:
    """Replace GDAL's items. If no band has a scale or an offset left, the image is not scaled."""
    if not any(item.get("role") in ("scale", "offset") for item in items):
        spec = without_extra(spec, geotiff.SCALING)
    return with_extra(spec, geotiff.GDAL, items)


def band_of(item: Element) -> int | None:
    """The band that one of GDAL's items is about. None stands for the whole image."""
    sample = item.get("sample", "")
    return int(sample) if sample.isdecimal() else None


def for_band(item: Element, band: int) -> Element:
    """A copy of one of GDAL's items that is about another band."""
    renumbered = copy.deepcopy(item)
    renumbered.set("sample", str(band))
    return renumbered


def band_letter(spec: ImageSpec) -> str | None:
    """The axis along which GDAL's bands lie. The user may have given it another letter than c."""
    names = dict(zip(spec.metadata.names or (), spec.axes, strict=False))
    return names.get("s") or names.get("c")


def may_calibrate(key: object, value: Any, spec: ImageSpec) -> bool:
    """Whether an attribute is a `scale` or an `offset` that may be about the values.

    It may if it is one number, or has one for each channel. With one for each axis, or for each
    space axis, it is geometry. But geometry neither scales nor moves the channel axis.
    """
    if str(key).lower() not in ("scale", "offset"):
        return False
    if not is_list(value):
        return as_float(value) is not None
    if key in spec.metadata.per_channel:
        return len(value) in (1, spec.length(CHANNEL))
    if len(value) == len(spec.axes) == spec.length(CHANNEL) > 1:
        neutral = 1 if str(key).lower() == "scale" else 0
        return as_float(value[spec.axes.index(CHANNEL)]) != neutral
    of_axes = len(spec.axes), sum(letter in SPACE for letter in spec.axes)
    return len(value) in (1, spec.length(CHANNEL)) and len(value) not in of_axes


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)


def as_numbers(value: Any) -> list[float] | None:
    """An attribute's number or numbers. None if it holds anything else."""
    items = list(value) if is_list(value) else [value]
    are_numbers = all(isinstance(n, numbers.Real) and not isinstance(n, bool) for n in items)
    return [n.item() if isinstance(n, np.generic) else n for n in items] if are_numbers else None

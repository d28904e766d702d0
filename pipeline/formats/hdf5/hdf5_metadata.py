"""The attributes, axes and calibration of an HDF5 dataset, as the usual writers state them."""

import contextlib
import dataclasses
import json
import math
from typing import Any

import numpy as np

from pipeline.core.axes import SPACE, letter_of, resolve
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length, seconds
from pipeline.errors import InvalidValueError
from pipeline.formats.attributes import dropping, placed, shortest
from pipeline.formats.hdf5.hdf5_files import is_elsewhere

_STRUCTURE = {"DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST", "CLASS", "NAME"}
_NODATA = "_FillValue", "missing_value"
_MOST_VALUES = 4096  # in an attribute that is kept
_MOST_COORDINATES = 2**22
_UNEVEN = 1e-3  # the share of a step by which a coordinate may be off its line


def attributes_of(node: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the attributes that JSON can hold, and the names of the others."""
    kept, others = {}, []
    for name in (name for name in node.attrs if name not in _STRUCTURE):
        try:
            value = _plain(node.attrs[name])
            if isinstance(value, list) and len(value) == 1:  # C programs write numbers so
                (value,) = value
            json.dumps(value, allow_nan=name in _NODATA)
            kept[name] = value
        except (OSError, TypeError, ValueError):
            others.append(name)
    return kept, others


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.size > _MOST_VALUES or value.dtype.names:
            raise ValueError("the attribute is a table")
        value = value.tolist()
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def described(dataset: Any, metadata: Metadata) -> tuple[Metadata, dict[str, Any]]:
    """Return the metadata with what the dataset states, and the attributes that are left."""
    import h5py

    attributes, others = attributes_of(dataset)
    if others:
        metadata = dropping(metadata, f"the attributes {', '.join(others[:6])}")
    if h5py.check_enum_dtype(dataset.dtype):
        metadata = dataclasses.replace(metadata, categorical=True)
        metadata = dropping(metadata, "the names of the values")
    scales = [_scale(axis) for axis in dataset.dims]
    names = _names(dataset, scales, attributes)
    metadata = _with_scales(dataclasses.replace(metadata, names=names), scales)
    return _with_element_size(metadata, dataset.shape, attributes), attributes


def _scale(axis: Any) -> Any:
    """The first dataset that is attached to an axis as its coordinates, if there is one."""
    scale = axis[0] if len(axis) else None
    return None if scale is None or is_elsewhere(scale) else scale


def _names(
    dataset: Any, scales: list[Any], attributes: dict[str, Any]
) -> tuple[str | None, ...] | None:
    with contextlib.suppress(LookupError, TypeError, ValueError):  # ilastik and VIGRA
        keys = tuple(str(axis["key"]) for axis in json.loads(attributes["axistags"])["axes"])
        if len(keys) == dataset.ndim:
            del attributes["axistags"]
            return keys
    for key in ("axes", "dimension_names", "_ARRAY_DIMENSIONS"):
        stated = attributes.get(key)
        is_listed = isinstance(stated, str | list) and len(stated) == dataset.ndim
        if is_listed and stated and all(map(letter_of, stated)):
            return tuple(map(str.lower, attributes.pop(key)))
    names = tuple(
        axis.label or (None if scale is None else _name_of(scale))
        for axis, scale in zip(dataset.dims, scales, strict=True)
    )
    return names if any(names) else None


def _name_of(scale: Any) -> str:
    return str(_plain(scale.attrs.get("NAME")) or scale.name.rpartition("/")[2])


def _with_scales(metadata: Metadata, scales: list[Any]) -> Metadata:
    """Take the spacing, position and frame interval from coordinates that rise in even steps."""
    spacing, origin = list[Length | None](), []
    for scale, name in zip(scales, metadata.names or [None] * len(scales), strict=True):
        size, start = None, 0.0
        if scale is not None:
            stated = attributes_of(scale)[0]
            unit, (first, step) = stated.get("units", stated.get("unit")), _line(scale)
            if size := Length.stated(step, unit):
                start = first
            elif letter_of(name) == "t" and (interval := seconds(step, unit)):
                metadata = dataclasses.replace(metadata, interval=interval)
                metadata = dropping(metadata, *["the time of the first frame"] * bool(first))
            else:
                metadata = dropping(metadata, f"the coordinates {_name_of(scale)}")
        spacing.append(size)
        origin.append(start)
    return placed(dataclasses.replace(metadata, spacing=tuple(spacing)), origin)


def _line(scale: Any) -> tuple[float, float]:
    """The first value and the step of coordinates. The step is NaN unless they are even."""
    if scale.ndim != 1 or scale.dtype.kind not in "iuf" or not 1 < len(scale) < _MOST_COORDINATES:
        return 0.0, math.nan
    values = scale[()].astype(float)
    line, step = np.linspace(values[0], values[-1], len(values), retstep=True)
    is_even = np.abs(values - line).max() <= _UNEVEN * abs(step)
    digits = 6 if scale.dtype == np.float32 else 12
    return float(values[0]), float(f"{step:.{digits}g}") if is_even else math.nan


def _with_element_size(
    metadata: Metadata, shape: tuple[int, ...], attributes: dict[str, Any]
) -> Metadata:
    """Fiji's HDF5 plugin and others state the voxel size in micrometres, in the order z, y, x."""
    sizes = attributes.get("element_size_um")
    if not isinstance(sizes, list) or len(sizes) not in (2, 3, len(shape)):
        return metadata
    try:
        axes = resolve(shape, None, metadata.names)[0]
    except InvalidValueError:
        axes = ("?" * len(shape) + SPACE)[-len(shape) :]
        if shape[-1] in (3, 4):  # it may be colour, so the sizes cannot be placed
            return metadata
    stated = dict(zip(axes if len(sizes) > 3 else SPACE[-len(sizes) :], sizes, strict=True))
    spacing = tuple(
        own or (Length.stated(shortest(stated.get(letter)), "um") if letter in SPACE else None)
        for letter, own in zip(axes, metadata.spacing or (), strict=True)
    )
    del attributes["element_size_um"]
    return dataclasses.replace(metadata, spacing=spacing)

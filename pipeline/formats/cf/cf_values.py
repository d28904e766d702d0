"""The CF attributes that say what a value means: its sign, and whether it is missing or a class.

Packed values stay as they are stored, and `scale_factor` and `add_offset` stay beside them.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Box, shape_of
from pipeline.core.holes import held
from pipeline.formats.source import Source, is_dask
from pipeline.storage import Reader
from pipeline.storage.layout import MARKS, marks_of
from pipeline.storage.reader import Wrapped

_SCALING = {"scale_factor", "add_offset"}
_VALID = "valid_range", "valid_min", "valid_max"
_OUTGROWN = "a valid range that may date from before the array was computed"
_FLAGS = "flag_values", "flag_masks"
# A blur of pixels that lie at an end of the valid range can round to just beyond that end.
_ROUNDING = 2e-6
# What netCDF stores where nothing was written. Bytes have no value to spare, so none is a hole.
_DEFAULT_FILLS = {"i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63, "u8": 2**64 - 2}
_DEFAULT_FILLS |= {"u2": 2**16 - 1, "u4": 2**32 - 1} | dict.fromkeys(("f4", "f8"), 15 * 2**119)


def _default_fill(dtype: DType) -> list[float]:
    """Return netCDF's default fill value for `dtype` in a list, which is empty if it has none."""
    fill = _DEFAULT_FILLS.get(dtype.str[1:])
    return [] if fill is None else [float(fill) if dtype.kind == "f" else fill]


def of_stored(source: Source, *, has_default_fill: bool = False) -> Source:
    """Interpret the attributes in the layout of a Zarr array or a NetCDF variable."""
    layout, reader, stored = source.layout, source.pixels, source.dtype
    assert layout
    marks = layout.nodata()
    if has_default_fill and "_FillValue" not in layout.attributes:
        if stored.kind == "f" and not marks:
            reader, marks = _UnwrittenAsNan(reader), [math.nan]
        else:
            marks += _default_fill(stored)
    if (dtype := meant_dtype(layout.attributes, stored)) != stored:
        reader, marks = _OtherSign(reader, dtype), _with_sign(marks, stored, dtype)
        layout = dataclasses.replace(
            layout,
            attributes=_attributes_with_sign(layout.attributes, stored, dtype),
            fill_value=_with_sign(layout.fill_value, stored, dtype),
        )
    source = dataclasses.replace(source, pixels=reader, layout=layout)
    return _interpreted(source, layout.attributes, marks)


def of_frame(source: Source) -> Source:
    """Interpret the attributes of a DataArray. As in xarray, NaN always means missing data."""
    frame, stored = source.metadata.frame, source.pixels.dtype
    if (dtype := meant_dtype(frame.attrs, stored)) != stored:  # xarray has not decoded it
        source = dataclasses.replace(source, pixels=source.pixels.view(dtype))
        frame = frame.copy(deep=False, data=source.pixels)
        frame.attrs = _attributes_with_sign(frame.attrs, stored, dtype)
        source = source.with_metadata(frame=frame)
    if frame.attrs.keys() & _VALID and frame.encoding.keys() & {*_SCALING, "_Unsigned"}:
        unpacked, frame = _unpacked_range(frame), frame.copy(deep=False)
        others = {key: value for key, value in frame.attrs.items() if key not in _VALID}
        frame.attrs = others | (unpacked or {})
        untrue = ("a valid range that may or may not be packed",) * (unpacked is None)
        source = source.with_metadata(frame=frame, untrue=untrue)
    elif _may_have_outgrown_its_range(frame):
        frame = frame.copy(deep=False)
        frame.attrs = {key: value for key, value in frame.attrs.items() if key not in _VALID}
        source = source.with_metadata(frame=frame, untrue=(_OUTGROWN,))
    marks = marks_of(frame.attrs)
    if frame.dtype.kind == "f":
        marks.append(math.nan)
        is_from_netcdf = str(frame.encoding.get("source")).endswith((".nc", ".nc4"))
        if is_from_netcdf and "_FillValue" not in frame.encoding | frame.attrs:
            marks += _default_fill(frame.dtype)
    return _interpreted(source, frame.attrs, marks)


def _may_have_outgrown_its_range(frame: Any) -> bool:
    """Return whether a DataArray's valid range may be that of the values it was computed from.

    Arithmetic in xarray keeps the attributes, so `kelvin - 273.15` still has its range in kelvin,
    or even in packed integers. It clears the encoding, which is how such an array is recognised.
    """
    is_from_file = frame.encoding.keys() & {"dtype", "source"}
    if frame.dtype.kind != "f" or is_from_file or not frame.attrs.keys() & _VALID:
        return False
    validity = _Validity(*_within(_valid_ends(frame.attrs), frame.dtype), ())
    if validity == (None, None, ()):
        return False
    if is_dask(pixels := frame.data):  # checking it would compute it
        return True
    is_fine = validity.of(pixels) | (pixels != pixels)
    for mark in (*marks_of(frame.attrs), *_numbers(frame.attrs.get("flag_values"))):
        is_fine |= pixels == mark
    return not is_fine.all()


def meant_dtype(attributes: Mapping[str, Any], stored: DType) -> DType:
    """Classic NetCDF has only signed integers, so `_Unsigned` says how the bits are meant."""
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    if not kind or stored.kind not in "iu":
        return stored
    return np.dtype(f"{stored.str[0]}{kind}{stored.itemsize}")


def _with_sign(value: Any, stored: DType, meant: DType) -> Any:
    """Return the integers with the same bits in `meant`. Any other value stays as it is."""
    if isinstance(value, list | tuple) or np.ndim(value) == 1:
        return [_with_sign(each, stored, meant) for each in value]
    if not isinstance(value, int | np.integer) or held(int(value), stored) is None:
        return value
    return np.array(value, stored).astype(meant).item()


def _attributes_with_sign(given: Mapping[str, Any], stored: DType, meant: DType) -> dict[str, Any]:
    return {
        key: _with_sign(value, stored, meant) if key in (*MARKS, *_VALID, *_FLAGS) else value
        for key, value in given.items()
        if key != "_Unsigned"
    }


class _OtherSign(Wrapped):
    def __init__(self, inner: Reader, dtype: DType) -> None:
        super().__init__(inner)
        self.dtype = dtype

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        return self.inner.read(box, out.view(self.inner.dtype))


class _UnwrittenAsNan(Wrapped):
    """Nobody means netCDF's default of about 1e37 as a value, or wants it in a result."""

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        decoded = self.inner.read(box, out)
        np.copyto(out, np.nan, where=out == _default_fill(self.dtype)[0])
        return decoded


class _Validity(NamedTuple):
    """Which values are data, apart from the one that is the image's nodata value."""

    low: float | None
    high: float | None
    marks: tuple[float, ...]

    def of(self, pixels: Any) -> Any:
        valid = np.ones_like(pixels, bool)
        if self.low is not None:
            valid &= pixels >= self.low
        if self.high is not None:
            valid &= pixels <= self.high
        for mark in self.marks:
            valid &= pixels != mark
        return valid


class _ValidityMask(Wrapped):
    def __init__(self, inner: Reader, validity: _Validity) -> None:
        super().__init__(inner)
        self._validity, self.description = validity, repr(tuple(validity))
        self.dtype, self.makes_copies = np.dtype("uint8"), True

    def read(self, box: Box, out: Array, gaps: list[Box] | None = None) -> int:
        decoded = self.inner.read(box, pixels := np.empty(shape_of(box), self.inner.dtype))
        out[...] = self._validity.of(pixels)
        return decoded


def _interpreted(source: Source, attributes: Mapping[str, Any], marks: Sequence[float]) -> Source:
    """Set the nodata value, mask the other missing values, and mark classes as labels."""
    dtype, flags = source.dtype, _numbers(attributes.get("flag_values"))
    ends = _valid_ends(attributes)
    if may_be_physical(ends, attributes, dtype):
        source = source.noting("Its valid range may or may not be packed, so it is not applied.")
        ends = [math.nan, math.nan]
    low, high = _within(ends, dtype)
    is_scaled = _numbers(attributes.get("scale_factor")) not in ([], [1])
    # Beside measurements, flags are codes for pixels that have none, such as land in a map of ice.
    are_codes = is_scaled or any(n < ends[0] or n > ends[1] for n in flags)
    usable = [n for each in (*marks, *flags * are_codes) if (n := held(each, dtype)) is not None]
    nodata = next(iter(usable or marks), None)
    # A map of 0 and 1 may be blurred like any mask.
    has_classes = "flag_masks" in attributes or (not are_codes and set(flags) - {0, 1})
    categorical = source.metadata.categorical or bool(has_classes and dtype.kind in "iu")
    source = source.with_metadata(nodata=nodata, categorical=categorical)

    validity = _Validity(low, high, tuple({n: 0 for n in usable if n == n and n != nodata}))
    if validity == (None, None, ()):
        return source
    if not usable and dtype.kind == "f":
        nodata = math.nan
    elif not usable:
        nodata = np.iinfo(dtype).min if high is None else np.iinfo(dtype).max
    valid: Any
    if source.reader:
        valid = _ValidityMask(source.reader, validity)
    else:
        valid = validity.of(source.pixels) | (source.pixels != source.pixels)
        if not is_dask(valid) and valid.all():
            return source
        if source.on_gpu:  # masks are kept on the host
            pixels = np.where(valid, source.pixels, dtype.type(nodata))
            return dataclasses.replace(source, pixels=pixels).with_metadata(nodata=nodata)
        valid = valid if source.valid is None else valid & source.valid
    if (low, high) != (None, None):
        source = source.noting("Its valid range marks holes, unless you give --nodata none.")
    return dataclasses.replace(source, valid=valid).with_metadata(nodata=nodata)


def _valid_ends(attributes: Mapping[str, Any]) -> list[float]:
    """Return the ends of the valid range. One that is not stated is NaN."""
    if len(ends := _numbers(attributes.get("valid_range"))) == 2:
        return ends
    return [next(iter(_numbers(attributes.get(key))), math.nan) for key in _VALID[1:]]


def _within(ends: Sequence[float], dtype: DType) -> tuple[float | None, float | None]:
    """Return the least and the greatest valid value, each None if it excludes no pixel."""
    low, high = ends
    if low > high:  # some files give an unsigned range in a signed type, and do not say so
        return None, None
    if dtype.kind == "f":
        low, high = low - abs(low) * _ROUNDING, high + abs(high) * _ROUNDING
        least, most = float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return low if low > least else None, high if high < most else None


def may_be_physical(ends: Sequence[float], attributes: Mapping[str, Any], dtype: DType) -> bool:
    """The CF conventions want a valid range in stored values, but some packed files differ."""
    is_packed = dtype.kind != "f" and any(
        _numbers(attributes.get(key, usual)) != [usual]
        for key, usual in (("scale_factor", 1), ("add_offset", 0))
    )
    return is_packed and any(isinstance(end, float) and math.isfinite(end) for end in ends)


def _numbers(value: Any) -> list[float]:
    found = [n.item() if isinstance(n, np.generic) else n for n in np.array(value, object).flat]
    return found if all(type(n) in (int, float) for n in found) else []


def _unpacked_range(array: Any) -> dict[str, Any] | None:
    """Return the valid range of an array that xarray has decoded, or None if its unit is in doubt.

    xarray unpacks the values and leaves the range packed. The ends go through the same arithmetic
    here, so that a pixel at an end stays within the range.
    """
    encoding, unpacked = array.encoding, {}
    scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
    stored = np.dtype(encoding.get("dtype", "int64"))
    if any(len(_numbers(n)) != 1 for n in (scale, offset)):
        return None
    scale, offset = (np.asarray(n).item() if np.ndim(n) else n for n in (scale, offset))
    opposite = {"valid_min": "valid_max", "valid_max": "valid_min"} if scale < 0 else {}
    for key in (key for key in _VALID if key in array.attrs):
        stated = _numbers(array.attrs[key])
        if len(stated) != 1 + (key == "valid_range") or may_be_physical(stated, encoding, stored):
            return None
        ends = np.array(_with_sign(stated, stored, meant_dtype(encoding, stored)))
        if encoding.keys() & _SCALING:
            ends = ends.astype(array.dtype if array.dtype.kind == "f" else float)
            ends *= scale
            ends += offset
        found = sorted(ends.tolist())
        unpacked[opposite.get(key, key)] = found if key == "valid_range" else found[0]
    return unpacked

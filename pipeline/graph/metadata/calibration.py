"""The scale, offset and unit that turn stored values into physical ones, and how steps change them.

Unless the image is unpacked (see `packing`), steps work on the stored values. So `linear` repacks
it: its scale and offset are renewed such that readers get the same physical values as before.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from pipeline.core.spec import ImageSpec
from pipeline.formats.maps import geotiff
from pipeline.formats.tiff import imagej
from pipeline.graph.metadata import editing, effects
from pipeline.graph.metadata.editing import Attributes
from pipeline.graph.metadata.effects import Change, Kind

# The CF conventions' names, and those that rasterio's lists have in a DataArray.
KEYS = ("scale_factor", "add_offset"), ("scales", "offsets")
_ROLES = {"scale": "the bands' scale", "offset": "the bands' offset", "unittype": "the bands' unit"}
IMAGEJ_FUNCTION, _STRAIGHT_LINE = re.compile(r"cf|c\d|vunit"), 0
_TOLERANCE = 1e-6  # files often hold a scale as a float32


class Calibration(NamedTuple):
    """A physical value is `scale` times the stored value, plus `offset`."""

    scale: float = 1.0
    offset: float = 0.0
    has_unit: bool = True  # whether the input's unit applies
    is_same_quantity: bool = True  # a temperature's difference from its background is not


_NONE = Calibration(has_unit=False, is_same_quantity=False)


def after_steps(spec: ImageSpec, changes: Sequence[Change]) -> ImageSpec:
    letter = editing.band_letter(spec)
    spec = editing.with_attributes(spec, lambda given: _attributes(given, changes, spec))
    spec = editing.with_gdal_items(
        spec, lambda item, band: _attributes(item, effects.of_band(changes, band, letter), spec)
    )
    return _imagej(_bands(spec, changes), changes)


def changed(state: Calibration, change: Change) -> Calibration:
    weight = 1.0  # the sum of the weights that no `linear` has divided by yet
    for kind, a, b, *_ in change:
        if kind is Kind.LINEAR and weight != 1 and _is_close(a * weight, 1):
            state, weight = _repacked(state._replace(offset=state.offset / weight), 1, b), 1.0
        elif kind is Kind.LINEAR:
            state = _repacked(state, a, b)
        elif kind is Kind.SUM:
            state, weight = state._replace(offset=state.offset * a), weight * a
        elif kind is Kind.TOTAL:  # each value would add the offset once more
            state = _NONE if state.offset else state._replace(is_same_quantity=False)
        elif kind in (Kind.DIFFERENCE, Kind.DERIVATIVE):
            state = Calibration(state.scale, 0.0, state.has_unit and kind is Kind.DIFFERENCE, False)
        elif kind in (Kind.THRESHOLD, Kind.UNKNOWN):
            state = _NONE
    return state


def _repacked(state: Calibration, a: float, b: float) -> Calibration:
    """The calibration after the stored values x have become a * x + b."""
    if (a, b) == (1, 0):
        return state
    if a == 0 or (state.scale, state.offset) == (1, 0):  # the user has defined new values
        return _NONE
    scale = 1.0 if _is_close(state.scale, a) else state.scale / a
    if _is_close(state.offset, scale * b):
        return state._replace(scale=scale, offset=0.0)
    if scale == 1 and a != 1 and b:  # the user has applied the scale, and chosen another zero
        return _NONE
    return state._replace(scale=scale, offset=state.offset - scale * b)


def _is_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_TOLERANCE)


def _shared(states: Sequence[Calibration]) -> Calibration:
    """What is true of several channels that have only one calibration between them."""
    flags = all(s.has_unit for s in states), all(s.is_same_quantity for s in states)
    if len({(s.scale, s.offset) for s in states}) == 1:
        return Calibration(states[0].scale, states[0].offset, *flags)
    return _NONE._replace(scale=states[0].scale if len({s.scale for s in states}) == 1 else 1.0)


def _are_mixed(given: Sequence[Calibration], changes: Sequence[Change]) -> bool:
    """Whether a step along the channel axis has combined values that are calibrated differently."""
    mixes = any(effect.mixes_channels for change in changes for effect in change)
    return mixes and (len(set(given)) > 1 or len(set(changes)) > 1)


def _attributes(given: Attributes, changes: Sequence[Change], spec: ImageSpec) -> Attributes:
    count, kept = len(changes), dict(given)
    if not effects.keep_meaning(changes):  # no convention says how these apply, so none is renewed
        kept = {k: value for k, value in kept.items() if not editing.may_calibrate(k, value, spec)}
    states = [changed(Calibration(), change) for change in changes]
    for keys in (keys for keys in reversed(KEYS) if given.keys() & keys):
        scales, offsets = (
            _per_channel(given.get(key, usual), count)
            for key, usual in zip(keys, (1.0, 0.0), strict=True)
        )
        if not (scales and offsets):  # they are text, or belong to another axis
            lost = () if effects.keep_meaning(changes) else keys
            kept = {key: value for key, value in kept.items() if key not in lost}
            continue
        before = [Calibration(*each) for each in zip(scales, offsets, strict=True)]
        states = [_NONE] * count
        if not _are_mixed(before, changes):
            states = list(map(changed, before, changes))
        is_listed = any(editing.is_list(given.get(key)) for key in keys)
        states = states if is_listed else [_shared(states)] * count
        for field, (key, old) in enumerate(zip(keys, (scales, offsets), strict=True)):
            if (new := [state[field] for state in states]) == old:
                continue
            kept[key] = new if is_listed else new[0]
            if set(new) == {_NONE[field]}:
                del kept[key]
    has_unit, is_same = all(s.has_unit for s in states), all(s.is_same_quantity for s in states)
    unit = given.get("units")
    if isinstance(unit, str):
        if not has_unit or (" since " in unit and not is_same):  # a date less a date is no date
            del kept["units"]
    elif "scales" in given and editing.is_list(unit) and not has_unit:  # rasterio's, for each band
        units = zip(given["units"], states, strict=False)
        kept["units"] = [each if state.has_unit else "" for each, state in units]
    if not is_same:
        kept.pop("standard_name", None)
    return kept


def _per_channel(value: Any, count: int) -> list[float] | None:
    found = editing.as_numbers(value) or []
    return found if len(found) == count else found * count if len(found) == 1 else None


def band_items(spec: ImageSpec) -> dict[int, dict[str, Element]]:
    """GDAL has a scale, an offset and a unit for each band. Return those by band and role."""
    stated: dict[int, dict[str, Element]] = {}
    for item in spec.metadata.extras.get(geotiff.GDAL) or []:
        if item.get("role") in _ROLES and (band := editing.band_of(item)) is not None:
            stated.setdefault(band, {})[item.get("role")] = item
    return stated


def _bands(spec: ImageSpec, changes: Sequence[Change]) -> ImageSpec:
    if not (stated := band_items(spec)):
        return spec
    letter, lost = editing.band_letter(spec), list[str]()
    given = {band: of_items(own) for band, own in stated.items()}
    every = [given.get(band, Calibration()) for band in range(len(changes))]
    are_mixed, items = _are_mixed(every, changes), list(spec.metadata.extras[geotiff.GDAL])
    for band, own in stated.items():
        states = [changed(given[band], each) for each in effects.of_band(changes, band, letter)]
        state = _NONE if are_mixed else _shared(states)
        for field, role in enumerate(_ROLES):
            if state[field] == given[band][field]:
                continue
            if role in own:
                items.remove(own[role])
            if state[field] != _NONE[field]:
                items.append(geotiff.band_item(role, band, repr(state[field])))
            elif role in own:
                lost.append(_ROLES[role])
    return editing.naming(editing.with_band_items(spec, items), lost)


def of_items(items: dict[str, Element]) -> Calibration:
    def number(role: str, usual: float) -> float:
        try:
            return float(items[role].text or "")
        except (KeyError, ValueError):
            return usual

    return Calibration(number("scale", 1.0), number("offset", 0.0))


def imagej_line(settings: Attributes) -> Calibration | None:
    """ImageJ's function of the values, if that is a straight line: c0 + c1 * x."""
    line = editing.as_numbers([settings.get("c1", 1), settings.get("c0", 0)])
    is_line = settings.get("cf", _STRAIGHT_LINE) == _STRAIGHT_LINE
    return Calibration(line[0], line[1]) if line and is_line else None


def _imagej(spec: ImageSpec, changes: Sequence[Change]) -> ImageSpec:
    """ImageJ has one function for all channels. Only a straight line is renewed."""
    settings = spec.metadata.extras.get(imagej.SETTINGS) or {}
    if not settings.keys() & {"cf", "vunit"} or effects.keep_meaning(changes):
        return spec
    line = imagej_line(settings)
    state = _shared([changed(line, change) for change in changes]) if line else _NONE
    kept = {key: value for key, value in settings.items() if not IMAGEJ_FUNCTION.fullmatch(key)}
    if (state.scale, state.offset) != (1, 0):
        kept |= {"cf": _STRAIGHT_LINE, "c0": state.offset, "c1": state.scale}
    if state.has_unit and "vunit" in settings:
        kept["vunit"] = settings["vunit"]
    lost = {
        "ImageJ's calibration of values": "cf" in settings and "cf" not in kept,
        "ImageJ's offset of values": "cf" in kept and settings.get("c0") and not state.offset,
        "ImageJ's unit of values": "vunit" in settings and "vunit" not in kept,
    }
    spec = editing.with_extra(spec, imagej.SETTINGS, kept)
    return editing.naming(spec, filter(lost.get, lost))

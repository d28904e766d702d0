"""Valid ranges, which bound an image's values, and statistics, which were measured from them."""

import math
import re
from collections.abc import Sequence

import numpy as np

from pipeline.core.dtypes import DType
from pipeline.core.spec import ImageSpec
from pipeline.formats.cf.cf_values import may_be_physical
from pipeline.formats.maps import geotiff
from pipeline.graph.metadata import editing, effects
from pipeline.graph.metadata.editing import Attributes
from pipeline.graph.metadata.effects import Change, Kind

Interval = tuple[float, float]

_VALID = "valid_range", "valid_min", "valid_max"
_OF_UNIT = "units_metadata", "standard_error_multiplier"
_STATISTIC = re.compile(
    r"statistics(_.*)?|histogram|(actual|data|value)_(range|min|max)|(min|max)_value"
    r"|min(imum)?|max(imum)?|mean|median|std(dev)?|(tifftag_)?s?(min|max)samplevalue",
    re.IGNORECASE,
)
_BITS = re.compile(r"significant_?bits|bit_?depth|bits_?per_?(pixel|sample)|nbits", re.IGNORECASE)


def after_steps(spec: ImageSpec, changes: Sequence[Change]) -> ImageSpec:
    letter = editing.band_letter(spec)

    def of_item(item: Attributes, band: int | None) -> Attributes:
        return _attributes(item, effects.of_band(changes, band, letter), spec)

    spec = editing.with_attributes(spec, lambda given: _attributes(given, changes, spec))
    spec = editing.with_gdal_items(spec, of_item)
    items = spec.metadata.extras.get(geotiff.STATISTICS) or []
    kept = [i for i in items if not any(effects.of_band(changes, editing.band_of(i), letter))]
    if len(kept) < len(items):
        spec = editing.naming(spec, [geotiff.STATISTICS])
        spec = editing.with_extra(spec, geotiff.STATISTICS, kept)
    return spec if _stay_in_range(changes) else editing.with_metadata(spec, has_new_range=True)


def after_rounding(spec: ImageSpec) -> ImageSpec:
    dtype, origin = spec.dtype, spec.content.origin
    is_lossless = np.can_cast(origin, dtype)

    def rule(given: Attributes) -> Attributes:
        kept = dict(given)
        for key in given.keys() & _VALID if dtype != origin or spec.metadata.has_new_range else ():
            found = editing.as_numbers(given[key])
            if found and (new := [rounded(n, dtype) for n in found]) != found:
                kept[key] = new if editing.is_list(given[key]) else new[0]
            elif not (found or is_lossless):
                del kept[key]
        is_of_dtype = (key for key in given if key == "_Unsigned" or _BITS.fullmatch(str(key)))
        lost = set(is_of_dtype if dtype != origin else ())
        return {key: value for key, value in kept.items() if key not in lost}

    spec = editing.with_gdal_items(editing.with_attributes(spec, rule), lambda item, _: rule(item))
    return spec if is_lossless else without_statistics(spec)


def without_statistics(spec: ImageSpec) -> ImageSpec:
    spec = editing.with_attributes(spec, other_than_statistics)
    spec = editing.with_gdal_items(spec, lambda item, _: other_than_statistics(item))
    return editing.dropping(spec, geotiff.STATISTICS)


def other_than_statistics(given: Attributes) -> Attributes:
    return {key: value for key, value in given.items() if not _STATISTIC.fullmatch(str(key))}


def rounded(value: float, dtype: DType) -> float:
    """The value that a pixel of `dtype` gets for `value`."""
    if value != value:
        return value
    if dtype.kind == "f":
        most = float(np.finfo(dtype).max)
        return float(dtype.type(min(max(value, -most), most))) if math.isfinite(value) else value
    limits = np.iinfo(dtype)
    return round(min(max(value, limits.min), limits.max))


def _bounds(interval: Interval, change: Change) -> Interval | None:
    """Bounds of the result for values within `interval`. None if the steps give none."""
    low, high = interval
    for effect in change:
        is_bounded = effect.kind in (Kind.SELECTION, Kind.SUM, Kind.LINEAR, Kind.CLIP)
        if not is_bounded or effect.overshoots:
            return None
        low, high = effect.of_interval(
            min([low, *effect.constants]), max([high, *effect.constants])
        )
    return low, high


def _stay_in_range(changes: Sequence[Change]) -> bool:
    """Whether the values stay within any range from 0 up that they were in."""
    return all(
        (effect.kind is not Kind.CLIP or effect.a <= 0 <= effect.b)
        and effect.keeps_meaning
        and not (effect.overshoots or any(effect.constants))
        for change in changes
        for effect in change
    )


def _attributes(given: Attributes, changes: Sequence[Change], spec: ImageSpec) -> Attributes:
    if not any(changes):
        return given
    kept, stay = other_than_statistics(given), _stay_in_range(changes)
    kept = {key: value for key, value in kept.items() if stay or not _BITS.fullmatch(str(key))}
    if not effects.keep_meaning(changes):
        kept = {key: value for key, value in kept.items() if key not in _OF_UNIT}
    ends = [given.get("valid_min", -math.inf), given.get("valid_max", math.inf)]
    for keys, stated in ((_VALID[:1], given.get("valid_range")), (_VALID[1:], ends)):
        if not given.keys() & keys:
            continue
        old = editing.as_numbers(stated) or []
        if len(old) != 2 or may_be_physical(old, given, spec.content.origin):
            new = old if stay else None  # these cannot be renewed
        else:
            new = _union([_bounds((old[0], old[1]), change) for change in set(changes)])
        if new == old:
            continue
        kept = {key: value for key, value in kept.items() if key not in keys}
        if new and len(keys) == 1:
            kept["valid_range"] = new
        elif new:
            kept |= {key: end for key, end in zip(keys, new, strict=True) if math.isfinite(end)}
    return kept


def _union(intervals: Sequence[Interval | None]) -> list[float] | None:
    known = [each for each in intervals if each]
    if len(known) < len(intervals):
        return None
    return [min(low for low, _ in known), max(high for _, high in known)]

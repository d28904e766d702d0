"""Display windows: the values that a viewer shows as black and as full brightness.

A window that cannot be worked out is left open, and the output then measures it from the result's
pixels. In `omero` an open window lacks its numbers. In ImageJ's settings they are `None`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.core.spec import ImageSpec
from pipeline.formats.tiff import imagej
from pipeline.formats.zarr import ome_zarr
from pipeline.graph.metadata import editing
from pipeline.graph.metadata.editing import Attributes
from pipeline.graph.metadata.effects import Change, Kind
from pipeline.graph.metadata.ranges import Interval, rounded
from pipeline.util.values import as_float

Rule = Callable[[Interval | None, int], Interval | None]  # it gets a window and its channel

_SHOWN, _LIMITS = ("start", "end"), ("min", "max")


def after_steps(spec: ImageSpec, changes: Sequence[Change]) -> ImageSpec:
    def rule(window: Interval | None, channel: int) -> Interval | None:
        return _changed(window, changes[min(channel, len(changes) - 1)])

    return _imagej(_omero(spec, rule, rule), rule)


def after_rounding(spec: ImageSpec) -> ImageSpec:
    dtype, is_new = spec.dtype, spec.dtype != spec.content.origin

    def shown(window: Interval | None, channel: int) -> Interval | None:
        if window is None or dtype.kind == "f":
            return window
        limits = np.iinfo(dtype)
        low, high = (min(max(end, limits.min), limits.max) for end in window)
        return (low, high) if low < high else None

    def limits(window: Interval | None, channel: int) -> Interval | None:
        if is_new or window is None:
            return None
        if dtype.kind == "f":
            return window
        return rounded(math.floor(window[0]), dtype), rounded(math.ceil(window[1]), dtype)

    return _imagej(_omero(spec, shown, limits), shown)


def _changed(window: Interval | None, change: Change) -> Interval | None:
    for effect in change:
        if effect.kind is Kind.THRESHOLD:
            window = 0, 1
        elif effect.kind is Kind.SELECTION or (effect.kind is Kind.SUM and effect.a == 1):
            continue
        elif window and effect.kind in (Kind.LINEAR, Kind.CLIP, Kind.SUM) and not effect.overshoots:
            low, high = effect.of_interval(*window)
            window = (low, high) if low < high and math.isfinite(high - low) else None
        else:
            window = None
    return window


def _interval(ends: Sequence[Any]) -> Interval | None:
    low, high = map(as_float, ends)
    return None if low is None or high is None or not math.isfinite(high - low) else (low, high)


def _omero(spec: ImageSpec, shown: Rule, limits: Rule) -> ImageSpec:
    """Each channel has a window from `start` to `end`, and a slider from `min` to `max`."""
    omero = editing.ome_of(spec, "omero")
    if not (channels := ome_zarr.sequence(omero.get("channels"))):
        return spec

    def renewed(number: int, channel: Attributes) -> Attributes:
        window = dict(ome_zarr.mapping(channel.get("window")))
        slider = _interval([window.get(key) for key in _LIMITS])
        stated = _interval([window.get(key) for key in _SHOWN])
        new = shown(stated or slider, number)
        pairs = (_SHOWN, stated, new), (_LIMITS, slider, new and limits(slider, number))
        for keys, before, after in pairs:
            if after is None:
                window = {key: value for key, value in window.items() if key not in keys}
            elif after != before:
                window |= dict(zip(keys, after, strict=True))
        return channel | {"window": window}

    channels = [renewed(number, ome_zarr.mapping(each)) for number, each in enumerate(channels)]
    return editing.with_ome(spec, "omero", omero | {"channels": channels})


def _imagej(spec: ImageSpec, rule: Rule) -> ImageSpec:
    """`Ranges` has two numbers for each channel. `min` and `max` are for the one that is active."""
    if not (settings := dict(spec.metadata.extras.get(imagej.SETTINGS) or {})):
        return spec
    ends = list(settings.get("Ranges", ()))
    old = [_interval(ends[at : at + 2]) for at in range(0, len(ends) - 1, 2)]
    new = [rule(window, channel) for channel, window in enumerate(old)]
    if new != old:
        settings["Ranges"] = tuple(end for window in new for end in window or (None, None))
    if settings.keys() >= set(_LIMITS):
        active = _interval([settings[key] for key in _LIMITS])
        if (window := new[0] if new != old else rule(active, 0)) != active:
            settings |= dict(zip(_LIMITS, window or (None, None), strict=True))
    return editing.with_extra(spec, imagej.SETTINGS, settings)

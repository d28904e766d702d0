"""Metadata that turns stored values into physical ones, and the steps that make it untrue."""

import dataclasses
import enum
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.core import primitives
from pipeline.core.spec import ImageSpec
from pipeline.formats import geotiff, imagej

_OFFSET_KEYS = "add_offset", "valid_min", "valid_max", "valid_range", "actual_range"
_SCALE_KEYS = "scale_factor", "units"


class Outdated(enum.IntEnum):
    NOTHING = 0
    OFFSET = 1  # the result is a difference of values
    SCALE = 2  # and its offset: the result is no value at all


def outdated(chain: Iterable[primitives.Primitive]) -> Outdated:
    """`linear` and `map` are left to the user, who knows what they mean."""
    every = list(chain)
    if any(isinstance(primitive, primitives.Threshold) for primitive in primitives.nested(every)):
        return Outdated.SCALE
    return Outdated.OFFSET if abs(_gain(every)) < 1e-3 else Outdated.NOTHING


def _gain(chain: Iterable[primitives.Primitive]) -> float:
    """What becomes of a constant that is added to every pixel."""

    def own(primitive: primitives.Primitive) -> float:
        if isinstance(primitive, primitives.Correlation):
            return float(primitive.weights.sum())
        if isinstance(primitive, primitives.Sweeps):
            return _gain(primitive.primitives)
        if not isinstance(primitive, primitives.Combine):
            return 1
        factors = primitive.factors or (1,) * len(primitive.branches)
        gains = (
            factor * _gain(each) for factor, each in zip(factors, primitive.branches, strict=True)
        )
        return sum(gains) if primitive.how == "sum" else 0

    return math.prod(map(own, chain))


def true_attributes(attributes: Mapping[str, Any], outdates: Outdated) -> dict[str, Any]:
    """Of the CF conventions."""
    untrue = [(), _OFFSET_KEYS, _OFFSET_KEYS + _SCALE_KEYS][outdates]
    return {key: value for key, value in attributes.items() if key not in untrue}


def rescaled(source: ImageSpec, outdates: Outdated) -> ImageSpec:
    """Without what is untrue, which is then a kind of metadata that no output keeps."""
    if not outdates:
        return source
    layout, extras, names = source.layout, dict(source.metadata.extras), list[str]()
    if layout:
        kept = true_attributes(layout.attributes, outdates)
        names += [key for key in layout.attributes if key not in kept]
        layout = dataclasses.replace(layout, attributes=kept)
    if items := extras.get(geotiff.GDAL):
        roles = ("offset", "scale", "unittype") if outdates is Outdated.SCALE else ("offset",)
        extras[geotiff.GDAL] = [item for item in items if item.get("role") not in roles]
        names += [f"the bands' {item.get('role')}" for item in items if item.get("role") in roles]
    if (settings := extras.get(imagej.SETTINGS)) and "cf" in settings:
        untrue = re.compile(r"cf|c\d|vunit")
        extras[imagej.SETTINGS] = {k: v for k, v in settings.items() if not untrue.fullmatch(k)}
        names.append("ImageJ's calibration of values")
    if names:
        extras[f"what the steps make untrue ({', '.join(dict.fromkeys(names))})"] = None
    metadata = dataclasses.replace(source.metadata, extras=extras)
    return dataclasses.replace(source, layout=layout, metadata=metadata)

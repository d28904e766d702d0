"""Metadata that turns stored values into physical ones, and the steps that make it untrue."""

import dataclasses
import enum
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline import ops
from pipeline.formats import geotiff, imagej
from pipeline.formats.source import Source

_OFFSET_KEYS = "add_offset", "valid_min", "valid_max", "valid_range", "actual_range"
_SCALE_KEYS = "scale_factor", "units"


class Outdated(enum.IntEnum):
    NOTHING = 0
    OFFSET = 1  # the result is a difference of values
    SCALE = 2  # and its offset: the result is no value at all


def outdated(chain: Iterable[ops.Op]) -> Outdated:
    """`linear` and `map` are left to the user, who knows what they mean."""
    every = list(chain)
    if any(isinstance(op, ops.Threshold) for op in ops.nested(every)):
        return Outdated.SCALE
    return Outdated.OFFSET if abs(_gain(every)) < 1e-3 else Outdated.NOTHING


def _gain(chain: Iterable[ops.Op]) -> float:
    """What becomes of a constant that is added to every pixel."""

    def own(op: ops.Op) -> float:
        if isinstance(op, ops.Correlation):
            return float(op.weights.sum())
        if isinstance(op, ops.Sweeps):
            return _gain(op.ops)
        if not isinstance(op, ops.Combine):
            return 1
        factors = op.factors or (1,) * len(op.branches)
        gains = (factor * _gain(each) for factor, each in zip(factors, op.branches, strict=True))
        return sum(gains) if op.how == "sum" else 0

    return math.prod(map(own, chain))


def true_attributes(attributes: Mapping[str, Any], outdates: Outdated) -> dict[str, Any]:
    """Of the CF conventions."""
    untrue = [(), _OFFSET_KEYS, _OFFSET_KEYS + _SCALE_KEYS][outdates]
    return {key: value for key, value in attributes.items() if key not in untrue}


def rescaled(source: Source, outdates: Outdated) -> Source:
    """Without what is untrue, which is then a kind of metadata that no output keeps."""
    if not outdates:
        return source
    layout, extras, names = source.layout, dict(source.facts.extras), list[str]()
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
    facts = dataclasses.replace(source.facts, extras=extras)
    return dataclasses.replace(source, layout=layout, facts=facts)

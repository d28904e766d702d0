"""The size of a new grid's pixels, and the time between its frames."""

import dataclasses
import math
import re
from collections.abc import Mapping

from pipeline.core.axes import SPACE
from pipeline.core.metadata import INTERVAL, SPACING
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.formats.tiff import tiff_input
from pipeline.graph.metadata import editing
from pipeline.graph.metadata.editing import Attributes
from pipeline.graph.metadata.regrids import Regrid

# Attributes that give a step, by the axes along which they do. No convention says in which order
# they list the axes, so none is renewed.
_STEPS = {
    SPACE: r"(?!time|temporal|spectral|radiometric).*(resolution|spacing)(_?[xyz])?|res|gsd|scale"
    r"|.*(voxel|pixel|element|cell)_?(size|width|height|depth).*|d[xyz]|downsampling_?factors",
    "t": r"(time|temporal).*(resolution|step|increment|interval)|frame_?(rate|interval|time)"
    r"|fps|dt|frequency",
}


def after_regrid(spec: ImageSpec, grid: Regrid) -> ImageSpec:
    """The file's spacing is renewed apart from the user's, so that an override stays one."""
    if not grid.stretches(spec.axes):
        return spec
    metadata, sizes = spec.metadata, _sizes(spec.spacing, grid)
    pairs = zip(spec.axes, metadata.spacing or (), strict=False)
    stated = _sizes({letter: size for letter, size in pairs if size}, grid)
    interval = metadata.interval
    if interval and "t" in spec.axes:
        step = grid.step("t")
        interval = tidy(interval * abs(step["t"])) if step.keys() == {"t"} else None
    lost = {SPACING: len(sizes) < len(spec.spacing), INTERVAL: metadata.interval and not interval}
    spec = editing.with_metadata(
        editing.naming(dataclasses.replace(spec, spacing=sizes), filter(lost.get, lost)),
        spacing=metadata.spacing and tuple(map(stated.get, spec.axes)),
        interval=interval,
    )
    if grid.stretches("yx"):
        spec = editing.dropping(spec, tiff_input.PRINT_SIZE)
    spec = editing.with_attributes(spec, lambda given: of_attributes(given, grid))
    return editing.with_gdal_items(spec, lambda item, _: of_attributes(item, grid))


def _sizes(given: Mapping[str, Length], grid: Regrid) -> dict[str, Length]:
    """The length of each new axis's step, if every axis that it runs along has a spacing."""
    found = {}
    for letter in grid.source.axes:
        if (step := grid.step(letter)) and step.keys() <= given.keys():
            like = given[letter if letter in step else next(iter(step))]
            value = math.hypot(*(share * given[a].to(like.exponent) for a, share in step.items()))
            is_same = value == like.value
            found[letter] = like if is_same else dataclasses.replace(like, value=tidy(value))
    return found


def tidy(value: float) -> float:
    """Round off what arithmetic adds, so that three times 0.1 is 0.3."""
    return float(f"{value:.15g}")


def of_attributes(given: Attributes, grid: Regrid) -> Attributes:
    """Leave out the attributes that give the length of a step that has changed."""
    untrue = "|".join(pattern for letters, pattern in _STEPS.items() if grid.stretches(letters))
    return {
        key: value
        for key, value in given.items()
        if not (untrue and re.fullmatch(untrue, str(key), re.IGNORECASE))
        or editing.may_calibrate(key, value, grid.source)
    }

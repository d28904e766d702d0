"""The dtype and the holes of an op's result, by the same rules for every op that is no `Filter`."""

import dataclasses
import math
from collections.abc import Collection, Sequence

import numpy as np

from pipeline.core.content import Channel
from pipeline.core.dtypes import DType, working_float
from pipeline.core.holes import Nodata
from pipeline.core.spec import ImageSpec
from pipeline.graph import metadata
from pipeline.graph.filter import Filter


def computed(
    spec: ImageSpec,
    inputs: Sequence[ImageSpec],
    channels: Sequence[Channel],
    passed: DType,
    effect: str | None,
    *,
    nodata: float | None = None,
    makes_holes: bool = False,
    changed: Collection[int] | None = None,
) -> ImageSpec:
    """Complete `spec`, which has the result's shape and geometry.

    The op passes on unrounded values of the dtype `passed`, with NaN in the holes. `nodata` is the
    value that should mark those once they are stored. `effect` is what the op does to the values
    of the `changed` channels, as `metadata.after_values` takes it.
    """
    content = spec.content._replace(channels=tuple(channels))
    if content.work != (work := working_float(np.result_type(content.work, content.dtype))):
        content = content._replace(origin=work, unpacked=None)
    found, holes = [each.holes for each in inputs if each.holes], None
    if found or makes_holes:
        masked = any(each.masked for each in found)
        alpha = spec.alpha if any(each.alpha for each in found) else None
        if nodata is None and content.dtype.kind == "f" and not (masked or alpha):
            nodata = math.nan
        holes = Nodata(nodata, masked, alpha)
    # The inputs' masks no longer tell where the holes are, so the result needs a value for them.
    has_new_holes = bool(holes and (holes.value is None or holes.masked))
    spec = dataclasses.replace(
        spec,
        content=content._replace(has_new_holes=has_new_holes),
        holes=holes,
        valid=np.ones((1,) * len(spec.shape), bool) if holes and holes.masked else None,
        unrounded=passed,
    )
    last = Filter.of(spec, ()).chain.stages[-1]
    spec = dataclasses.replace(spec, dtype=last.dtype, nodata=last.holes and last.holes.mark)
    return spec if effect is None else metadata.after_values(spec, effect, changed)


def nodata_of(spec: ImageSpec) -> float | None:
    """The nodata value that a result keeps if its values are like those of `spec`."""
    return spec.holes.value if spec.holes else None


def merged(channels: Sequence[Channel]) -> Channel:
    """What is true of values that come from any of these channels."""
    kinds = {channel.kind for channel in channels}
    return Channel(
        np.result_type(*{channel.dtype for channel in channels}),
        "labels" if "labels" in kinds else "mask" if kinds == {"mask"} else "intensity",
        min(abs(channel.gain) for channel in channels),
        any(channel.is_filtered for channel in channels),
        all(channel.is_thresholded for channel in channels),
        all(channel.is_exact for channel in channels),
    )


def measured(dtype: DType) -> Channel:
    """A channel of newly computed intensities."""
    return Channel(dtype, is_filtered=True, is_exact=False)

"""What the group of an OME-Zarr pyramid says about one of its levels."""

import contextlib
import math
from typing import Any, NamedTuple

from pipeline.storage import metadata
from pipeline.storage.folders import Folder
from pipeline.units import Length


class Level(NamedTuple):
    names: list[str]
    spacing: tuple[Length | None, ...] | None


def level(folder: Folder) -> Level | None:
    for name in (".zattrs", "zarr.json"):
        with contextlib.suppress(OSError, LookupError, TypeError, AttributeError):
            found = metadata.document(folder.parent, name) or {}
            found = found.get("attributes", found)
            for pyramid in found.get("ome", found)["multiscales"]:
                for dataset in pyramid["datasets"]:
                    if dataset["path"] == folder.name:
                        axes = pyramid.get("axes", "tczyx")  # fixed before version 0.3
                        names = [axis if isinstance(axis, str) else axis["name"] for axis in axes]
                        return Level(names, _spacing(axes, dataset, pyramid))
    return None


def _spacing(axes: Any, *holders: Any) -> tuple[Length | None, ...] | None:
    """The level's scale, times the whole pyramid's."""
    with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):
        steps = (step for each in holders for step in each.get("coordinateTransformations", ()))
        scales = [step["scale"] for step in steps if step["type"] == "scale"]
        lengths = (
            Length.parse(f"{math.prod(factors)} {axis.get('unit')}") if factors else None
            for axis, *factors in zip(axes, *scales, strict=True)
        )
        return tuple(each if each and each.value > 0 else None for each in lengths)
    return None

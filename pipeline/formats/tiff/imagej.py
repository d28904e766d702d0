"""Read and write the metadata of an ImageJ hyperstack."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from pipeline.core import units
from pipeline.core.metadata import Metadata
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.util.values import as_float

FORMAT = "ImageJ TIFF"
SETTINGS = "ImageJ's display settings, notes and overlays"
DTYPES = "uint8", "uint16", "float32"
MOST_BYTES = 2**32 - 2**26  # ImageJ does not support BigTIFF

_LAYOUT = "ImageJ images channels slices frames hyperstack order loop".split()
_CALIBRATION = "unit yunit zunit spacing finterval tunit xorigin yorigin zorigin".split()


def described(
    metadata: Metadata, stated: Mapping[str, Any], page: Any, shape: tuple[int, ...]
) -> Metadata:
    def unit(letter: str) -> str:
        text = str(stated.get(f"{letter}unit", stated.get("unit")))
        return re.sub(r"\\u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), text)

    names, sizes = metadata.names or (), pixel_sizes(page) | {"z": stated.get("spacing")}
    lengths = dict(zip(names, shape, strict=False))
    labels, luts = stated.get("Labels"), stated.get("LUTs")
    is_by_channel = isinstance(labels, list) and len(labels) == lengths.get("c") and len(shape) == 3
    rest = {key: value for key, value in stated.items() if key not in _LAYOUT + _CALIBRATION}
    spacing = tuple(Length.stated(sizes.get(str(name)), unit(str(name))) for name in names)
    extras = {**metadata.extras, SETTINGS: rest} if rest else dict(metadata.extras)
    if not any(spacing) and set(sizes.values()) - {None, 1}:
        extras[f"the size of a pixel in {stated.get('unit') or 'no unit'}"] = None
    # ImageJ states the pixel at which the origin lies.
    position = tuple(-(as_float(stated.get(f"{name}origin")) or 0.0) for name in names)
    return dataclasses.replace(
        metadata,
        format=FORMAT,
        spacing=spacing,
        position=position if any(position) else None,
        interval=units.seconds(stated.get("finterval"), stated.get("tunit", "s")),
        channels=tuple(str(label).partition("\n")[0] for label in labels or ())
        if is_by_channel
        else (),
        colours=tuple(bytes(lut[:, -1]).hex().upper() for lut in luts)
        if isinstance(luts, list)
        else (),
        categorical=False,  # in ImageJ, a palette is a display LUT for intensities
        extras=extras,
    )


def pixel_sizes(page: Any) -> dict[str, float]:
    """Return the pixel size along x and y, in the unit of the TIFF's resolution tags."""
    stated = {"x": page.tags.valueof(282), "y": page.tags.valueof(283)}
    return {
        letter: each[1] / each[0]
        for letter, each in stated.items()
        if isinstance(each, tuple) and len(each) == 2 and each[0]
    }


def options(
    result: ImageSpec, axes: str, measure: Callable[[int], tuple[float, float]]
) -> dict[str, Any]:
    """Return the arguments for tifffile's `write`. `measure` gives a channel's display range."""
    metadata, spacing = result.metadata, result.spacing
    stated = {**metadata.extras.get(SETTINGS, {}), "axes": axes}
    if None in (ends := stated.get("Ranges", ())):
        pairs = enumerate(zip(ends[::2], ends[1::2], strict=False))
        stated["Ranges"] = [n for c, pair in pairs for n in (measure(c) if None in pair else pair)]
    if stated.get("min", 0) is None:
        stated["min"], stated["max"] = measure(0)
    stated |= {f"{a}origin": -start for a, start in result.position.items() if a in "zyx"}
    if metadata.interval:
        stated["finterval"] = metadata.interval
    if not spacing:
        return {"metadata": stated}
    exponent = (spacing.get("x") or next(iter(spacing.values()))).exponent
    unit = Length(1, exponent).unit
    stated["unit"] = {"micrometer": "micron", "angstrom": unit}.get(
        unit, str(Length(1, exponent))[1:]
    )
    if "z" in spacing:
        stated["spacing"] = spacing["z"].to(exponent)
    sizes = [spacing[letter].to(exponent) if letter in spacing else 1.0 for letter in "xy"]
    return {"metadata": stated, "resolution": tuple(1 / size for size in sizes)}

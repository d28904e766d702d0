"""The calibration that instruments state in their own TIFF tags, which tifffile parses."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core import units
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length
from pipeline.formats.tiff import ome_xml, scanimage


class Calibration(NamedTuple):
    sizes: Mapping[str, tuple[Any, Any]] = {}  # the number and the unit along each axis, even t
    channels: Sequence[str] = ()
    colours: Sequence[Sequence[int]] = ()  # red, green and blue


def _square(size: Any, unit: Any) -> dict[str, tuple[Any, Any]]:
    return dict.fromkeys("yx", (size, unit))


def _aperio(tiff: Any, series: Any) -> Calibration:
    found = re.search(r"\|\s*MPP\s*=\s*([\d.,]+)", tiff.pages.first.description)
    is_slide = series is tiff.series[0]  # and not its label or its thumbnail
    return Calibration(_square(found[1].replace(",", "."), "um") if found and is_slide else {})


def _zeiss_lsm(tiff: Any, series: Any) -> Calibration:
    if series is not tiff.series[0]:  # the thumbnails
        return Calibration()
    stated = tiff.lsm_metadata
    sizes = {a: (f"{stated[f'VoxelSize{a.upper()}'] * 1e6:.12g}", "um") for a in "zyx"}
    channels = stated.get("ChannelColors") or {}
    listed = (channels.get(key, ()) for key in ("ColorNames", "Colors"))
    return Calibration(sizes | {"t": (stated.get("TimeIntervall"), "s")}, *listed)


def _metamorph_stack(tiff: Any, series: Any) -> Calibration:
    stated = tiff.stk_metadata
    if not stated.get("SpatialCalibration"):
        return Calibration()
    sizes = {a: (stated[f"{a.upper()}Calibration"], stated["CalibrationUnits"]) for a in "yx"}
    steps = np.abs(stated.get("ZDistance", [0])[-max(len(stated.get("ZDistance", ())) - 1, 1) :])
    is_even = np.allclose(steps, steps[0], rtol=1e-3)
    return Calibration(sizes | {"z": (steps[0] if is_even else None, "um")})


def _metaseries(tiff: Any, series: Any) -> Calibration:
    stated = tiff.metaseries_metadata["PlaneInfo"]
    unit = stated["spatial-calibration-units"] if stated["spatial-calibration-state"] else None
    return Calibration({a: (stated[f"spatial-calibration-{a}"], unit) for a in "yx"})


def _fluoview(tiff: Any, series: Any) -> Calibration:
    stated = tiff.fluoview_metadata["Dimensions"]
    return Calibration(
        {name.lower().replace("time", "t"): (abs(step), unit) for name, _, _, step, unit in stated}
    )


def _micro_manager(tiff: Any, series: Any) -> Calibration:
    summary = (tiff.micromanager_metadata or {}).get("Summary") or {}
    plane = series.keyframe.tags.valueof("MicroManagerMetadata") or {}
    sizes = _square(plane.get("PixelSizeUm") or summary.get("PixelSize_um"), "um")
    sizes["z"] = abs(float(summary.get("z-step_um") or 0)), "um"
    if not summary.get("CustomIntervals_ms"):
        sizes["t"] = summary.get("Interval_ms"), "ms"
    return Calibration(sizes, summary.get("ChNames") or ())


def _scanimage(tiff: Any, series: Any) -> Calibration:
    """The size along y and x is in the TIFF's resolution tags."""
    return Calibration({"z": (scanimage.step_along_z(tiff.scanimage_metadata["FrameData"]), "um")})


def _akoya(tiff: Any, series: Any) -> Calibration:
    """Each channel of a QPTIFF is a page. Its pixel size is in the TIFF's resolution tags."""
    roots = [ome_xml.parsed(page.aspage().description) for page in series]
    texts = [
        [root.findtext(key, "") for key in ("Name", "Color")] for root in roots if root is not None
    ]
    colours = [[*map(int, re.findall(r"\d+", colour))] for _, colour in texts]
    return Calibration({}, [name for name, _ in texts], colours)


def _fei(tiff: Any, series: Any) -> Calibration:
    stated = tiff.fei_metadata["Scan"]
    sizes = {"y": stated["PixelHeight"], "x": stated["PixelWidth"]}
    return Calibration({a: (f"{size * 1e9:.12g}", "nm") for a, size in sizes.items()})


def _zeiss_sem(tiff: Any, series: Any) -> Calibration:
    """`ap_pixel_size` is for the screen's 1024 columns, whatever the image's width."""
    stated = tiff.sem_metadata
    if "ap_image_pixel_size" in stated:
        return Calibration(_square(*stated["ap_image_pixel_size"][1:]))
    _, size, unit = stated["ap_pixel_size"]
    return Calibration(_square(size * 1024 / series.keyframe.imagewidth, unit))


def _olympus_sis(tiff: Any, series: Any) -> Calibration:
    stated = tiff.sis_metadata
    if series is not tiff.series[0]:  # the thumbnail
        return Calibration()
    return Calibration({a: (f"{stated[f'pixelsize{a}'] * 1e6:.12g}", "um") for a in "yx"})


# By tifffile's name for each.
_DIALECTS: Mapping[str, Callable[[Any, Any], Calibration]] = {
    "svs": _aperio,
    "lsm": _zeiss_lsm,
    "stk": _metamorph_stack,
    "metaseries": _metaseries,
    "fluoview": _fluoview,
    "micromanager": _micro_manager,
    "ndtiff": _micro_manager,
    "scanimage": _scanimage,
    "qpi": _akoya,
    "fei": _fei,
    "sem": _zeiss_sem,
    "sis": _olympus_sis,
}


def described(metadata: Metadata, tiff: Any, series: Any) -> Metadata:
    """Return `metadata` with what the instrument states, which overrides the resolution tags."""
    names, found = metadata.names or (), Calibration()
    for dialect, read in _DIALECTS.items():
        with contextlib.suppress(LookupError, TypeError, ValueError):  # versions differ
            if getattr(tiff, f"is_{dialect}"):
                found = read(tiff, series)
    if not any(found):
        return metadata
    stated = [Length.stated(*found.sizes.get(str(name), (None, None))) for name in names]
    # A file that calls its pages only pages has not said that they are steps along z.
    stated = [None if a in "IQ" else size for a, size in zip(series.axes, stated, strict=False)]
    count = dict(zip(names, series.shape, strict=False)).get("c", 1)
    colours = [bytes(each[:3]).hex().upper() for each in found.colours if len(each) >= 3]
    is_by_channel = not metadata.is_rgb
    return dataclasses.replace(
        metadata,
        spacing=tuple(a or b for a, b in zip(stated, metadata.spacing or stated, strict=True)),
        interval=units.seconds(*found.sizes.get("t", (None, None))) if "t" in names else None,
        channels=tuple(map(str, found.channels)) * (is_by_channel and len(found.channels) == count),
        colours=tuple(colours) * (is_by_channel and len(colours) == count),
    )

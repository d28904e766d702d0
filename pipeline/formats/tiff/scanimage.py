"""Find the axes of a ScanImage TIFF.

tifffile takes for z whatever the channels and the frames per slice leave over. That is wrong for a
series of volumes, for averaged frames, and for a movie of another length than was planned.
"""

import math
from collections.abc import Mapping
from typing import Any


def arranged(tiff: Any, series: Any) -> Any:
    """Return a series of the same pages, along the axes that the acquisition's settings give."""
    import tifffile

    try:
        lengths = _lengths(tiff.scanimage_metadata["FrameData"], len(series))
    except (LookupError, TypeError, ValueError, ArithmeticError):  # versions differ
        return series
    page, kept = series.keyframe, {axis: n for axis, n in lengths.items() if n != 1}
    shape, axes = (*kept.values(), *page.shape), "".join(kept) + page.axes
    return tifffile.TiffPageSeries(list(series), shape, page.dtype, axes, kind=series.kind)


def _lengths(stated: Mapping[str, Any], pages: int) -> dict[str, int]:
    """Return the length of each axis of pages, by tifffile's letter. I has no known meaning."""
    saved = stated["SI.hChannels.channelSave"]
    channels = len(saved) if isinstance(saved, list) else 1
    count, slices = pages // channels, _stack(stated, "actualNumSlices", "numSlices")
    if slices == 1 or not stated.get("SI.hStackManager.enable", True):
        return {"T": count, "C": channels}
    averaged = stated.get("SI.hScan2D.logAverageFactor", 1)
    frames = math.ceil(stated["SI.hStackManager.framesPerSlice"] / averaged)
    if frames > 1:
        if count <= slices * frames and count % frames == 0:
            return {"Z": count // frames, "T": frames, "C": channels}
        return {"I": count, "C": channels}
    # The frames that are taken while the focus flies back are stored at the end of each volume.
    depth = stated.get("SI.hFastZ.enable") and stated.get("SI.hFastZ.numFramesPerVolume")
    depth = depth or stated.get("SI.hStackManager.numFramesPerVolumeWithFlyback") or slices
    depth = min(depth, count)
    if count % depth:
        return {"I": count, "C": channels}
    return {"T": count // depth, "Z": depth, "C": channels}


def step_along_z(stated: Mapping[str, Any]) -> float | None:
    """Return the distance between slices in micrometres, unless the user has placed each one."""
    if stated.get("SI.hStackManager.stackDefinition") == "arbitrary":
        return None
    return abs(float(_stack(stated, "actualStackZStepSize", "stackZStepSize")))


def _stack(stated: Mapping[str, Any], name: str, otherwise: str) -> Any:
    """Return a setting of the stack. Only newer versions state the value that was really used."""
    return stated.get(f"SI.hStackManager.{name}") or stated[f"SI.hStackManager.{otherwise}"]

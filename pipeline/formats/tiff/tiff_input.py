"""Opens a TIFF of any flavour: chooses one of its images, and reads that image's metadata."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from pipeline.core import dtypes
from pipeline.core.holes import held
from pipeline.core.metadata import PALETTE, Metadata
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.formats.entry import Request
from pipeline.formats.maps import geotiff, masks, sidecars
from pipeline.formats.pictures import PROFILE
from pipeline.formats.source import UNUSABLE_POSITION, Source, refuse_several
from pipeline.formats.tiff import (
    imagej,
    ome_companions,
    ome_xml,
    scanimage,
    tiff_dialects,
    tiff_reader,
)
from pipeline.storage import Folder, Reader, side_files
from pipeline.storage.places import inside

RECORD_TAG, PROFILE_TAG = 65112, 34675  # `RECORD_TAG` is in the range for private use.
# Keys of `Metadata.extras`. Each is worded for the message that lists what an output has dropped.
TAGS, DESCRIPTION, COLOUR_SPACE = "descriptive TIFF tags", "the description", "the colour space"
PREMULTIPLIED, PRINT_SIZE = "that alpha is premultiplied", "the size in print"

_DESCRIPTIVE_TAGS = 269, 271, 272, 274, 285, 306, 315, 316, 700, 33432
_POSITION_TAGS = 286, 287  # XPosition and YPosition
_LAYOUT_TAGS = {
    *range(254, 267),
    270,
    273,
    *range(277, 280),
    *range(282, 285),
    296,
    297,
    305,
    317,
    320,
    *range(322, 326),
}
_LAYOUT_TAGS |= {330, 338, 339, 347, 530, 531, 532, 32997, 32998, 50674, 50838, 50839}
_KNOWN_TAGS = {*_LAYOUT_TAGS, *_DESCRIPTIVE_TAGS, *geotiff.PLACING_TAGS, RECORD_TAG, PROFILE_TAG}
_KNOWN_TAGS |= {geotiff.METADATA_TAG, geotiff.NODATA_TAG}
_AUXILIARY_NAMES = "thumbnail", "label", "macro", "overview"  # A slide scan comes with such images.
_DESCRIBED_KINDS = "ome", "imagej", "mmstack"  # Their descriptions are OME-XML or ImageJ's.
_MINISBLACK, _RGB, _PALETTE, _YCBCR = 1, 2, 3, 6
_JPEG, _INCH, _CENTIMETRE = (6, 7, 34892), 2, 3


def open_tiff(file: Folder, member: str = "") -> Source:
    """Open the image whose index is `member`, or else the file's only main image."""
    with tiff_reader.parsed(file) as (tiff, companions):
        if tiff.is_scanimage and tiff.series[0].kind == "scanimage":
            tiff.series[0] = scanimage.arranged(tiff, tiff.series[0])
        numbered = list(enumerate(tiff.series))
        mask_series = [number for number, series in numbered if series.keyframe.is_mask]
        images = [number for number, _ in numbered if number not in mask_series]
        main = [n for n in images if not _is_auxiliary(tiff.series[n])] or images
        if not images:
            raise ValueError("it holds no image")
        numbers = tuple(main[:1])
        if not member and len(main) > 1 and _are_frames(tiff):
            numbers = tuple(main)
        elif member in map(str, images):
            numbers = (int(member),)
        elif member or len(main) > 1:
            refuse_several(file, "a TIFF of several images", list(map(str, images)))
        number = numbers[0]
        series = tiff.series[number]
        # Appended frames are time points if each is a stack already.
        axes = ("T" if set(series.axes) & set("ZIQ") else "I") * (len(numbers) > 1) + series.axes
        if series.dtype != bool:
            dtypes.supported(series.dtype, "The image's dtype")
        beside = {} if number else side_files.readable(file)  # they describe only the first image
        metadata = _with_gdal(_metadata(tiff, number, axes), series.keyframe, beside)
        if not member and len(images) > len(numbers):
            metadata = dataclasses.replace(
                metadata, extras={**metadata.extras, "the file's other images": None}
            )
        fill = held(metadata.nodata or 0, series.dtype) if series.dtype != bool else 0
        reader = tiff_reader.series_reader(file, tiff, numbers, companions, fill or 0)
        reader.folder, reader.name = (
            (file / member, f"{file}/{member}") if member else (file, str(file))
        )
        plane = series.keyframe.shaped[2:4]
        own = (n for n in mask_series if tiff.series[n].keyframe.shaped[2:4] == plane)
        mask: Reader | None = next(
            (tiff_reader.series_reader(file, tiff, (n,), [], 0) for n in own), None
        )
    if mask := mask or masks.beside(beside):
        reader.companions += [place for place in mask.places() if place != file]
    return masks.source(reader, axes, metadata, mask)


def open_companion(request: Request) -> Source:
    """Open an image that a .companion.ome describes, through the first of its files."""
    names = ome_companions.first_files(ome_companions.read(request.place))
    numbers = list(map(str, range(len(names))))
    if not (names and all(names)):
        raise ValueError("it is OME-XML that names no TIFF file for its pixels")
    if request.member not in numbers and (request.member or len(names) > 1):
        refuse_several(request.place, "an OME-TIFF of several images", numbers)
    number = int(request.member or 0)
    file = inside(request.place.parent, names[number])
    with tiff_reader.parsed(file) as (_, others):
        if request.place.name not in (each.name for each in others):
            raise ValueError(f"{file.name} does not refer to it")
    is_shared = names.count(names[number]) > 1
    return open_tiff(file, str(names[:number].count(names[number])) if is_shared else "")


def _are_frames(tiff: Any) -> bool:
    """Return whether the series are alike, as when a program appends to a file frame by frame."""
    kinds = {
        (each.kind, each.name, each.shape, each.axes, each.keyframe.hash) for each in tiff.series
    }
    return len(kinds) == 1 and tiff.series[0].kind == "shaped"


def _record(page: Any) -> object:
    """The record of the job that wrote the file, or `None` if there is none."""
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(page.tags.valueof(RECORD_TAG))
    return None


def _is_auxiliary(series: Any) -> bool:
    return bool(series.keyframe.is_reduced or series.name.lower().split(" ")[0] in _AUXILIARY_NAMES)


def _axis_names(axes: str) -> tuple[tuple[str, ...] | None, tuple[str, ...]]:
    """Translate tifffile's axes into axis names, and notes for the user.

    tifffile uses I or Q for an axis of pages whose meaning is unknown. One such axis is taken as z.
    """
    unknown = sum(letter in "IQ" for letter in axes)
    if unknown > 1 or (unknown and "Z" in axes):
        return None, ()
    letters = {"I": "z", "Q": "z", "S": "s" if "C" in axes else "c"}
    notes = ("Its pages are taken as z; set axes if they are not.",) if unknown else ()
    return tuple(letters.get(letter, letter.lower()) for letter in axes), notes


def _metadata(tiff: Any, number: int, axes: str) -> Metadata:
    series = tiff.series[number]
    page, (names, notes) = series.keyframe, _axis_names(axes)
    samples, kinds = page.samplesperpixel, list(page.extrasamples)
    is_rgb = page.photometric == _RGB or (page.photometric == _YCBCR and page.compression in _JPEG)
    alphas = [samples - len(kinds) + index for index, kind in enumerate(kinds) if kind]
    extras: dict[str, Any] = {
        PALETTE: page.colormap if _has_palette(page) else None,
        COLOUR_SPACE: None
        if is_rgb or page.photometric in (_MINISBLACK, _PALETTE)
        else page.photometric,
        PREMULTIPLIED: True if 1 in kinds else None,
        TAGS: list(geotiff.copied_tags(page, _DESCRIPTIVE_TAGS)) or None,
        PROFILE: page.tags.valueof(PROFILE_TAG),
        DESCRIPTION: _description(series) or None,
    }
    sizes, unit = imagej.pixel_sizes(page), page.tags.valueof(296)
    if unit == _INCH and len(sizes) == 2 and series.kind not in ("ome", "imagej"):
        extras[PRINT_SIZE] = 1 / sizes["x"], 1 / sizes["y"]
    extras = {kind: value for kind, value in extras.items() if value is not None}
    if others := [tag.name for tag in page.tags.values() if tag.code not in _KNOWN_TAGS]:
        extras[f"the tags {', '.join(others[:6])}"] = None
    if series.kind == "shaped" and tiff.shaped_metadata[0].keys() - {"shape", "axes", "truncated"}:
        extras["tifffile's notes"] = None
    metadata = Metadata(
        "BigTIFF" if tiff.is_bigtiff else "TIFF",
        getattr(page.compression, "name", "unknown").lower().removeprefix("adobe_"),
        names=names,
        spacing=tuple(
            Length.stated(sizes.get(name), "cm") if unit == _CENTIMETRE else None
            for name in names or ()
        ),
        is_rgb=is_rgb and "C" not in series.axes,
        alpha=alphas[0] if alphas and "C" not in series.axes else None,
        categorical=PALETTE in extras,
        levels=tuple(level.shape for level in series.levels[1:]),
        notes=notes,
        record=_record(tiff.pages.first),
        extras=extras,
    )
    if series.kind == "imagej":
        metadata = imagej.described(metadata, tiff.imagej_metadata, page, series.shape)
    elif series.kind == "ome":
        metadata = _with_ome(metadata, tiff, number)
    elif axes == series.axes:
        metadata = tiff_dialects.described(metadata, tiff, series)
    if series.kind not in _DESCRIBED_KINDS and (tiff.is_ome or tiff.is_imagej):
        note = (
            "Its OME or ImageJ metadata does not fit its pages, or its companion file is missing."
        )
        metadata = dataclasses.replace(
            metadata, notes=(*notes, f"{note} It is read as a plain TIFF.")
        )
    offsets = (page.tags.valueof(code, 0) for code in _POSITION_TAGS)
    if metadata.position is None and any(n[0] if isinstance(n, tuple) else n for n in offsets):
        extras = {**metadata.extras, UNUSABLE_POSITION: None}
        metadata = dataclasses.replace(metadata, extras=extras)
    return metadata


def _with_gdal(metadata: Metadata, page: Any, beside: Mapping[str, Folder]) -> Metadata:
    tags = geotiff.copied_tags(page, (*geotiff.PLACING_TAGS, geotiff.METADATA_TAG))
    nodata = page.tags.valueof(geotiff.NODATA_TAG)
    shape = page.imagelength, page.imagewidth, page.samplesperpixel
    text = None if nodata is None else str(nodata).strip("\0")
    metadata = sidecars.described(metadata, shape, beside, tags, text)
    is_placed = geotiff.GEO in metadata.extras
    return dataclasses.replace(metadata, format="GeoTIFF") if is_placed else metadata


def _has_palette(page: Any) -> bool:
    """GDAL leaves the photometric tag as it is if a palette is set after the pixels are written.

    Microscopes also add a colour map to a grey image, but only for display.
    """
    if page.photometric != _MINISBLACK or page.colormap is None:
        return bool(page.photometric == _PALETTE)
    is_whole = page.colormap.shape == (3, 2**page.bitspersample) and page.samplesperpixel == 1
    return is_whole and (page.is_geotiff or not (page.software or page.flags))


def _description(series: Any) -> str:
    """The free-text description. The one that tifffile generates may come before or after it."""
    page = series.keyframe
    texts = () if series.kind in _DESCRIBED_KINDS else (page.description, page.description1)
    return next((text for text in texts if text != page.shaped_description), "")


def _with_ome(metadata: Metadata, tiff: Any, number: int) -> Metadata:
    root = ome_xml.parsed(tiff.ome_metadata)
    images = [] if root is None else root.findall("{*}Image")
    if len(images) != len(tiff.series):  # tifffile has left some images out.
        images, number = [i for i in images if i.get("Name") == tiff.series[number].name], 0
        if len(images) != 1:
            raise InvalidValueError("Its OME-XML lists other images than it holds.")
    assert root is not None
    stated = ome_xml.metadata(root, images[number], metadata.names or ())
    stated["extras"] |= metadata.extras
    return dataclasses.replace(metadata, format="OME-TIFF", categorical=False, **stated)

"""What the files of a stack must agree on, and the metadata that the stack takes from them."""

import copy
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.core.axes import SPACE, letter_of
from pipeline.core.metadata import NODATA_BY_BAND, PALETTE, Metadata
from pipeline.errors import InvalidValueError
from pipeline.formats.cf.datasets import DATASET
from pipeline.formats.maps.georeference import GEO, Georeference
from pipeline.formats.maps.geotiff import GDAL, STATISTICS
from pipeline.formats.planes.plane_names import Arrangement
from pipeline.formats.source import UNUSABLE_POSITION, Source
from pipeline.formats.tiff.ome_xml import HEIGHT
from pipeline.formats.volumes import nifti
from pipeline.storage import Folder
from pipeline.util.text import shape_text

CHANNELS = "channels"
OTHER_ATTRIBUTES = "the files' own attributes"

_SIZE, _HOLES = "size", "holes"
_SCALE_ROLES = "scale", "offset", "unittype"
# The files must agree on these attributes. The others may not hold for the whole stack.
_OF_VALUES = "scale_factor", "add_offset", "units", "_FillValue"
_SHARED = *_OF_VALUES, nifti.AFFINE
_MOST_SHOWN = 120  # characters

Traits = Mapping[str, str]


def attributes(source: Source) -> dict[str, Any]:
    stated = source.layout.attributes if source.layout else {}
    return {key: stated[key] for key in _SHARED if key in stated}


def traits(source: Source) -> Traits:
    """Return what all the files must share, as text for a message."""
    metadata, extras = source.metadata, source.metadata.extras
    palette = extras.get(PALETTE) if metadata.categorical else None
    nodata = extras.get(NODATA_BY_BAND, repr(metadata.nodata))
    place: Georeference = extras.get(GEO) or Georeference()
    items = (each for each in extras.get(GDAL) or () if each.get("role") in _SCALE_ROLES)
    scales = [f"{each.get('role')} {each.text} in band {each.get('sample')}" for each in items]
    stated = attributes(source)
    scales += [f"{key} {stated[key]}" for key in _OF_VALUES if key in stated]
    sizes = [f"{size.to(0):.6g} m" for size in metadata.spacing or () if size]
    grid = _coordinates(source)
    return {
        _SIZE: f"{shape_text(source.shape)} {source.dtype}",
        _HOLES: f"{nodata} {palette is not None and _digest(palette)}",
        "axes": ", ".join(map(str, _own_names(source) or ())),
        "CRS": place.crs_name or "",
        "transform": ", ".join(f"{number + 0.0:.12g}" for number in place.transform or ()),
        "affine": ", ".join(f"{n + 0.0:.6g}" for row in stated.get(nifti.AFFINE, ()) for n in row),
        "control points or RPCs": str(place.control_points or place.rpcs or ""),
        "coordinates": ", ".join(f"{n[0]} to {n[-1]} ({_digest(n.astype(str))})" for n in grid),
        "pixel size": " x ".join(sizes),
        "scale, offset or unit": ", ".join(scales),
        "alpha channel": "" if metadata.alpha is None else str(metadata.alpha),
        "colour model": "RGB" if metadata.is_rgb else "",
        CHANNELS: ", ".join(metadata.channels),
    }


def _coordinates(source: Source) -> list[Any]:
    """Return the values of a NetCDF file's coordinates along its space axes."""
    if not (dataset := source.metadata.extras.get(DATASET)):
        return []
    pairs = zip(dataset.dims, _own_letters(source), strict=True)
    space = [dim for dim, letter in pairs if letter in tuple(SPACE) and dim in dataset.coordinates]
    return [dataset.coordinates[dim].values() for dim in space]


def _digest(array: Any) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:12]


def check(file: Folder, source: Source, first: Folder, wanted: Traits) -> None:
    """Refuse a `file` unless it has the `wanted` traits, which are those of `first`."""
    own = traits(source)
    kind = next((kind for kind in wanted if own[kind] != wanted[kind]), None)
    if kind == _SIZE:
        raise InvalidValueError(
            f"{file} is {own[kind]}, but {first.name} is {wanted[kind]}. Name the planes by a "
            "pattern, as in z*.tif."
        )
    if source.valid is not None or kind == _HOLES:
        raise InvalidValueError(
            f"{file} has a mask, a palette or a nodata value of its own, which a stack cannot."
        )
    if kind:
        one, other = (each[kind][:_MOST_SHOWN] or "none" for each in (own, wanted))
        raise InvalidValueError(
            f"{file} and {first.name} differ in their {kind} ({one}, and {other}), so they are "
            "not planes of one image. To filter each file alone, list them in a job file."
        )


def _own_names(source: Source) -> tuple[str | None, ...] | None:
    """Return the names of a file's axes. If it states none, they are what its shape suggests."""
    shape = source.shape
    if source.metadata.names or len(shape) > 3:
        return source.metadata.names
    return tuple("yxc" if len(shape) == 3 and shape[-1] in (3, 4) else "zyx"[-len(shape) :])


def _own_letters(source: Source) -> list[str | None]:
    return list(map(letter_of, _own_names(source) or ()))


def letters(first: Source, arrangement: Arrangement) -> str:
    """Return the axes that the files lie along. One that the files have too gets another letter."""
    own = set(_own_letters(first))
    taken, found = own | set(arrangement.letters), ""
    for letter in arrangement.letters:
        if letter is None or letter in own:
            # NetCDF files with a time axis most likely follow one another in time.
            is_timed = letter is None and "t" in own and DATASET in first.metadata.extras
            spare = "ztcijk" if letter in (None, "z") and not is_timed else "ijk"
            found += next(each for each in spare if each not in (*taken, *found))
        else:
            found += letter
    return found


def described(firsts: Sequence[Source], axes: str, channels: tuple[str, ...]) -> Metadata:
    """Return the metadata of files along `axes`, from the first file of each channel."""
    first = firsts[0]
    metadata, own = first.metadata, _own_names(first)
    names = own and (*axes, *own)
    if metadata.names is None and axes == "z" and len(first.shape) < 3:
        names = None  # the shape decides, as it does for any array
    # The statistics and the coordinates are those of the first file alone.
    extras = {
        k: None if k in (STATISTICS, DATASET) else each for k, each in metadata.extras.items()
    }
    position = metadata.position and (*(0.0 for _ in axes), *metadata.position)
    if HEIGHT in extras and "z" in axes:  # the first file gives no distance along z
        del extras[HEIGHT]
        position, extras[UNUSABLE_POSITION] = None, None
    stated = first.layout.attributes if first.layout else {}
    if stated.keys() - _SHARED:
        extras[OTHER_ATTRIBUTES] = None
    metadata = dataclasses.replace(
        metadata,
        format=f"a stack of {metadata.format} files",
        names=names,
        spacing=metadata.spacing and (*(None for _ in axes), *metadata.spacing),
        position=position,
        levels=(),
        record=None,
        extras=extras,
    )
    if len(firsts) == 1:
        return metadata
    return _with_channels(metadata, [each.metadata for each in firsts], channels)


def _with_channels(stack: Metadata, files: Sequence[Metadata], named: tuple[str, ...]) -> Metadata:
    """Give each channel the name, colour and band items that its files state for their only one."""
    names = tuple(each.channels[0] if each.channels else "" for each in files)
    colours = tuple(each.colours[0] if each.colours else None for each in files)
    items = [each for each in stack.extras.get(GDAL) or () if each.get("sample") is None]
    for band, file in enumerate(files):
        for item in (each for each in file.extras.get(GDAL) or () if each.get("sample")):
            if item.get("role") != "description" or not named:
                items.append(copy.deepcopy(item))
                items[-1].set("sample", str(band))
    return dataclasses.replace(
        stack,
        channels=named or (names if any(names) else ()),
        colours=colours if any(colours) else (),
        extras={**stack.extras, GDAL: items} if GDAL in stack.extras or items else stack.extras,
    )

"""Opens an N5 dataset, or the first level of a multiscale group, with its calibration."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.core.axes import SPACE, letter_of
from pipeline.core.metadata import Metadata
from pipeline.core.units import Length, seconds
from pipeline.errors import InvalidValueError
from pipeline.formats.attributes import dropping, placed, source_with
from pipeline.formats.entry import Format, Request
from pipeline.formats.source import Source, refuse_several
from pipeline.formats.volumes.n5_reader import ATTRIBUTES_FILE, STRUCTURE, N5Reader
from pipeline.storage import Folder, zarr_metadata
from pipeline.storage.faults import wrap_errors

Stated = Mapping[str, Any]

# These list the axes in N5's order, so they would be untrue of an output.
_GEOMETRY = "transform", "pixelResolution", "resolution", "units", "offset", "axes"
_GEOMETRY_OF_LEVELS = "downsamplingFactors", "scales", "multiscales"
_MOST_LISTED, _MOST_DEPTH, _MOST_LEVELS = 200, 4, 64


def _stated(folder: Folder) -> Stated:
    return zarr_metadata.document(folder, ATTRIBUTES_FILE) or {}


def _is_dataset(stated: Stated) -> bool:
    return stated.keys() >= set(STRUCTURE[:3])


def _recognises(request: Request) -> bool:
    """A group needs no attributes, so the name of a folder above may be all that shows it."""
    folder = request.place
    if _is_dataset(stated := _stated(folder)) or stated.keys() & {"n5", *_GEOMETRY_OF_LEVELS}:
        return True
    if not any(each.name.lower().endswith(".n5") for each in folder.lineage()):
        return False
    return _is_dataset(_stated(folder / "s0")) or (folder.can_list and bool(folder.children()))


def _read(request: Request) -> Source:
    with wrap_errors(InvalidValueError, "open", request.place):
        return _open(request.place)


def _open(folder: Folder) -> Source:
    if _is_dataset(stated := _stated(folder)):
        return _dataset(folder, stated)
    if (
        zarr_metadata.document(folder, ATTRIBUTES_FILE) is None
        and (folder / ATTRIBUTES_FILE).entry()
    ):
        raise ValueError(f"its {ATTRIBUTES_FILE} is damaged or cut short")
    if _is_dataset(first := _stated(folder / "s0")):
        return _dataset(folder / "s0", first)
    paths = list(itertools.islice(_images(folder, _MOST_DEPTH), _MOST_LISTED))
    if len(paths) != 1:
        refuse_several(folder, "an N5 group, not a dataset", paths)
    return _open(folder / paths[0])


def _images(folder: Folder, depth: int) -> Iterator[str]:
    for name in folder.children() if folder.can_list else ():
        child = folder / name
        if _is_dataset(_stated(child)) or _is_dataset(_stated(child / "s0")):
            yield name
        elif depth:
            yield from (f"{name}/{path}" for path in _images(child, depth - 1))


def _dataset(folder: Folder, stated: Stated) -> Source:
    reader = N5Reader(folder, stated)
    metadata = Metadata("N5", reader.codec.replace("raw", "none"))
    if folder.name == "s0":
        smaller = (_stated(folder.parent / f"s{number}") for number in range(1, _MOST_LEVELS))
        levels = (tuple(e["dimensions"][::-1]) for e in itertools.takewhile(_is_dataset, smaller))
        metadata = dataclasses.replace(metadata, levels=tuple(levels))
    metadata = _calibrated(metadata, folder, stated)
    others = stated.keys() - {*STRUCTURE, *_GEOMETRY, *_GEOMETRY_OF_LEVELS, "n5"}
    attributes = {key: value for key, value in stated.items() if key in others}
    return source_with(reader, metadata, attributes, is_chunked=True)


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Each list is in N5's order."""

    sizes: list[float]
    units: list[Any]
    origin: list[float]
    names: list[str] | None


def _grid(stated: Stated, count: int) -> _Grid | None:
    """The grid in the words of COSEM, of the N5 Viewer and Fiji, or of Neuroglancer."""
    grid: dict[str, Any] = {"names": stated.get("axes"), "origin": stated.get("offset")}
    if isinstance(cosem := stated.get("transform"), dict) and "scale" in cosem:
        keys = {"sizes": "scale", "units": "units", "origin": "translate", "names": "axes"}
        step = 1 if cosem.get("ordering") == "F" else -1
        grid = {field: list(cosem.get(key) or ())[::step] for field, key in keys.items()}
    elif isinstance(viewer := stated.get("pixelResolution"), dict):
        grid |= {"sizes": viewer.get("dimensions"), "units": [viewer.get("unit")] * count}
    else:
        grid |= {"sizes": viewer or stated.get("resolution"), "units": stated.get("units")}
    grid = {field: _listed(value, count) for field, value in grid.items()}
    if not grid["sizes"]:
        return None
    origin = list(map(float, grid["origin"] or [0] * count))
    return _Grid(
        list(map(float, grid["sizes"])), grid["units"] or [None] * count, origin, grid["names"]
    )


def _listed(value: Any, count: int) -> list[Any] | None:
    return value if isinstance(value, list) and len(value) == count else None


def _grid_of_level(folder: Folder, stated: Stated, count: int) -> _Grid | None:
    """A level's own voxel size may be that of the first level, which its factors then multiply."""
    own, factors = _grid(stated, count), _listed(stated.get("downsamplingFactors"), count)
    base = own if "pixelResolution" in stated else None
    if own and "transform" in stated:
        return own
    if level := re.fullmatch(r"s(\d+)", folder.name):
        group = _stated(folder.parent)
        listed = group.get("downsamplingFactors") or group.get("scales") or []
        factors = factors or _listed(dict(enumerate(listed)).get(int(level[1])), count)
        base = _grid(group, count) or _grid(_stated(folder.parent / "s0"), count) or base
        if not factors and int(level[1]):
            return own
    if not base or (own and own.sizes != base.sizes):
        return own
    base, factors = own or base, factors or [1] * count
    steps = list(zip(base.sizes, factors, base.origin, strict=True))
    return dataclasses.replace(
        base,
        sizes=[float(f"{size * factor:.12g}") for size, factor, _ in steps],
        origin=[start + size * (factor - 1) / 2 for size, factor, start in steps],
    )


def _calibrated(metadata: Metadata, folder: Folder, stated: Stated) -> Metadata:
    count = len(stated["dimensions"])
    grid = _grid_of_level(folder, stated, count)
    names = (grid and grid.names) or _listed(stated.get("axes"), count)
    if grid and not names and count <= len(SPACE):
        names = list(SPACE[::-1][:count])
    metadata = dataclasses.replace(metadata, names=tuple(map(str, names[::-1])) if names else None)
    spacing, origin = list[Length | None](), []
    for axis in reversed(range(count)) if grid else ():
        assert grid
        size, unit, letter = grid.sizes[axis], grid.units[axis], names and letter_of(names[axis])
        spacing.append(None if letter in ("c", "t") else Length.stated(size, unit))
        origin.append(grid.origin[axis])
        if letter == "t":
            metadata = dataclasses.replace(metadata, interval=seconds(size, unit))
    if any(spacing):
        return placed(dataclasses.replace(metadata, spacing=tuple(spacing)), origin)
    unused = [key for key in _GEOMETRY if key in stated and not (key == "axes" and names)]
    return dropping(metadata, *[f"the attributes {', '.join(unused)}"] * bool(unused))


FORMAT = Format("N5", (".n5",), _recognises, _read, is_folder=True)

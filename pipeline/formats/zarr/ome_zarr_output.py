"""Writing an OME-Zarr image, in version 0.4 or 0.5."""

import abc
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from pipeline.core import metadata as kinds
from pipeline.core.axes import CHANNEL, SPACE, letter_of
from pipeline.core.geometry import Shape
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.formats import contrast, pyramids
from pipeline.formats.output_format import Copy, WriteOptions, ZarrArray, axis_order
from pipeline.formats.pyramids import Derivation, SpecialChannels, read_levels
from pipeline.formats.tiff.ome_xml import Changes
from pipeline.formats.zarr import ome_zarr, ome_zarr_members
from pipeline.formats.zarr.ome_zarr import Document, Group, Pyramid, colour, mapping, sequence
from pipeline.formats.zarr.ome_zarr_groups import LAYOUT
from pipeline.storage import Folder, Layout, zarr_metadata
from pipeline.storage.chunk_reader import ChunkReader
from pipeline.storage.layout import default_chunks, fitted
from pipeline.util import values
from pipeline.util.text import shape_text

VERSIONS: Mapping[str, Literal[2, 3]] = {"0.4": 2, "0.5": 3}


def read_version(value: object, name: str) -> str:
    return str(values.choice(list(VERSIONS))(str(value), name))


def steps(scale: Any, shift: Any) -> list[Document]:
    both = {"scale": scale, "translation": shift} if np.any(shift) else {"scale": scale}
    return [{"type": kind, kind: list(map(float, each))} for kind, each in both.items()]


class Multiscale(ZarrArray):
    """A group that holds the result and its smaller levels, as an image and a label image do."""

    key = "0"
    _letters: str  # the result's axes in their stored order

    @cached_property
    @abc.abstractmethod
    def _levels(self) -> list[pyramids.LevelGeometry]:
        """The downsampled levels."""

    def _level_layout(self, shape: Shape) -> Layout:
        return fitted(self.stored()[1], shape)

    @property
    def _special(self) -> SpecialChannels:
        return SpecialChannels.of(self.result, self._letters)

    @property
    def has_special_levels(self) -> bool:
        return bool(self._levels and self._special.stated())

    def derivations(self, folder: Folder) -> Iterator[Derivation]:
        result, files = self.result, self.files(folder).as_stored()
        for number, (shape, factors) in enumerate(self._levels, 1):
            source = ChunkReader(files)
            files = self._new_files(folder / str(number), shape, self._level_layout(shape))
            yield Derivation(
                source, files, factors, not result.is_categorical, result.nodata, self._special
            )

    def _level_documents(self, shape: Shape, layout: Layout) -> dict[str, bytes]:
        return zarr_metadata.array_documents(shape, self.result.dtype, layout)

    def _pyramid_documents(self) -> dict[str, bytes]:
        files = zarr_metadata.below(self.key, self._level_documents(*self.stored()))
        for number, (shape, _) in enumerate(self._levels, 1):
            own = self._level_documents(shape, self._level_layout(shape))
            files |= zarr_metadata.below(str(number), own)
        return files

    def _pyramid(self, scales: Any, shifts: Any, factors: Sequence[Shape]) -> Document:
        """Return what `multiscales` says of the levels, given the grid of the first."""
        levels, method = (
            [steps(scales, shifts)],
            "nearest" if self.result.is_categorical else "mean",
        )
        if len(self.result.masks) == self.result.length(CHANNEL):
            method = "max"
        for each in factors:  # a mean or maximum is centred on its block
            shifts = shifts + scales * (np.array(each) - 1) / 2 * (method != "nearest")
            scales = scales * each
            levels.append(steps(scales, shifts))
        datasets = [
            {"path": str(number), "coordinateTransformations": each}
            for number, each in enumerate(levels)
        ]
        special = self._special.stated()
        return {"datasets": datasets, "type": method} | ({"metadata": special} if special else {})


class OmeZarr(Multiscale):
    """An OME-Zarr output: the filtered image, its pyramid levels, and copies of the labels."""

    def __init__(self, result: ImageSpec, write_options: WriteOptions) -> None:
        self.result, metadata = result, result.metadata
        others = "".join(letter for letter in result.axes if letter not in ome_zarr.AXIS_TYPES)
        if sum(letter in SPACE for letter in result.axes) < 2 or len(others) > (
            CHANNEL not in result.axes
        ):
            raise InvalidValueError(
                f"OME-Zarr holds two or three space axes, time and channels, but the axes are "
                f"{result.axes}. Name others with --axes, or end the output in plain .zarr."
            )
        self.order = axis_order(result, f"t{others}{CHANNEL}{SPACE}")
        self._axes = [*(self.order or range(len(result.axes)))]
        self._letters = "".join(result.axes[axis] for axis in self._axes)
        self._given: Pyramid | None = metadata.extras.get(ome_zarr.PYRAMID)
        if self._given and "image-label" in self._given.group.ome and result.is_categorical:
            _check_stays_integer(result)

        # The pixel sizes to write, with their units. For an OME-Zarr input, these are only the ones
        # that override its own.
        lengths = result.new_spacing if self._given else result.spacing
        self._sizes = {letter: (size.value, size.unit) for letter, size in lengths.items()}
        if metadata.interval and not self._given:
            self._sizes.setdefault("t", (metadata.interval, "second"))

        if write_options.levels is not None:
            self.levels = read_levels(write_options.levels, "levels")
        version = (
            write_options.ome_version
            and VERSIONS[read_version(write_options.ome_version, "ome_version")]
        )
        like = result.layout
        if like is None:
            usual = default_chunks(tuple(map(result.length, self._letters)), self._letters)
            chunks = tuple(usual[self._letters.index(letter)] for letter in result.axes)
            like = Layout(chunks, fill_value=result.nodata or 0)
        kept = like.attributes.keys() - {"_ARRAY_DIMENSIONS", "dimension_names"}
        like = dataclasses.replace(like, attributes={key: like.attributes[key] for key in kept})
        layout = self._layout(like, write_options, zarr_format=version)
        if version == 2 and layout.shards:
            raise InvalidValueError("OME-Zarr 0.4 has no shards. Leave out one of the two options.")
        names = tuple(self._axis(axis)["name"] for axis in range(len(result.axes)))
        self.layout = dataclasses.replace(layout, separator="/", dimension_names=names)
        self.format = f"OME-Zarr 0.{layout.zarr_format + 2}"
        found = self._given.labels() if self._given else {}
        self._labels = {name: self._respaced(each) for name, each in found.items() if each}
        self._members = None
        if self._given:
            self._members = ome_zarr_members.of_image(
                self._given,
                self._labels,
                self._by_letter(),
                layout.zarr_format,
                Changes.of(result),
            )
            lost = (f"the member labels/{name}" for name in found if name not in self._labels)
            self._members.dropped += lost
        if self.levels:
            _ = self._levels  # computed now, to refuse too many levels before any work
        self.keeps = frozenset(
            {kinds.SPACING, kinds.INTERVAL, kinds.CHANNELS, kinds.COLOURS, kinds.NODATA}
            | {kinds.LEVELS, kinds.ATTRIBUTES, ome_zarr.PYRAMID, kinds.POSITION, ome_zarr.LABELS}
            | {ome_zarr.OTHERS, kinds.CATEGORICAL}
        )

    @property
    def dropped(self) -> tuple[str, ...]:
        members = self._members.dropped if self._members else []
        return tuple(dict.fromkeys([*super().dropped, *members]))

    def _respaced(self, labels: Pyramid) -> Pyramid:
        """Stretch the labels so that they stay on an image that is given another spacing."""
        assert self._given
        grid = dict(zip(self.result.axes, self._given.grid(len(self._axes)), strict=True))
        changes = {
            letter: (size / (grid[letter][0] or 1), unit)
            for letter, (size, unit) in self._sizes.items()
            if letter in SPACE
        }
        return labels.stretched(changes) if changes else labels

    def _by_letter(self) -> list[ome_zarr_members.ImageLevel]:
        """Return the lengths and factors of every level by axis letter, including level 0."""
        levels = [pyramids.LevelGeometry(self.stored()[0], (1,) * len(self._axes)), *self._levels]
        return [dict(zip(self._letters, zip(*each, strict=True), strict=True)) for each in levels]

    @property
    def default_levels(self) -> int:
        return 1 + len(self._usual_levels())

    @property
    def _pixel_sizes(self) -> list[float | None]:
        """The pixel size along each stored axis, or None for an axis that is not spatial."""
        known = {letter: length.to(0) for letter, length in self.result.spacing.items()}
        usual = min(known.values(), default=1.0)
        return [known.get(a, usual) if a in SPACE else None for a in self._letters]

    @cached_property
    def _levels(self) -> list[pyramids.LevelGeometry]:
        """The downsampled levels. If the user asks for more than the default, halving continues."""
        shape, sizes, levels = self.stored()[0], self._pixel_sizes, self._usual_levels()
        if self.levels is None:
            return levels
        levels = pyramids.continued(shape, sizes, levels[: self.levels - 1], self.levels - 1)
        if len(distinct := {shape, *(level.shape for level in levels)}) < self.levels:
            raise InvalidValueError(
                f"levels is {self.levels}, but halving {shape_text(shape)} gives only "
                f"{len(distinct)} that differ."
            )
        return levels

    def _usual_levels(self) -> list[pyramids.LevelGeometry]:
        """Return the default levels.

        An uncropped OME-Zarr input keeps its own, extended to as many as its labels have.
        """
        shape, sizes, given = self.stored()[0], self._pixel_sizes, self._given
        if not (given and all(shape)) or given.part:
            return list(pyramids.planned(shape, sizes)) if all(shape) else []
        shapes = [tuple(each[axis] for axis in self._axes) for each in given.shapes]
        levels = list(pyramids.like(shapes or [shape], [a in SPACE for a in self._letters]))
        wanted = max((len(each.shapes) - 1 for each in self._labels.values()), default=0)
        return pyramids.continued(shape, sizes, levels, wanted)

    def derivations(self, folder: Folder) -> Iterator[Derivation]:
        yield from super().derivations(folder)
        yield from self._members.derivations(folder) if self._members else ()

    def copies(self) -> Iterator[Copy]:
        return self._members.copies() if self._members else iter(())

    def documents(self, folder: Folder, record: Mapping[str, Any]) -> dict[str, bytes]:
        files = self._pyramid_documents()
        files |= self._members.documents if self._members else {}
        group = self._given.group if self._given else Group(folder, 3, {}, {})
        stated = {"multiscales": [self._multiscales()], "omero": self._omero(folder, group)}
        stated |= {LAYOUT: None}
        return files | group.documents(self.layout.zarr_format, record, **stated)

    def _axis(self, axis: int) -> Document:
        result, letter, metadata = self.result, self.result.axes[axis], self.result.metadata
        stated = self._given.axes(len(result.axes))[axis] if self._given else {}
        is_same = bool(metadata.names) and letter_of((metadata.names or ())[axis]) in (letter, None)
        stated = stated if is_same and letter_of(stated.get("name")) in (letter, None) else {}
        own = {"name": str(stated.get("name", letter))}
        if kind := ome_zarr.AXIS_TYPES.get(letter, stated.get("type")):
            own["type"] = kind
        if unit := self._sizes[letter][1] if letter in self._sizes else stated.get("unit"):
            own["unit"] = _spelled(unit)
        return own

    def _multiscales(self) -> Document:
        ndim, given = len(self._axes), self._given

        def stated(kind: str, level: int | None, usual: float) -> list[float]:
            return (given and given.transformation(kind, ndim, level)) or [usual] * ndim

        scale, shift = stated("scale", 0, 1.0), stated("translation", 0, 0.0)
        outer_scale, outer_shift = stated("scale", None, 1.0), stated("translation", None, 0.0)
        for axis, letter in enumerate(self.result.axes):
            if not given:
                shift[axis] = self.result.position.get(letter, 0.0)
            if letter in self._sizes:  # the position stays the same in pixels
                size = self._sizes[letter][0]
                old = scale[axis] * outer_scale[axis] or 1.0
                shift[axis] = (shift[axis] * outer_scale[axis] + outer_shift[axis]) / old * size
                scale[axis], outer_scale[axis], outer_shift[axis] = size, 1.0, 0.0

        scales, shifts = np.take(scale, self._axes), np.take(shift, self._axes)
        own: Document = {
            "name": str((given and given.stated.get("name")) or "image"),
            "axes": [self._axis(axis) for axis in self._axes],
            **self._pyramid(scales, shifts, [level.factors for level in self._levels]),
        }
        if set(outer_scale) != {1.0} or any(outer_shift):
            outer = np.take(outer_scale, self._axes), np.take(outer_shift, self._axes)
            own["coordinateTransformations"] = steps(*outer)
        return own

    def _omero(self, folder: Folder, group: Group) -> Document | None:
        """Return the `omero` metadata, where each channel needs a colour and a full window."""
        result, metadata = self.result, self.result.metadata
        omero, count = mapping(group.ome.get("omero")), result.length(CHANNEL)
        channels = [mapping(each) for each in sequence(omero.get("channels"))]
        colours = [
            *(metadata.colours or kinds.RGB_COLOURS * metadata.is_rgb),
            *[None] * max(count, len(channels)),
        ]
        if not channels and (result.channels or any(colours)):
            channels = [{"active": True} for _ in range(count)]
            for channel, name in zip(channels, result.channels, strict=False):
                channel["label"] = name
        for number, channel in enumerate(channels):
            window = self._window(mapping(channel.get("window")), folder, min(number, count - 1))
            shown = colour(channel.get("color")) or colours[number] or "FFFFFF"
            channels[number] = channel | {"color": shown, "window": window}
        return omero | {"channels": channels} if channels else None

    def _window(self, stated: Document, folder: Folder, channel: int) -> Document:
        """Complete a window from the written pixels, and from the limits of an integer dtype."""
        found = ((key, values.as_float(stated.get(key))) for key in ("min", "max", "start", "end"))
        known = {key: n for key, n in found if n is not None and math.isfinite(n)}
        dtype, has_limits = self.result.dtype, known.keys() >= {"min", "max"}
        if has_limits:
            return stated | {"start": known["min"], "end": known["max"]} | known
        derived = [each.files for each in self.derivations(folder)][: len(self._levels)]
        levels = [self.files(folder).as_stored(), *derived[-1:]]
        low, high = contrast.measured_range(
            [*map(ChunkReader, levels)], self._letters, channel, self.result.nodata
        )
        known = {"start": low, "end": high} | known
        low, high = min(low, known["start"]), max(high, known["end"])
        if dtype.kind != "f":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return stated | {"min": low, "max": high} | known


def _check_stays_integer(result: ImageSpec) -> None:
    if result.dtype.kind == "f" and result.content.origin.kind != "f":
        raise InvalidValueError(
            f"OME-Zarr labels must be integers, but the result is {result.dtype}. Give an integer "
            "dtype, or categorical=False if the values are now measurements."
        )


def _spelled(unit: object) -> str:
    length = Length.parse(f"1 {unit}")
    return length.unit if length and str(unit) != "Mm" else str(unit)

"""Writing a label image into the OME-Zarr image that it belongs to."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from pipeline.core import metadata as kinds
from pipeline.core.geometry import Shape
from pipeline.core.spec import ImageSpec
from pipeline.errors import InvalidValueError, NotFoundError
from pipeline.formats.output_format import WriteOptions, new_files
from pipeline.formats.pyramids import LevelGeometry, read_levels
from pipeline.formats.zarr import ome_zarr
from pipeline.formats.zarr.label_placement import LabelPlacement
from pipeline.formats.zarr.ome_zarr import Document, Group, Pyramid, mapping
from pipeline.formats.zarr.ome_zarr_members import with_type
from pipeline.formats.zarr.ome_zarr_output import VERSIONS, Multiscale, read_version, steps
from pipeline.formats.zarr.ome_zarr_versions import STEPS
from pipeline.formats.zarr.plates import Collection
from pipeline.storage import Folder, Layout, zarr_metadata
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.label_places import LabelPlace
from pipeline.storage.layout import default_chunks

T = TypeVar("T")


def labelled(place: LabelPlace) -> Pyramid | Collection:
    """Open the image, plate or series that is to get the labels."""
    cannot = f"Cannot write {place.group / place.name}: {place.image}"
    group = Group.at(place.image)
    if group and (found := Pyramid.of(group) or Collection.of(group)):
        return found
    fix = "Labels are added to an existing OME-Zarr image. Any other output needs a suffix."
    if not place.image.exists():
        raise NotFoundError(f"{cannot} does not exist. {fix}")
    raise InvalidValueError(f"{cannot} is not an OME-Zarr image. {fix}")


class LabelImage(Multiscale):
    """The tiles and the levels have the result's axes. Only the files have all of the image's."""

    keeps = frozenset(
        {kinds.SPACING, kinds.INTERVAL, kinds.POSITION, kinds.LEVELS, kinds.NODATA}
        | {kinds.CATEGORICAL, kinds.CHANNELS, kinds.COLOURS}
        | {ome_zarr.PYRAMID, ome_zarr.LABELS, ome_zarr.OTHERS}
    )

    def __init__(self, result: ImageSpec, write_options: WriteOptions, place: LabelPlace) -> None:
        self._name, self._image = place.name, _image_at(place)
        self._given: Pyramid | None = result.metadata.extras.get(ome_zarr.PYRAMID)
        self._is_from_image = bool(
            self._given and self._given.group.folder.resolved() == place.image.resolved()
        )
        _check_values(result, is_from_image=self._is_from_image)
        self.result = dataclasses.replace(result, is_categorical=True)
        self._placement = LabelPlacement(result, self._image)
        self._lines, axes = self._placement.lines(), self._placement.axes
        order = tuple(sorted(range(len(axes)), key=axes.__getitem__))
        self.order = None if axes == sorted(axes) else order
        self._letters = "".join(result.axes[axis] for axis in order)
        self._kept = sorted(axes)  # the image's axes that the result has

        version: Literal[2, 3] = 2 if self._image.group.zarr_format == 2 else 3
        self.format = f"OME-Zarr 0.{version + 2}"
        like = result.layout or Layout(default_chunks(result.shape, result.axes))
        like = dataclasses.replace(like, fill_value=0, attributes={}, dimension_names=None)
        layout = self._layout(like, write_options, zarr_format=version)
        self.layout = dataclasses.replace(layout, separator="/")
        self._check_options(write_options, version)

    def _check_options(self, options: WriteOptions, version: int) -> None:
        start, count = f"Labels are stored like {self._image.group.folder}", self.default_levels
        if self.layout.zarr_format != version:
            raise InvalidValueError(f"{start}, whose Zarr v2 has no shards. Leave them out.")
        wanted = options.ome_version and read_version(options.ome_version, "ome_version")
        if wanted and VERSIONS[wanted] != version:
            raise InvalidValueError(f"{start}, as {self.format}. Leave out ome_version.")
        if options.levels is not None and read_levels(options.levels, "levels") != count:
            raise InvalidValueError(f"{start}, whose number of levels is {count}. Leave it out.")

    @property
    def dropped(self) -> tuple[str, ...]:
        return () if self._is_from_image else super().dropped

    @property
    def default_levels(self) -> int:
        return len(self._image.shapes)

    @cached_property
    def _levels(self) -> list[LevelGeometry]:
        return [
            LevelGeometry(*(tuple(each[axis] for axis in self._kept) for each in level))
            for level in self._placement.levels()
        ]

    def _widened(self, own: Sequence[T], other: T) -> tuple[T, ...]:
        """Add `other` for each axis that only the image has."""
        known = dict(zip(self._kept, own, strict=True))
        return tuple(known.get(axis, other) for axis in range(len(self._lines)))

    def _new_files(self, folder: Folder, shape: Shape, layout: Layout) -> ChunkFiles:
        absent = tuple(axis for axis in range(len(self._lines)) if axis not in self._kept)
        files = new_files(folder, shape, self.result.dtype, layout)
        return dataclasses.replace(files, unit_axes=absent)

    def _level_documents(self, shape: Shape, layout: Layout) -> dict[str, bytes]:
        layout = dataclasses.replace(
            layout,
            chunks=self._widened(layout.chunks, 1),
            shards=layout.shards and self._widened(layout.shards, 1),
            dimension_names=tuple(axis["name"] for axis in self._axes),
        )
        return zarr_metadata.array_documents(self._widened(shape, 1), self.result.dtype, layout)

    @property
    def _axes(self) -> list[Document]:
        return [with_type(a, n) for n, a in enumerate(self._image.axes(len(self._lines)))]

    def documents(self, folder: Folder, record: Mapping[str, Any]) -> dict[str, bytes]:
        earlier = mapping(self._given and self._given.group.ome.get("image-label"))
        label = earlier | {"source": {"image": "../../"}}
        ome = {"multiscales": [self._multiscales()], "image-label": label}
        group = Group(folder, self.layout.zarr_format, ome, {})
        return self._pyramid_documents() | group.documents(group.zarr_format, record)

    def _multiscales(self) -> Document:
        """A transformation of the image's whole pyramid is repeated, since some readers skip it."""
        ndim = len(self._lines)
        outer_scale = self._image.transformation("scale", ndim, None) or [1.0] * ndim
        outer_shift = self._image.transformation("translation", ndim, None) or [0.0] * ndim
        scales, shifts = np.transpose(self._lines)
        divisors = [scale or 1.0 for scale in outer_scale]
        factors = [self._widened(level.factors, 1) for level in self._levels]
        own = self._pyramid(scales / divisors, (shifts - outer_shift) / divisors, factors)
        if self._image.stated.get(STEPS):
            own[STEPS] = steps(outer_scale, outer_shift)
        return {"name": self._name, "axes": self._axes, **own}


def _image_at(place: LabelPlace) -> Pyramid:
    image = labelled(place)
    if isinstance(image, Collection):
        raise InvalidValueError(
            f"{place.image} is a {image.kind} of images, but the result is one image. Name one, as "
            f"in {image.place(image.images[0]) / 'labels' / place.name}"
        )
    if not image.shapes:
        raise InvalidValueError(f"Cannot add labels to {place.image}: its first level is missing.")
    # Earlier versions state no scale, and a store of a later one may not hold labels of 0.5.
    if image.group.is_0_6 or not image.transformation("scale", len(image.shapes[0]), 0):
        raise InvalidValueError(
            f"Labels can be added only to OME-Zarr 0.4 or 0.5, which {place.image} is not. "
            f"Convert it first: pipeline run {place.image} NEW.ome.zarr"
        )
    return image


def _check_values(result: ImageSpec, *, is_from_image: bool) -> None:
    """Integers that another program has made count as labels, unless a step has changed them."""
    grey = [each for each in result.content.channels if each.kind == "intensity"]
    if grey and (is_from_image or any(each.is_filtered for each in grey)):
        what = "grey values"
    elif result.dtype.kind == "f":
        what = f"{result.dtype} values"
    else:
        return
    raise InvalidValueError(
        f"A label image holds labels or a mask as integers, but the result has {what}. End the "
        "steps with threshold and label. If the values are labels already, give --categorical and "
        "an integer --dtype."
    )

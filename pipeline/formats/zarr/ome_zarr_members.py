"""Carry the other members of an OME-Zarr store to the output: labels, tables and OME-XML."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from pipeline.core.axes import letter_of
from pipeline.core.geometry import Selection, Shape, ceil_div
from pipeline.formats.output_format import Copy, new_files
from pipeline.formats.pyramids import Derivation, LevelGeometry
from pipeline.formats.tiff import ome_xml
from pipeline.formats.tiff.ome_xml import Changes
from pipeline.formats.zarr import bioformats2raw, ome_zarr, zarr_input
from pipeline.formats.zarr.bioformats2raw import XML
from pipeline.formats.zarr.ome_zarr import Pyramid
from pipeline.formats.zarr.ome_zarr_groups import SCENE, Document, Group, shape_at, usual_scale
from pipeline.formats.zarr.ome_zarr_versions import STEPS
from pipeline.formats.zarr.plates import Collection
from pipeline.storage import Folder, Layout, Reader, output_layout, zarr_metadata
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.chunk_reader import ChunkReader
from pipeline.storage.layout import cropped, fitted
from pipeline.storage.reader import selected

ImageLevel = Mapping[str, tuple[int, int]]  # axis letter to (length, downsampling factor)


class _Array(NamedTuple):
    path: str
    source: Reader | None  # None for a level that is made from the one before
    level: LevelGeometry
    layout: Layout


@dataclass
class Members:
    zarr_format: Literal[2, 3]
    documents: dict[str, bytes] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    _arrays: list[_Array] = field(default_factory=list)
    _trees: dict[str, Folder] = field(default_factory=dict)  # copied file by file

    def derivations(self, folder: Folder) -> Iterator[Derivation]:
        before: list[ChunkFiles] = []
        for path, source, (shape, factors), layout in self._arrays:
            reader = source or ChunkReader(before.pop())
            files = new_files(folder / path, shape, reader.dtype, layout)
            before = [files]
            yield Derivation(reader, files, factors)

    def copies(self) -> Iterator[Copy]:
        for path, folder in self._trees.items():
            if folder.entry():
                yield Copy(folder.parent, folder.name, path)
            for entry in folder.entries():
                yield Copy(folder, entry.key, f"{path}/{entry.key}")

    def add_others(self, path: str, group: Group, names: list[str], changes: Changes) -> None:
        """Add members that are not images. They are dropped if the Zarr version changes."""
        is_old = bioformats2raw.is_old(group)
        for name in (name for name in names if name != "OME" and not (is_old and name == XML)):
            member = group.folder / name
            if group.zarr_format == self.zarr_format and not (group.is_0_6 and _has_0_6(member)):
                self._trees[f"{path}/{name}".lstrip("/")] = member
            else:
                self.dropped.append("the member " + f"{path}/{name}".lstrip("/"))
        if not path and (is_old or "OME" in names or not group.folder.can_list):
            if xml := bioformats2raw.xml_for_output(group):
                self.documents[f"OME/{XML}"] = renewed = changes.applied(xml)
                if renewed.count(b"SignificantBits") < xml.count(b"SignificantBits"):
                    self.dropped.append(ome_xml.BITS)
            if stated := Group.at(group.folder / "OME"):
                self.documents |= zarr_metadata.below("OME", stated.documents(self.zarr_format))

    def add_labels(self, name: str, pyramid: Pyramid, image: Sequence[ImageLevel]) -> None:
        """Add a label image with as many levels as its image, downsampling for missing ones."""
        shapes, ndim = pyramid.shapes, len(pyramid.shapes[0])
        axes = [with_type(axis, number) for number, axis in enumerate(pyramid.axes(ndim))]
        datasets, names = [], tuple(axis["name"] for axis in axes)
        for number in range(len(image)):
            if number < len(shapes):
                level = LevelGeometry(shapes[number], (1,) * ndim)
                part = pyramid.part.selection if pyramid.part else None
                source, like = _opened(pyramid.level(number), part)
                layout = output_layout(
                    like, level.shape, "", source.dtype, zarr_format=self.zarr_format
                )
                layout = dataclasses.replace(
                    layout, separator="/", dimension_names=names, attributes={}
                )
                ratios = usual_scale(shapes[0], level.shape)
                scale = pyramid.transformation("scale", ndim, number) or ratios
                shift = pyramid.transformation("translation", ndim, number)
            else:
                level = _next_level(level.shape, pyramid.letters(ndim), *image[number - 1 :][:2])
                scale = np.multiply(scale, level.factors).tolist()
                layout = fitted(layout, level.shape)
            path = f"labels/{name}/{number}"
            self._arrays.append(
                _Array(path, source if number < len(shapes) else None, level, layout)
            )
            self.documents |= zarr_metadata.below(
                path, zarr_metadata.array_documents(level.shape, source.dtype, layout)
            )
            datasets.append({"path": str(number), STEPS: _steps(scale, shift)})
        own = {"name": name, **pyramid.stated, "axes": axes, "datasets": datasets}
        if outer := own.get(STEPS):
            scale = pyramid.transformation("scale", ndim, None) or [1.0] * ndim
            if outer != (valid := _steps(scale, pyramid.transformation("translation", ndim, None))):
                own[STEPS] = valid
        else:
            own.pop(STEPS, None)
        self.dropped += pyramid.left_out()
        changes = {"multiscales": [own], "image-label": pyramid.group.ome.get("image-label", {})}
        path = f"labels/{name}"
        self.documents |= zarr_metadata.below(
            path, pyramid.group.documents(self.zarr_format, **changes)
        )
        while (path := path.rpartition("/")[0]) != "labels":
            self.documents |= zarr_metadata.below(
                path, zarr_metadata.new_group(self.zarr_format, {})
            )


def _steps(scale: list[float], shift: list[float] | None) -> list[Document]:
    both = {"scale": scale, "translation": shift}
    return [{"type": kind, kind: each} for kind, each in both.items() if each]


def _has_0_6(member: Folder) -> bool:
    """Return whether a member has metadata of version 0.6, which no output may hold."""
    if shape_at(member) or not (group := Group.at(member)):
        return False
    return group.is_0_6 or any(_has_0_6(member / name) for name in member.children())


def _opened(folder: Folder, part: Selection | None) -> tuple[Reader, Layout]:
    """Return a reader and an output layout for a stored level, or for a part of it."""
    source = zarr_input.plain_source(zarr_input.open_node(folder), folder)
    assert source.layout
    if part is None:
        return source.pixels, source.layout
    return selected(source.pixels, part), cropped(source.layout, part)


def _next_level(
    shape: Shape, letters: list[str], above: ImageLevel, below: ImageLevel
) -> LevelGeometry:
    """Return the labels' next level after `shape`, as the image goes from `above` to `below`."""
    steps = []
    for letter, length in zip(letters, shape, strict=True):
        if length == 1 or letter not in below:
            steps.append((length, 1))
        elif length == above[letter][0]:
            steps.append(below[letter])
        else:
            steps.append((ceil_div(length, below[letter][1]), below[letter][1]))
    return LevelGeometry(*zip(*steps, strict=True))


def with_type(axis: Document, number: int) -> Document:
    name = str(axis.get("name", f"dim_{number}"))
    kind = axis.get("type") or ome_zarr.AXIS_TYPES.get(letter_of(name) or "")
    axis = {key: value for key, value in axis.items() if key not in ome_zarr.AXIS_DETAILS}
    return axis | {"name": name} | ({"type": kind} if kind else {})


def of_image(
    pyramid: Pyramid,
    labels: Mapping[str, Pyramid],
    levels: Sequence[ImageLevel],
    zarr_format: Literal[2, 3],
    changes: Changes,
) -> Members:
    members = Members(zarr_format)

    def add_beside_labels(path: str, group: Group, names: list[str]) -> None:
        if pyramid.part:  # these describe the uncropped image
            members.dropped += [f"the member {path}/{name}" for name in names]
        else:
            members.add_others(path, group, names, Changes())

    if not pyramid.part:
        members.add_others("", pyramid.group, pyramid.other_members(), changes)
    for name, each in labels.items():
        members.add_labels(name, each, levels)
        add_beside_labels(f"labels/{name}", each.group, each.other_members())
    if labels and (group := Group.at(pyramid.group.folder / "labels")):
        own = group.documents(zarr_format, labels=list(labels))
        members.documents |= zarr_metadata.below("labels", own)
        add_beside_labels("labels", group, ome_zarr.other_members(group.folder, list(labels)))
    return members


def of_collection(collection: Collection, zarr_format: Literal[2, 3], changes: Changes) -> Members:
    """Return the members of a plate or a series, except its images and its root metadata."""
    members, known = Members(zarr_format), [*collection.images, *collection.groups]
    for path, group in collection.groups.items():
        start = f"{path}/".lstrip("/")
        below = [each[len(start) :] for each in known if each.startswith(start)]
        members.add_others(path, group, ome_zarr.other_members(group.folder, below), changes)
        members.dropped += [SCENE] * group.is_scene
        if path:
            members.documents |= zarr_metadata.below(path, group.documents(zarr_format))
    root = collection.groups[""]
    if bioformats2raw.is_old(root) and collection.kind == "series":
        # Without this list, layout 3 needs the images to be numbered from 0 with no gap.
        listing = Group(root.folder / "OME", zarr_format, {"series": list(collection.images)}, {})
        members.documents |= zarr_metadata.below("OME", listing.documents(zarr_format))
    return members

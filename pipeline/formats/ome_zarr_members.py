"""What an OME-Zarr store holds beside its images, on its way to an output: labels, tables, XML."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from pipeline.core.axes import letter_of
from pipeline.formats import ome_xml, ome_zarr, zarr_input
from pipeline.formats.ome_xml import Changes
from pipeline.formats.ome_zarr import Document, Group, Pyramid
from pipeline.formats.output_format import Copy, new_files
from pipeline.formats.plates import Collection
from pipeline.formats.pyramids import Derivation, Level, halvings
from pipeline.formats.source import Source
from pipeline.storage import Folder, Layout, output_layout, zarr_metadata
from pipeline.storage.chunk_files import ChunkFiles
from pipeline.storage.layout import fitted
from pipeline.storage.zarr_reader import ChunkReader

_XML = "METADATA.ome.xml"


class _Array(NamedTuple):
    path: str
    source: Source | None  # with none, it is made from the one before
    level: Level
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
            reader = source.pixels if source else ChunkReader(before.pop())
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
        """What we do not understand cannot be put into another version of Zarr."""
        for name in (name for name in names if name != "OME"):
            if group.zarr_format == self.zarr_format:
                self._trees[f"{path}/{name}".lstrip("/")] = group.folder / name
            else:
                self.dropped.append(f"{path}/{name}".lstrip("/"))
        if not path and ("OME" in names or not group.folder.can_list):
            folder = group.folder / "OME"
            if xml := folder.read(_XML, ome_xml.MOST_BYTES):
                self.documents[f"OME/{_XML}"] = changes.applied(xml)
            if stated := Group.at(folder):
                self.documents |= zarr_metadata.below("OME", stated.documents(self.zarr_format))

    def add_labels(self, name: str, pyramid: Pyramid, count: int) -> None:
        """They have to have `count` levels, as their image does."""
        shapes, ndim = pyramid.shapes, len(pyramid.shapes[0])
        axes = [_with_type(axis, number) for number, axis in enumerate(pyramid.axes(ndim))]
        datasets, names = [], tuple(axis["name"] for axis in axes)
        for number in range(count):
            if number < len(shapes):
                folder, level = pyramid.level(number), Level(shapes[number], (1,) * ndim)
                source = zarr_input.plain_source(zarr_input.open_node(folder), folder)
                layout = output_layout(
                    source.layout, level.shape, "", source.dtype, zarr_format=self.zarr_format
                )
                layout = dataclasses.replace(
                    layout, separator="/", dimension_names=names, attributes={}
                )
                ratios = ome_zarr.usual_scale(shapes[0], level.shape)
                scale = pyramid.transformation("scale", ndim, number) or ratios
                shift = pyramid.transformation("translation", ndim, number)
            else:
                sizes = [s * (a.get("type") == "space") for s, a in zip(scale, axes, strict=True)]
                level = next(halvings(level.shape, sizes))
                scale, layout = (
                    np.multiply(scale, level.factors).tolist(),
                    fitted(layout, level.shape),
                )
            path = f"labels/{name}/{number}"
            self._arrays.append(
                _Array(path, source if number < len(shapes) else None, level, layout)
            )
            self.documents |= zarr_metadata.below(
                path, zarr_metadata.new_array(level.shape, source.dtype, layout)[1]
            )
            steps = {"scale": scale, "translation": shift}
            stated = [{"type": kind, kind: each} for kind, each in steps.items() if each]
            datasets.append({"path": str(number), "coordinateTransformations": stated})
        own = {"name": name, **pyramid.stated, "axes": axes, "datasets": datasets}
        changes = {"multiscales": [own], "image-label": pyramid.group.ome.get("image-label", {})}
        path = f"labels/{name}"
        self.documents |= zarr_metadata.below(
            path, pyramid.group.documents(self.zarr_format, **changes)
        )
        while (path := path.rpartition("/")[0]) != "labels":
            self.documents |= zarr_metadata.below(
                path, zarr_metadata.new_group(self.zarr_format, {})
            )


def _with_type(axis: Document, number: int) -> Document:
    name = str(axis.get("name", f"dim_{number}"))
    kind = axis.get("type") or ome_zarr.AXIS_TYPES.get(letter_of(name) or "")
    return axis | {"name": name} | ({"type": kind} if kind else {})


def of_image(
    pyramid: Pyramid,
    labels: Mapping[str, Pyramid],
    levels: int,
    zarr_format: Literal[2, 3],
    changes: Changes,
) -> Members:
    members = Members(zarr_format)
    members.add_others("", pyramid.group, pyramid.other_members(), changes)
    for name, each in labels.items():
        members.add_labels(name, each, levels)
        members.add_others(f"labels/{name}", each.group, each.other_members(), Changes())
    if labels and (group := Group.at(pyramid.group.folder / "labels")):
        own = group.documents(zarr_format, labels=list(labels))
        members.documents |= zarr_metadata.below("labels", own)
        unlisted = ome_zarr.other_members(group.folder, list(labels))
        members.add_others("labels", group, unlisted, Changes())
    return members


def of_collection(collection: Collection, zarr_format: Literal[2, 3], changes: Changes) -> Members:
    """All but the images, and the file that opens the whole."""
    members, known = Members(zarr_format), [*collection.images, *collection.groups]
    for path, group in collection.groups.items():
        start = f"{path}/".lstrip("/")
        below = [each[len(start) :] for each in known if each.startswith(start)]
        members.add_others(path, group, ome_zarr.other_members(group.folder, below), changes)
        if path:
            members.documents |= zarr_metadata.below(path, group.documents(zarr_format))
    return members

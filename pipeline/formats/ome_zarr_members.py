"""What an OME-Zarr store holds beside its images, on its way to an output: labels, tables, XML."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from pipeline.axes import SPACE, letter_of
from pipeline.dtypes import DType
from pipeline.formats import ome_xml, ome_zarr, zarr_input
from pipeline.formats.ome_zarr import Document, Group, Pyramid
from pipeline.formats.plates import Collection
from pipeline.formats.product import Copy, new_files
from pipeline.formats.pyramids import Derivation
from pipeline.formats.source import Source
from pipeline.storage import Folder, Layout, metadata, output_layout

_XML = "METADATA.ome.xml"
_TYPES = {"t": "time", "c": "channel", **dict.fromkeys(SPACE, "space")}


@dataclass
class Members:
    zarr_format: Literal[2, 3]
    documents: dict[str, bytes] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    _arrays: dict[str, tuple[Source, Layout]] = field(default_factory=dict)  # encoded anew
    _trees: dict[str, Folder] = field(default_factory=dict)  # copied file by file

    def derivations(self, folder: Folder) -> Iterator[Derivation]:
        for path, (source, layout) in self._arrays.items():
            files = new_files(folder / path, source.shape, source.dtype, layout)
            yield Derivation(source.pixels, files, (1,) * len(source.shape))

    def copies(self) -> Iterator[Copy]:
        for path, folder in self._trees.items():
            if folder.entry():
                yield Copy(folder.parent, folder.name, path)
            for entry in folder.entries():
                yield Copy(folder, entry.key, f"{path}/{entry.key}")

    def add_others(self, path: str, group: Group, names: list[str], dtype: DType | None) -> None:
        """What we do not understand cannot be put into another version of Zarr."""
        for name in (name for name in names if name != "OME"):
            if group.zarr_format == self.zarr_format:
                self._trees[f"{path}/{name}".lstrip("/")] = group.folder / name
            else:
                self.dropped.append(f"{path}/{name}".lstrip("/"))
        if not path and ("OME" in names or not group.folder.can_list):
            folder = group.folder / "OME"
            if xml := folder.read(_XML, ome_xml.MOST_BYTES):
                self.documents[f"OME/{_XML}"] = ome_xml.with_dtype(xml, dtype) if dtype else xml
            if stated := Group.at(folder):
                self.documents |= metadata.below("OME", stated.documents(self.zarr_format))

    def add_labels(self, name: str, pyramid: Pyramid) -> None:
        ndim = len(pyramid.shapes[0])
        axes = [_with_type(axis, number) for number, axis in enumerate(pyramid.axes(ndim))]
        datasets = []
        for number, shape in enumerate(pyramid.shapes):
            folder, path = pyramid.level(number), f"labels/{name}/{number}"
            source = zarr_input.plain_source(zarr_input.open_node(folder), folder)
            layout = output_layout(
                source.layout, shape, "", source.dtype, zarr_format=self.zarr_format
            )
            names = tuple(axis["name"] for axis in axes)
            layout = dataclasses.replace(
                layout, separator="/", dimension_names=names, attributes={}
            )
            self._arrays[path] = source, layout
            self.documents |= metadata.below(
                path, metadata.new_array(shape, source.dtype, layout)[1]
            )
            ratios = [
                2.0 ** round(math.log2(n / m))
                for n, m in zip(pyramid.shapes[0], shape, strict=True)
            ]
            steps = {
                kind: pyramid.transformation(kind, ndim, number)
                for kind in ("scale", "translation")
            }
            steps["scale"] = steps["scale"] or ratios
            stated = [{"type": kind, kind: each} for kind, each in steps.items() if each]
            datasets.append({"path": str(number), "coordinateTransformations": stated})
        own = {"name": name, **pyramid.stated, "axes": axes, "datasets": datasets}
        changes = {"multiscales": [own], "image-label": pyramid.group.ome.get("image-label", {})}
        path = f"labels/{name}"
        self.documents |= metadata.below(path, pyramid.group.documents(self.zarr_format, **changes))
        while (path := path.rpartition("/")[0]) != "labels":
            self.documents |= metadata.below(path, metadata.new_group(self.zarr_format, {}))


def _with_type(axis: Document, number: int) -> Document:
    name = str(axis.get("name", f"dim_{number}"))
    kind = axis.get("type") or _TYPES.get(letter_of(name) or "")
    return axis | {"name": name} | ({"type": kind} if kind else {})


def of_image(pyramid: Pyramid, zarr_format: Literal[2, 3], dtype: DType) -> Members:
    members, labels = Members(zarr_format), pyramid.labels()
    members.add_others("", pyramid.group, pyramid.other_members(), dtype)
    for name, each in labels.items():
        members.add_labels(name, each)
    if labels and (group := Group.at(pyramid.group.folder / "labels")):
        own = group.documents(zarr_format, labels=list(labels))
        members.documents |= metadata.below("labels", own)
    return members


def of_collection(
    collection: Collection, zarr_format: Literal[2, 3], dtype: DType | None
) -> Members:
    """All but the images, and the file that opens the whole. `dtype` is theirs, if it is new."""
    members, known = Members(zarr_format), [*collection.images, *collection.groups]
    for path, group in collection.groups.items():
        start = f"{path}/".lstrip("/")
        below = [each[len(start) :] for each in known if each.startswith(start)]
        members.add_others(path, group, ome_zarr.other_members(group.folder, below), dtype)
        if path:
            members.documents |= metadata.below(path, group.documents(zarr_format))
    return members

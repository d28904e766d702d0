"""OME-Zarr stores of several images: plates, wells, and the series of bioformats2raw."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from pipeline.errors import InvalidValueError, NotFoundError
from pipeline.formats.source import Source, refuse_several
from pipeline.formats.zarr import zarr_input
from pipeline.formats.zarr.ome_zarr import Pyramid
from pipeline.formats.zarr.ome_zarr_groups import (
    LAYOUT,
    Document,
    Group,
    mapping,
    sequence,
    shape_at,
)
from pipeline.storage import Folder, waiting
from pipeline.storage.label_places import LABELS
from pipeline.storage.output import RECORD_ATTRIBUTE as RECORD
from pipeline.storage.places import inside
from pipeline.util.text import natural_key


@dataclass(frozen=True)
class Collection:
    kind: str
    images: tuple[str, ...]
    groups: dict[str, Group]  # the images' parent groups by path, with their metadata repaired
    notes: tuple[str, ...] = ()
    labels: str | None = None  # if set, each image stands for its label image of this name

    @classmethod
    def of(cls, root: Group) -> "Collection | None":
        if "plate" in root.ome:
            found = _plate(root)
        elif "well" in root.ome:
            well, images = _well(root)
            found = cls("well", tuple(images), {"": well})
        elif LAYOUT in root.ome:
            stated = Group.at(root.folder / "OME")
            paths = sequence(stated.ome.get("series")) if stated else []
            images = [_path(root, path) for path in paths] or _images_in(root.folder)
            found = cls("series", tuple(images), {"": root})
        elif root.is_scene:
            refuse_several(root.folder, "a scene of separate images", _images_of_scene(root))
        else:
            return None
        if not found.images:
            raise InvalidValueError(f"The {found.kind} {root.folder} holds no image.")
        return found

    @classmethod
    def of_labels(cls, place: Folder) -> "Collection | None":
        """Return the label images that PLATE/labels/NAME stands for, or None for another place."""
        root = Group.at(place.parent.parent) if place.parent.name == LABELS else None
        if not root or "multiscales" in root.ome or not (found := cls.of(root)):
            return None
        found = dataclasses.replace(found, labels=place.name)
        # Only the label images have records. That of the first stands for them all.
        record = mapping(_pyramid(root.folder, found.key(found.images[0])).group.others.get(RECORD))
        output = mapping(record.get("output")) | {"images": len(found.images)}
        others = root.others | {RECORD: record | {"output": output} if record else None}
        own = dataclasses.replace(found.groups[""], others=others)
        return dataclasses.replace(found, groups=found.groups | {"": own})

    @property
    def root(self) -> Folder:
        return self.groups[""].folder

    @property
    def folder(self) -> Folder:
        """The place that the collection is opened by."""
        return self.root / LABELS / self.labels if self.labels else self.root

    def key(self, path: str) -> str:
        """Return where one of `images` is stored within `root`."""
        return f"{path}/{LABELS}/{self.labels}" if self.labels else path

    def place(self, path: str) -> Folder:
        return self.root / self.key(path)

    def source(self, path: str) -> Source:
        return member_source(self.root, self.key(path))

    @cached_property
    def pixels(self) -> list[int]:
        """The number of pixels in each image. Raise an error if an image is missing.

        This reads only the shapes, which is far quicker than opening the images.
        """

        def count(path: str) -> int:
            first = _pyramid(self.root, self.key(path)).level(0)
            return math.prod(shape_at(first) or self.source(path).shape)

        return waiting.for_each(count, self.images, remote=self.folder.is_remote)

    def first(self) -> Source:
        source = self.source(self.images[0])
        metadata = dataclasses.replace(source.metadata, notes=source.metadata.notes + self.notes)
        return dataclasses.replace(source, metadata=metadata, collection=self)


def member_source(collection: Folder, path: str) -> Source:
    """Open one image of a plate or a series."""
    source = zarr_input.image_source(_pyramid(collection, path))
    return dataclasses.replace(source, name=str(collection / path))


def _pyramid(collection: Folder, path: str) -> Pyramid:
    group = Group.at(collection / path)
    if not (pyramid := group and Pyramid.of(group)):
        image, is_labels, name = path.partition(f"/{LABELS}/")
        if is_labels:
            raise NotFoundError(f"The image {collection / image} has no label image {name}.")
        raise InvalidValueError(f"{collection} lists the image {path}, which is not there.")
    return pyramid


def _path(group: Group, stated: object) -> str:
    if inside(group.folder, stated) == group.folder:
        raise InvalidValueError(f"{group.folder} lists itself as one of its members.")
    return "/".join(name for name in str(stated).split("/") if name not in ("", "."))


def _images_in(folder: Folder) -> list[str]:
    """Find the images of a group whose metadata does not list them."""

    def is_image(name: str) -> bool:
        return bool((group := Group.at(folder / name)) and "multiscales" in group.ome)

    if folder.can_list:
        return sorted(filter(is_image, folder.children()), key=natural_key)
    return list(itertools.takewhile(is_image, map(str, itertools.count())))


def _images_of_scene(root: Group) -> list[str]:
    """Return the images that a scene's transformations link, and any others that it holds."""
    steps = sequence(mapping(root.ome.get("scene")).get("coordinateTransformations"))
    ends = (mapping(mapping(step).get(key)) for step in steps for key in ("input", "output"))
    linked = [str(end["path"]) for end in ends if end.get("path")]
    return sorted({*linked, *_images_in(root.folder)}, key=natural_key)


def _well(group: Group) -> tuple[Group, list[str]]:
    group.check_version()
    stated = mapping(group.ome.get("well"))
    listed = [mapping(each) for each in sequence(stated.get("images"))]
    listed = listed or [{"path": name} for name in _images_in(group.folder)]
    images = {(path := _path(group, each.get("path"))): each | {"path": path} for each in listed}
    well = stated | {"images": list(images.values())}
    return dataclasses.replace(group, ome=group.ome | {"well": well}), list(images)


def _plate(root: Group) -> Collection:
    plate = dict(mapping(root.ome["plate"]))
    listed = {_path(root, mapping(w).get("path")): w for w in sequence(plate.get("wells"))}

    def read(path: str) -> tuple[Group, list[str]]:
        return _well(Group.at(root.folder / path) or Group(root.folder / path, 2, {}, {}))

    found = dict(
        zip(listed, waiting.for_each(read, listed, remote=root.folder.is_remote), strict=True)
    )
    wells = {path: group for path, (group, images) in found.items() if images}
    plate["wells"] = [listed[path] | _position(plate, path) for path in wells]
    acquisitions = [mapping(each).get("id") for each in sequence(plate.get("acquisitions"))]
    for well in wells.values() if len(acquisitions) == 1 else ():
        for image in well.ome["well"]["images"]:
            image.setdefault("acquisition", acquisitions[0])
    groups = {"": dataclasses.replace(root, ome=root.ome | {"plate": plate})}
    for row in {path.rpartition("/")[0] for path in wells} - {""}:
        groups[row] = Group.at(root.folder / row) or Group(root.folder / row, 2, {}, {})
    empty = [path for path in listed if path not in wells]
    return Collection(
        "plate",
        tuple(f"{path}/{image}" for path in wells for image in found[path][1]),
        groups | wells,
        (f"These wells hold no image, and are left out: {', '.join(empty)}.",) if empty else (),
    )


def _position(plate: Document, path: str) -> Document:
    """Return a well's path and indices, and add its row and column to `plate` if missing.

    Before version 0.4, a well had only a path.
    """
    position: Document = {"path": path}
    for kind, name in zip(("row", "column"), path.split("/"), strict=False):
        every = plate[f"{kind}s"] = [
            mapping(each) | {"name": str(mapping(each).get("name"))}
            for each in sequence(plate.get(f"{kind}s"))
        ]
        if name not in (each["name"] for each in every):
            every.append({"name": name})
        position[f"{kind}Index"] = [each["name"] for each in every].index(name)
    return position

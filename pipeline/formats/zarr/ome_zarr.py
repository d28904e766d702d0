"""An OME-Zarr image of version 0.1 to 0.6: its levels, its labels and its metadata."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipeline.core import units
from pipeline.core.axes import CHANNEL, SPACE, letter_of
from pipeline.core.geometry import Selection, Shape
from pipeline.core.metadata import ATTRIBUTES, POSITION, Metadata
from pipeline.errors import InvalidValueError
from pipeline.formats.source import UNUSABLE_POSITION
from pipeline.formats.zarr import ome_zarr_versions
from pipeline.formats.zarr.ome_zarr_groups import (
    SCENE,
    DamagedError,
    Document,
    Group,
    groups_above,
    mapping,
    sequence,
    shape_at,
    usual_scale,
)
from pipeline.formats.zarr.ome_zarr_transforms import parameter_paths
from pipeline.storage import Folder
from pipeline.storage.output import RECORD_ATTRIBUTE
from pipeline.storage.places import inside

__all__ = ["Document", "Group", "Pyramid", "mapping", "sequence"]

PYRAMID = "OME-Zarr's display settings"
LABELS, OTHERS = "labels", "the other members of the group, such as tables"

AXIS_TYPES = {"t": "time", CHANNEL: "channel", **dict.fromkeys(SPACE, "space")}
# What version 0.6 and its extensions may also say about an axis.
AXIS_DETAILS = {
    "longName": "the axes' long names",
    "orientation": "the axes' anatomical orientation",
    "discrete": "which axes are discrete",
}
_LETTERS = {kind: letter for letter, kind in AXIS_TYPES.items() if letter not in SPACE}


# A function that opens an image's labels. Those that cannot be placed on the image are None.
Labels = Callable[[], Mapping[str, "Pyramid | None"]]


class Part(NamedTuple):
    """The region of a pyramid that a crop has selected, and its cropped labels."""

    selection: Selection  # within the first stored level
    labels: Labels


@dataclass(frozen=True)
class Pyramid:
    """The levels of one image, from the one that was opened to the smallest."""

    group: Group
    stated: Document  # the entry of `multiscales`, in the terms of version 0.4
    datasets: tuple[Document, ...]
    part: Part | None = None
    dropped: tuple[str, ...] = ()  # what `stated` cannot express
    systems: ome_zarr_versions.Systems | None = None  # of version 0.6

    @classmethod
    def of(cls, group: Group, number: int = 0, first: int = 0) -> "Pyramid | None":
        """Return one of a group's pyramids from the level `first` on, or None if it has none."""
        group.check_version()
        if "multiscales" not in group.ome:
            return None
        if not _levels(group, number):
            raise InvalidValueError(f"The multiscales of {group.folder} name no level.")
        entry = group.ome["multiscales"][number]
        stated, dropped, systems = ome_zarr_versions.translated(group, entry, first)
        return cls(group, stated, tuple(stated["datasets"][first:]), None, dropped, systems)

    @classmethod
    def holding(cls, array: Folder) -> "Pyramid | None":
        """Return the pyramid from the level `array` on, or None. The array may be in a subgroup."""
        for group in groups_above(array, 2):
            for number in range(len(sequence(group.ome.get("multiscales")))):
                levels = []
                with contextlib.suppress(InvalidValueError):  # a path that leads outside
                    levels = _levels(group, number)
                if array in levels:
                    return cls.of(group, number, levels.index(array))
            if "version" in group.ome:  # An unknown version may list its levels in another way.
                group.check_version()
        return None

    def with_group(self, **changes: Any) -> "Pyramid":
        return dataclasses.replace(self, group=dataclasses.replace(self.group, **changes))

    def from_level(self, number: int) -> "Pyramid":
        return dataclasses.replace(self, datasets=self.datasets[number:])

    def level(self, number: int) -> Folder:
        return inside(self.group.folder, self.datasets[number]["path"])

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The shapes of the levels, up to the first that is missing."""
        if self.part:
            return (self.part.selection.shape,)
        found = [shape_at(self.level(0))]
        with contextlib.suppress(DamagedError):  # The smaller levels are made anew.
            for number in range(1, len(self.datasets)):
                found.append(shape_at(self.level(number)))
        found = list(itertools.takewhile(bool, found))
        return tuple(shape for shape in found if len(shape) == len(found[0]))

    def axes(self, ndim: int) -> list[Document]:
        """Return the axes. Before version 0.4 they had only names, and before 0.3 were tczyx."""
        stated = sequence(self.stated.get("axes")) or list("tczyx"[-ndim:])
        axes = [mapping(axis) or {"name": axis} for axis in stated]
        return axes if len(axes) == ndim else [{}] * ndim

    def letters(self, ndim: int) -> list[str]:
        """Return the letter of each axis, or its name if no letter corresponds to it."""
        return [letter_of(name) or name or "" for name in _names(self.axes(ndim))]

    def grid(self, ndim: int) -> list[tuple[float, float]]:
        """Return each axis's scale and translation at level 0, composed with the pyramid's own."""
        inner, outer = (
            zip(
                self.transformation("scale", ndim, level) or [1.0] * ndim,
                self.transformation("translation", ndim, level) or [0.0] * ndim,
                strict=True,
            )
            for level in (0, None)
        )
        return [(a * c, b * c + d) for (a, b), (c, d) in zip(inner, outer, strict=True)]

    def transformation(self, kind: str, ndim: int, level: int | None) -> list[float] | None:
        """Return a level's scale or translation, or the whole pyramid's if `level` is None."""
        holder = self.stated if level is None else self.datasets[level]
        for step in sequence(holder.get("coordinateTransformations")):
            with contextlib.suppress(LookupError, TypeError, ValueError):
                found = [float(number) for number in step[kind]]
                if len(found) == ndim and all(map(math.isfinite, found)):
                    return found
        return None

    def stretched(self, changes: Mapping[str, tuple[float, str | None]]) -> "Pyramid":
        """Return a rescaled pyramid. `changes` maps axis letters to a factor and a new unit."""
        ndim = len(self.shapes[0])
        axes = self.axes(ndim)
        own = [changes.get(str(letter_of(name)), (1.0, None)) for name in _names(axes)]
        factors = np.array([factor for factor, _ in own])

        def steps(level: int | None, scale: Any) -> Document:
            shift = np.multiply(self.transformation("translation", ndim, level) or 0, factors)
            both = {"scale": np.ones(ndim) * scale, "translation": shift}
            stated = [{"type": kind, kind: each.tolist()} for kind, each in both.items()]
            return {"coordinateTransformations": stated}

        datasets = []
        for level, shape in enumerate(self.shapes):
            scale = self.transformation("scale", ndim, level) or usual_scale(self.shapes[0], shape)
            datasets.append(self.datasets[level] | steps(level, factors * scale))
        axes = [
            a | ({"unit": unit} if unit else {}) for a, (_, unit) in zip(axes, own, strict=True)
        ]
        stated = self.stated | {"axes": axes}
        if "coordinateTransformations" in stated:
            stated |= steps(None, self.transformation("scale", ndim, None) or 1)
        return dataclasses.replace(self, stated=stated, datasets=tuple(datasets))

    def labels(self) -> Mapping[str, "Pyramid | None"]:
        if self.part:
            return self.part.labels()
        if not (group := Group.at(self.group.folder / "labels")):
            return {}
        found: dict[str, Pyramid | None] = {}
        for name in sequence(group.ome.get("labels")) or group.folder.children():
            image = Group.at(inside(group.folder, name))
            if image and (pyramid := Pyramid.of(image)) and pyramid.shapes:
                name = str(name).strip("/")
                found[name] = self._with_own_coordinates(pyramid, f"labels/{name}")
        return found

    def _with_own_coordinates(self, labels: "Pyramid", path: str) -> "Pyramid | None":
        """Since version 0.6, a transformation may lie between an image and its labels."""
        if self.systems is None:
            return labels
        stated = ome_zarr_versions.on_image(labels.stated, labels.systems, self.systems, path)
        if stated is None:
            return None
        return dataclasses.replace(labels, stated=stated, datasets=tuple(stated["datasets"]))

    def other_members(self) -> list[str]:
        stated = (sequence(mapping(each).get("datasets")) for each in self.group.ome["multiscales"])
        levels = [str(mapping(level).get("path")) for each in stated for level in each]
        parameters = parameter_paths(self.systems and self.systems.entry)
        return other_members(self.group.folder, [*levels, *parameters, "labels"])

    def left_out(self) -> list[str]:
        """Name what the entry says, and no output can."""
        axes = [mapping(axis) for axis in sequence(self.stated.get("axes"))]
        axes = [a | {"discrete": None} if a.get("type") == "channel" else a for a in axes]
        details = [name for key, name in AXIS_DETAILS.items() if any(a.get(key) for a in axes)]
        return [*self.dropped, *details]

    def metadata(self, plain: Metadata, shape: Shape) -> Metadata:
        """Return `plain`, the first level's array metadata, with the OME metadata added."""
        ndim, ome = len(shape), self.group.ome
        if self.systems and (count := len(self.stated["axes"])) != ndim:
            raise InvalidValueError(
                f"{self.level(0)} has {ndim} axes, but its metadata has {count}."
            )
        axes = self.axes(ndim)
        names = _names(axes)
        scales = list(filter(None, (self.transformation("scale", ndim, at) for at in (0, None))))
        sizes = [math.prod(each) for each in zip(*scales, strict=True)] or [None] * ndim
        stated = [(size, axis.get("unit")) for size, axis in zip(sizes, axes, strict=True)]
        times = (units.seconds(*each) for each, n in zip(stated, names, strict=True) if n == "t")
        channels = [mapping(each) for each in sequence(mapping(ome.get("omero")).get("channels"))]
        labels = tuple(str(each.get("label") or "") for each in channels)
        extras: Document = {**plain.extras, PYRAMID: self, **dict.fromkeys(self.left_out())}
        position = tuple(shift / (scale or 1) for scale, shift in self.grid(ndim))
        if any(self._has_unusable_translation(ndim, level) for level in (0, None)):
            position, extras[UNUSABLE_POSITION] = (), None
        if any(position):
            extras[POSITION] = None
        if Group.at(self.group.folder / "labels"):
            extras[LABELS] = None
        if self.other_members():
            extras[OTHERS] = None
        if self.group.others.keys() - {RECORD_ATTRIBUTE}:
            extras[ATTRIBUTES] = None
        if self.group.is_0_6 and self._is_in_a_scene():
            extras[SCENE] = None
        if len(ome["multiscales"]) > 1:
            extras["the group's other pyramids"] = None
        return dataclasses.replace(
            plain,
            format=f"OME-Zarr {ome.get('version') or self.stated.get('version') or ''}".strip(),
            names=names if all(names) else plain.names,
            spacing=tuple(units.Length.stated(*each) for each in stated),
            position=position if any(position) else None,
            interval=next(times, None),
            channels=labels if any(labels) else (),
            colours=tuple(colour(each.get("color")) for each in channels),
            categorical="image-label" in ome or self._is_listed_as_labels(),
            levels=self.shapes[1:],
            extras=extras,
        )

    def _has_unusable_translation(self, ndim: int, level: int | None) -> bool:
        """Return whether a translation is malformed, or is stored in a file that we cannot read."""
        holder = self.stated if level is None else self.datasets[level]
        steps = sequence(holder.get("coordinateTransformations"))
        is_stated = any(mapping(step).get("type") == "translation" for step in steps)
        return is_stated and self.transformation("translation", ndim, level) is None

    def _is_in_a_scene(self) -> bool:
        above = groups_above(self.group.folder.resolved(), 3)
        return self.group.is_scene or any(group.is_scene for group in above)

    def _is_listed_as_labels(self) -> bool:
        above = self.group.folder.parent
        group = Group.at(above) if above.name == "labels" else None
        return bool(group and "labels" in group.ome)


def _levels(group: Group, number: int) -> list[Folder]:
    """Return where the levels of one of a group's pyramids are. It is empty if it names none."""
    with contextlib.suppress(LookupError, TypeError):
        datasets = group.ome["multiscales"][number]["datasets"]
        return [inside(group.folder, level["path"]) for level in datasets]
    return []


def _names(axes: list[Document]) -> tuple[str | None, ...]:
    """Return the axis names, replacing an unrecognised one with the letter for its type."""
    known = [letter_of(axis.get("name")) for axis in axes]
    space = [i for i, axis in enumerate(axes) if axis.get("type") == "space"]
    spare = [letter for letter in "zyx"[-len(space) :] if letter not in known]
    names = []
    for index, (axis, letter) in enumerate(zip(axes, known, strict=True)):
        by_type = _LETTERS.get(str(axis.get("type")))
        if not letter and index in space and spare:
            by_type = spare.pop(0)
        names.append(axis.get("name") if letter or by_type in (None, *known) else by_type)
    return tuple(None if name is None else str(name) for name in names)


def other_members(folder: Folder, known: list[str]) -> list[str]:
    """Return a group's children, except its metadata and those that lead to a `known` path."""
    first = {path.strip("./").partition("/")[0] for path in known} | {"zarr.json", "Thumbs.db"}
    return [
        name
        for name in folder.children()
        if name not in first and not name.startswith((".", "weights-"))
    ]


def colour(value: object) -> str | None:
    found = re.fullmatch(r"#?([0-9a-fA-F]{6})", str(value))
    return found[1].upper() if found else None

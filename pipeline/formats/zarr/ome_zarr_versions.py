"""Translate an entry of `multiscales`, of any version, into the terms of version 0.4.

Those are a list of axes, and for each level a scale followed by a translation. The rest of the
package knows no others. An entry that is already in these terms is left as it is.
"""

import contextlib
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.formats.zarr import bioformats2raw
from pipeline.formats.zarr.ome_zarr_groups import Document, Group, mapping, sequence, shape_at
from pipeline.formats.zarr.ome_zarr_transforms import (
    Placement,
    UnusableError,
    identity,
    kind_of,
    named,
    placement,
)
from pipeline.storage import Folder
from pipeline.storage.places import inside
from pipeline.util.values import as_float, shown

STEPS, SYSTEMS = "coordinateTransformations", "coordinateSystems"


class Translated(NamedTuple):
    stated: Document
    dropped: tuple[str, ...] = ()  # what these terms cannot express
    systems: "Systems | None" = None  # of version 0.6


def translated(group: Group, entry: Document, first: int) -> Translated:
    """Translate an entry, and refuse it unless we understand the grid of its level `first`.

    The smaller levels are made anew, so one that we do not understand only loses its scale.
    """
    try:
        if SYSTEMS in entry:
            return Systems.of(group.folder, entry, first).translated(first)
        if group.is_0_6 and "axes" not in entry:
            raise UnusableError("it has no coordinate system")
        return _before_0_6(group.folder, bioformats2raw.completed(group, entry), first)
    except UnusableError as error:
        raise InvalidValueError(
            f"Cannot tell the axes and the pixel size of {group.folder}: {error}."
        ) from None


def on_image(
    labels: Document, own: "Systems | None", image: "Systems", path: str
) -> Document | None:
    """Move translated labels into the coordinate system that their image is translated to.

    `own` is the labels' systems, and `path` is their place in the image's group. Return None if we
    do not understand how the two are linked.
    """
    target, axes = image.target(), [mapping(axis) for axis in sequence(labels.get("axes"))]
    end, link = next(((e, s) for e, s in image.links() if e.path == path), (None, {}))
    is_identity = end is None or kind_of(link) == "identity"
    if is_identity and target.link and _meaning(axes) >= _meaning(image.axes[target.name]):
        return labels  # They have the same kind of calibration as the image.
    if end and own and end.name not in (None, own.target().name):
        return None
    if is_identity and not target.link:
        return labels
    names = [axis.get("name") for axis in image.axes[image.intrinsic]]
    with contextlib.suppress(ValueError):
        if is_identity:  # The labels may lack an axis, such as that of the channels.
            at = [names.index(axis.get("name")) for axis in axes]
            order, scale, shift = target.placement
            found = Placement(tuple(order[axis] for axis in at), scale[at], shift[at])
        else:
            found = image.along(link).inverse().then(target.placement)
        if len(found.order) == len(axes):
            datasets = [
                level | {STEPS: placement(steps, len(axes), image.folder).then(found).stated()}
                if (steps := _steps(level))
                else level
                for level in labels["datasets"]
            ]
            return labels | {"axes": image.axes_of(target.name, found), "datasets": datasets}
    return None


def _before_0_6(folder: Folder, entry: Document, first: int) -> Translated:
    def plain(holder: Document, level: Document) -> Document:
        steps = _steps(holder)
        if _is_plain(steps, len(sequence(entry.get("axes")))):
            return holder
        if _is_plain(steps, ndim := len(shape_at(inside(folder, level["path"])))):
            return holder
        found = placement(steps, ndim, folder)
        if found.order != tuple(range(ndim)):
            raise UnusableError(f"{', '.join(map(named, steps))} reorders the axes")
        return holder | {STEPS: found.stated()}

    datasets = list(entry["datasets"])
    for number, level in enumerate(datasets):
        datasets[number] = _without(level, STEPS)
        with contextlib.suppress(*[UnusableError] * (number != first)):
            datasets[number] = plain(level, level)
    # SpatialData follows a draft of 0.6, in which each of these leads to another coordinate system.
    steps = _steps(entry)
    further = [step for step in steps if "output" in step]
    if further and (len(steps) > 1 or not _is_plain(steps, len(sequence(entry.get("axes"))))):
        entry = entry | {STEPS: [step for step in steps if step not in further]}
    else:
        further = []
    entry = plain(entry, datasets[first]) | {"datasets": datasets}
    return Translated(entry, tuple(map(_dropped, further)))


def _is_plain(steps: list[Document], ndim: int) -> bool:
    """Return whether these are at most a scale and then a translation, each stated in full."""
    found = [(kind_of(step), step) for step in steps if kind_of(step) != "identity"]
    kinds = [kind for kind, _ in found]
    vectors = [[as_float(n) for n in sequence(step.get(kind))] for kind, step in found]
    return kinds in ([], ["scale"], ["translation"], ["scale", "translation"]) and all(
        len(each) == ndim and np.isfinite(np.array(each, float)).all() for each in vectors
    )


class _End(NamedTuple):
    """The input or the output of a transformation."""

    path: str  # of the group that defines the coordinate system; empty for the same one
    name: str | None

    @classmethod
    def of(cls, stated: object) -> "_End":
        if isinstance(stated, str):  # as in the drafts
            return cls(stated.strip("/"), None) if stated.startswith("labels/") else cls("", stated)
        end = mapping(stated)
        path = posixpath.normpath(str(end.get("path") or "."))
        return cls("" if path == "." else path, str(end["name"]) if end.get("name") else None)


class _Target(NamedTuple):
    """A coordinate system, and the way there from the intrinsic one."""

    name: str | None
    link: Document | None
    placement: Placement


@dataclass(frozen=True)
class Systems:
    """The coordinate systems of version 0.6.

    The levels lead to the intrinsic one, and further transformations from there to the others.
    """

    folder: Folder
    entry: Document
    axes: dict[str | None, list[Document]]  # by the name of the system
    intrinsic: str | None

    @classmethod
    def of(cls, folder: Folder, entry: Document, level: int) -> "Systems":
        axes: dict[str | None, list[Document]] = {
            str(each.get("name")): [mapping(axis) for axis in sequence(each.get("axes"))]
            for each in map(mapping, sequence(entry[SYSTEMS]))
        }
        name = _output(entry["datasets"][level])
        if name is None and len(axes) == 1:
            (name,) = axes
        if not axes.get(name):
            raise UnusableError(f"it does not define the coordinate system {shown(name)}")
        return cls(folder, entry, axes, name)

    def links(self) -> Iterator[tuple[_End, Document]]:
        """Yield the transformations to or from the intrinsic system, each with its other end."""
        for step in _steps(self.entry):
            ends = [_End.of(step.get("input")), _End.of(step.get("output"))]
            if (own := _End("", self.intrinsic)) in ends:
                yield ends[1 - ends.index(own)], step

    def along(self, step: Document) -> Placement:
        """Return one of the links as a transformation away from the intrinsic system."""
        found = placement([step], len(self.axes[self.intrinsic]), self.folder)
        return found if _End.of(step.get("input")) == ("", self.intrinsic) else found.inverse()

    def target(self) -> _Target:
        """Return the system that gives the pixels their size.

        That is the intrinsic one, unless it only counts pixels and another one says more.
        """
        own = self.axes[self.intrinsic]
        better = [
            (end.name, step)
            for end, step in self.links()
            if not end.path and _meaning(self.axes.get(end.name, [])) > _meaning(own)
        ]
        if not better:
            return _Target(self.intrinsic, None, identity(len(own)))
        if len(better) > 1:
            raise UnusableError(f"either {' or '.join(named(s) for _, s in better)} may give them")
        ((name, link),) = better
        if len(self.axes[name]) != len(own):
            raise UnusableError(f"{named(link)} changes the number of axes")
        return _Target(name, link, self.along(link))

    def axes_of(self, name: str | None, placed: Placement) -> list[Document]:
        """Return a system's axes, in the order of the array that is placed in it."""
        axes = [self.axes[name][axis] for axis in placed.order]
        return [_without(axis, "type") if axis.get("type") == "array" else axis for axis in axes]

    def translated(self, first: int) -> Translated:
        target, levels = self.target(), self.entry["datasets"]

        def placed(level: Document) -> Placement:
            ndim = len(self.axes[self.intrinsic])
            return placement(_steps(level), ndim, self.folder).then(target.placement)

        opened, datasets = placed(levels[first]), [{"path": level["path"]} for level in levels]
        for level, dataset in zip(levels, datasets, strict=True):
            with contextlib.suppress(UnusableError):
                is_alike = _steps(level) and _output(level) in (self.intrinsic, None)
                if is_alike and (found := placed(level)).order == opened.order:
                    dataset[STEPS] = found.stated()
        own = {"axes": self.axes_of(target.name, opened), "datasets": datasets}
        kept = [target.link, *(s for end, s in self.links() if end.path.startswith("labels/"))]
        dropped = tuple(_dropped(step) for step in _steps(self.entry) if step not in kept)
        return Translated(_without(self.entry, SYSTEMS, STEPS) | own, dropped, self)


def _meaning(axes: list[Document]) -> int:
    """Rank a system: 2 if it measures lengths, 1 if it tells its axes apart, and otherwise 0."""
    if any(Length.stated(1, axis.get("unit")) for axis in axes):
        return 2
    return any(axis.get("type") not in (None, "array") for axis in axes)


def _output(level: Document) -> str | None:
    """Return the name of the coordinate system that a level leads to."""
    return _End.of(steps[-1].get("output")).name if (steps := _steps(level)) else None


def _steps(holder: Document) -> list[Document]:
    if not isinstance(steps := holder.get(STEPS) or [], list):
        raise UnusableError(f"its {STEPS} are not a list")
    return [mapping(step) for step in steps]


def _dropped(step: Document) -> str:
    ends = (_End.of(step.get(key)) for key in ("input", "output"))
    start, end = (shown(each.path or each.name) for each in ends)
    return f"{named(step)} from the coordinate system {start} to {end}"


def _without(document: Document, *keys: str) -> Document:
    return {key: value for key, value in document.items() if key not in keys}

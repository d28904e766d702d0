"""The rules for ops that give an image new pixels along its axes, or take an axis away."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pipeline.core.axes import CHANNEL
from pipeline.core.geometry import Selection, Shape, whole
from pipeline.core.metadata import CHANNELS, COLOURS, LEVELS
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.formats.cf import frames
from pipeline.graph.metadata import (
    agreement,
    axes,
    channel_entries,
    channels,
    chunks,
    coordinates,
    editing,
    position,
    ranges,
    regridded_coordinates,
    spacing,
    variables,
)
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.regrids import Regrid
from pipeline.storage.layout import cropped


def after_crop(source: ImageSpec, selection: Selection) -> ImageSpec:
    """`source`, with the metadata and the layout of the selected part.

    The shape and the axes are still those of `source`. The op replaces them.
    """
    cut, spec = Cut(source, selection), source
    if selection.box != whole(source.shape) or selection.shape != source.shape:
        spec = ranges.without_statistics(spec) if cut.alters(source.axes) else spec
        for topic in (coordinates, position, channels, axes):
            spec = topic.after_crop(spec, cut)
    return dataclasses.replace(spec, layout=spec.layout and cropped(spec.layout, selection))


def after_regrid(
    source: ImageSpec, letters: str, matrix: Any, offset: Any, shape: Shape
) -> ImageSpec:
    """The spec of an image of `shape` on a new grid, in which every point keeps its place.

    Over the axes `letters`, an input index is `matrix @ output index + offset`, as for
    `scipy.ndimage.affine_transform`.
    """
    if editing.is_bare(source):
        return editing.bare(source, shape, source.axes)
    return _with_bands(Regrid.of(source, shape, letters, matrix, offset))


def after_deskew(
    source: ImageSpec, shape: Shape, spacing: Mapping[str, Length], first: Mapping[str, float]
) -> ImageSpec:
    """The spec of a deskewed image of `shape`, with a new `spacing` along some axes.

    The input's first pixel now lies at the index `first`, and keeps its place in the world.
    """
    if editing.is_bare(source):
        result = dataclasses.replace(editing.bare(source, shape, source.axes), spacing=spacing)
        return position.placed(result, tuple(0.0 - first.get(a, 0) for a in source.axes))
    source = dataclasses.replace(source, spacing={**spacing, **source.spacing})
    steps = dict.fromkeys(first, 1.0) | {a: size / source.spacing[a] for a, size in spacing.items()}
    letters, offset = "".join(steps), [-first.get(a, 0) * step for a, step in steps.items()]
    grid = Regrid.of(source, shape, letters, [*steps.values()], offset)
    result = _with_bands(dataclasses.replace(grid, skewed=letters))
    return dataclasses.replace(result, spacing={**result.spacing, **spacing})


def after_projection(source: ImageSpec, letter: str) -> ImageSpec:
    """The spec of an image in which all the planes along an axis have been merged into one."""
    kept = tuple(axis for axis, each in enumerate(source.axes) if each != letter)
    selection = Selection(whole(with_length(source, letter, 1)), kept)
    shape, letters = selection.shape, source.axes.replace(letter, "")
    if editing.is_bare(source):
        return editing.bare(source, shape, letters)
    dim, spec = variables.dimensions(source)[letter], source
    if letter == CHANNEL:
        spec = agreement.of_channels(spec)
    spec = _merging_bands(resized(spec, letter, 1), source)
    if letter == CHANNEL:
        items = channel_entries.of(spec)[0].items
        spec = channel_entries.given(naming_channels(spec), [channel_entries.Entry(items=items)])
    if frames.has_own_coordinates(source):
        along = (name for name, each in variables.of(source).items() if dim in each.dims)
        spec = variables.naming(spec, [name for name in along if name != dim])
    spec = after_crop(spec, selection)
    sizes = {a: size for a, size in source.spacing.items() if a != letter}
    stated = source.metadata.spacing
    left = spec.metadata.coordinates
    spec = editing.with_metadata(
        dataclasses.replace(spec, shape=shape, axes=letters, spacing=sizes),
        spacing=stated and selection.of_axes(stated),
        coordinates=left and {name: each for name, each in left.items() if name != dim},
        interval=None if letter == "t" else spec.metadata.interval,
    )
    return chunks.refitted(spec, source)


def with_length(spec: ImageSpec, letter: str, length: int) -> Shape:
    return tuple(length if a == letter else n for a, n in zip(spec.axes, spec.shape, strict=True))


def resized(spec: ImageSpec, letter: str, length: int) -> ImageSpec:
    """Give an axis another length, and no coordinates. The caller renews channels and bands."""
    if frames.has_own_coordinates(spec):
        dim = variables.dimensions(spec)[letter]
        kept = {name: each for name, each in variables.of(spec).items() if dim not in each.dims}
        spec = variables.replaced(spec, kept)
    return _regridded(Regrid.of(spec, with_length(spec, letter, length)))


def naming_channels(spec: ImageSpec) -> ImageSpec:
    """Name the channels' names and colours as dropped."""
    stated = {CHANNELS: spec.metadata.channels, COLOURS: spec.metadata.colours}
    return editing.naming(spec, (kind for kind, each in stated.items() if any(each)))


def _with_bands(grid: Regrid) -> ImageSpec:
    spec, letter = _regridded(grid), editing.band_letter(grid.source)
    if letter and grid.alters(letter):
        spec = _merging_bands(spec, grid.source, is_moved=True)
    return chunks.refitted(spec, grid.source)


def _merging_bands(spec: ImageSpec, source: ImageSpec, *, is_moved: bool = False) -> ImageSpec:
    """The user may have called GDAL's bands t or z. Their names are then no channel's."""
    letter = editing.band_letter(source)
    if not letter or not (is_moved or spec.length(letter) != source.length(letter)):
        return spec
    spec = agreement.of_bands(spec, source.length(letter), spec.length(letter))
    if CHANNEL in spec.axes:
        return spec
    return editing.with_metadata(naming_channels(spec), channels=(), colours=(), is_rgb=False)


def _regridded(grid: Regrid) -> ImageSpec:
    spec = grid.source
    if grid.alters(spec.axes.replace(CHANNEL, "")):
        spec = ranges.without_statistics(spec)
    elif grid.alters(CHANNEL):  # those of a band are left to follow their channel
        spec = editing.with_attributes(spec, ranges.other_than_statistics)
    for topic in (spacing, position, channels):
        spec = topic.after_regrid(spec, grid)
    spec = editing.naming(spec, [LEVELS] * bool(spec.metadata.levels))
    spec = editing.with_metadata(
        dataclasses.replace(spec, shape=grid.shape), levels=(), record=None
    )
    return regridded_coordinates.after_regrid(spec, grid)

"""The rules for ops that join images along an axis, or that give an image other channels."""

import dataclasses
from collections.abc import Sequence

from pipeline.core.axes import CHANNEL
from pipeline.core.metadata import POSITION
from pipeline.core.spec import ImageSpec
from pipeline.formats.cf import frames
from pipeline.formats.maps.georeference import GEO
from pipeline.graph.metadata import (
    agreement,
    axes,
    channel_entries,
    channels,
    chunks,
    editing,
    joined_coordinates,
    reshaping,
    variables,
)
from pipeline.graph.metadata.alignment import is_placed
from pipeline.graph.metadata.channel_entries import Entry


def after_stack(
    specs: Sequence[ImageSpec], letter: str, position: int, names: Sequence[str] | None = None
) -> ImageSpec:
    """The spec of images that are joined along an axis. The geometry is that of the first.

    If that has no position, it takes one from the others. If it lacks the axis, that is inserted at
    the index `position`. `names` replaces the names of the channels.
    """
    first, length = specs[0], sum(each.length(letter) for each in specs)
    if all(map(editing.is_bare, specs)):
        return _bare(first, letter, position, length, names if letter == CHANNEL else None)
    if not is_placed(first) and (placed := next(filter(is_placed, specs), None)):
        first = _placed_like(first, placed)
    spec = agreement.of_images([_with_axis(first, letter, position), *specs[1:]], letter)
    spec = reshaping.resized(spec, letter, length)
    spec = editing.naming(spec, (name for each in specs for name in each.metadata.untrue))
    spec = joined_coordinates.after_stack(spec, specs, letter)
    if letter == CHANNEL:
        entries = [entry for each in specs for entry in channel_entries.of(each)]
        if names is not None:
            entries = [e._replace(name=name) for e, name in zip(entries, names, strict=True)]
        spec = channel_entries.given(spec, entries)
    else:
        if letter == editing.band_letter(first):
            spec = agreement.of_bands(spec, first.length(letter), length)
        if first.channels and any(each.channels not in ((), first.channels) for each in specs):
            unnamed = [Entry(items=entry.items) for entry in channel_entries.of(spec)]
            spec = channel_entries.given(reshaping.naming_channels(spec), unnamed)
    return chunks.refitted(spec, first)


def _placed_like(spec: ImageSpec, placed: ImageSpec) -> ImageSpec:
    if spec.axes != placed.axes or frames.has_own_coordinates(placed):
        return editing.naming(spec, [POSITION])
    spec, stated = dataclasses.replace(spec, spacing=placed.spacing), placed.metadata
    spec = editing.with_metadata(spec, spacing=stated.spacing, position=stated.position)
    return editing.with_extra(spec, GEO, stated.extras[GEO]) if GEO in stated.extras else spec


def after_mixing(specs: Sequence[ImageSpec]) -> ImageSpec:
    """The first spec, for values that also come from the others, such as an index of two bands.

    If those have other names, it keeps only what all of them say of their values.
    """

    def name(spec: ImageSpec) -> object:
        return "".join(spec.channels) or getattr(spec.metadata.frame, "name", None)

    first = specs[0]
    alike = [each for each in specs if (each.axes, each.shape) == (first.axes, first.shape)]
    named = [each for each in alike if name(each)]
    if CHANNEL in first.axes or not name(first) or len(set(map(name, named))) < 2:
        return first
    return reshaping.after_projection(after_stack(named, CHANNEL, 0), CHANNEL)


def with_new_channels(
    spec: ImageSpec, position: int, count: int, names: Sequence[str] | None
) -> ImageSpec:
    """The spec of an image with `count` channels that are none of the input's.

    If the input has no channel axis, it is inserted at the index `position`.
    """
    if editing.is_bare(spec):
        return _bare(spec, CHANNEL, position, count, names)
    source, dim = spec, variables.name_for(spec, CHANNEL)
    spec = reshaping.naming_channels(channels.without_attributes(spec))
    spec = reshaping.resized(_with_axis(spec, CHANNEL, position), CHANNEL, count)
    if frames.has_own_coordinates(spec):
        given = variables.of(source)
        lost = [n for n, each in given.items() if channels.is_about_channels(n, each.dims, dim)]
        spec = variables.naming(spec, [name for name in lost if name != dim])
        spec = variables.replaced(
            spec, {n: v for n, v in variables.of(spec).items() if n not in lost}
        )
    entries = [Entry(name) for name in names or [""] * count]
    spec = agreement.of_bands(spec, 0, 0) if channel_entries.has_bands_as_channels(spec) else spec
    return chunks.refitted(channel_entries.given(spec, entries), source)


def _with_axis(spec: ImageSpec, letter: str, position: int) -> ImageSpec:
    return spec if letter in spec.axes else axes.inserted(spec, letter, position)


def _bare(
    spec: ImageSpec, letter: str, position: int, length: int, names: Sequence[str] | None
) -> ImageSpec:
    letters = spec.axes
    if letter not in letters:
        letters = letters[:position] + letter + letters[position:]
    shape = tuple(length if a == letter else spec.length(a) for a in letters)
    result = editing.bare(spec, shape, letters)
    return editing.with_metadata(result, channels=tuple(names)) if names else result

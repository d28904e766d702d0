"""The rules for ops that join images along an axis, or that give an image other channels."""

import dataclasses
from collections.abc import Sequence

from pipeline.core.axes import CHANNEL, space_of
from pipeline.core.metadata import POSITION
from pipeline.core.spec import ImageSpec
from pipeline.formats.cf import frames
from pipeline.formats.cf.datasets import DATASET
from pipeline.formats.maps.georeference import GEO, Georeference
from pipeline.formats.zarr.ome_zarr import PYRAMID
from pipeline.graph.metadata import (
    agreement,
    axes,
    channel_entries,
    channels,
    chunks,
    editing,
    joined_coordinates,
    regridded_coordinates,
    reshaping,
    variables,
)
from pipeline.graph.metadata.alignment import is_placed
from pipeline.graph.metadata.channel_entries import Entry
from pipeline.graph.metadata.position import has_own_position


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
    first = placed_like(first, specs[1:], ignoring=letter)
    spec = agreement.of_images([_with_axis(first, letter, position), *specs[1:]], letter)
    spec = reshaping.resized(spec, letter, length)
    spec = editing.naming(spec, (name for each in specs for name in each.metadata.untrue))
    spec = _with_shared_name(spec, specs) if frames.has_own_coordinates(spec) else spec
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
            spec = _without_channel_names(spec)
    return chunks.refitted(spec, first)


def _with_shared_name(spec: ImageSpec, parts: Sequence[ImageSpec]) -> ImageSpec:
    """A stack of the variables u and v is not called u."""

    def name(of: ImageSpec) -> object:
        dataset = of.metadata.extras.get(DATASET)
        return dataset.variable if dataset else getattr(of.metadata.frame, "name", None)

    if all(name(part) in (name(spec), None) for part in parts):
        return spec
    if dataset := spec.metadata.extras.get(DATASET):
        return editing.with_extra(spec, DATASET, dataclasses.replace(dataset, variable="image"))
    return editing.with_metadata(spec, frame=spec.metadata.frame.rename(None))


def after_broadcast(spec: ImageSpec, other: ImageSpec, letter: str, position: int) -> ImageSpec:
    """The spec of an image that is repeated along an axis of `other`, and takes its coordinates.

    If the image lacks the axis, that is inserted at the index `position`.
    """
    if editing.is_bare(spec) and editing.is_bare(other):
        return _bare(spec, letter, position, other.length(letter), None)
    source, name = spec, variables.dimensions(other)[letter]
    if letter not in spec.axes:
        is_free = name not in variables.dimensions(spec).values()
        spec = axes.inserted(spec, letter, position, name if is_free else None)
    spec = reshaping.resized(spec, letter, other.length(letter))
    return chunks.refitted(joined_coordinates.after_stack(spec, [other], letter), source)


def placed_like(spec: ImageSpec, others: Sequence[ImageSpec], *, ignoring: str = "") -> ImageSpec:
    """Give an image that states no place, or no place on a map, that of another on its grid.

    Along the axes `ignoring`, the others lie beside it, so it takes only their spacing.
    """

    def shared(other: ImageSpec) -> list[str]:
        own = (a for a in space_of(spec.axes) if a in other.axes)
        return [a for a in own if a in ignoring or spec.length(a) == other.length(a)]

    maps = [e for e in others if e.metadata.extras.get(GEO) and {*"yx"} <= {*shared(e)}]
    candidates = maps if is_placed(spec) else maps or [*filter(is_placed, others)]
    if spec.metadata.extras.get(GEO) or not (candidates := [*filter(shared, candidates)]):
        return spec
    placed = max(candidates, key=is_placed)
    letters, has_frame = shared(placed), frames.has_own_coordinates(spec)
    sizes = {a: placed.spacing[a] for a in letters if a in placed.spacing}
    result = dataclasses.replace(spec, spacing={**spec.spacing, **sizes})
    if is_placed(placed) < 2:
        return result
    is_beside = bool({*ignoring} & {*letters})
    if maps and not is_beside and is_placed(spec) < 2:
        return _on_the_map(result, placed.metadata.extras[GEO])
    if (
        maps
        or is_beside
        or has_frame
        or has_own_position(placed)
        or PYRAMID in spec.metadata.extras
    ):
        return editing.naming(result, [POSITION])
    starts = spec.position | {a: start for a, start in placed.position.items() if a in letters}
    position = tuple(starts.get(letter, 0.0) for letter in spec.axes)
    return editing.with_metadata(result, position=position, coordinates=None)


def _on_the_map(spec: ImageSpec, geo: Georeference) -> ImageSpec:
    """`spec` has the map's spacing already, which is then no longer one that the user has given."""
    spec = editing.with_metadata(editing.with_extra(spec, GEO, geo), coordinates=None)
    if frames.has_own_coordinates(spec):
        spec = variables.replaced(
            spec, regridded_coordinates.on_the_map(variables.of(spec), geo, spec)
        )
    if PYRAMID in spec.metadata.extras:  # Its scales follow only such a spacing.
        return spec
    stated = dict(zip(spec.axes, spec.metadata.spacing or (), strict=False))
    sizes = (spec.spacing.get(a) if a in "yx" else stated.get(a) for a in spec.axes)
    return editing.with_metadata(spec, spacing=tuple(sizes))


def after_mixing(specs: Sequence[ImageSpec]) -> ImageSpec:
    """The first spec, for values that also come from the others, such as an index of two bands.

    If those have other names, it keeps only what all of them say of their values.
    """

    def name(spec: ImageSpec) -> object:
        return "".join(spec.channels) or getattr(spec.metadata.frame, "name", None)

    first = specs[0]
    alike = [each for each in specs if (each.axes, each.shape) == (first.axes, first.shape)]
    named = [each for each in alike if name(each)]
    if any(_shifts_channels(first.channels, each.channels) for each in specs):
        return _without_channel_names(first)
    if CHANNEL in first.axes or not name(first) or len(set(map(name, named))) < 2:
        return first
    return reshaping.after_projection(after_stack(named, CHANNEL, 0), CHANNEL)


def _shifts_channels(names: Sequence[str], others: Sequence[str]) -> bool:
    """Whether a channel meets one of the others, as in the differences of neighbouring bands."""
    pairs = zip(names, others, strict=True) if len(names) == len(others) else ()
    return any(own != other and other in names for own, other in pairs)


def _without_channel_names(spec: ImageSpec) -> ImageSpec:
    unnamed = [Entry(items=entry.items) for entry in channel_entries.of(spec)]
    return channel_entries.given(reshaping.naming_channels(spec), unnamed)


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

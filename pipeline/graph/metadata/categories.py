"""What says that values are categories, and gives those their names and colours.

It stays through steps that only select values. `linear` with whole numbers renumbers it.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pipeline.core.holes import held
from pipeline.core.metadata import CATEGORICAL, PALETTE, TRANSPARENCY
from pipeline.core.spec import ImageSpec
from pipeline.formats.zarr import ome_zarr
from pipeline.graph.metadata import editing, effects
from pipeline.graph.metadata.editing import Attributes
from pipeline.graph.metadata.effects import Change, Kind

Renumbering = tuple[int, int]  # category n becomes a * n + b

_SAME: Renumbering = 1, 0
_FLAGS = "flag_values", "flag_masks", "flag_meanings", "flag_colors"
_LABEL_LISTS = {"colors": "the labels' colours", "properties": "the labels' properties"}
_MOST_COLOURS = 2**16


def after_steps(spec: ImageSpec, changes: Sequence[Change]) -> ImageSpec:
    if spec.is_categorical and not spec.content.of_kind("labels"):
        spec = dataclasses.replace(spec, is_categorical=False, was_categorical=True)
        spec = editing.naming(spec, [CATEGORICAL] * (PALETTE not in spec.metadata.extras))
    renumbering, letter = _renumbering(changes), editing.band_letter(spec)
    if any(changes):
        spec = editing.with_attributes(spec, lambda given: _flags(given, renumbering))
        spec = editing.with_gdal_items(
            spec,
            lambda item, band: _flags(item, _renumbering(effects.of_band(changes, band, letter))),
        )
    return _palette(_label_lists(spec, renumbering), renumbering)


def after_rounding(spec: ImageSpec) -> ImageSpec:
    def rule(given: Attributes) -> Attributes:
        listed = (editing.as_numbers(given.get(key, [])) or [] for key in _FLAGS[:2])
        do_fit = all(held(value, spec.dtype) is not None for each in listed for value in each)
        return given if do_fit else _flags(given, None)

    if spec.dtype != spec.content.origin and not spec.metadata.categorical:
        spec = editing.dropping(spec, PALETTE)  # a lookup table that spans the old dtype
    return editing.with_attributes(spec, rule)


def _renumbering(changes: Sequence[Change]) -> Renumbering | None:
    """None unless the categories survive, and have the same numbers in every channel."""
    found = set()
    for change in set(changes):
        scale, offset = _SAME
        for kind, a, b, *_ in change:
            if kind is Kind.LINEAR and a and a % 1 == b % 1 == 0:
                scale, offset = int(a) * scale, int(a) * offset + int(b)
            elif kind is not Kind.SELECTION:
                return None
        found.add((scale, offset))
    return found.pop() if len(found) == 1 else None


def _flags(given: Attributes, renumbering: Renumbering | None) -> Attributes:
    """The flags of the CF conventions. Bit masks cannot be renumbered."""
    if renumbering == _SAME:
        return given
    values = editing.as_numbers(given.get("flag_values"))
    if renumbering and values and "flag_masks" not in given:
        return given | {"flag_values": [renumbering[0] * n + renumbering[1] for n in values]}
    return {key: value for key, value in given.items() if key not in _FLAGS}


def _label_lists(spec: ImageSpec, renumbering: Renumbering | None) -> ImageSpec:
    """The `image-label` of an OME-Zarr label image."""
    pyramid = spec.metadata.extras.get(ome_zarr.PYRAMID)
    if not pyramid or "image-label" not in pyramid.group.ome or renumbering == _SAME:
        return spec
    stated = dict(editing.ome_of(spec, "image-label"))
    for key in (key for key in _LABEL_LISTS if key in stated):
        entries = [ome_zarr.mapping(each) for each in ome_zarr.sequence(stated.pop(key))]
        values = editing.as_numbers([each.get("label-value") for each in entries])
        if renumbering and values and spec.is_categorical:
            a, b = renumbering
            stated[key] = [each | {"label-value": a * each["label-value"] + b} for each in entries]
        else:
            spec = editing.naming(spec, [_LABEL_LISTS[key]])
    if spec.is_categorical:
        return editing.with_ome(spec, "image-label", stated)
    return editing.naming(editing.with_ome(spec, "image-label", None), [CATEGORICAL])


def _palette(spec: ImageSpec, renumbering: Renumbering | None) -> ImageSpec:
    """The palette of an indexed image. ImageJ's is a lookup table, which suits any values."""
    palette = spec.metadata.extras.get(PALETTE)
    if palette is None or not spec.metadata.categorical:
        return spec
    if not spec.is_categorical:  # only the mark stays, so that every output names it
        return editing.with_extra(spec, PALETTE, None)
    if renumbering is None or max(map(abs, renumbering)) > 2**31:
        return editing.dropping(editing.dropping(spec, PALETTE), TRANSPARENCY)
    if renumbering == _SAME:
        return spec
    places = renumbering[0] * np.arange(palette.shape[1]) + renumbering[1]
    do_fit = (places >= 0) & (places < _MOST_COLOURS)
    moved = np.zeros((3, places[do_fit].max(initial=0) + 1), palette.dtype)
    moved[:, places[do_fit]] = palette[:, do_fit]
    return editing.with_extra(spec, PALETTE, moved)

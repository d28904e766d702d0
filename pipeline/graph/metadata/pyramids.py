"""What a crop or a new grid does to an OME-Zarr image, and to the label images that go with it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.geometry import Selection, Shape, whole
from pipeline.core.metadata import POSITION
from pipeline.core.spec import ImageSpec
from pipeline.formats.source import UNUSABLE_POSITION
from pipeline.formats.zarr import ome_zarr
from pipeline.formats.zarr.ome_zarr import Document, Part, Pyramid
from pipeline.formats.zarr.ome_zarr_versions import STEPS
from pipeline.graph.metadata import editing
from pipeline.graph.metadata.crops import Cut
from pipeline.graph.metadata.regrids import Regrid
from pipeline.graph.metadata.spacing import tidy

_DEFAULT_PLANES = {"defaultZ": "z", "defaultT": "t"}
_SLACK = 1e-6  # of a pixel, for scales that were rounded


class _Axis(NamedTuple):
    stated: Document  # its name, type and unit
    scale: float
    shift: float


def after_crop(spec: ImageSpec, cut: Cut) -> ImageSpec:
    given: Pyramid = spec.metadata.extras[ome_zarr.PYRAMID]
    # Most crops are never saved as OME-Zarr, so the labels are opened only once they are needed.
    is_placed = UNUSABLE_POSITION not in spec.metadata.extras
    labels = functools.partial(_labels, given, cut.selection, spec.shape, is_placed=is_placed)
    part = _cropped(given, cut.selection, labels, is_placed=is_placed)
    spec = editing.with_extra(spec, ome_zarr.PYRAMID, part)
    spec = editing.without_extra(editing.dropping(spec, ome_zarr.OTHERS), POSITION)
    omero = editing.ome_of(spec, "omero")
    if shown := dict(ome_zarr.mapping(omero.get("rdefs"))):
        for key, letter in _DEFAULT_PLANES.items():
            if isinstance(plane := shown.get(key), int):
                span = cut.span(letter)
                shown[key] = span.index(plane) if plane in span else len(span) // 2
        spec = editing.with_ome(spec, "omero", omero | {"rdefs": shown})
    return spec


def after_regrid(spec: ImageSpec, grid: Regrid) -> ImageSpec:
    """`spec` has its new spacing and position already."""
    given: Pyramid = spec.metadata.extras[ome_zarr.PYRAMID]
    old, axes = dict(zip(spec.axes, _axes(given, len(spec.axes)), strict=True)), []
    for letter, size in zip(spec.axes, spec.metadata.spacing or [None] * len(old), strict=True):
        step, line = grid.step(letter), grid.line(letter)
        stated, scale, shift = old[letter]
        shift = shift + scale * line[0] if line and line[1] > 0 else 0.0
        units = [old[a].stated.get("unit") for a in step]
        if step.keys() == {letter}:
            scale = tidy(scale * abs(step[letter])) if grid.stretches(letter) else scale
        elif units and all(unit == units[0] for unit in units):
            scale = tidy(math.hypot(*(share * old[a].scale for a, share in step.items())))
            stated = _with_unit(stated, units[0])
        else:
            scale, stated = size.value if size else 1.0, _with_unit(stated, size and size.unit)
        axes.append(_Axis(stated, scale, shift))
    keeps_labels = not grid.alters(spec.axes.replace(CHANNEL, ""))
    spec = _with_axes(spec, axes, grid.shape, keeps_labels=keeps_labels)
    omero = editing.ome_of(spec, "omero")
    if shown := ome_zarr.mapping(omero.get("rdefs")):
        planes = {k: grid.length(a) // 2 for k, a in _DEFAULT_PLANES.items() if grid.moves(a)}
        spec = editing.with_ome(spec, "omero", omero | {"rdefs": shown | planes})
    return spec


def inserted(spec: ImageSpec, axis: int) -> ImageSpec:
    """Add the axis that `spec` has gained at this index."""
    if not (given := spec.metadata.extras.get(ome_zarr.PYRAMID)):
        return spec
    axes = _axes(given, len(spec.axes) - 1)
    axes.insert(axis, _Axis({"name": spec.axes[axis]}, 1.0, 0.0))
    return _with_axes(spec, axes, spec.shape, keeps_labels=True)


def with_step(spec: ImageSpec, letter: str, step: tuple[float, str] | None) -> ImageSpec:
    """Give an axis a scale with its unit, or none. It starts at the position of `spec`."""
    if not (given := spec.metadata.extras.get(ome_zarr.PYRAMID)):
        return spec
    axes, axis = _axes(given, len(spec.axes)), spec.axes.index(letter)
    scale, unit = step or (1.0, None)
    axes[axis] = _Axis(
        _with_unit(axes[axis].stated, unit), scale, scale * spec.position.get(letter, 0)
    )
    return _with_axes(spec, axes, spec.shape, keeps_labels=False)


def _axes(given: Pyramid, ndim: int) -> list[_Axis]:
    return [_Axis(a, *each) for a, each in zip(given.axes(ndim), given.grid(ndim), strict=True)]


def _with_unit(axis: Document, unit: object) -> Document:
    return {key: value for key, value in (axis | {"unit": unit}).items() if value is not None}


def _with_axes(
    spec: ImageSpec, axes: Sequence[_Axis], shape: Shape, *, keeps_labels: bool
) -> ImageSpec:
    """Make it a pyramid of one level, so that an output gets the default levels."""
    given: Pyramid = spec.metadata.extras[ome_zarr.PYRAMID]
    both = {"scale": [axis.scale for axis in axes], "translation": [axis.shift for axis in axes]}
    if UNUSABLE_POSITION in spec.metadata.extras:
        del both["translation"]
    level = given.datasets[0] | {STEPS: [{"type": kind, kind: n} for kind, n in both.items()]}
    stated = {key: value for key, value in given.stated.items() if key != STEPS}
    stated["axes"] = [axis.stated for axis in axes]
    labels = functools.partial(_for_any_channels, given) if keeps_labels else dict
    new = dataclasses.replace(
        given, stated=stated, datasets=(level,), part=Part(_all(shape), labels)
    )
    spec = spec if keeps_labels else editing.dropping(spec, ome_zarr.LABELS)
    spec = editing.without_extra(editing.dropping(spec, ome_zarr.OTHERS), POSITION)
    return editing.with_extra(spec, ome_zarr.PYRAMID, new)


def _all(shape: Shape) -> Selection:
    return Selection(whole(shape), tuple(range(len(shape))))


def _for_any_channels(image: Pyramid) -> dict[str, Pyramid | None]:
    """The first level of each label image, unless that has a plane for each channel."""

    def kept(labels: Pyramid) -> Pyramid | None:
        shape = labels.shapes[0]
        count = dict(zip(labels.letters(len(shape)), shape, strict=True)).get(CHANNEL, 1)
        return _cropped(labels, _all(shape)) if count == 1 else None

    return {name: labels and kept(labels) for name, labels in image.labels().items()}


def _cropped(
    given: Pyramid, selection: Selection, labels: ome_zarr.Labels = dict, *, is_placed: bool = True
) -> Pyramid:
    """A pyramid of one level, which is the selected part of the first."""
    ndim = len(selection.box)

    def transformations(level: int | None) -> Document:
        scale = np.array(given.transformation("scale", ndim, level) or [1.0] * ndim)
        shift = np.array(given.transformation("translation", ndim, level) or [0.0] * ndim)
        if level is not None:
            is_channel = [letter == CHANNEL for letter in given.letters(ndim)]
            shift += scale * np.where(is_channel, 0, [span.start for span in selection.box])
        both = {"scale": scale, "translation": shift} if is_placed else {"scale": scale}
        steps = [{"type": k, k: list(selection.of_axes(v.tolist()))} for k, v in both.items()]
        return {"coordinateTransformations": steps}

    stated = given.stated | {"axes": list(selection.of_axes(given.axes(ndim)))}
    if "coordinateTransformations" in stated:
        stated |= transformations(None)
    stored = given.part.selection.then(selection) if given.part else selection
    level = given.datasets[0] | transformations(0)
    return dataclasses.replace(given, stated=stated, datasets=(level,), part=Part(stored, labels))


def _labels(
    image: Pyramid, selection: Selection, shape: tuple[int, ...], *, is_placed: bool
) -> dict[str, Pyramid | None]:
    """The cropped labels. None of them can be matched to an image whose position is unknown."""

    def cropped(labels: Pyramid | None) -> Pyramid | None:
        own = _selection(labels, image, selection, shape) if labels and is_placed else None
        return _cropped(labels, own) if labels and own else None

    return {name: cropped(labels) for name, labels in image.labels().items()}


def _selection(
    labels: Pyramid, image: Pyramid, selection: Selection, shape: tuple[int, ...]
) -> Selection | None:
    """The labels' pixels that cover the selected ones of the image. None if there are none."""
    own_shape, letters = labels.shapes[0], image.letters(len(shape))
    own_grid, grid = labels.grid(len(own_shape)), image.grid(len(shape))
    box, kept = [], []
    for own, letter in enumerate(labels.letters(len(own_shape))):
        span, is_kept = range(length := own_shape[own]), True
        if letter in letters:
            axis = letters.index(letter)
            wanted, is_kept = selection.box[axis], axis in selection.kept
            if letter == CHANNEL:  # labels with another number of channels are for all of them
                span = wanted if length == shape[axis] else span
            elif length > 1:
                size, start = _placement(own_grid[own], length, grid[axis], shape[axis])
                span = _covering(wanted, size, start, length, is_kept=is_kept)
        if not span or (len(span) > 1 and not is_kept):
            return None
        box.append(span)
        kept += [own] * is_kept
    return Selection(tuple(box), tuple(kept))


def _placement(
    own: tuple[float, float], own_length: int, image: tuple[float, float], length: int
) -> tuple[float, float]:
    """The size of the labels' pixels and the place of their first edge, in the image's pixels."""
    (own_scale, own_shift), (scale, shift) = own, image
    size = own_scale / scale if own_scale * scale > 0 else length / own_length
    if own_shift and not math.isclose(own_shift, shift):
        return size, (own_shift - shift) / (scale or 1) + (1 - size) / 2
    # Labels without a translation of their own cover the image, even if their scale says otherwise.
    does_cover = abs(own_length * size - length) < max(size, 1)
    return size if does_cover else length / own_length, 0.0


def _covering(wanted: range, size: float, start: float, length: int, *, is_kept: bool) -> range:
    """The labels' pixels that overlap `wanted`. For an index, the one at its centre."""
    first, last = ((edge - start) / size for edge in (wanted.start, wanted.stop))
    if is_kept:
        span = range(math.floor(first + _SLACK), math.ceil(last - _SLACK))
    else:
        span = range(centre := math.floor((first + last) / 2), centre + 1)
    return range(max(span.start, 0), min(span.stop, length))

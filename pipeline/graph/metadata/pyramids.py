"""What a crop does to an OME-Zarr image and to the label images that go with it."""

import dataclasses
import functools
import math

import numpy as np

from pipeline.core.axes import CHANNEL
from pipeline.core.geometry import Selection
from pipeline.core.metadata import POSITION
from pipeline.core.spec import ImageSpec
from pipeline.formats.source import UNUSABLE_POSITION
from pipeline.formats.zarr import ome_zarr
from pipeline.formats.zarr.ome_zarr import Document, Part, Pyramid
from pipeline.graph.metadata import editing
from pipeline.graph.metadata.crops import Cut

_DEFAULT_PLANES = {"defaultZ": "z", "defaultT": "t"}
_SLACK = 1e-6  # of a pixel, for scales that were rounded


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

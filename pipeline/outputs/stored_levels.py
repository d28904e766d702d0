"""The pyramid levels of a finished output, with the graphs that should reproduce them.

Each graph uses the method that the output states, which we may no longer choose.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipeline.core.axes import CHANNEL, letter_of
from pipeline.formats import Source, open_source
from pipeline.formats.pyramids import SpecialChannels
from pipeline.formats.tiff import tiff_reader
from pipeline.formats.zarr.ome_zarr import PYRAMID, Pyramid, mapping
from pipeline.graph import Downsample, Node
from pipeline.outputs import levels
from pipeline.outputs.provenance import Record
from pipeline.storage import Folder, Reader
from pipeline.storage.reader import Rearranged


class StoredLevel(NamedTuple):
    reader: Reader
    graphs: list[Node]  # One of them makes it from the level before.


def of_output(source: Source, output: Folder, record: Record) -> Iterator[StoredLevel]:
    if source.metadata.group and (pyramid := source.metadata.extras.get(PYRAMID)):
        return _of_ome_zarr(source, pyramid)
    if source.metadata.levels and "TIFF" in str(record["output"].get("format")):
        return _of_tiff(source, output, record)
    return iter(())


def _of_ome_zarr(source: Source, pyramid: Pyramid) -> Iterator[StoredLevel]:
    above, names = source.reader, source.metadata.names or ()
    axis = next((n for n, name in enumerate(names) if letter_of(name) == CHANNEL), None)
    special = SpecialChannels.read(mapping(pyramid.stated.get("metadata")), axis)
    rule = pyramid.stated.get("type") == "mean", source.metadata.nodata, special
    for number in range(1, len(pyramid.datasets)):
        level = open_source(pyramid.level(number)).reader
        assert above and level
        scales = (
            pyramid.transformation("scale", len(level.shape), n) for n in (number, number - 1)
        )
        factors = tuple(
            round(a / b) if b else 1 for a, b in zip(*(each or () for each in scales), strict=True)
        )
        op = Downsample(above.shape, level.shape, factors, *rule)
        yield StoredLevel(level, [levels.on_stored(op, above)])
        above = level


def _of_tiff(source: Source, file: Folder, record: Record) -> Iterator[StoredLevel]:
    assert source.reader
    with source.reader.wrap_errors(), tiff_reader.parsed(file) as (tiff, _):
        axes, images = tiff.series[0].axes, _tiff_readers(file, tiff, 0)
        own = _tiff_readers(file, tiff, 1) if source.valid else []
        masks = [
            Rearranged(
                mask, tuple(n if a in "YX" else 1 for a, n in zip(axes, image.shape, strict=True))
            )
            for image, mask in zip(images, own, strict=bool(own))
        ]
    stated, factors = mapping(record.get("image")), tuple(1 + (a in "YX") for a in axes)
    flags, averages = stated.get("masks") or [False], not stated.get("categorical")
    for above, mask in itertools.pairwise(masks):
        special = SpecialChannels(masks=(0,) * all(flags))
        op = Downsample(above.shape, mask.shape, factors, averages, 0, special)
        yield StoredLevel(mask, [levels.on_stored(op, above)])
    nodata = source.metadata.nodata
    if masks and nodata is None and source.dtype.kind == "f":
        nodata = math.nan
    axis = next((n for n, letter in enumerate(axes) if letter in "CS"), None)
    maxima = tuple(itertools.compress(itertools.count(), flags))
    # A record does not say whether transparent pixels were holes if no step looked at them.
    specials = [SpecialChannels(axis, maxima, alpha) for alpha in {stated.get("alpha"), None}]
    for (image, level), valid in zip(
        itertools.pairwise(images), masks or itertools.repeat(None), strict=False
    ):
        rule = image.shape, level.shape, factors, averages, nodata
        ops = (Downsample(*rule, each, valid.shape if valid else None) for each in specials)
        yield StoredLevel(level, [levels.on_stored(op, image, valid) for op in ops])


def _tiff_readers(file: Folder, tiff: Any, series: int) -> list[Reader]:
    count, kind = len(tiff.series[series].levels), "The mask of level" if series else "Level"
    readers: list[Reader] = []
    for level in range(count):
        readers.append(tiff_reader.series_reader(file, tiff, (series,), [], 0, level))
        readers[-1].name = f"{kind} {level} of {file}"
    return readers

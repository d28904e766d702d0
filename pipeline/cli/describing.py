"""The command that says what an image is."""

import contextlib
import dataclasses
import math
from argparse import Namespace
from typing import Any

from pipeline.cli.running import given
from pipeline.cli.terminal import DONE, say, show_json
from pipeline.core.holes import NONE
from pipeline.core.metadata import NODATA_BY_BAND
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.errors import InvalidValueError
from pipeline.formats import Source, open_source
from pipeline.formats.ome_zarr import PYRAMID
from pipeline.formats.zarr_input import SeveralImagesError
from pipeline.graph import OpenOptions, opened
from pipeline.jobs.options import read_options
from pipeline.outputs import provenance
from pipeline.util.text import shape_text, size_text

_MOST_NAMED = 8


def info(arguments: Namespace) -> int:
    """describe an image"""
    options = read_options(given(arguments))
    try:
        source = open_source(arguments.input, arguments.variable, options.get("input_options"))
    except SeveralImagesError as error:
        if arguments.json:
            show_json({"members": error.members, "error": str(error)})
        else:
            for member in error.members:
                say("member", member)
        raise
    figures = _figures(source, arguments.axes)
    if arguments.json:
        show_json(figures)
    else:
        _say_all(figures)
    return DONE


def _figures(source: Source, axes: str | None) -> dict[str, Any]:
    metadata, layout, reader, shape = source.metadata, source.layout, source.reader, source.shape
    assert reader
    nodata = NONE if NODATA_BY_BAND in metadata.extras else None  # a note tells of those
    try:
        spec = opened(source, OpenOptions(axes, nodata=nodata)).spec
    except InvalidValueError:
        if axes is not None:
            raise
        spec = dataclasses.replace(ImageSpec.plain(shape, source.dtype, ""), metadata=metadata)
    spacing = metadata.spacing or (None,) * len(shape)
    pyramid, record = metadata.extras.get(PYRAMID), None
    with contextlib.suppress(InvalidValueError):  # the pixels are no worse for that
        record = provenance.read(metadata.record, reader.name)
    return {
        "format": metadata.format,
        "images": list(source.collection.images) if source.collection else None,
        "shape": shape,
        "axes": spec.axes or None,
        "spacing": [length and length.value for length in spacing],
        "units": [length and length.unit for length in spacing],
        "interval": metadata.interval,
        "dtype": source.dtype.name,
        "bytes": math.prod(shape) * source.dtype.itemsize,
        "channels": spec.channels,
        "alpha": metadata.alpha,
        "levels": [shape, *metadata.levels],
        "labels": list(pyramid.labels()) if pyramid else [],
        "chunks": reader.chunks,
        "shards": layout and layout.shards,
        "codec": metadata.codec,
        "fill": _plain(layout and layout.fill_value),
        "nodata": _plain(metadata.nodata if spec.nodata is None else spec.nodata),
        "mask": source.valid is not None,
        "categorical": metadata.categorical,
        "metadata": list(metadata.extras),
        "notes": spec.metadata.notes,
        "record": record,
    }


def _plain(number: Any) -> Any:
    """JSON has no NaN."""
    return str(number) if isinstance(number, float) and not math.isfinite(number) else number


def _say_all(figures: dict[str, Any]) -> None:
    say("format", figures["format"])
    if images := figures["images"]:
        more = ", ..." if len(images) > _MOST_NAMED else ""
        say("images", f"{len(images):,}: {', '.join(images[:_MOST_NAMED])}{more}. The first has:")
    say("shape", shape_text(figures["shape"]))
    say("axes", figures["axes"] or "not stated; give --axes")
    if any(figures["spacing"]):
        lengths = map(Length.stated, figures["spacing"], figures["units"])
        say("spacing", ", ".join(str(length or "none") for length in lengths))
    if figures["interval"]:
        say("interval", f"{figures['interval']:g} s")
    say("dtype", figures["dtype"] + ", categorical" * figures["categorical"])
    say("size", f"{size_text(figures['bytes'])} decoded")
    for key in ("channels", "labels"):
        if figures[key]:
            say(key, ", ".join(figures[key]))
    say("levels", ", ".join(map(shape_text, figures["levels"])))
    say("chunks", shape_text(figures["chunks"]))
    if "Zarr" in figures["format"]:
        say("shards", shape_text(figures["shards"]) if figures["shards"] else "none")
        say("fill", figures["fill"])
    say("codec", figures["codec"])
    nodata = "none" if figures["nodata"] is None else figures["nodata"]
    say("nodata", f"{nodata}{'; it has a mask' * figures['mask']}")
    if figures["metadata"]:
        say("also", "; ".join(figures["metadata"]))
    if figures["record"]:
        say_record(figures["record"])
    for note in figures["notes"]:
        say("note", note)


def say_record(record: provenance.Record) -> None:
    release, device = record.get("software", {}).get("halo-pipeline"), record["device"].get("name")
    say("made", f"{record.get('finished')} by halo-pipeline {release} on {device}")
    say("input", record["input"].get("path") or "an array in memory")
    for step in record["steps"]:
        say("step", provenance.step_text(step))

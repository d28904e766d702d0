"""The command `info`, which describes an image."""

import contextlib
import dataclasses
import math
from argparse import Namespace
from typing import Any

from pipeline.cli.running import given_options
from pipeline.cli.terminal import DONE, say, show_json
from pipeline.core.holes import NONE
from pipeline.core.metadata import NODATA_BY_BAND
from pipeline.core.spec import ImageSpec
from pipeline.core.units import Length
from pipeline.diagnostics.report import found_text
from pipeline.errors import InvalidValueError
from pipeline.formats import Source, open_source
from pipeline.formats.source import SeveralImagesError
from pipeline.formats.zarr.ome_zarr import PYRAMID
from pipeline.graph import OpenOptions, opened
from pipeline.jobs.options import read_options
from pipeline.outputs import provenance, recorded_steps
from pipeline.util.text import shape_text, size_text

_MAX_IMAGES_LISTED = 8


def info(arguments: Namespace) -> int:
    options = read_options(given_options(arguments))
    try:
        source = open_source(
            arguments.input,
            arguments.variable,
            options.get("input_options"),
            allow_external=bool(arguments.allow_external),
            axes=arguments.axes,
        )
    except SeveralImagesError as error:
        if arguments.json:
            show_json({"members": error.members, "error": str(error)})
        else:
            for member in error.members:
                say("member", member)
        raise
    facts = _description(source, arguments.axes)
    if arguments.json:
        show_json(facts)
    else:
        _print_description(facts)
    return DONE


def _description(source: Source, axes: str | None) -> dict[str, Any]:
    metadata, layout, reader, shape = source.metadata, source.layout, source.reader, source.shape
    assert reader
    # If the bands have different nodata values, open the image without any. A note reports them.
    nodata = NONE if NODATA_BY_BAND in metadata.extras else None
    try:
        spec = opened(source, OpenOptions(axes, nodata=nodata)).spec
    except InvalidValueError:
        if axes is not None:
            raise
        spec = dataclasses.replace(ImageSpec.plain(shape, source.dtype, ""), metadata=metadata)
    spacing = metadata.spacing or (None,) * len(shape)
    pyramid, record = metadata.extras.get(PYRAMID), None
    with contextlib.suppress(InvalidValueError):  # A damaged record does not affect the rest.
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
        "fill": _for_json(layout and layout.fill_value),
        "nodata": _for_json(metadata.nodata if spec.nodata is None else spec.nodata),
        "mask": source.valid is not None,
        "categorical": metadata.categorical,
        "metadata": list(metadata.extras),
        "notes": spec.metadata.notes,
        "record": record,
    }


def _for_json(number: Any) -> Any:
    """Return NaN and the infinities as text, because JSON has no such numbers."""
    return str(number) if isinstance(number, float) and not math.isfinite(number) else number


def _print_description(facts: dict[str, Any]) -> None:
    say("format", facts["format"])
    if images := facts["images"]:
        more = ", ..." if len(images) > _MAX_IMAGES_LISTED else ""
        listed = ", ".join(images[:_MAX_IMAGES_LISTED])
        say("images", f"{len(images):,}: {listed}{more}. The first has:")
    say("shape", shape_text(facts["shape"]))
    say("axes", facts["axes"] or "not stated; give --axes")
    if any(facts["spacing"]):
        lengths = map(Length.stated, facts["spacing"], facts["units"])
        say("spacing", ", ".join(str(length or "none") for length in lengths))
    if facts["interval"]:
        say("interval", f"{facts['interval']:g} s")
    say("dtype", facts["dtype"] + ", categorical" * facts["categorical"])
    say("size", f"{size_text(facts['bytes'])} decoded")
    for key in ("channels", "labels"):
        if facts[key]:
            say(key, ", ".join(facts[key]))
    say("levels", ", ".join(map(shape_text, facts["levels"])))
    say("chunks", shape_text(facts["chunks"]))
    if "Zarr" in facts["format"]:
        say("shards", shape_text(facts["shards"]) if facts["shards"] else "none")
        say("fill", facts["fill"])
    say("codec", facts["codec"])
    nodata = "none" if facts["nodata"] is None else facts["nodata"]
    say("nodata", f"{nodata}{'; it has a mask' * facts['mask']}")
    if facts["metadata"]:
        say("also", "; ".join(facts["metadata"]))
    if facts["record"]:
        say_record(facts["record"])
    for note in facts["notes"]:
        say("note", note)


def say_record(record: provenance.Record) -> None:
    """Print how an output was made, from its provenance record."""
    release, device = record.get("software", {}).get("halo-pipeline"), record["device"].get("name")
    say("made", f"{record.get('finished')} by halo-pipeline {release} on {device}")
    say("input", record["input"].get("path") or "an array in memory")
    for name, other in record.get("with", {}).items():
        say("with", f"{name}={other.get('path') or 'an array in memory'}")
    for each in record.get("found", ()):
        say("found", found_text(each))
    for step in record["steps"]:
        say("step", recorded_steps.step_text(step))

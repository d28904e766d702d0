"""Whether an output is whole, and is what its record says that it is."""

import itertools
import math
import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from pipeline import api, provenance
from pipeline.errors import InvalidValueError, PipelineError, ReadError
from pipeline.geometry import Box, Shape, box_text, cells, grown, shape_of
from pipeline.provenance import ATTRIBUTE, Record
from pipeline.runtime import ledger
from pipeline.runtime.recompute import Recomputation
from pipeline.storage import Disk, Folder, Reader, Source, locate, open_source
from pipeline.storage.listing import Listing
from pipeline.text import plural

SAMPLES = 16
_SAMPLE_PIXELS = 2**16
_PIECE_BYTES = 2**26
_MOST_ABSENT = 2000  # files that are looked into when some are missing
_AT_ONCE = 256


@dataclass
class Findings:
    record: Record
    files: int = 0
    samples: int = 0
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def verify(
    output: Folder, given: Folder | None, samples: int, on_progress: Callable[[int, int], None]
) -> Findings:
    """`given` is where the input is now, if not where the record says."""
    source = open_source(output)
    reader, layout = source.reader, source.layout
    assert reader and reader.files and layout
    if ATTRIBUTE not in layout.attributes:
        raise InvalidValueError(f"{output} has no record of how it was made, so none to check.")
    findings = Findings(provenance.read(layout.attributes[ATTRIBUTE], output))
    if not any(codec.startswith(("crc", "gzip")) for codec in findings.record["output"]["codecs"]):
        findings.notes.append("Its chunks have no checksums, so a flipped bit can go unnoticed.")
    again = _recomputation(findings, reader, output, given) if samples else None

    listing = Listing(reader.files, output.entries(), stamped=False)
    findings.files = len(listing)
    _read_all(findings, reader, listing, on_progress)
    if (expected := findings.record.get("files")) != len(listing):
        findings.faults.append(f"It has {plural(len(listing), 'file')}, but had {expected}.")
        if again:
            findings.faults += _missing(reader, listing, again)
    if again:
        tile = findings.record.get("tile") or reader.files.unit
        for box in itertools.islice(_sample_boxes(reader.shape, tile), samples):
            findings.samples += 1
            if (fault := _compare(reader, again, box)) and fault not in findings.faults:
                findings.faults.append(fault)
    return findings


def _recomputation(
    findings: Findings, reader: Reader, output: Folder, given: Folder | None
) -> Recomputation | None:
    record = findings.record
    stated = record["input"]
    steps = provenance.steps_of(record, output)
    if steps is None or not (given or stated.get("files")):
        cause = "a step was a Python function" if steps is None else "its input was not a path"
        findings.notes.append(f"No pixel was recomputed, since {cause}.")
        return None
    try:
        image = api.open(given or _find_input(record, output), axes=record["axes"])._with(steps)
    except PipelineError as error:
        raise type(error)(
            f"{error} Say where it is with --input, or only read the chunks with --samples 0."
        ) from None
    source: Source = image._source
    if (source.shape, source.dtype.name) != (reader.shape, stated.get("dtype")):
        raise InvalidValueError(f"{output} was not made from an input of this shape and dtype.")
    if stated.get("files") != provenance.stamp(source, ledger.input_listing(source)):
        findings.notes.append("The input's files have been copied or changed since it was made.")
    same_back_end = record["device"].get("backend") == "cpu"
    return Recomputation(source, image._steps, image.axes, reader.dtype, same_back_end)


def _find_input(record: Record, output: Folder) -> Folder:
    """The two may have been moved together."""
    stated, real = record["input"], output.resolved()
    if isinstance(real, Disk) and stated.get("relative"):
        nearby = locate(stated["relative"], real.path.parent)
        if nearby.exists():
            return nearby
    return locate(stated["path"])


def _read_all(
    findings: Findings, reader: Reader, listing: Listing, on_progress: Callable[[int, int], None]
) -> None:
    files = reader.files
    assert files
    piece = grown(files.chunks, files.unit, _PIECE_BYTES // files.dtype.itemsize)

    def read(number: int) -> str | None:
        try:
            for box in cells(files.cell(number), piece):
                reader.read(box, np.empty(shape_of(box), reader.dtype))
        except ReadError as error:
            return str(error)
        return None

    size, done = math.prod(map(min, files.unit, files.shape)), 0
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 32)) as pool:
        for start in range(0, len(listing), _AT_ONCE):
            for fault in pool.map(read, listing.numbers[start : start + _AT_ONCE].tolist()):
                findings.faults += [fault] if fault else []
                on_progress((done := done + size), len(listing) * size)


def _missing(reader: Reader, listing: Listing, again: Recomputation) -> Iterator[str]:
    """A file of nothing but the fill value is never written, so its absence proves nothing."""
    files, present = reader.files, set(listing.numbers.tolist())
    assert files
    absent = (number for number in range(math.prod(files.counts)) if number not in present)
    for cell in map(files.cell, itertools.islice(absent, _MOST_ABSENT)):
        sides = _sample_shape(shape_of(cell), _SAMPLE_PIXELS // 16)
        middle = tuple(s[(len(s) - n) // 2 :][:n] for s, n in zip(cell, sides, strict=True))
        if _compare(reader, again, middle):
            yield f"{files.folder / files.key(cell)} is missing."


def _compare(reader: Reader, again: Recomputation, box: Box) -> str | None:
    found = np.empty(shape_of(box), reader.dtype)
    try:
        reader.read(box, found)
        wrong = again.wrong(box, found)
    except ReadError as error:
        return str(error)
    if not wrong.any():
        return None
    assert reader.files
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    key = reader.files.key(tuple(span[int(i) :] for span, i in zip(box, first, strict=True)))
    return (
        f"In {box_text(box)}, {plural(int(wrong.sum()), 'pixel')} differ from the recomputed "
        f"ones; the first is in {reader.files.folder / key}."
    )


def _sample_shape(shape: Shape, pixels: int) -> Shape:
    """As near to a cube as `shape` allows."""
    sides = list(shape)
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        sides[axis] = min(shape[axis], max(round(pixels ** (1 / (len(shape) - done))), 2))
        pixels //= sides[axis]
    return tuple(sides)


def _sample_boxes(shape: Shape, tile: Shape) -> Iterator[Box]:
    """The image's first and last corner, then in turn a place where tiles meet and any place."""
    if not all(shape):
        return
    sides, rng = _sample_shape(shape, _SAMPLE_PIXELS), random.Random(0)

    def around(centre: Shape) -> Box:
        starts = (
            max(min(c - s // 2, n - s), 0) for c, s, n in zip(centre, sides, shape, strict=True)
        )
        return tuple(range(start, start + side) for start, side in zip(starts, sides, strict=True))

    yield around((0,) * len(shape))
    if sides == shape:
        return
    yield around(shape)
    while True:
        steps = zip(tile, shape, strict=True)
        yield around(tuple(rng.choice(range(t, n, t) or range(n)) for t, n in steps))
        yield around(tuple(map(rng.randrange, shape)))

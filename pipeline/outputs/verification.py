"""Check that an output is complete and matches its record."""

import copy
import dataclasses
import itertools
import json
import math
import os
import random
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from pipeline.core.axes import letters
from pipeline.core.geometry import (
    Box,
    Shape,
    box_text,
    ceil_div,
    cells,
    contains,
    grown,
    shape_of,
    size_of,
    whole,
)
from pipeline.core.holes import NONE, held
from pipeline.errors import InvalidValueError, PipelineError, ReadError
from pipeline.formats import Source, open_source
from pipeline.formats.opening import holding_file
from pipeline.formats.planes.stacks import planes_like
from pipeline.formats.source import SeveralImagesError
from pipeline.formats.zarr.ome_zarr import mapping
from pipeline.graph import Node, OpenOptions, opened, origin
from pipeline.graph.evaluate import compute_box, demands
from pipeline.outputs import provenance, recorded_steps, stored_levels
from pipeline.outputs.job_input import JobInput
from pipeline.outputs.provenance import ATTRIBUTE, Record
from pipeline.outputs.recompute import Recomputation
from pipeline.outputs.recorded_steps import CROP
from pipeline.outputs.stored_levels import StoredLevel
from pipeline.steps import Iterate, catalogue
from pipeline.steps.deconvolution import Deconvolve
from pipeline.steps.objects import ObjectStep
from pipeline.steps.step import INPUT
from pipeline.storage import Disk, Folder, Reader, locate
from pipeline.storage.faults import wrap_errors
from pipeline.storage.listing import Listing
from pipeline.storage.reader import Rearranged
from pipeline.util.text import plural

SAMPLES = 16
_SAMPLE_PIXELS, _SAMPLE_INPUT = 2**16, 2**24
_MOST_WINDOW = 2**28  # pixels; with more, the samples could take longer than the job did
_PIECE_BYTES = 2**26
_MOST_ABSENT = 2000  # how many absent chunk files are checked against the input
_AT_ONCE = 256
_ON_OBJECTS = [name for name, step in catalogue().items() if issubclass(step, ObjectStep)]

Moved = Mapping[str, Folder]  # where inputs are now, by the names that steps know them by


@dataclass
class Findings:
    record: Record
    files: int = 0
    samples: int = 0
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def verify(
    output: Folder, moved: Moved, samples: int, on_progress: Callable[[int, int], None]
) -> Findings:
    """Verify an output. `moved` has the inputs that are no longer where its record says."""
    source = open_source(output)
    if not (collection := source.collection):
        return _verify(source, output, moved, samples, on_progress)
    findings = Findings(_record(collection.groups[""].others.get(ATTRIBUTE), output))
    if len(collection.images) != (count := findings.record["output"].get("images")):
        findings.faults.append(
            f"It has {plural(len(collection.images), 'image')}, but had {count}."
        )
    size, some = math.prod(source.shape), ceil_div(samples, len(collection.images))
    for number, path in enumerate(collection.images, 1):
        try:
            places = {n: each / path if n == INPUT else each for n, each in moved.items()}
            own = _verify(
                collection.source(path), collection.place(path), places, some, lambda *_: None
            )
        except PipelineError as error:
            findings.faults.append(str(error))
            continue
        findings.files, findings.samples = (
            findings.files + own.files,
            findings.samples + own.samples,
        )
        findings.faults += own.faults
        findings.notes += [note for note in own.notes if note not in findings.notes]
        on_progress(number * size, len(collection.images) * size)
    return findings


def _record(found: object, output: Folder) -> Record:
    if found is None:
        raise InvalidValueError(f"{output} has no record of how it was made, so none to check.")
    return provenance.read(found, output)


def _verify(
    source: Source,
    output: Folder,
    moved: Moved,
    samples: int,
    on_progress: Callable[[int, int], None],
) -> Findings:
    findings, stored = Findings(_record(source.metadata.record, output)), source.reader
    assert stored
    stated = findings.record["output"]
    has_checksums = any(codec.startswith(("crc", "gzip")) for codec in stated["codecs"])
    if not has_checksums and stated.get("format") != "PNG":
        findings.notes.append("Its chunks have no checksums, so a flipped bit can go unnoticed.")
    reader = _with_result_axes(stored, findings.record, output)
    recomputation = _recomputation(findings, reader, output, moved) if samples else None

    count = _read_all(findings, stored, on_progress)
    if stored.files and (expected := findings.record.get("files")) != count:
        findings.faults.append(f"It has {plural(count, 'file')}, but had {expected}.")
        if recomputation and reader is stored:
            findings.faults += _missing(reader, recomputation)
    _check_levels(findings, stored_levels.of_output(source, output, findings.record))
    if recomputation:
        tile = findings.record.get("tile") or reader.chunks
        for box in itertools.islice(
            _sample_boxes(reader.shape, tile, _sample_size(recomputation)), samples
        ):
            findings.samples += 1
            if (fault := _compare(reader, recomputation, box)) and fault not in findings.faults:
                findings.faults.append(fault)
    return findings


def _with_result_axes(stored: Reader, record: Record, output: Folder) -> Reader:
    """Return a reader with the result's axes. A format may reorder axes and drop unit ones."""
    shape, order = provenance.result_shape(record), record["output"].get("order")
    if not record["output"].get("format") or (order is None and shape == stored.shape):
        return stored
    with wrap_errors(InvalidValueError, "match its record with", output):
        turned = Rearranged(stored, tuple(shape[axis] for axis in order or range(len(shape))))
        return Rearranged(turned, shape, order and np.argsort(order).tolist())


def _check_levels(findings: Findings, levels: Iterator[StoredLevel]) -> None:
    """Read each pyramid level, and recompute its first and last chunks from the previous level."""
    try:
        for level, graphs in levels:
            # A level of a TIFF is not another file, so it is counted in a copy.
            _read_all(findings if level.files else copy.copy(findings), level, lambda *_: None)
            for corner in ([0] * len(level.shape), [n - 1 for n in level.shape]):
                spans = zip(corner, level.chunks, level.shape, strict=True)
                box = tuple(range(n)[at // step * step :][:step] for at, step, n in spans)
                level.read(box, found := np.empty(shape_of(box), level.dtype))
                expected = (compute_box(graph, box) for graph in graphs)
                if not any(np.array_equal(found, each, equal_nan=True) for each in expected):
                    findings.faults.append(f"{level.name} is not made from the level before it.")
                    break
    except PipelineError as error:
        findings.faults += [] if str(error) in findings.faults else [str(error)]


def _recomputation(
    findings: Findings, reader: Reader, output: Folder, moved: Moved
) -> Recomputation | None:
    record = findings.record
    stated, others, cause, steps = record["input"], record.get("with", {}), None, None
    given = moved.get(INPUT)
    if output.entry() and '"file": "weights-' in json.dumps(record["steps"]):
        cause = "its weights were too many to be kept in the file"
    elif any(Iterate.kind in step for step in record["steps"]):
        cause = "each depends on too many others after the sweeps of iterate"
    elif any(Deconvolve.kind in step for step in record["steps"]):
        cause = "each depends on too many others after the iterations of deconvolve"
    elif any(kind in step for step in record["steps"] for kind in _ON_OBJECTS):
        cause = "each depends on the whole image after a step on objects"
    elif (steps := recorded_steps.restored_steps(record["steps"], output)) is None:
        cause = "a step was a Python function"
    elif not (given or stated.get("files")) or not all(
        each.get("path") for each in others.values()
    ):
        cause = "its input was not a path" if not others else "an input was not a path"
    elif stated.get("query") and not given:
        cause = "its input's URL had a query, which is not recorded; give the URL as --input"
    elif hidden := [n for n, each in others.items() if each.get("query") and n not in moved]:
        cause = f"a URL had a query, which is not recorded; give it as --with {hidden[0]}=URL"
    if cause or steps is None:
        findings.notes.append(f"No pixel was recomputed, since {cause}.")
        return None
    node = _input(record, stated, given, output, "--input")
    named = {
        n: _input(record, each, moved.get(n), output, f"--with {n}=") for n, each in others.items()
    }
    source, on_cpu = origin(node).source, record["device"].get("backend") == "cpu"
    recomputation = Recomputation(node, steps, reader.dtype, on_cpu, named, record.get("found", []))
    if (window := _window(recomputation)) > _MOST_WINDOW:
        findings.notes.append(f"No pixel was recomputed, since each depends on {window:,} others.")
        return None
    if recomputation.found:
        findings.notes.append("The statistics that its steps found were taken from its record.")
    is_listed = source.reader and not source.reader.is_probed
    files = JobInput(recomputation.graph if named else node)
    if is_listed and stated.get("files") not in files.listing().stamps():
        findings.notes.append("The input's files have been copied or changed since it was made.")
    if revision := provenance.revision(
        record, recomputation.revisions(), has_holes=_has_holes(source)
    ):
        findings.notes.append(f"No pixel was recomputed, since {revision}")
        return None
    return recomputation


def _input(record: Record, stated: Record, given: Folder | None, output: Folder, flag: str) -> Node:
    """Open one of a record's inputs as its job did. Any unpacking is among the steps."""
    options = OpenOptions(**mapping(stated.get("options")), unpack=False)
    # Without options, the first crop names the axes that the input had.
    crop = next((step[CROP] for step in record["steps"] if CROP in step), None)
    axes = options.axes or ("".join(crop) if crop else record["axes"])
    try:
        source = _reopened(given or _find_input(stated, output), stated, axes)
    except PipelineError as error:
        raise type(error)(
            f"{error} Say where it is with {flag}, or only read the chunks with --samples 0."
        ) from None
    is_alike = source.shape == tuple(stated.get("shape") or ()) or (
        record["version"] == 1 and crop and _fits(crop, source.shape)  # see `result_shape`
    )
    if not is_alike or source.dtype.name != stated.get("dtype"):
        raise InvalidValueError(f"{output} was not made from an input of this shape and dtype.")
    if options.axes:
        return opened(source, options)
    labels = stated.get("categorical") or mapping(record.get("image")).get("categorical")
    node = opened(source, OpenOptions(letters(axes, "axes"), None, NONE, bool(labels), False))
    holes = provenance.nodata_of(record)
    holes = holes and holes._replace(alpha=node.spec.alpha)
    spec = dataclasses.replace(node.spec, holes=holes, nodata=holes.value if holes else None)
    return dataclasses.replace(node, spec=spec)


def _reopened(place: Folder, stated: Record, axes: object) -> Source:
    """Open the input as the job did. `place` may be its variable, or the file that holds that."""
    variable, is_allowed = stated.get("variable"), stated.get("allow_external") is True
    try:
        source = open_source(place, allow_external=is_allowed, axes=axes)
        if variable is None or source.variable in (None, variable):
            return source
    except SeveralImagesError:
        if variable is None:
            raise
    return open_source(place, variable, allow_external=is_allowed, axes=axes)


def _fits(crop: Record, shape: Shape) -> bool:
    """Return whether a record's crop lies within an input of this shape."""
    stops = [at[1] if isinstance(at, list) else at + 1 for at in crop.values()]
    return len(stops) == len(shape) and contains(whole(shape), whole(tuple(stops)))


def _has_holes(source: Source) -> bool:
    stated = source.metadata.nodata
    return source.valid is not None or (
        stated is not None and held(stated, source.dtype) is not None
    )


def _find_input(stated: Record, output: Folder) -> Folder:
    """Locate the input, first relative to the output, since both may have been moved together."""
    real = output.resolved()
    if isinstance(real, Disk) and stated.get("relative"):
        nearby = locate(stated["relative"], real.path.parent)
        if nearby.exists() or holding_file(nearby) or planes_like(nearby):
            return nearby
    return locate(stated["path"])


def _read_all(findings: Findings, reader: Reader, on_progress: Callable[[int, int], None]) -> int:
    """Decode every chunk, add any faults to `findings`, and return the number of files."""
    files, unit = reader.files, reader.files.unit if reader.files else reader.shape
    piece = grown(reader.chunks, unit, _PIECE_BYTES // reader.dtype.itemsize)
    boxes: Iterator[Box]
    if files and files.folder.can_list:
        listing = Listing.of(files, stamped=False)
        boxes, count, size = map(files.cell, listing.numbers), len(listing), unit
    else:
        boxes, count, size = cells(whole(reader.shape), piece), 0, piece
    each, done = math.prod(map(min, size, reader.shape)), 0
    total = count * each or math.prod(reader.shape)

    def read(cell: Box) -> str | None:
        try:
            for box in cells(cell, piece):
                reader.read(box, np.empty(shape_of(box), reader.dtype))
        except ReadError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 32)) as pool:
        while some := list(itertools.islice(boxes, _AT_ONCE)):
            for fault in pool.map(read, some):
                findings.faults += [fault] if fault and fault not in findings.faults[-1:] else []
                on_progress(min(done := done + each, total), total)
    findings.files += count if files else 1
    return count if files and files.folder.can_list else findings.record.get("files", 0)


def _missing(reader: Reader, recomputation: Recomputation) -> Iterator[str]:
    """Yield a fault for each absent chunk file that should hold data.

    A chunk that holds only the fill value is never written, so a sample of each is recomputed.
    """
    files = reader.files
    assert files
    present = set(Listing.of(files, stamped=False).numbers.tolist())
    absent = (number for number in range(math.prod(files.counts)) if number not in present)
    for cell in map(files.cell, itertools.islice(absent, _MOST_ABSENT)):
        sides = _sample_shape(shape_of(cell), max(_sample_size(recomputation) // 16, 1))
        middle = tuple(s[(len(s) - n) // 2 :][:n] for s, n in zip(cell, sides, strict=True))
        if _compare(reader, recomputation, middle):
            yield f"{files.folder / files.key(cell)} is missing."


def _compare(reader: Reader, recomputation: Recomputation, box: Box) -> str | None:
    found = np.empty(shape_of(box), reader.dtype)
    try:
        reader.read(box, found)
        wrong = recomputation.wrong(box, found)
    except ReadError as error:
        return str(error)
    if not wrong.any():
        return None
    first, files = np.unravel_index(wrong.argmax(), wrong.shape), reader.files
    rest = tuple(span[int(i) :] for span, i in zip(box, first, strict=True))
    return (
        f"In {box_text(box)}, {plural(int(wrong.sum()), 'pixel')} differ from the recomputed "
        f"ones; the first is in {files.folder / files.key(rest) if files else reader.name}."
    )


def _window(recomputation: Recomputation) -> int:
    """Return the most pixels that the result's middle pixel needs of any step."""
    try:
        graph = recomputation.graph
    except InvalidValueError:  # `revisions` reports that its steps are now refused.
        return 0
    middle = tuple(range(length // 2, length)[:1] for length in graph.spec.shape)
    return max(size_of(box) for boxes in demands(graph, middle).values() for box in boxes)


def _sample_size(recomputation: Recomputation) -> int:
    """Return the pixels of a sample. They are fewer if each needs many, as in a projection."""
    graph = recomputation.graph
    needed = demands(graph, whole(graph.spec.shape)).values()
    each = max([1, *(sum(map(size_of, boxes)) for boxes in needed)]) / max(
        math.prod(graph.spec.shape), 1
    )
    return max(min(_SAMPLE_PIXELS, round(_SAMPLE_INPUT / max(each, 1))), 1)


def _sample_shape(shape: Shape, pixels: int) -> Shape:
    """Return a shape of about `pixels` pixels that is as close to a cube as `shape` allows."""
    sides = list(shape)
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        sides[axis] = min(shape[axis], max(round(pixels ** (1 / (len(shape) - done))), 2))
        pixels = max(pixels // sides[axis], 1)
    return tuple(sides)


def _sample_boxes(shape: Shape, tile: Shape, pixels: int) -> Iterator[Box]:
    """Yield the first and last corners, then alternate random tile junctions and random places."""
    if not all(shape):
        return
    sides, rng = _sample_shape(shape, pixels), random.Random(0)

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

"""The record: JSON that says how an output is made, kept by an unfinished job and in the output.

docs/failures.md describes the format. Stored records must stay readable, so only add fields, and
raise `VERSION` for any other change.
"""

import dataclasses
import datetime
import functools
import os
import platform
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from pipeline._version import __version__
from pipeline.core.axes import CHANNEL
from pipeline.core.geometry import Shape
from pipeline.core.holes import Nodata, read_nodata
from pipeline.errors import InvalidValueError
from pipeline.formats import OutputFormat, Source
from pipeline.formats.zarr.plates import Collection
from pipeline.graph import Crop, Filter, Node, Program, inputs, last_stage, origin
from pipeline.outputs import fingerprints
from pipeline.outputs.job_input import JobInput
from pipeline.outputs.recorded_steps import functions, stated_steps
from pipeline.steps import (
    since_format_1,
)
from pipeline.steps.step import INPUT
from pipeline.storage import Disk, Folder
from pipeline.storage.codecs import numcodecs_config
from pipeline.storage.output import RECORD_ATTRIBUTE
from pipeline.storage.places import query_digest

ATTRIBUTE, VERSION = RECORD_ATTRIBUTE, 3
Record = dict[str, Any]

_PACKAGES = "numpy numba dask distributed zarr numcodecs dask-cuda cupy-cuda13x cupy-cuda12x cupy"
_FIELDS = {"job": str, "steps": list, "axes": str, "input": dict, "output": dict, "device": dict}
_HOLES_WERE_DATA = "Holes are now left out of every window, where they were filtered as data."


@dataclass(frozen=True)
class Recipe:
    """Everything that determines an output, except the input's pixels and the back end."""

    graph: Node
    output_format: OutputFormat
    stated: Record
    files: Mapping[str, bytes]  # kernels too large to store in the record, by file name
    why_not_resumable: str | None  # if set, no earlier work is reused, finished or not
    # One sentence for each way in which the result differs from that of the release that wrote
    # format 1. If there are any, a format-1 output is not skipped and a format-1 job is not
    # resumed.
    revised: tuple[str, ...] = ()
    collection: Collection | None = None  # set in the recipe of a whole plate or series

    @classmethod
    def of(cls, graph: Node, output_format: OutputFormat) -> "Recipe":
        """Return the recipe for saving a graph made by `finished` in this format."""
        result, layout, files = graph.spec, output_format.layout, dict[str, bytes]()
        program, holes = Program.of(graph, as_written=False), result.holes
        masks = [c in result.masks for c in range(result.length(CHANNEL))]
        if holes and holes.value is None and not (holes.masked or last_stage(graph).holes):
            holes = None  # no step has looked at alpha
        steps, given = stated_steps(program, files), _stated_inputs(graph, program)
        stated = {
            "steps": steps,
            "axes": result.axes,
            "spacing": {letter: str(length) for letter, length in result.spacing.items()},
            "nodata": holes and {"value": _text_or_none(holes.value), "masked": holes.masked},
            "image": {
                "channels": list(result.channels),
                "alpha": result.alpha,
                "categorical": result.is_categorical,
                "masks": masks if any(masks) else None,
            },
            "input": given.pop(INPUT) | ({"categorical": True} if result.was_categorical else {}),
            **({"with": given} if given else {}),
            "output": {
                "format": output_format.format,
                "order": output_format.order and list(output_format.order),
                "shape": list(result.shape),
                "dtype": result.dtype.name,
                "zarr_format": layout.zarr_format,
                "chunks": list(layout.chunks),
                "shards": layout.shards and list(layout.shards),
                "codecs": [_codec(codec) for codec in layout.compressors or ()],
                **({"levels": output_format.levels} if output_format.levels else {}),
            },
        }
        why = _why_not_resumable(program, stated)
        return cls(graph, output_format, stated, files, why, revisions(graph))

    def of_collection(self, collection: Collection) -> "Recipe":
        """Return the recipe of a plate or series, given this recipe of its first image."""
        output = self.stated["output"] | {"images": len(collection.images)}
        stated = self.stated | {"output": output}
        return dataclasses.replace(self, stated=stated, collection=collection)

    @property
    def source(self) -> Source:
        return self.input.source

    @functools.cached_property
    def input(self) -> JobInput:
        return JobInput(self.graph)

    @functools.cached_property
    def fingerprint(self) -> dict[str, str] | None:
        """Digests of the input's address, metadata and members. None if not resumable."""
        if self.why_not_resumable:
            return None
        others = [fingerprints.of_metadata(each) for each in inputs(self.graph)[1:]]
        own = {fingerprints.OTHERS: "".join(others)} if others else {}
        if self.collection:
            return own | fingerprints.of_collection(
                self.collection, self.source, self.output_format
            )
        return own | fingerprints.of_output(self.source, self.output_format)

    def record(self, output: Folder, backend: str, device: str) -> Record:
        """Return the record for a job that starts now."""
        stated = self.stated["input"], *self.stated.get("with", {}).values()
        given, *others = (
            each | _relative(source, output)
            for each, source in zip(stated, inputs(self.graph), strict=True)
        )
        return {
            "version": VERSION,
            "job": uuid.uuid4().hex,
            "started": now(),
            **self.stated,
            "input": given,
            **({"with": dict(zip(self.stated["with"], others, strict=True))} if others else {}),
            "fingerprint": self.fingerprint,
            "device": {"backend": backend, "name": device if backend == "gpu" else "CPU"},
            "software": software(),
        }


def revisions(graph: Node) -> tuple[str, ...]:
    """Return a sentence for each way in which the release that wrote format 1 gave other pixels."""
    filters, dtype = (
        (n.op for n in graph.nodes if isinstance(n.op, Filter)),
        origin(graph).source.dtype,
    )
    changes = (since_format_1(op.steps, op.axes, op.chain.stages, dtype) for op in filters)
    return tuple(dict.fromkeys(sentence for each in changes for sentence in each))


def result_shape(record: Record) -> Shape:
    """Return the result's shape. Format 1 stored it as the input's shape, even after a slice."""
    return tuple(record["output"].get("shape") or record["input"].get("shape") or ())


def revision(record: Record, revised: tuple[str, ...], *, has_holes: bool) -> str | None:
    """Return why this release would not reproduce the pixels of `record`, or None if it would.

    `revised` lists the differences that apply to a format-1 record. `has_holes` says whether the
    input has missing pixels.
    """
    if has_holes and "nodata" not in record:
        revised = (*revised, _HOLES_WERE_DATA)
    if record["version"] > 1 or not revised:
        return None
    return f"an earlier release made it, with other results. {' '.join(revised)}"


def stated_input(source: Source) -> Record:
    reader = source.reader
    return {
        "path": str(reader.folder.resolved() if reader.folder else reader.name) if reader else None,
        "query": query_digest(reader.folder) if reader else None,
        "shape": list(source.shape),
        "dtype": source.dtype.name,
        "metadata": reader.description[:16] if reader else None,
        **({"variable": source.variable} if source.variable else {}),
        **({"allow_external": True} if source.allows_external else {}),
    }


def _stated_inputs(graph: Node, program: Program) -> dict[str, Record]:
    """Filters and slices keep an input's axes and holes. For other steps, `options` has them."""
    stated = {INPUT: stated_input(program.main.source)}
    if all(isinstance(node.op, Crop | Filter) and not node.applied for node in graph.nodes[1:]):
        return stated
    for name, read in {INPUT: program.main, **program.others}.items():
        spec, nodata = read.infer(), read.options.nodata
        options = {
            "axes": spec.axes,
            "spacing": {letter: str(size) for letter, size in spec.new_spacing.items()} or None,
            "nodata": None if nodata is None else str(read_nodata(nodata, "nodata")),
            "categorical": spec.is_categorical,
        }
        stated[name] = stated_input(read.source) | {"options": options}
        if name != INPUT and not read.reader:
            stated[name]["pixels"] = fingerprints.of_array(read.source)
    return stated


def _why_not_resumable(program: Program, stated: Record) -> str | None:
    arrays = {name for name, each in stated.get("with", {}).items() if each.get("pixels")}
    reads = program.main, *(read for name, read in program.others.items() if name not in arrays)
    readers = [read.reader for read in reads if read.reader and read.reader.folder]
    if len(readers) < len(reads):
        return "only an input that is a path can be told from another"
    for function in functions(stated["steps"]):
        if why := function.get("unknown"):
            name = function["function"]
            return f"the function {name} {why}, so a change to its result would go unnoticed"
    return next(filter(None, (reader.why_changes_are_hidden() for reader in readers)), None)


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def read(found: object, where: object) -> Record:
    """Return `found` as a record, or raise if it is damaged or has a newer format."""
    version = found.get("version") if isinstance(found, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise InvalidValueError(
            f"The record of {where} has format version {version}, and this release knows "
            f"{VERSION}. Upgrade halo-pipeline."
        )
    if version not in range(1, VERSION + 1) or not isinstance(found, dict):
        raise InvalidValueError(f"The record of {where} is damaged: it has no known version.")
    for key, kind in _FIELDS.items():
        if not isinstance(found.get(key), kind):
            raise InvalidValueError(
                f"The record of {where} is damaged: {key} is not as it must be."
            )
    return found


def nodata_of(record: Record) -> Nodata | None:
    if not isinstance(stated := record.get("nodata"), dict):
        return None
    value = read_nodata(stated.get("value"), "The record's nodata")
    return Nodata(None if isinstance(value, str) else value, bool(stated.get("masked")))


def _text_or_none(value: float | None) -> str | None:
    """Return the value as text, because JSON cannot represent NaN."""
    return None if value is None else repr(value)


def _relative(source: Source, output: Folder) -> Record:
    """Return the input's path as seen from the output, if both are on a disk."""
    folder = source.reader and source.reader.folder
    if not folder or folder.is_remote or not isinstance(output, Disk):
        return {}
    try:
        path = os.path.relpath(str(folder.resolved()), output.path.parent)
    except ValueError:  # on Windows, the two are on different drives
        return {"relative": None}
    return {"relative": path.replace(os.sep, "/")}


def _codec(codec: Mapping[str, Any]) -> str:
    config = numcodecs_config(codec)
    name = "-".join(config[key] for key in ("id", "cname") if key in config)
    level = config.get("level", config.get("clevel"))
    return name if level is None else f"{name}:{level}"


@functools.cache
def software() -> dict[str, str]:
    """Return the versions of Python and of the relevant installed packages."""
    found = {"halo-pipeline": __version__, "python": platform.python_version()}
    for package in _PACKAGES.split():
        for each in metadata.distributions(name=package):
            found.setdefault(package, each.version)
    return found

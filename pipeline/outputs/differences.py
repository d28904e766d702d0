"""Describe how the job in a stored record differs from the current one, for error messages."""

import copy
import datetime
import itertools
from collections.abc import Iterable
from typing import Any

from pipeline.formats.cf.xarrays import DATASET
from pipeline.formats.maps.georeference import GEO
from pipeline.formats.maps.geotiff import GDAL, STATISTICS
from pipeline.outputs import fingerprints, function_digest, provenance, recorded_steps
from pipeline.outputs.job_input import InputFiles, JobInput
from pipeline.outputs.provenance import Recipe, Record
from pipeline.outputs.recorded_steps import value_text
from pipeline.storage.folders import Entry
from pipeline.storage.layout import CHECKSUM
from pipeline.storage.side_files import sidecars

_OF_FINGERPRINT = {
    fingerprints.IMAGE: "its input was another image of that file, or at another URL",
    fingerprints.METADATA: "its metadata, such as attributes or position, has changed",
    fingerprints.MEMBERS: "files that it copies, such as labels or coordinates, have changed",
    fingerprints.OTHERS: "the metadata of a further input has changed",
}


def difference(recipe: Recipe, record: Record) -> str | None:
    """Return the first reason why this job cannot reuse the work in `record`, or None.

    The files that hold the input's pixels are not compared here.
    """
    was, now = record, recipe.stated
    if recipe.why_not_resumable:
        return recipe.why_not_resumable
    if revision := provenance.revision(record, recipe.revised, has_holes=bool(now["nodata"])):
        return revision.removesuffix(".")
    if was["version"] == 1 and "finished" in was and recipe.output_format.has_special_levels:
        return "an earlier release made its pyramid, which averaged masks and transparent pixels"
    if was["version"] == 1 and was["input"].get("path") is None:
        return "an earlier release made it from an array, or from a slice that followed steps"
    if was["axes"] != now["axes"]:
        return f"its axes are {was['axes']}, not {now['axes']}"
    steps = _as_format_1(now["steps"]) if was["version"] == 1 else now["steps"]
    if was["steps"] != steps:
        return _other_steps(was["steps"], steps)
    # Formats 1 and 2 had no pixel size for some inputs, and a map's metres for the ground's.
    result = recipe.graph.spec
    is_reread = was["version"] < 3 and (not was.get("spacing") or GEO in result.metadata.extras)
    if was.get("spacing") != now["spacing"] and not (is_reread and not result.new_spacing):
        return f"its spacing is {_contrast(was.get('spacing'), now['spacing'])}"
    if was.get("nodata", now["nodata"]) != now["nodata"]:
        return f"its holes are {_contrast(was['nodata'], now['nodata'])}"
    given, output = now["input"], dict(now["output"])
    image = dict(now["image"])
    if was["version"] == 1:  # see `provenance.result_shape`
        given = given | {"shape": output.pop("shape")}
        # Format 1 marked the result as categorical whenever the input was.
        image["categorical"] |= given.pop("categorical", False)
    if was["input"].get("categorical") != given.get("categorical"):
        return "only one of the two jobs takes its input as labels"
    others = (
        (was.get("with", {}).get(name, {}), each) for name, each in now.get("with", {}).items()
    )
    for old, new in ((was["input"], given), *others):
        if change := _other_input(old, new):
            return change
    for key, value in was["image"].items() if isinstance(was.get("image"), dict) else ():
        if value != image.get(key):
            return f"its image has {key} {_contrast(value, image.get(key))}"
    # A record states the number of levels only if the user chose it.
    default = recipe.output_format.default_levels
    earlier = {"levels": default} | was["output"]
    output.setdefault("levels", default)
    for key, value in output.items():
        if _without_checksum(stored := earlier.get(key)) != _without_checksum(value):
            return f"its layout has {key} {_contrast(stored, value)}"
    if was["version"] > 1:
        return _other_fingerprint(recipe, record)
    return _written_since(recipe.input, was["finished"]) if "finished" in was else None


def _other_input(was: Record, now: Record) -> str | None:
    name = was.get("path") or "an array"
    for key in ("shape", "dtype", "metadata"):
        if was.get(key) != now[key]:
            return f"its input, {name}, had another {key}"
    if was.get("query") != now["query"]:  # format 1 recorded no query
        return f"its input, {name}, may have had another query in its URL"
    if was.get("pixels") != now.get("pixels"):
        return f"its input, {name}, had other pixels"
    if was.get("options") != now.get("options"):
        return f"its input, {name}, was opened with other axes, spacing, nodata or labels"
    return None


def changed_input(record: Record, inputs: InputFiles) -> str:
    """Describe the change to inputs whose files are known to differ from those in `record`."""
    stated = record["input"], *(each for each in record.get("with", {}).values() if each["path"])
    paths = (provenance.stated_input(source)["path"] for source in inputs.sources)
    for each, path, source in zip(stated, paths, inputs.sources, strict=False):
        if source.reader and each.get("path") != path:
            return f"its input was {each.get('path')}, whose files are not those of {path}"
    source, listing = inputs.latest
    assert source.reader
    newest = listing.newest
    since = datetime.datetime.fromisoformat(record["started"]).timestamp()
    if newest and newest.modified >= since:
        name = f"{source.reader.name}/{newest.key}" if source.reader.files else newest.key
        return f"its input has changed: {name} was written since"
    names = " or ".join(each.reader.name for each in inputs.sources if each.reader)
    return (
        f"its input has changed: files of {names} were removed, replaced, moved or "
        "given other permissions"
    )


def _written_since(job_input: JobInput, finished: str) -> str | None:
    """Describe an input file that was modified after `finished`, or return None.

    Format 1 has no digest of sidecars, attributes or labels, so modification times are used
    instead.
    """
    source = job_input.source
    # `finished` is rounded down to whole seconds.
    since = datetime.datetime.fromisoformat(finished).timestamp() + 1
    entries: list[Iterable[Entry | None]] = [
        (each.entry() for each in sidecars(place)) if place.is_file() else place.entries()
        for place in source.folders()
        if place.can_list
    ]
    if source.reader and source.reader.is_probed:
        entries.append([job_input.listing().listings[0].newest])
    for entry in itertools.chain(*entries):
        if entry and entry.modified > since:
            return f"its input has changed: {entry.key} was written since"
    return None


def _other_fingerprint(recipe: Recipe, record: Record) -> str | None:
    if not isinstance(stored := record.get("fingerprint"), dict):
        return "it was made from an input whose changes could not be seen"
    for key, digest in (recipe.fingerprint or {}).items():
        is_yet_to_copy = key == fingerprints.MEMBERS and "finished" not in record
        if stored.get(key) == digest or is_yet_to_copy:
            continue
        if key != fingerprints.METADATA or not _is_hashed_anew(recipe, record):
            return _OF_FINGERPRINT[key]
        if change := _written_since(recipe.input, record["started"]):
            return change
    return None


def _is_hashed_anew(recipe: Recipe, record: Record) -> bool:
    """Format 2 hashed GDAL's and xarray's metadata in another form, which cannot be rebuilt."""
    kinds = {GEO, GDAL, STATISTICS, DATASET}
    return bool(record["version"] == 2 and recipe.source.metadata.extras.keys() & kinds)


def _other_steps(was: list[Any], now: list[Any]) -> str:
    names = [[name for step in steps for name in step] for steps in (was, now)]
    if names[0] == names[1]:
        for name, old, new in zip(names[0], was, now, strict=True):
            for key in {**old[name], **new[name]}:
                before, after = old[name].get(key), new[name].get(key)
                if before != after:
                    return f"its steps have {name} with {key} {_contrast(before, after)}"
    return f"its steps are {_contrast(*names)}"


def _as_format_1(steps: list[Record]) -> list[Record]:
    """Return the steps as format 1 stored them: half of each digest, and no package versions."""
    steps = copy.deepcopy(steps)
    for function in recorded_steps.functions(steps):
        function["digest"] = function["digest"][: function_digest.FORMAT_1_LENGTH]
        del function["packages"]
    return steps


def _without_checksum(value: Any) -> Any:
    """Drop the checksum from a list of codecs, so that comparisons ignore it.

    Format 1 added no checksum to an inherited codec. Users do not choose it, and it alters no
    pixel.
    """
    if not isinstance(value, list):
        return value
    return [each for each in value if each != CHECKSUM]


def _contrast(was: Any, now: Any) -> str:
    return f"{value_text(was)}, not {value_text(now)}"

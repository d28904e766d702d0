"""Small files that go with a job: reports, previews, job files, and the sidecars of an image."""

import contextlib
import errno
import itertools
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline.errors import AccessError, InvalidValueError, OutputExistsError, StoreError, warn
from pipeline.storage import streams, waiting
from pipeline.storage.disk import Disk
from pipeline.storage.faults import is_transient, retry, wrap_errors
from pipeline.storage.folders import Folder

# The endings that GDAL and ArcGIS look for beside a.tif: appended to "a.tif", and to "a".
_AFTER_NAME = ".aux.xml", ".aux", ".msk", ".ovr", ".vat.dbf"
_AFTER_STEM = ".wld", ".prj", ".aux", ".rrd", ".tab", ".rpb", ".rpc", "_rpc.txt", ".imd"
_OF_SATELLITES = ".rpb", "_rpc.txt", ".imd"  # their makers write these in upper case
# Other programs use these suffixes too, so such a file counts only if it starts like this.
_STARTS = {"aux": b"ehfa_header_tag", "tab": b"!table"}


def _names(image: Folder, *, in_any_case: bool) -> dict[str, str]:
    """Map each name that a sidecar of `image` may have to the ending that it has beside a.tif."""
    stem, _, suffix = image.name.rpartition(".") if "." in image.name else (image.name, "", "")
    kinds = {(image.name, ending): f".tif{ending}" for ending in _AFTER_NAME}
    kinds |= {(stem, f".{suffix[:1]}{suffix[-1:]}w"): ".tfw", (stem, f".{suffix}w"): ".tifw"}
    kinds |= {(stem, ending): ending for ending in _AFTER_STEM}
    names = {}
    for (start, ending), kind in kinds.items():
        names[start + ending.lower()] = kind
        if in_any_case or suffix.isupper() or kind in _OF_SATELLITES:
            names[start + ending.upper()] = kind
    if not image.is_remote:  # Elsewhere each name costs a request.
        names |= {case(n): kind for n, kind in names.items() for case in (str.lower, str.upper)}
    return names


def _candidates(folder: Folder, names: list[str]) -> list[Folder]:
    if isinstance(folder, Disk):  # There are dozens of names, and seldom a file.
        with contextlib.suppress(OSError):
            names = list(itertools.compress(names, folder.look_up(names)[0]))
    return [folder / name for name in names]


def sidecars(image: Folder) -> list[Folder]:
    """Return the files beside `image` that have the names of its sidecars."""
    places = _candidates(image.parent, list(_names(image, in_any_case=True)))
    found = waiting.for_each(is_file, places, remote=image.is_remote)
    return [place for place, is_there in zip(places, found, strict=True) if is_there]


def readable(image: Folder) -> dict[str, Folder]:
    """Return the sidecars of an input, by the ending that they would have beside a.tif.

    Some stores answer 403 or a login page for any name that they do not have. Then a refusal is
    taken for absence, with a warning. In any other store it is an error.
    """
    names = _names(image, in_any_case=not image.is_remote)
    places = _candidates(image.parent, list(names))

    def look(place: Folder) -> bool | OSError:
        try:
            return is_file(place, strict=True)
        except OSError as error:
            return error

    found = dict(zip(places, waiting.for_each(look, places, remote=image.is_remote), strict=True))
    if errors := {place: each for place, each in found.items() if isinstance(each, OSError)}:
        is_vague = image.is_remote and look(image.parent / f"{uuid.uuid4().hex}.tfw") is not False
        for place, error in errors.items():
            if is_transient(error) or not is_vague:
                with wrap_errors(AccessError, "look for", place):
                    raise error
        warn(
            f"The store does not say whether files such as .aux.xml or .msk lie beside {image}, so "
            "none is read. If there are any, give credentials for the whole folder."
        )
    kept = (place for place in reversed(places) if found[place] is True and _is_sidecar(place))
    return {names[place.name]: place for place in kept}


def _is_sidecar(place: Folder) -> bool:
    """Return False if a file only shares a sidecar's suffix, as LaTeX's .aux does."""
    start = _STARTS.get(place.name.rpartition(".")[2].lower())
    return start is None or _start(place).lower().startswith(start)


def stale_sidecar(image: Folder, inputs: Sequence[Folder]) -> Folder | None:
    """Return a leftover sidecar that readers would apply to a new `image`, or None.

    They would take its position, mask or overviews from that file.
    """
    stem = image.name.rpartition(".")[0]
    for place in sidecars(image):
        if place.name.lower().endswith(".prj") and _has_namesake(image, stem, inputs):
            continue  # it belongs to that file, and is not applied without a world file
        if _is_sidecar(place):
            return place
    return None


def _has_namesake(image: Folder, stem: str, inputs: Sequence[Folder]) -> bool:
    """Return whether a shapefile or an input in the same folder has the same stem."""
    folder = image.parent.resolved()
    return is_file(folder / f"{stem}.shp") or any(
        each.name.rpartition(".")[0] == stem and each.parent.resolved() == folder for each in inputs
    )


def is_file(place: Folder, *, strict: bool = False) -> bool:
    """Return whether a sidecar exists. One whose name is too long for the file system does not.

    With `strict`, an ambiguous answer such as a login page raises `OSError`.
    """
    try:
        return retry(place.is_file) if strict else retry(place.entry) is not None
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        return False


def _start(place: Folder) -> bytes:
    with streams.opened(place) as file:
        return file.read(0, min(file.size, 16))


def check_side_file(
    path: Path,
    what: str,
    suffixes: Sequence[str],
    images: Sequence[Folder],
    is_one: Callable[[Disk], bool],
) -> None:
    """Refuse a path for a report, preview or job file if writing there is unsafe or impossible.

    It must lie outside `images`, and may replace only a file of its own kind, as `is_one` decides.
    """
    if path.suffix.lower() not in suffixes:
        raise InvalidValueError(f"The {what} {path} must end in {suffixes[0]}.")
    check_outside(Disk(path), what, images)
    real = Disk(path).resolved()
    may_go = not real.exists()
    with contextlib.suppress(OSError):
        may_go = may_go or is_one(real)
    if not may_go:
        raise OutputExistsError(
            f"{path} exists and is not a {what} as we write it. Choose another path."
        )
    if not os.access(real.path.parent, os.W_OK):
        raise AccessError(f"Cannot write the {what} {path}. Its folder must exist and be writable.")


def check_outside(place: Folder, what: str, images: Sequence[Folder]) -> None:
    real = place.resolved()
    around = set(real.lineage())
    for image in images:
        if image.resolved() in around:
            relation = "is" if image.resolved() == real else "is inside"
            raise InvalidValueError(f"The {what} {place} {relation} the image {image}.")


def write_side_file(path: Path, what: str, data: bytes) -> None:
    real = Disk(path).resolved()
    with wrap_errors(StoreError, f"write the {what}", path):
        real.parent.write(real.name, data)

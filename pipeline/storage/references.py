"""Locate a file that an input refers to, such as a VRT's source or the target of an HDF5 link."""

import contextlib
import os
import posixpath
import re
from pathlib import Path

from pipeline.errors import InvalidValueError, NotFoundError
from pipeline.storage.disk import Disk
from pipeline.storage.faults import retry
from pipeline.storage.folders import Folder
from pipeline.storage.places import locate

HOW_TO_ALLOW = "If you trust the file, give --allow-external or allow_external=True."


def referred(given: Folder, file: Folder, name: str, *, allow_external: bool) -> Folder:
    """Return the existing file that `file` calls `name`. A relative name counts from its folder.

    Unless `allow_external` is set, it must lie in or below the folder of the input, `given`.
    """
    base, is_absolute = file.resolved().parent, bool(re.match(r"[/\\]|\w+:", name))
    other: Folder | None
    if "://" in name:
        other = locate(name) if allow_external else None
    elif isinstance(base, Disk):
        path = base.path / name
        other = Disk(path).resolved() if allow_external else _on_disk(given, path)
    elif is_absolute:
        other = Disk(name) if allow_external else None
    else:
        other = base
        for step in posixpath.normpath(name).split("/"):
            other = other.parent if step == ".." else other / step
        # A server may decode these characters into a path that leads elsewhere.
        is_inside = given.resolved().parent in other.lineage() and not set(name) & set("%\\")
        other = other if is_inside or allow_external else None
    if other is None:
        raise InvalidValueError(
            f"{file} refers to {name}, which is outside the input's folder. {HOW_TO_ALLOW}"
        )
    if retry(other.entry):
        return other
    if is_absolute and (last := re.split(r"[/\\]", name)[-1]) != name:
        with contextlib.suppress(NotFoundError):  # the files may have been moved together
            return referred(given, file, last, allow_external=allow_external)
    raise NotFoundError(f"{file} refers to {name}, which does not exist.")


def _on_disk(given: Folder, path: Path) -> Disk | None:
    real = Path(str(given.resolved().parent))
    # The text is checked first, since even a look at a path can mount a network drive.
    text, typed = Path(os.path.normpath(path)), Path(str(given.parent)).absolute()
    if not (text.is_relative_to(real) or text.is_relative_to(typed)):
        return None
    other = Disk(text).resolved()
    return other if other.path.is_relative_to(real) else None

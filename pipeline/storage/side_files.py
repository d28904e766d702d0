"""Small files that go with a job: reports, previews and job files. Each replaces only its like."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline.errors import AccessError, InvalidValueError, OutputExistsError, StoreError
from pipeline.storage.faults import naming
from pipeline.storage.folders import Disk, Folder


def check_side_file(
    path: Path,
    what: str,
    suffixes: Sequence[str],
    images: Sequence[Folder],
    is_one: Callable[[Disk], bool],
) -> None:
    if path.suffix.lower() not in suffixes:
        raise InvalidValueError(f"The {what} {path} must end in {suffixes[0]}.")
    real = Disk(path).resolved()
    around = set(real.lineage())
    for image in images:
        if image.resolved() in around:
            relation = "is" if image.resolved() == real else "is inside"
            raise InvalidValueError(f"The {what} {path} {relation} the image {image}.")
    may_go = not real.exists()
    with contextlib.suppress(OSError):
        may_go = may_go or is_one(real)
    if not may_go:
        raise OutputExistsError(
            f"{path} exists and is not a {what} as we write it. Choose another path."
        )
    if not os.access(real.path.parent, os.W_OK):
        raise AccessError(f"Cannot write the {what} {path}. Its folder must exist and be writable.")


def write_side_file(path: Path, what: str, data: bytes) -> None:
    real = Disk(path).resolved()
    with naming(StoreError, f"write the {what}", path):
        real.parent.write(real.name, data)

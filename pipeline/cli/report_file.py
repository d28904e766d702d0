"""The file behind --report."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import AccessError, InvalidValueError, OutputExistsError, StoreError
from pipeline.jobs import Job
from pipeline.storage import Disk, metadata
from pipeline.storage.faults import naming


def check(path: Path | None, jobs: Sequence[Job]) -> None:
    if path is None:
        return
    if path.suffix.lower() != ".json":
        raise InvalidValueError(f"The report {path} must end in .json.")
    real = Disk(path).resolved()
    around = set(real.lineage())
    for image in (place for job in jobs for place in (job.input, job.output)):
        if image.resolved() in around:
            raise InvalidValueError(f"The report {path} is inside the image {image}.")
    if real.exists() and not _is_report(real):
        raise OutputExistsError(f"{path} exists and is not a report. Choose another path.")
    if not os.access(real.path.parent, os.W_OK):
        raise AccessError(f"Cannot write the report {path}. Its folder must exist and be writable.")


def write(path: Path | None, figures: Mapping[str, Any]) -> None:
    if path is not None:
        real = Disk(path).resolved()
        with naming(StoreError, "write the report", path):
            real.parent.write(real.name, (json.dumps(figures, indent=2) + "\n").encode())


def _is_report(file: Disk) -> bool:
    try:
        figures = metadata.document(file.parent, file.name) or {}
        first = figures["images"][0] if "images" in figures else figures
        return bool(first.keys() >= {"output", "clipped"} or first.keys() >= {"output", "status"})
    except (OSError, LookupError, AttributeError, TypeError):
        return False

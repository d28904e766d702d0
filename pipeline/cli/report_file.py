"""Check and write the files of --report and --performance-report."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.diagnostics.dashboard import performance
from pipeline.jobs.job import Job
from pipeline.redaction import redacted_data
from pipeline.storage import Disk, zarr_metadata
from pipeline.storage.side_files import check_side_file, write_side_file


def check(arguments: Namespace, jobs: Sequence[Job]) -> None:
    images = [place for job in jobs for place in (*job.inputs, job.output)]
    if arguments.report is not None:
        check_side_file(arguments.report, "report", (".json",), images, _is_report)
    has_cluster = all(job.options.get("cluster") != "none" for job in jobs)
    performance.check(arguments.performance_report, images, has_cluster)


def write(path: Path | None, figures: Mapping[str, Any]) -> None:
    if path is not None:
        text = json.dumps(redacted_data(figures), indent=2)
        write_side_file(path, "report", f"{text}\n".encode())


def _is_report(file: Disk) -> bool:
    try:
        figures = zarr_metadata.document(file.parent, file.name) or {}
        first = figures["images"][0] if "counts" in figures else figures
        return bool(first.keys() >= {"output", "clipped"} or first.keys() >= {"output", "status"})
    except (OSError, LookupError, AttributeError, TypeError):
        return False

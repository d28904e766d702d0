"""Dask's performance report of a job, as an HTML file."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.errors import InvalidValueError, PipelineWarning, brief
from pipeline.storage import Disk, Folder
from pipeline.storage.side_files import check_side_file, write_side_file
from pipeline.util.values import expanded

_TITLE = b"<title>Dask Performance Report</title>"


def check(path: str | os.PathLike[str] | None, images: Sequence[Folder], has_cluster: bool) -> None:
    """Raise an error before the job starts if its report could not be saved at `path`."""
    if path is None:
        return
    if not has_cluster:
        raise InvalidValueError("A performance report is made by a cluster, and there is none.")
    check_side_file(
        expanded(path), "performance report", (".html",), images, _is_performance_report
    )


def _is_performance_report(file: Disk) -> bool:
    with file.path.open("rb") as opened:
        return _TITLE in opened.read(4096)


@contextlib.contextmanager
def recorded(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Record a report of the block, and save it even if the job fails.

    A failure to save the report gives only a warning.
    """
    if path is None:
        yield
        return
    from distributed import performance_report

    with tempfile.TemporaryDirectory() as folder:
        recording = performance_report(draft := Path(folder) / "report.html", stacklevel=0)
        recording.__enter__()
        try:
            yield
        finally:
            try:
                recording.__exit__(None, None, None)
                write_side_file(expanded(path), "performance report", draft.read_bytes())
            except Exception as error:
                text = f"The performance report {path} was not saved: {brief(error)}"
                warnings.warn(text, PipelineWarning, stacklevel=1)

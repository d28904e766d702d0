"""Run the job that measures the objects of one image, or finds its peaks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.dtypes import is_cupy
from pipeline.diagnostics.progress import Tell
from pipeline.errors import InvalidValueError
from pipeline.execution import computing, one_block
from pipeline.execution.planning import RunOptions, device_for
from pipeline.graph import Node, Reduction, origin
from pipeline.graph.objects.measure_job import measure_job
from pipeline.graph.objects.measuring import Summarising
from pipeline.graph.objects.peaks_job import peaks_job
from pipeline.graph.objects.tables import TableJob
from pipeline.graph.tabling import Tabling
from pipeline.outputs.found_values import FoundValues
from pipeline.plan import fused

if TYPE_CHECKING:
    import pandas


def check_measurable(labels: Node, intensity: Node | None) -> None:
    """Raise the errors that `measured` can find without reading a pixel."""
    _measure_job(labels, intensity)


def check_peaks(image: Node, min_distance: Any, threshold: Any) -> None:
    peaks_job(image, min_distance, threshold)


def measured(
    labels: Node, intensity: Node | None, client: Any, options: RunOptions, tell: Tell | None
) -> "pandas.DataFrame":
    return _run(_measure_job(labels, intensity), client, options, tell)


def peaks(
    image: Node,
    min_distance: Any,
    threshold: Any,
    client: Any,
    options: RunOptions,
    tell: Tell | None,
) -> "pandas.DataFrame":
    job = peaks_job(image, min_distance, threshold)
    return _run(job, client, options, tell)


def _measure_job(labels: Node, intensity: Node | None) -> TableJob:
    try:
        return measure_job(labels, intensity)
    except InvalidValueError as error:
        raise InvalidValueError(f"measure: {error}") from None


def _run(job: TableJob, client: Any, options: RunOptions, tell: Tell | None) -> "pandas.DataFrame":
    import pandas

    root, op = job.root, job.root.op
    assert isinstance(op, Summarising)
    if not all(root.spec.shape):
        raise InvalidValueError("The image has no pixels.")
    sources = [origin(node).source for node in root.sources]
    is_resident = all(is_cupy(each.pixels) for each in sources) and device_for(root, options.device)
    if is_resident and not (options.tile or options.gpu_memory):
        value = _in_one_block(root, op.table)
    else:
        title = f"{origin(root).source.name or 'an array'}, measured"
        value = computing.reduce(root, op.table, client, options, tell, title, FoundValues(root))
    columns = job.columns(value)
    codes = np.zeros(len(next(iter(columns.values()))), np.int8)
    return pandas.DataFrame(
        columns | {"unit": pandas.Categorical.from_codes(codes, [job.unit])}, copy=False
    )


def _in_one_block(root: Node, table: Tabling) -> Any:
    """For arrays that are on a GPU already, planning would take longer than the kernels do."""

    def scan(reduction: Reduction, use: Callable[[Any], None]) -> None:
        _, counts = one_block.evaluated(fused(root), origin(root).source.pixels)
        for summary in counts.summaries:
            use(summary)

    return table.run(scan)

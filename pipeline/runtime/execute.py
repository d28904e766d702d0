"""Run a job, on the current cluster or on this process's threads."""

import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.dtypes import Array
from pipeline.errors import PipelineError, RunError, TooLargeError, brief
from pipeline.geometry import Shape, ceil_div, shape_of, slices
from pipeline.plan import Plan
from pipeline.runtime import admission, crews, dask_input
from pipeline.runtime.meter import DECODED, STAGES
from pipeline.runtime.sweep import Sweep
from pipeline.runtime.work import Receipt, Work
from pipeline.storage import Layout, Output, Source, is_dask
from pipeline.text import duration_text, plural, shape_text, size_text

# Told the pixels done and the pixels in all, at the start and after each tile.
OnProgress = Callable[[int, int], None]


@dataclass(frozen=True)
class Report:
    """What a finished `save` did. Printing it gives a one-line summary."""

    output: str
    shape: Shape
    dtype: str
    device: str
    workers: int
    tiles: int
    seconds: float
    clipped: int  # results beyond the range of an integer dtype
    nans: int  # NaN results that an integer dtype stores as 0
    route: str
    decodes: float  # input chunks decoded, over the number that the input has room for
    out_of_gpu_memory: bool  # whether the job had to go on with smaller tiles
    stage_seconds: dict[str, float]  # summed over all threads of all workers

    def __str__(self) -> str:
        rate = math.prod(self.shape) * np.dtype(self.dtype).itemsize / self.seconds
        remarks = [
            f"; {plural(count, 'pixel')} {fate}"
            for count, fate in ((self.clipped, "clipped"), (self.nans, "NaN, stored as 0"))
            if count
        ]
        if self.out_of_gpu_memory:
            remarks.append("; GPU memory ran out, so smaller tiles were used")
        return (
            f"Wrote {self.output}: {shape_text(self.shape)} {self.dtype} in "
            f"{duration_text(self.seconds)} ({size_text(rate)}/s) on "
            f"{plural(self.workers, f'{self.device.upper()} worker')}{''.join(remarks)}"
        )


def compute(source: Source, plan: Plan, client: Any, out: Array | None = None) -> Array:
    try:
        result = np.empty(plan.shape, plan.dtype) if out is None else out
    except (MemoryError, ValueError):
        size = size_text(math.prod(plan.shape) * plan.dtype.itemsize)
        raise TooLargeError(f"The result, of {size}, does not fit in memory. Use save.") from None

    def keep(receipt: Receipt) -> None:
        if receipt.pixels is not None:
            result[slices(receipt.box)] = receipt.pixels

    work = Work.of(plan, source.reader)
    _run(source, plan, work, client, keep, result if client is None else None)
    return result


def save(
    source: Source,
    plan: Plan,
    output: Output,
    layout: Layout,
    client: Any,
    on_progress: OnProgress | None,
) -> Report:
    started = time.perf_counter()
    total = math.prod(plan.shape)
    counts: defaultdict[str, int] = defaultdict(int)
    figures: defaultdict[str, float] = defaultdict(float)

    def add(receipt: Receipt) -> None:
        counts["pixels"] += math.prod(shape_of(receipt.box))
        for name, count in (receipt.counts._asdict() | {"split": receipt.split}).items():
            counts[name] += count
        for name, amount in receipt.figures.items():
            figures[name] += amount
        if on_progress:
            on_progress(counts["pixels"], total)

    with output.writing(plan.shape, plan.dtype, layout) as writer:
        if on_progress:
            on_progress(0, total)
        gave_up_overlap = _run(source, plan, Work.of(plan, source.reader, writer), client, add)
    chunks = math.prod(map(ceil_div, plan.shape, plan._problem.read_chunk or ()))
    return Report(
        output=str(output.shown),
        shape=plan.shape,
        dtype=plan.dtype.name,
        device=plan.device,
        workers=plan._problem.resources.workers,
        tiles=plan.tiles,
        seconds=time.perf_counter() - started,
        clipped=counts["clipped"],
        nans=counts["nans"],
        route=plan.route,
        decodes=figures[DECODED] / max(chunks, 1),
        out_of_gpu_memory=gave_up_overlap or counts["split"] > 0,
        stage_seconds={name: figures[name] for name in STAGES},
    )


def _run(
    source: Source,
    plan: Plan,
    work: Work,
    client: Any,
    on_tile: Callable[[Receipt], None],
    out: Array | None = None,
) -> bool:
    """Give each tile's receipt to `on_tile`, once, in this thread.

    Returns whether the job had to leave the overlap route.
    """
    names = plan._problem.resources.names
    crew: crews.Crew
    if client is not None:
        admission.check_access(client, names, work)
    with _as_run_error():
        if is_dask(source.pixels):
            dask_input.run(source, plan, work, client, on_tile)
            return False
        if client is None:
            crew = crews.Threads(names, work.job, plan.device == "gpu", work.setting.lanes)
        else:
            admit = functools.partial(admission.admit, client, work)
            crew = crews.Cluster(client, names, work.job, admit)
        sweep = Sweep(source, plan, work, crew, on_tile, out)
        sweep.run()
        return sweep.gave_up_overlap


@contextlib.contextmanager
def _as_run_error() -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except Exception as error:
        raise RunError(f"The job failed: {type(error).__name__}: {brief(error)}") from error

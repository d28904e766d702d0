"""What a finished job did."""

import math
from dataclasses import dataclass, field

import numpy as np

from pipeline.backends import Counts
from pipeline.core.geometry import Shape
from pipeline.util import markup
from pipeline.util.text import duration_text, plural, printable, shape_text, size_text


@dataclass(frozen=True)
class Report:
    """What a finished `save` did. Printing it gives a one-line summary."""

    output: str
    shape: Shape
    dtype: str
    device: str
    workers: int  # none if the output was found finished
    tiles: int  # that this run filtered
    seconds: float
    clipped: int  # results beyond the range of the dtype
    nans: int  # NaN results that an integer dtype stores as nodata, or else as 0
    route: str
    decodes: float  # input chunks decoded, over the number that the input has room for
    out_of_gpu_memory: bool  # whether the job had to go on with smaller tiles
    stage_seconds: dict[str, float]  # summed over all threads of all workers
    resumed: float  # the share of the pixels that earlier runs had done
    images: int = 1  # of a plate or a series; `shape` is that of the first
    nodata: float | str | None = None  # what marks the output's holes; "nan" for NaN
    dropped: tuple[str, ...] = ()  # the input's metadata that the output has no place for
    bytes_per_second: float = 0.0  # of the result; each sweep counts it again
    worker_seconds: dict[str, dict[str, float]] = field(default_factory=dict)  # by stage
    gpu_memory: dict[str, int] = field(default_factory=dict)  # the most seen in use, by worker
    bottleneck: str = ""  # what set the pace, and what to change
    sweeps: int = 0  # that `iterate` did, in this run and earlier ones
    changes: tuple[float, ...] = field(default=(), repr=False)  # the largest in each of those
    converged: bool | None = None  # whether they came down to `tol`; None if there is none
    moved: int = 0  # valid results that would have equalled the nodata value

    def __str__(self) -> str:
        if not self.workers:
            return f"Skipped {self.output}: it was made from this input by these steps."
        size = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        rate = size * (1 - self.resumed) / self.seconds
        counts = Counts(self.clipped, self.nans, self.moved)
        remarks = [f"; {each}" for each in counts.remarks(has_nodata=self.nodata is not None)]
        if self.changes:
            missed = ", which is still above tol" if self.converged is False else ""
            last = f"the last changed a pixel by {self.changes[-1]:.3g}{missed}"
            remarks.insert(0, f"; {plural(self.sweeps, 'sweep')}, of which {last}")
        if self.out_of_gpu_memory:
            remarks.append("; GPU memory ran out, so smaller tiles were used")
        if self.resumed:
            remarks.append(f"; resumed at {math.floor(100 * self.resumed)}%")
        if self.dropped:
            remarks.append(f". Dropped: {'; '.join(self.dropped)}")
        time = duration_text(self.seconds)
        made = f"{shape_text(self.shape)} {self.dtype} in {time} ({size_text(rate)}/s)"
        made = made if self.images == 1 else f"{self.images:,} images in {time}"
        workers = plural(self.workers, f"{self.device.upper()} worker")
        return printable(f"Wrote {self.output}: {made} on {workers}{''.join(remarks)}")

    def _repr_html_(self) -> str:
        stages = [f"{name} {time:.2f} s" for name, time in self.stage_seconds.items() if time]
        rows = {"time": ", ".join(stages), "pace": self.bottleneck}
        return markup.card(str(self), [(name, text) for name, text in rows.items() if text])

"""What a finished job did."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.backends import Counts
from pipeline.core.geometry import Shape
from pipeline.util import markup
from pipeline.util.text import duration_text, plural, printable, shape_text, size_text

_MOST_SHOWN = 4  # values of one statistic


@dataclass(frozen=True)
class Report:
    """What a finished job did. `Image.save` returns one, and printing it gives a one-line summary.

    Attributes
    ----------
    output : str
        The path or URL of the output.
    shape : tuple of int
        The shape of the result. For a plate or a series, it is that of the first image.
    dtype : str
        The name of the result's dtype.
    device : str
        Where the pixels were filtered: "cpu" or "gpu".
    workers : int
        The number of workers. It is 0 if the job was skipped because its output was finished.
    tiles : int
        The number of tiles that this run filtered.
    seconds : float
        How long this run took.
    clipped : int
        The number of values that were outside the range of the dtype.
    nans : int
        The number of NaN values that an integer output stores as its nodata value, or as 0 if it
        has none.
    route : str
        Where the tiles got their halos: "overlap" or "own-halo". See `Image`.
    decodes : float
        How many times each input chunk that the job needs was decoded, on average.
    out_of_gpu_memory : bool
        Whether a GPU ran out of memory, so that the job continued with smaller tiles.
    stage_seconds : dict
        The seconds spent in each stage, summed over all threads of all workers. The stages are
        "read", "upload", "kernel", "download", "encode" and "write".
    resumed : float
        The fraction of the work that earlier runs had already done, from 0 to 1.
    images : int
        The number of images, which is 1 unless the input is a plate or a series.
    nodata : float, str or None
        The value that marks the output's holes. A value that is not finite is text, such as "nan".
    dropped : tuple of str
        The input's metadata that was left out of the output.
    bytes_per_second : float
        The throughput of this run, in uncompressed bytes of the result. Each sweep of `iterate`
        counts those bytes again.
    worker_seconds : dict
        For each worker, the seconds that it spent in each stage.
    gpu_memory : dict
        For each worker, the most bytes that were seen in use on its GPU, by any process.
    bottleneck : str
        A sentence that says what limited the job's speed, and what to change.
    sweeps : int
        The number of sweeps that `iterate` did, in this run and earlier ones.
    changes : tuple of float
        The largest change of any pixel in each of those sweeps.
    converged : bool or None
        Whether the changes fell to the `tol` of `iterate`. It is None if there is no `tol`.
    moved : int
        The number of valid values that were changed to a neighbouring value, because they would
        have equalled the nodata value.
    codecs : str
        Where a job on GPUs decoded and encoded its chunks, such as "decoded on the CPU, encoded on
        the GPU". It is empty for a job on the CPU.
    found : tuple of dict
        The statistics that steps such as `normalize` have found. Each has the "step", the axes
        that it was found "per", and the "values" as nested lists along those axes.

    Examples
    --------
    >>> import tempfile, numpy as np, pipeline as pl
    >>> image = pl.open(np.array([[50, 100], [150, 200]], "uint8")).linear(scale=2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = image.save(f"{folder}/out.zarr")
    >>> report.shape, report.dtype, report.clipped
    ((2, 2), 'uint8', 2)
    """

    output: str
    shape: Shape
    dtype: str
    device: str
    workers: int
    tiles: int
    seconds: float
    clipped: int
    nans: int
    route: str
    decodes: float
    out_of_gpu_memory: bool
    stage_seconds: dict[str, float]
    resumed: float
    images: int = 1
    nodata: float | str | None = None
    dropped: tuple[str, ...] = ()
    bytes_per_second: float = 0.0
    worker_seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    gpu_memory: dict[str, int] = field(default_factory=dict)
    bottleneck: str = ""
    sweeps: int = 0
    changes: tuple[float, ...] = field(default=(), repr=False)
    converged: bool | None = None
    moved: int = 0
    codecs: str = ""
    found: tuple[dict[str, Any], ...] = ()

    def __str__(self) -> str:
        if not self.workers:
            return f"Skipped {self.output}: it was made from this input by these steps."
        size = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        rate = f" ({size_text(size * (1 - self.resumed) / self.seconds)}/s)" if self.seconds else ""
        counts = Counts(self.clipped, self.nans, self.moved)
        remarks = [f"; {each}" for each in counts.remarks(has_nodata=self.nodata is not None)]
        if self.changes:
            missed = ", which is still above tol" if self.converged is False else ""
            last = f"the last changed a pixel by {self.changes[-1]:.3g}{missed}"
            remarks.insert(0, f"; {plural(self.sweeps, 'sweep')}, of which {last}")
        remarks += (f"; found {found_text(each)}" for each in self.found)
        if self.out_of_gpu_memory:
            remarks.append("; GPU memory ran out, so smaller tiles were used")
        if self.resumed:
            remarks.append(f"; resumed at {math.floor(100 * self.resumed)}%")
        if self.dropped:
            remarks.append(f". Dropped: {'; '.join(self.dropped)}")
        time = duration_text(self.seconds)
        made = f"{shape_text(self.shape)} {self.dtype} in {time}{rate}"
        made = made if self.images == 1 else f"{self.images:,} images in {time}"
        workers = plural(self.workers, f"{self.device.upper()} worker")
        return printable(f"Wrote {self.output}: {made} on {workers}{''.join(remarks)}")

    def _repr_html_(self) -> str:
        stages = [f"{name} {time:.2f} s" for name, time in self.stage_seconds.items() if time]
        rows = {"time": ", ".join(stages), "codecs": self.codecs, "pace": self.bottleneck}
        return markup.card(str(self), [(name, text) for name, text in rows.items() if text])


def found_text(found: dict[str, Any]) -> str:
    """Describe an entry of `Report.found`, such as "312, 96 for threshold:value=otsu"."""
    values = np.array(found["values"], float)
    rows = values.reshape(-1, *values.shape[len(found["per"]) :])
    texts = [" to ".join(f"{each:.6g}" for each in np.ravel(row)) for row in rows[:_MOST_SHOWN]]
    more = f" and {len(rows) - _MOST_SHOWN:,} more" * (len(rows) > _MOST_SHOWN)
    return f"{', '.join(texts)}{more} for {found['step']}"

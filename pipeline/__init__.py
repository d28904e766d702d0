"""Filter an image of any size on every GPU you have, as if it fitted in memory.

`apply` filters an array. `open` returns an `Image`, to which you add steps before you compute or
save the result tile by tile. `cluster` starts the workers that share those tiles.

Examples
--------
>>> import numpy as np, pipeline as pl
>>> pl.open(np.array([1, 1, 9, 1, 1], "uint8")).median(size=3).compute()
array([1, 1, 1, 1, 1], dtype=uint8)
"""

from pipeline._version import __version__
from pipeline.api import apply, cluster, open
from pipeline.diagnostics.report import Report
from pipeline.errors import PipelineError, PipelineWarning
from pipeline.image import Image
from pipeline.jobs.job_files import read_job
from pipeline.plan import Plan
from pipeline.views.preview import Preview

__all__ = [
    "Image",
    "PipelineError",
    "PipelineWarning",
    "Plan",
    "Preview",
    "Report",
    "__version__",
    "apply",
    "cluster",
    "open",
    "read_job",
]

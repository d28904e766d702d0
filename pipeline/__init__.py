"""Filter an image of any size on every GPU you have, as if it fitted in memory."""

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

"""Filter an image of any size on every GPU you have, as if it fitted in memory."""

from pipeline._version import __version__
from pipeline.api import apply, cluster, open
from pipeline.errors import PipelineError
from pipeline.image import Image
from pipeline.plan import Plan
from pipeline.runtime.report import Report

__all__ = ["Image", "PipelineError", "Plan", "Report", "__version__", "apply", "cluster", "open"]

"""Filter an image of any size on every GPU you have, as if it fitted in memory.

`apply` filters an array. `open` returns an `Image`, to which you add steps before you compute or
save the result tile by tile. `cluster` starts the workers that share those tiles.

Examples
--------
>>> import numpy as np, pipeline as pl
>>> pl.open(np.array([1, 1, 9, 1, 1], "uint8")).median(size=3).compute()
array([1, 1, 1, 1, 1], dtype=uint8)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline._version import __version__

if TYPE_CHECKING:
    from pipeline.api import apply, cluster, open, stack
    from pipeline.diagnostics.report import Report
    from pipeline.errors import PipelineError, PipelineWarning
    from pipeline.image import Image
    from pipeline.jobs.job_files import read_job
    from pipeline.plan import Plan
    from pipeline.views.preview import Preview

# The module of each name. They are imported on first use, so that the command starts at once.
_MODULES = {
    **dict.fromkeys(("apply", "cluster", "open", "stack"), "api"),
    **dict.fromkeys(("PipelineError", "PipelineWarning"), "errors"),
    "Image": "image",
    "Plan": "plan",
    "Preview": "views.preview",
    "Report": "diagnostics.report",
    "read_job": "jobs.job_files",
}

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
    "stack",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a type checker would take any misspelt name for a valid one

    def __getattr__(name: str) -> Any:
        if name == "errors":  # which has the subclasses of `PipelineError`
            return import_module(f"{__name__}.errors")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return value

"""The CUDA kernels for objects. Each file has several, of which a definition picks one."""

import functools

import numpy as np

from pipeline.backends.cuda.kernel import Kernel, Types
from pipeline.core.dtypes import FLOAT32, DType

THREADS = 256
ROWS = 64  # that a thread of regions.cu walks down
EACH = 8  # pixels that a thread looks up

TEMPLATES = {
    **dict.fromkeys(("pack", "join", "roots", "write", "look_up"), "components"),
    **dict.fromkeys(("rows", "envelopes"), "distance"),
    **dict.fromkeys(("climb", "follow"), "basins"),
    **dict.fromkeys(("geometry", "values"), "regions"),
}
_UINT32 = np.dtype("uint32")


@functools.cache
def kernel(task: str, labels: DType = _UINT32, values: DType = FLOAT32) -> Kernel:
    defines = (f"TASK_{task.upper()}", 1), ("ROWS", ROWS), ("EACH", EACH)
    types = Types(labels, FLOAT32, FLOAT32, labels, values)
    return Kernel(TEMPLATES[task], task, types, THREADS, defines)

"""Plan launches of the kernels that look at one pixel at a time."""

from typing import Any

import numpy as np

from pipeline.backends.cuda.kernel import WIDEST_ACCESS, Kernel, Launch, Types
from pipeline.backends.padding import scalar
from pipeline.core.dtypes import DType, working_float
from pipeline.core.geometry import ceil_div
from pipeline.core.primitives import Affine, Unpacking

_THREADS = 256
_PACKS = 4
_HOLE_PIXELS = 8


def affine(primitive: Affine, size: int, types: Types, aligned: bool) -> Launch:
    pack = WIDEST_ACCESS // max(types.source.itemsize, types.widest_written) if aligned else 1
    defines = ("PACK", pack), ("PACKS", _PACKS), ("UNFUSED", int(isinstance(primitive, Unpacking)))
    kernel = Kernel("pointwise", "", types, _THREADS, defines)
    arguments = np.int64(size), scalar(primitive.a, types.total), scalar(primitive.b, types.total)
    return Launch.of(kernel, ceil_div(size, _THREADS * _PACKS * pack), *arguments)


def holes(
    task: str,
    size: int,
    source: DType,
    result: DType,
    other: DType | None,
    counting: bool,
    *own: Any,
) -> Launch:
    work = working_float(source)
    types = Types(source, work, work, result, source if other is None else other, "", counting)
    kernel = Kernel("holes", task.lower(), types, _THREADS, ((task, 1), ("PIXELS", _HOLE_PIXELS)))
    return Launch.of(kernel, ceil_div(size, _THREADS * _HOLE_PIXELS), np.int64(size), *own)

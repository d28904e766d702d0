"""Plan launches of accumulation.cu."""

import math

from pipeline.backends.accumulation import Walk
from pipeline.backends.cuda.kernel import Defines, Kernel, Launch, Types, by_value
from pipeline.core.dtypes import FLOAT32, DType
from pipeline.core.geometry import ceil_div

_THREADS = 128
_WARP = 32
_LEAST_AXES = 3  # fewer are padded, so that most slabs share a kernel
_MOST_TRANSPOSED_STRIDE = 8
_LEAST_SEGMENT = 512


def plan(walk: Walk, source: DType, state: DType) -> Launch:
    """`state` is the dtype of the first array. The arrays follow the launch's own arguments."""
    dims = ((1, 0, 0),) * (_LEAST_AXES - len(walk.dims)) + walk.dims
    transposes = abs(walk.stride) <= _MOST_TRANSPOSED_STRIDE and walk.length >= _WARP
    defines: Defines = (
        (walk.task.upper(), 1),
        ("AXES", len(dims)),
        ("TRANSPOSES", int(transposes)),
        *((f"KEY_{name.upper()}", f"{value}ull") for name, value in walk.keys._asdict().items()),
    )
    types = Types(source, FLOAT32, FLOAT32, state, state)
    kernel = Kernel("accumulation", walk.task, types, _THREADS, defines)
    lines = math.prod(length for length, _, _ in dims)
    blocks = ceil_div(lines, _THREADS)

    def configure(resident: int) -> tuple[int, list[object]]:
        # Digits can be counted in any order, so a few long lines are cut up to fill the GPU.
        wanted = ceil_div(resident, blocks) if walk.task == "digits" else 1
        segment = max(ceil_div(walk.length, wanted), _LEAST_SEGMENT)
        numbers = lines, blocks, walk.length, segment, walk.stride
        counting = walk.weight, walk.shift, walk.digit_stride
        layout = by_value([*numbers, *counting, *(value for dim in dims for value in dim)])
        return blocks * ceil_div(walk.length, segment), [layout]

    return Launch(kernel, configure)

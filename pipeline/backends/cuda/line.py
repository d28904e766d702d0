"""Plan launches of line.cu, which correlates with a long 1-D kernel."""

from collections.abc import Sequence

import numpy as np

from pipeline.backends.cuda.kernel import Kernel, Launch, Table, Types, by_value
from pipeline.backends.padding import scalar
from pipeline.backends.passes import MOST_INTERLEAVED, Dim, as_line
from pipeline.core.geometry import ceil_div, round_up
from pipeline.core.primitives import Correlation

# Longer lines must always use this kernel, because it adds its taps in an order of its own.
MOST_MARCHED_TAPS = 129
_RUN = 16  # as in line.cu
_COLUMN_THREADS = 256


def plan(primitive: Correlation, dims: Sequence[Dim], types: Types) -> Launch:
    planes, axis, inner = as_line(dims)
    weights = np.zeros(round_up(axis.taps, _RUN), types.total)
    weights[: axis.taps] = primitive.weights.ravel()
    along_row = inner <= MOST_INTERLEAVED
    if along_row:
        threads = next((n for n in (32, 64) if axis.out <= n * _RUN), 128)
        pieces = ceil_div(axis.out, threads * _RUN)
        blocks = planes * pieces * inner
        shared_bytes = (threads + weights.size // _RUN) * (_RUN + 1) * types.total.itemsize
    else:
        threads, shared_bytes = _COLUMN_THREADS, 0
        pieces = ceil_div(axis.out, threads // 32 * _RUN)
        blocks = planes * pieces * ceil_div(inner, 32)
    defines = (("ALONG_ROW", int(along_row)), ("MODE", primitive.mode.upper()))
    return Launch.of(
        Kernel("line", "row" if along_row else "column", types, threads, defines),
        blocks,
        by_value((axis.length, axis.first, axis.out, inner, pieces, axis.taps)),
        Table(weights),
        scalar(primitive.cval, types.total),
        shared_bytes=shared_bytes,
    )

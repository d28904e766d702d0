"""Plan launches of the two kinds of kernel in separable.cuh."""

from typing import Any

import numpy as np

from pipeline.backends.cuda.kernel import Kernel, Launch, by_value
from pipeline.backends.stacks import Line
from pipeline.core.geometry import ceil_div, round_up

GROUP = 8  # the adjacent results of one thread, which is V in the kernels
COLUMN_THREADS = 128


def column_launch(kernel: Kernel, images: int, line: Line, inner: int, *arguments: Any) -> Launch:
    blocks = images * _count(line, GROUP) * ceil_div(inner, kernel.threads)
    return Launch.of(kernel, blocks, by_value(line), np.int64(inner), *arguments)


def plane_launch(kernel: Kernel, planes: int, y: Line, x: Line, *arguments: Any) -> Launch:
    """If its halo is narrow, a tile leaves room for that, so that no thread takes two columns."""
    halo = round_up(x.taps - 1, GROUP)
    strips = _count(x, kernel.threads - halo * (4 * halo <= kernel.threads))
    strip = round_up(_count(x, strips), GROUP)
    blocks = planes * _count(y, GROUP) * _count(x, strip)
    return Launch.of(kernel, blocks, by_value(y), by_value(x), np.uint32(strip), *arguments)


def _count(line: Line, step: int) -> int:
    return ceil_div(line.out + line.origin % GROUP, step)

"""How many blocks the two kinds of kernel in separable.cuh need."""

from pipeline.backends.stacks import Line
from pipeline.core.geometry import ceil_div

GROUP = 8  # the adjacent results of one thread, which is V in the kernels
COLUMN_THREADS = 128


def column_blocks(images: int, line: Line, inner: int) -> int:
    return images * _count(line, GROUP) * ceil_div(inner, COLUMN_THREADS)


def plane_blocks(planes: int, y: Line, x: Line, threads: int) -> int:
    return planes * _count(y, GROUP) * _count(x, threads)


def _count(line: Line, step: int) -> int:
    return ceil_div(line.out + line.origin % GROUP, step)

"""Plan launches of banded.cu."""

from pipeline.backends.cuda.kernel import MOST_INDEX, Kernel, Launch, Table, Types, by_value
from pipeline.core.dtypes import Array, DType
from pipeline.core.geometry import Shape, ceil_div

_THREADS = 256


def plan(starts: Array, weights: Array, shape: Shape, source: DType, reading: str) -> Launch:
    """`shape` has three axes, and the matrix acts along the second."""
    (outer, length, inner), (rows, taps), real = shape, weights.shape, weights.dtype
    size = outer * rows * inner
    defines = (
        ("Index", "u32" if max(size, weights.size) < MOST_INDEX else "u64"),
        ("SKIPS_NAN", int(reading != "values")),
        ("COUNTS", int(reading == "validity")),
    )
    kernel = Kernel("banded", "", Types(source, real, real, real, real), _THREADS, defines)
    layout = by_value([size, length, inner, rows, taps])
    return Launch.of(kernel, ceil_div(size, _THREADS), layout, Table(starts), Table(weights))

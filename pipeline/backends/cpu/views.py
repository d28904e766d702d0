"""What the loops need to read a strided view of any dtype in place."""

import functools

import numpy as np

from pipeline.backends.cpu.compiling import helper
from pipeline.backends.strides import extent_of, strides_of
from pipeline.core.dtypes import Array, DType


def flat(values: Array, *, writeable: bool = False) -> tuple[Array, int]:
    """Return the memory that a view spans as a 1-D array, and the index of its first element."""
    strides = strides_of(values)
    ascending = values[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)]
    memory = np.lib.stride_tricks.as_strided(
        ascending.view(np.uint16) if values.dtype == np.float16 else ascending,
        (extent_of(values.shape, strides),),
        (values.itemsize,),
        writeable=writeable,
    )
    return memory, sum((1 - n) * min(s, 0) for n, s in zip(values.shape, strides, strict=True))


@functools.cache
def float16_table(dtype: DType) -> Array | None:
    """Numba has no float16, so the loops take its bits and look their value up in this table."""
    if dtype != np.float16:
        return None
    with np.errstate(invalid="ignore"):
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@helper
def number(source: Array, at: int, table: Array | None, real: Array) -> Array:
    """Return an element as the scalar type `real`. An unsigned index needs no check of its sign."""
    if table is None:
        return real(source[np.uint64(at)])
    return real(table[source[np.uint64(at)]])


@helper
def advance(position: Array, counts: Array) -> bool:
    """Step an index to the next in C order. After the last, go back to 0 and return False."""
    for axis in range(len(position) - 1, -1, -1):
        position[axis] += 1
        if position[axis] < counts[axis]:
            return True
        position[axis] = 0
    return False


@helper
def offset_of(position: Array, strides: Array) -> int:
    offset = 0
    for axis in range(len(position)):
        offset += position[axis] * strides[axis]
    return offset

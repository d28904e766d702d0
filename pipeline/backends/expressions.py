"""Evaluate a pixel-wise expression on NumPy or CuPy arrays."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.backends.expression_program import Operand, Program, program_of
from pipeline.core.content import Channel
from pipeline.core.dtypes import Array, DType, is_cupy, namespace
from pipeline.core.expressions import Expression, Name
from pipeline.core.geometry import Shape

_PIECE_PIXELS = 2**16  # a few temporaries of this size fit in a core's cache
_MOST_LOOKUP = 2**20  # entries of a lookup table, which is quicker than a search


def evaluate(
    tree: Expression,
    operands: Mapping[Name, Array],
    typed_operands: Mapping[Name, Channel],
    work: DType,
    dtype: DType,
    *,
    has_holes: bool,
) -> Array:
    """Return the expression's values as a new array of `dtype`. The operands are broadcast.

    With `has_holes`, NaN is a hole, and a hole in an argument gives a hole in the result of every
    function but `isnan`, `isfinite`, `fill`, and `where` if it chooses its other branch. Otherwise
    NaN behaves as it does in NumPy.
    """
    described = tuple(
        Operand(name, typed_operands[name], array.dtype.newbyteorder("="))
        for name, array in operands.items()
    )
    program = program_of(tree, described, work, dtype, has_holes)
    shape = np.broadcast_shapes(*(array.shape for array in operands.values()))
    arrays = [namespace(array).broadcast_to(array, shape) for array in operands.values()]
    if 0 in shape:
        return namespace(arrays[0]).empty(shape, dtype)
    if is_cupy(arrays[0]):
        from pipeline.backends.cuda import expressions, launch

        views = [expressions.View(array.data.ptr, array.strides) for array in arrays]
        with launch.on_device(arrays[0]):
            return launch.start(expressions.plan(program, shape, views), arrays[0], shape)
    result = np.empty(shape, dtype)
    with np.errstate(all="ignore"):
        _fill(result, program, arrays)
    return result


def _fill(result: Array, program: Program, arrays: Sequence[Array]) -> None:
    last_use = {at: now for now, each in enumerate(program.instructions) for at in each.arguments}
    for index in _pieces(result.shape):
        piece, values = result[index], dict[int, Array]()
        for now, (function, dtype, positions, slot) in enumerate(program.instructions):
            arguments = [values[at] for at in positions]
            if function == "operand":
                values[now] = _flat(arrays[slot][index], dtype)
            elif function == "constant":
                values[now] = program.constants[slot]
            elif function == "convert":
                values[now] = _converted(arguments[0], dtype)
            elif function == "isin":
                values[now] = _isin(arguments[0], program.tables[slot])
            else:
                values[now] = getattr(np, function)(*arguments)
            for at in positions:
                if last_use[at] == now:
                    values.pop(at, None)
        piece.reshape(-1)[:] = np.ravel(values[now])[: piece.size]


def _pieces(shape: Shape) -> Iterator[tuple[Any, ...]]:
    """Yield indices that cut a C-contiguous array into contiguous views of a limited size."""
    if math.prod(shape) <= _PIECE_PIXELS:
        yield (...,)
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= _PIECE_PIXELS)
    step = _PIECE_PIXELS // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def _flat(piece: Array, dtype: DType) -> Array:
    """Return the pixels in one contiguous line of at least two.

    NumPy has other loops for strided arrays and for single values, which can round differently.
    """
    line = np.ascontiguousarray(piece, dtype).reshape(-1)
    return line.repeat(2) if line.size == 1 else line


def _isin(values: Array, table: Array) -> Array:
    if table.dtype.kind == "f" or (span := int(table[-1]) - int(table[0]) + 1) > _MOST_LOOKUP:
        return table[np.searchsorted(table[:-1], values)] == values
    # Unsigned differences wrap around, so values below the first also land beyond the last.
    first, lookup = table[0].astype(np.uint64), np.zeros(span + 1, bool)
    lookup[table.astype(np.uint64) - first] = True
    return lookup.take(np.minimum(values.astype(np.uint64) - first, span).view(np.int64))


def _converted(values: Array, dtype: DType) -> Array:
    if values.dtype.kind != "f" or dtype.kind == "f":
        return values.astype(dtype, copy=False)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    whole = np.maximum(np.rint(np.where(np.isnan(values), 0, values)), low)
    # The float nearest to `high` can be too large for the dtype, so it cannot be clipped to.
    return np.where(whole >= high, dtype.type(high), whole.astype(dtype))

"""The innermost loops, written in LLVM's vector types so that their values stay in registers.

Numba's own vectoriser cannot keep sums in registers across a loop over taps, so these use its
low-level extension API. Some take raw addresses in arrays of int64, and none checks bounds: the
caller must make sure that all the memory they touch is valid.
"""

import json
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Numba's type hints do not know that it supplies an intrinsic's first argument itself.
_intrinsic: Callable[[Any], Callable[..., Any]] = intrinsic

SELECT_BYTES = 64
EXTREMUM_BYTES = 256
COMPLEX_BYTES, COMPLEX_ROWS = 64, 4


def _data_pointer(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """The pointer to an array's first element."""
    return context.make_array(kind)(context, builder, array).data


def _vector_at(builder: Any, address: Any, index: Any, vector: Any) -> Any:
    """A pointer to the vector that starts `index` elements after an integer address."""
    start = builder.inttoptr(address, vector.element.as_pointer())
    return builder.bitcast(builder.gep(start, [index]), vector.as_pointer())


def _broadcast(builder: Any, value: Any, vector: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector, None), value, ir.IntType(32)(0))
    lane_zero = ir.Constant(ir.VectorType(ir.IntType(32), vector.count), None)
    return builder.shuffle_vector(first, first, lane_zero)


def _multiply_add(builder: Any, vector: Any, bits: int) -> Any:
    """LLVM either fuses this at every vector width or at none, so all widths give the same bits."""
    kind, name = ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{vector.count}f{bits}"
    return cgutils.get_or_insert_function(builder.module, kind, name)


def _pick(builder: Any, kind: Any, extreme: str, x: Any, y: Any, *, keeps_nan: bool) -> Any:
    """The "min" or "max" of two vectors. With `keeps_nan`, a NaN on either side is propagated."""
    order = "<" if extreme == "min" else ">"
    if not isinstance(kind, types.Float):
        takes_x = (builder.icmp_signed if kind.signed else builder.icmp_unsigned)(order, x, y)
    elif keeps_nan:
        nan = builder.fcmp_unordered("!=", x, x)
        takes_x = builder.or_(builder.fcmp_ordered(order, x, y), nan)
    else:
        takes_x = builder.fcmp_ordered(order, x, y)
    return builder.select(takes_x, x, y)


@_intrinsic
def weighted_sum(_: Any, target: Any, taps: Any, weights: Any, at: Any, size: Any) -> Any:
    """Set target[at:] to the sum over k of weights[k] * taps[k][at:].

    The constant `size` says how many bytes are computed. At least one value always is.
    """
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = weights.dtype.bitwidth
        lanes = max(8 * size.literal_value // bits, 1)
        vector = ir.VectorType(context.get_data_type(weights.dtype), lanes)
        multiply_add = _multiply_add(builder, vector, bits)
        addresses = _data_pointer(context, builder, taps, arguments[1])
        factors = context.make_array(weights)(context, builder, arguments[2])
        total = cgutils.alloca_once_value(builder, ir.Constant(vector, None))
        with cgutils.for_range(builder, factors.nitems) as loop:
            address = builder.load(builder.gep(addresses, [loop.index]))
            values = builder.load(_vector_at(builder, address, arguments[3], vector), align=1)
            weight = builder.load(builder.gep(factors.data, [loop.index]))
            broadcast = _broadcast(builder, weight, vector)
            builder.store(
                builder.call(multiply_add, [broadcast, values, builder.load(total)]), total
            )
        to = _vector_at(builder, arguments[0], arguments[3], vector)
        builder.store(builder.load(total), to, align=1)
        return context.get_dummy_value()

    return types.none(target, taps, weights, at, size), emit


@_intrinsic
def complex_sums(_: Any, sums: Any, values: Any, weights: Any, row: Any, at: Any) -> Any:
    """Set sums[i, at:] to the sum over k of weights[k, at:] * values[i + k, at:], in complex terms.

    It does COMPLEX_BYTES of COMPLEX_ROWS rows, from i = `row` on. The arrays are contiguous and
    equally wide, and hold real and imaginary parts in turn.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits, int64 = values.dtype.bitwidth, ir.IntType(64)
        lanes = range(8 * COMPLEX_BYTES // bits)
        vector = ir.VectorType(context.get_data_type(values.dtype), len(lanes))
        multiply_add = _multiply_add(builder, vector, bits)
        arrays = zip(signature.args[:3], arguments, strict=False)
        into, pixels, factors = (context.make_array(k)(context, builder, a) for k, a in arrays)
        taps, width = cgutils.unpack_tuple(builder, factors.shape)

        def pointer(array: Any, index: Any) -> Any:
            offset = builder.add(builder.mul(index, width), arguments[4])
            return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())

        def shuffled(one: Any, order: list[int]) -> Any:
            mask = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), order)
            return builder.shuffle_vector(one, one, mask)

        rows = [builder.add(arguments[3], int64(i)) for i in range(COMPLEX_ROWS)]
        zero = ir.Constant(vector, None)
        # Each row has one total for the real parts of the weights, and one for the imaginary.
        totals = [[cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in rows]
        with cgutils.for_range(builder, taps) as loop:
            weight = builder.load(pointer(factors, loop.index), align=1)
            parts = [shuffled(weight, [i // 2 * 2 + part for i in lanes]) for part in range(2)]
            for index, pair in zip(rows, totals, strict=True):
                value = builder.load(pointer(pixels, builder.add(index, loop.index)), align=1)
                for part, total in zip(parts, pair, strict=True):
                    added = builder.call(multiply_add, [part, value, builder.load(total)])
                    builder.store(added, total)
        signs = ir.Constant(vector, [i % 2 * 2.0 - 1 for i in lanes])
        for index, (real, imaginary) in zip(rows, totals, strict=True):
            swapped = shuffled(builder.load(imaginary), [i ^ 1 for i in lanes])
            result = builder.call(multiply_add, [signs, swapped, builder.load(real)])
            builder.store(result, pointer(into, index), align=1)
        return context.get_dummy_value()

    return types.none(sums, values, weights, row, at), emit


@_intrinsic
def select(_: Any, program: Any, like: Any, rows: Any, targets: Any, at: Any) -> Any:
    """Run a selection network on SELECT_BYTES of values of the type of the array `like`.

    `program` is a constant JSON text of nodes and outputs. A node is ["tap", row, offset] or
    ["min" or "max", a, b].
    """
    if not isinstance(program, types.StringLiteral):
        return None
    nodes, outputs = json.loads(program.literal_value)
    kind = like.dtype

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(kind), 8 * SELECT_BYTES // kind.bitwidth)
        sources = _data_pointer(context, builder, rows, arguments[2])
        sinks = _data_pointer(context, builder, targets, arguments[3])
        int64 = ir.IntType(64)

        def pointer(table: Any, row: int, offset: int) -> Any:
            address = builder.load(builder.gep(table, [int64(row)]))
            return _vector_at(builder, address, builder.add(arguments[4], int64(offset)), vector)

        values: list[Any] = []
        for operation, a, b in nodes:
            if operation == "tap":
                values.append(builder.load(pointer(sources, a, b), align=1))
                continue
            values.append(_pick(builder, kind, operation, values[a], values[b], keeps_nan=True))
        for row, node in enumerate(outputs):
            builder.store(values[node], pointer(sinks, row, 0), align=1)
        return context.get_dummy_value()

    return types.none(program, like, rows, targets, at), emit


@_intrinsic
def include_taps(
    _: Any, how: Any, best: Any, table: Any, offsets: Any, heights: Any, at: Any, is_first: Any
) -> Any:
    """Take table[at + offsets[k]:] + heights[k] into the extremum best[at:], for EXTREMUM_BYTES.

    `how` is a constant: "min" or "max", followed by " or nan" if a NaN is to be propagated.
    `heights` may be None. With `is_first`, what `best` holds is replaced.
    """
    if not isinstance(how, types.StringLiteral):
        return None
    kind, (extreme, *or_nan) = table.dtype, how.literal_value.split()

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(context.get_data_type(kind), 8 * EXTREMUM_BYTES // kind.bitwidth)
        own = builder.gep(_data_pointer(context, builder, best, arguments[1]), [arguments[5]])
        corner = builder.gep(_data_pointer(context, builder, table, arguments[2]), [arguments[5]])
        taps = context.make_array(offsets)(context, builder, arguments[3])

        def tap(k: Any) -> Any:
            start = builder.gep(corner, [builder.load(builder.gep(taps.data, [k]))])
            values = builder.load(builder.bitcast(start, vector.as_pointer()), align=1)
            if isinstance(heights, types.NoneType):
                return values
            height = builder.gep(_data_pointer(context, builder, heights, arguments[4]), [k])
            return builder.fadd(values, _broadcast(builder, builder.load(height), vector))

        own, first = builder.bitcast(own, vector.as_pointer()), tap(ir.IntType(64)(0))
        found = cgutils.alloca_once_value(builder, first)
        with builder.if_then(builder.not_(arguments[6])):
            builder.store(builder.load(own, align=1), found)
        with cgutils.for_range(builder, taps.nitems) as loop:
            both = builder.load(found), tap(loop.index)
            builder.store(_pick(builder, kind, extreme, *both, keeps_nan=bool(or_nan)), found)
        builder.store(builder.load(found), own, align=1)
        return context.get_dummy_value()

    return types.none(how, best, table, offsets, heights, at, is_first), emit


@_intrinsic
def copy(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Set target[to:][:count] to source[start:][:count], with one memcpy."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        into = builder.gep(_data_pointer(context, builder, target, arguments[0]), [arguments[1]])
        out_of = builder.gep(_data_pointer(context, builder, source, arguments[2]), [arguments[3]])
        cgutils.raw_memcpy(builder, into, out_of, arguments[4], target.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.none(target, to, source, start, count), emit

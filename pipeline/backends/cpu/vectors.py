"""The innermost loops, written in LLVM's vector types so that their values stay in registers.

Numba's own vectoriser cannot keep sums in registers across a loop over taps, so these use its
low-level extension API. They take raw addresses in arrays of int64, and check no bounds: the caller
must make sure that all the memory they touch is valid.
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


def _data_pointer(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """The pointer to an array's first element."""
    return context.make_array(kind)(context, builder, array).data


def _vector_at(builder: Any, address: Any, index: Any, vector: Any) -> Any:
    """A pointer to the vector that starts `index` elements after an integer address."""
    start = builder.inttoptr(address, vector.element.as_pointer())
    return builder.bitcast(builder.gep(start, [index]), vector.as_pointer())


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
        kind = ir.FunctionType(vector, [vector] * 3)
        # LLVM either fuses this at every vector width or at none, so all widths give the same bits.
        name = f"llvm.fmuladd.v{lanes}f{bits}"
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, name)
        addresses = _data_pointer(context, builder, taps, arguments[1])
        factors = context.make_array(weights)(context, builder, arguments[2])
        total = cgutils.alloca_once_value(builder, ir.Constant(vector, None))
        with cgutils.for_range(builder, factors.nitems) as loop:
            address = builder.load(builder.gep(addresses, [loop.index]))
            values = builder.load(_vector_at(builder, address, arguments[3], vector), align=1)
            weight = builder.load(builder.gep(factors.data, [loop.index]))
            broadcast = builder.insert_element(ir.Constant(vector, None), weight, ir.IntType(32)(0))
            lane_zero = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)
            broadcast = builder.shuffle_vector(broadcast, broadcast, lane_zero)
            builder.store(
                builder.call(multiply_add, [broadcast, values, builder.load(total)]), total
            )
        to = _vector_at(builder, arguments[0], arguments[3], vector)
        builder.store(builder.load(total), to, align=1)
        return context.get_dummy_value()

    return types.none(target, taps, weights, at, size), emit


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
            x, y, order = values[a], values[b], "<" if operation == "min" else ">"
            if isinstance(kind, types.Float):  # A NaN on either side is propagated.
                nan = builder.fcmp_unordered("!=", x, x)
                takes_x = builder.or_(builder.fcmp_ordered(order, x, y), nan)
            else:
                takes_x = (builder.icmp_signed if kind.signed else builder.icmp_unsigned)(
                    order, x, y
                )
            values.append(builder.select(takes_x, x, y))
        for row, node in enumerate(outputs):
            builder.store(values[node], pointer(sinks, row, 0), align=1)
        return context.get_dummy_value()

    return types.none(program, like, rows, targets, at), emit


@_intrinsic
def copy(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Set target[to:][:count] to source[start:][:count], with one memcpy."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        into = builder.gep(_data_pointer(context, builder, target, arguments[0]), [arguments[1]])
        out_of = builder.gep(_data_pointer(context, builder, source, arguments[2]), [arguments[3]])
        cgutils.raw_memcpy(builder, into, out_of, arguments[4], target.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.none(target, to, source, start, count), emit

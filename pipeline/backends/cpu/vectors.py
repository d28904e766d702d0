"""The innermost loops, written in LLVM's vector types so that their values stay in registers.

Numba's own vectoriser cannot keep sums across a loop over taps. These take raw addresses, in arrays
of int64, and the caller sees to it that all they touch exists.
"""

import json
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Numba's hints do not know that it supplies the first argument itself.
_intrinsic: Callable[[Any], Callable[..., Any]] = intrinsic

SELECT_BYTES = 64


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return context.make_array(kind)(context, builder, array).data


def _vector_at(builder: Any, address: Any, index: Any, vector: Any) -> Any:
    start = builder.inttoptr(address, vector.element.as_pointer())
    return builder.bitcast(builder.gep(start, [index]), vector.as_pointer())


@_intrinsic
def weighted_sum(_: Any, target: Any, taps: Any, weights: Any, at: Any, size: Any) -> Any:
    """target[at:] = the sum over k of weights[k] * taps[k][at:], for `size` bytes or one value."""
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = weights.dtype.bitwidth
        lanes = max(8 * size.literal_value // bits, 1)
        vector = ir.VectorType(context.get_data_type(weights.dtype), lanes)
        kind = ir.FunctionType(vector, [vector] * 3)
        name = f"llvm.fmuladd.v{lanes}f{bits}"  # fused, or not, alike at every width
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, name)
        addresses = _data(context, builder, taps, arguments[1])
        factors = context.make_array(weights)(context, builder, arguments[2])
        total = cgutils.alloca_once_value(builder, ir.Constant(vector, None))
        with cgutils.for_range(builder, factors.nitems) as loop:
            address = builder.load(builder.gep(addresses, [loop.index]))
            values = builder.load(_vector_at(builder, address, arguments[3], vector), align=1)
            weight = builder.load(builder.gep(factors.data, [loop.index]))
            spread = builder.insert_element(ir.Constant(vector, None), weight, ir.IntType(32)(0))
            firsts = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)
            spread = builder.shuffle_vector(spread, spread, firsts)
            builder.store(builder.call(multiply_add, [spread, values, builder.load(total)]), total)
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
        sources = _data(context, builder, rows, arguments[2])
        sinks = _data(context, builder, targets, arguments[3])
        number = ir.IntType(64)

        def place(table: Any, row: int, offset: int) -> Any:
            address = builder.load(builder.gep(table, [number(row)]))
            return _vector_at(builder, address, builder.add(arguments[4], number(offset)), vector)

        values: list[Any] = []
        for what, a, b in nodes:
            if what == "tap":
                values.append(builder.load(place(sources, a, b), align=1))
                continue
            x, y, order = values[a], values[b], "<" if what == "min" else ">"
            if isinstance(kind, types.Float):  # a NaN on either side wins
                nan = builder.fcmp_unordered("!=", x, x)
                wins = builder.or_(builder.fcmp_ordered(order, x, y), nan)
            else:
                wins = (builder.icmp_signed if kind.signed else builder.icmp_unsigned)(order, x, y)
            values.append(builder.select(wins, x, y))
        for row, node in enumerate(outputs):
            builder.store(values[node], place(sinks, row, 0), align=1)
        return context.get_dummy_value()

    return types.none(program, like, rows, targets, at), emit


@_intrinsic
def copy(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """target[to:][:count] = source[start:][:count], as one memcpy."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        into = builder.gep(_data(context, builder, target, arguments[0]), [arguments[1]])
        out_of = builder.gep(_data(context, builder, source, arguments[2]), [arguments[3]])
        cgutils.raw_memcpy(builder, into, out_of, arguments[4], target.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.none(target, to, source, start, count), emit

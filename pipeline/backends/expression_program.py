"""Turn an expression into a list of simple instructions, which both devices then follow.

Every rule about dtypes, constants and holes is applied here, so the devices cannot differ in them.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.core.content import Channel
from pipeline.core.dtypes import FLOAT32, FLOAT64, DType, holds
from pipeline.core.expression_types import fits, leaves_holes, resolved
from pipeline.core.expressions import FUNCTIONS, Call, Expression, Name, Number, branches

_BOOL, _UINT8, _INT64, _UINT64 = map(np.dtype, ("bool", "uint8", "int64", "uint64"))
_FEW_VALUES = 8  # `isin` compares with this many one by one, and searches among more

_SWAPPED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}
_HIDING_NAN = ("power", "hypot", "fmin", "fmax", "copysign")  # as nan ** 0 is 1
_IN_FLOAT64 = ("floor_divide", "remainder", "fmod")  # these jump, so a small error becomes large
_EXTREMES = ("minimum", "maximum", "fmin", "fmax")


class Instruction(NamedTuple):
    """One operation on the results of earlier instructions.

    `function` is `where`, a NumPy ufunc whose arguments have one dtype, or one of these:

    - `operand` and `constant` give the one at `slot`.
    - `isin` looks in the sorted table at `slot`.
    - `convert` casts to `dtype`. From a float to an integer it rounds and clips, and NaN gives 0.
    """

    function: str
    dtype: DType  # of its result
    arguments: tuple[int, ...] = ()  # positions in the list of instructions
    slot: int = 0


class Program(NamedTuple):
    instructions: tuple[Instruction, ...]  # the last gives the result
    constants: tuple[Any, ...]  # NumPy scalars
    tables: tuple[np.ndarray[Any, Any], ...]


class Operand(NamedTuple):
    name: Name
    channel: Channel
    dtype: DType  # of its array, which can be wider than the channel's


class _Value(NamedTuple):
    at: int  # the position of the instruction that gives it
    dtype: DType
    holes: "_Value | None" = None  # only for integers and booleans, since a float's holes are NaN


@functools.lru_cache(maxsize=64)
def program_of(
    tree: Expression, operands: tuple[Operand, ...], work: DType, dtype: DType, has_holes: bool
) -> Program:
    builder = _Builder(operands, work, has_holes)
    with np.errstate(all="ignore"):
        result = builder.cast(builder.value(resolved(tree, builder.channels)), dtype)
    last = Instruction("convert", dtype, (result.at,))
    return Program((*builder.positions, last), tuple(builder.constants), tuple(builder.tables))


class _Builder:
    def __init__(self, operands: Sequence[Operand], work: DType, has_holes: bool) -> None:
        self.work, self.has_holes = work, has_holes
        self.positions: dict[Instruction, int] = {}
        self.constants: list[Any] = []
        self.tables: list[np.ndarray[Any, Any]] = []
        self.channels: Mapping[Name, Channel] = {each.name: each.channel for each in operands}
        self.values: dict[Expression, _Value] = {}
        for slot, (name, _, dtype) in enumerate(operands):
            value = self.emit("operand", dtype, slot=slot)
            self.values[name] = self.cast(value, FLOAT32) if dtype == np.float16 else value

    def emit(self, function: str, dtype: DType, *arguments: _Value, slot: int = 0) -> _Value:
        instruction = Instruction(function, dtype, tuple(each.at for each in arguments), slot)
        return _Value(self.positions.setdefault(instruction, len(self.positions)), dtype)

    def constant(self, number: float, dtype: DType) -> _Value:
        self.constants.append(dtype.type(float(number) if dtype.kind == "f" else int(number)))
        return self.emit("constant", dtype, slot=len(self.constants) - 1)

    def cast(self, value: _Value, dtype: DType) -> _Value:
        if value.dtype == dtype:
            return value
        result = self.emit("convert", dtype, value)
        return result if value.dtype.kind == dtype.kind == "f" else self.with_holes(result, value)

    def value(self, node: Expression) -> _Value:
        if isinstance(node, Number):
            return self.constant(node.value, self.work)
        if node not in self.values:
            assert isinstance(node, Call)
            group = FUNCTIONS[node.function].group
            self.values[node] = getattr(self, group)(node.function, *node.arguments)
        return self.values[node]

    def value_as(self, node: Expression, dtype: DType) -> _Value:
        if isinstance(node, Number):
            return self.constant(node.value, dtype)
        return self.cast(self.value(node), dtype)

    def number(self, node: Expression) -> _Value:
        value = self.value(node)
        return self.cast(value, _UINT8) if value.dtype == _BOOL else value

    def truth(self, node: Expression) -> _Value:
        value = self.value(node)
        return value if value.dtype == _BOOL else self.comparison("not_equal", node, Number(0))

    def any_of(self, flags: Iterable[_Value | None]) -> _Value | None:
        distinct = dict.fromkeys(flag for flag in flags if flag)
        either = functools.partial(self.emit, "logical_or", _BOOL)
        return functools.reduce(either, distinct) if distinct else None

    def missing(self, value: _Value) -> _Value | None:
        """Return where the value is a hole or NaN, or None if it never is."""
        return self.emit("isnan", _BOOL, value) if value.dtype.kind == "f" else value.holes

    def with_holes(self, result: _Value, *sources: _Value) -> _Value:
        """Give the result a hole wherever one of `sources` has one."""
        holes = self.any_of(map(self.missing, sources)) if self.has_holes else None
        if holes and result.dtype.kind == "f":
            nan = self.constant(math.nan, result.dtype)
            return self.emit("where", result.dtype, holes, nan, result)
        return result._replace(holes=holes)

    # There is one method for each group of functions.

    def arithmetic(self, function: str, *arguments: Expression) -> _Value:
        if simpler := _simpler(function, arguments):
            return self.value_as(simpler, self.work)
        dtype = FLOAT64 if function in _IN_FLOAT64 else self.work
        values = [self.value_as(each, dtype) for each in arguments]
        result = self.emit(function, dtype, *values)
        if function in _EXTREMES:  # processors choose differently between 0 and -0; this gives 0
            result = self.emit("add", dtype, result, self.constant(0, dtype))
        if function in _HIDING_NAN:
            result = self.with_holes(result, *values)
        return self.cast(result, self.work)

    def comparison(self, function: str, left: Expression, right: Expression) -> _Value:
        if isinstance(left, Number):
            function, left, right = _SWAPPED.get(function, function), right, left
        a = self.number(left)
        if not isinstance(right, Number):
            b = self.number(right)
            dtype = np.promote_types(a.dtype, b.dtype)
            result = self.emit(function, _BOOL, self.cast(a, dtype), self.cast(b, dtype))
            return self.with_holes(result, a, b)
        if function in ("equal", "not_equal"):
            bound = self.stored(right.value, left)
        else:
            bound = _rounded(right.value, a.dtype, up=function in ("less", "greater_equal"))
        if bound is None:  # every pixel gives the same answer
            answer = getattr(np, function)(0.0, float(right.value))
            return self.with_holes(self.constant(answer, _BOOL), a)
        return self.with_holes(self.emit(function, _BOOL, a, self.constant(bound, a.dtype)), a)

    def stored(self, number: float, node: Expression) -> float | None:
        """Return the number as the pixels of `node` would store it, or None if they cannot."""
        dtype = self.number(node).dtype
        if isinstance(node, Name) and dtype.kind == "f":
            channel = self.channels[node]
            dtype = channel.dtype if channel.dtype.kind == "f" and channel.is_exact else dtype
        if dtype.kind != "f":
            return int(number) if holds(dtype, number) else None
        nearest = float(dtype.type(float(number)))
        is_lost = (nearest == 0 or not math.isfinite(nearest)) and nearest != number
        return None if is_lost else nearest

    def logical(self, function: str, *arguments: Expression) -> _Value:
        values = [self.truth(each) for each in arguments]
        return self.with_holes(self.emit(function, _BOOL, *values), *values)

    def test(self, function: str, node: Expression, *listed: Number) -> _Value:
        if function == "isin":
            return self.membership(node, listed)
        value = self.number(node)
        if value.dtype.kind != "f":
            value = self.cast(value, FLOAT32)
        result = self.emit(function, _BOOL, value)
        return self.with_holes(result, value) if function == "isinf" else result

    def membership(self, node: Expression, listed: Sequence[Number]) -> _Value:
        value = self.number(node)
        stored = {self.stored(each.value, node) for each in listed}
        table = sorted(each for each in stored if each is not None)
        if len(table) > _FEW_VALUES:
            self.tables.append(np.array(table, value.dtype))
            result = self.emit("isin", _BOOL, value, slot=len(self.tables) - 1)
        else:
            constants = (self.constant(each, value.dtype) for each in table)
            matches = (self.emit("equal", _BOOL, value, each) for each in constants)
            result = self.any_of(matches) or self.constant(False, _BOOL)
        return self.with_holes(result, value)

    def bitwise(self, function: str, *arguments: Expression) -> _Value:
        deciding = arguments[:1] if function.endswith("shift") else arguments
        dtype = _UINT64 if any(map(self.needs_uint64, deciding)) else _INT64
        values = [
            self.cast(self.constant(each.value % 2**64, _UINT64), dtype)
            if isinstance(each, Number)
            else self.value_as(each, dtype)
            for each in arguments
        ]
        return self.with_holes(self.emit(function, dtype, *values), *values)

    def needs_uint64(self, node: Expression) -> bool:
        if isinstance(node, Number):
            return node.value >= 2**63
        return (
            self.channels[node] if isinstance(node, Name) else self.value(node)
        ).dtype == _UINT64

    def selection(self, function: str, *arguments: Expression) -> _Value:
        """Choose in a dtype that holds every branch, so that no integer is rounded."""
        call = Call(function, arguments)
        choices = branches(call)
        dtypes = [self.number(each).dtype for each in choices if not isinstance(each, Number)]
        numbers = [each.value for each in choices if isinstance(each, Number)]
        dtype = np.result_type(*dtypes or [_UINT8])
        numbers += [math.nan] * leaves_holes(call)
        if not all(fits(dtype, each) for each in numbers):
            are_whole = all(fits(_INT64, each) for each in numbers)
            dtype = np.promote_types(dtype, _INT64 if are_whole else self.work)
        return self.chosen(call, dtype)

    def chosen(self, node: Expression, dtype: DType) -> _Value:
        match node:
            case Call("where", (condition, first, *other)):
                trees = first, other[0] if other else Number(math.nan)
                mask, (a, b) = self.truth(condition), [self.chosen(each, dtype) for each in trees]
                result = self.with_holes(self.emit("where", dtype, mask, a, b), mask)
                if not (a.holes or b.holes):
                    return result
                flags = (each.holes or self.constant(False, _BOOL) for each in (a, b))
                chosen = self.emit("where", _BOOL, mask, *flags)
                return result._replace(holes=self.any_of([result.holes, chosen]))
            case Call("fill", (first, second)):
                a, b = self.chosen(first, dtype), self.chosen(second, dtype)
                if not (missing := self.missing(a)):
                    return a
                holes = b.holes and self.emit("logical_and", _BOOL, missing, b.holes)
                return self.emit("where", dtype, missing, b, a)._replace(holes=holes)
        return self.value_as(node, dtype)


def _simpler(function: str, arguments: tuple[Expression, ...]) -> Expression | None:
    """Return the same arithmetic in terms of other functions, if the devices do not have it."""
    match function, arguments:
        case "positive", [x]:
            return x
        case "fabs", [x]:
            return Call("absolute", (x,))
        case ("square", [x]) | ("power", [x, Number(2)]):
            return Call("multiply", (x, x))
        case "reciprocal", [x]:
            return Call("divide", (Number(1), x))
        case "degrees" | "rad2deg", [x]:
            return Call("multiply", (x, Number(180 / math.pi)))
        case "radians" | "deg2rad", [x]:
            return Call("multiply", (x, Number(math.pi / 180)))
        case "float_power", [x, y]:
            return Call("power", (x, y))
        case "clip", [x, low, high]:
            return Call("minimum", (Call("maximum", (x, low)), high))
    return None


def _rounded(number: float, dtype: DType, *, up: bool) -> float | None:
    """Round to a value of `dtype`, in the direction that keeps a comparison exact.

    Return None for a number that is outside an integer dtype's range.
    """
    if dtype.kind != "f":
        is_inside = np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
        return (math.ceil if up else math.floor)(number) if is_inside else None
    nearest = dtype.type(float(number))
    if float(nearest) < number if up else float(nearest) > number:
        nearest = np.nextafter(nearest, dtype.type(math.inf if up else -math.inf))
    return float(nearest)

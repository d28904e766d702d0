"""Pixel-wise expressions as trees, the functions that they can call, and their text."""

import functools
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from pipeline.errors import InvalidValueError, suggest
from pipeline.util.text import plural

MOST_DEPTH = 50
MOST_CHARACTERS = 2000  # without the values of `isin`
MOST_VALUES = 10_000  # of one `isin`
_MOST_CHARACTERS_IN_ALL = 30 * MOST_VALUES
_LISTED_NUMBER = re.compile(r",\s*+-?(?:\d[\d.]*+(?:e[-+]?\d++)?|nan|inf)(?=\s*+[,\]])")

T = TypeVar("T")
Group = Literal["arithmetic", "comparison", "logical", "test", "bitwise", "selection"]


class Function(NamedTuple):
    group: Group
    least: int  # arguments
    most: float
    is_reproducible: bool = True  # whether a CPU and a GPU give the same bits


def _each(functions: str, group: Group, count: int, same_bits: bool = True) -> dict[str, Function]:
    return dict.fromkeys(functions.split(), Function(group, count, count, same_bits))


# All but where, fill, clip and isin have the name and the meaning of a NumPy ufunc.
FUNCTIONS: Mapping[str, Function] = {
    **_each("add subtract multiply divide floor_divide remainder fmod", "arithmetic", 2),
    **_each("minimum maximum fmin fmax copysign", "arithmetic", 2),
    **_each("negative positive absolute fabs sign sqrt square reciprocal", "arithmetic", 1),
    **_each("floor ceil rint trunc degrees rad2deg radians deg2rad", "arithmetic", 1),
    **_each("clip", "arithmetic", 3),
    **_each("power float_power arctan2 hypot", "arithmetic", 2, same_bits=False),
    **_each("exp exp2 expm1 log log2 log10 log1p cbrt", "arithmetic", 1, same_bits=False),
    **_each("sin cos tan arcsin arccos arctan", "arithmetic", 1, same_bits=False),
    **_each("sinh cosh tanh arcsinh arccosh arctanh", "arithmetic", 1, same_bits=False),
    **_each("less less_equal greater greater_equal equal not_equal", "comparison", 2),
    **_each("logical_and logical_or logical_xor", "logical", 2),
    **_each("logical_not", "logical", 1),
    **_each("isnan isinf isfinite", "test", 1),
    "isin": Function("test", 1, math.inf),
    **_each("bitwise_and bitwise_or bitwise_xor left_shift right_shift", "bitwise", 2),
    **_each("invert", "bitwise", 1),
    "where": Function("selection", 2, 3),
    "fill": Function("selection", 2, 2),
}


@dataclass(frozen=True)
class Name:
    """An image, or one of its channels by index or by name."""

    name: str
    channel: int | str | None = None


@dataclass(frozen=True, eq=False)
class Number:
    """A constant. Two are equal if they are written alike, so NaN equals NaN and 1 is not 1.0."""

    value: int | float

    def __post_init__(self) -> None:
        value = int(self.value) if isinstance(self.value, numbers.Integral) else float(self.value)
        if isinstance(value, int) and value.bit_length() > 1023:  # beyond every float
            value = math.inf if value > 0 else -math.inf
        object.__setattr__(self, "value", value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Number) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Call:
    """One of `FUNCTIONS`, applied to its arguments."""

    function: str
    arguments: tuple["Expression", ...]

    def __post_init__(self) -> None:
        name, count = self.function, len(self.arguments)
        if name not in FUNCTIONS:
            raise InvalidValueError(f"there is no function {name!r}. {suggest(name, FUNCTIONS)}")
        if name == "isin" and {type(each) for each in self.arguments[1:]} - {Number}:
            raise InvalidValueError("isin takes a list of numbers, as in isin(image, [1, 2]).")
        _, least, most, _ = FUNCTIONS[name]
        if not least <= count <= most:
            more = "" if least == most else " or more" if most == math.inf else f" or {most}"
            raise InvalidValueError(f"{name} takes {plural(least, 'argument')}{more}, not {count}.")
        # These are found as the tree grows, since a walk could visit a shared subtree very often.
        _ = self._hash, self.depth, self.size

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max(each.depth if isinstance(each, Call) else 0 for each in self.arguments)

    @functools.cached_property
    def size(self) -> int:
        """The number of nodes, counting a shared subtree each time that it is used."""
        return 1 + sum(each.size if isinstance(each, Call) else 1 for each in self.arguments)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.function, self.arguments))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.function, self.arguments)  # another process has other hashes


Expression = Name | Number | Call


def bottom_up(tree: Expression, visit: Callable[[Expression, Sequence[T]], T]) -> T:
    """Call `visit` once for each node, with what it returned for the node's arguments."""
    results: dict[int, T] = {}

    def result(node: Expression) -> T:
        if id(node) not in results:
            arguments = node.arguments if isinstance(node, Call) else ()
            results[id(node)] = visit(node, [result(each) for each in arguments])
        return results[id(node)]

    return result(tree)


def nodes(tree: Expression) -> list[Expression]:
    """Return the nodes from left to right, each after its arguments."""
    found: list[Expression] = []
    bottom_up(tree, lambda node, _: found.append(node))
    return found


def names(tree: Expression) -> tuple[Name, ...]:
    """Return the distinct names, in the order of their first use."""
    return tuple(dict.fromkeys(node for node in nodes(tree) if isinstance(node, Name)))


def substituted(tree: Expression, replacements: Mapping[Name, Expression]) -> Expression:
    """Replace names, all at once: the names inside a replacement stay."""

    def visit(node: Expression, arguments: Sequence[Expression]) -> Expression:
        if isinstance(node, Call):
            return Call(node.function, tuple(arguments))
        return replacements.get(node, node) if isinstance(node, Name) else node

    return bottom_up(tree, visit)


def branches(tree: Expression) -> list[Expression]:
    """Return what nested calls of `where` and `fill` choose among, or else the tree itself."""
    if not isinstance(tree, Call) or FUNCTIONS[tree.function].group != "selection":
        return [tree]
    choices = tree.arguments[tree.function == "where" :]
    return list(dict.fromkeys(branch for choice in choices for branch in branches(choice)))


# Python's precedence, from the loosest to the tightest.
_OR, _AND, _NOT, _COMPARE, _BIT_OR, _BIT_AND = range(6)
_SHIFT, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(6, 12)
_OPERATORS = {
    "logical_or": ("or", _OR),
    "logical_and": ("and", _AND),
    "logical_not": ("not ", _NOT),
    "less": ("<", _COMPARE),
    "less_equal": ("<=", _COMPARE),
    "greater": (">", _COMPARE),
    "greater_equal": (">=", _COMPARE),
    "equal": ("==", _COMPARE),
    "not_equal": ("!=", _COMPARE),
    "bitwise_or": ("|", _BIT_OR),
    "bitwise_and": ("&", _BIT_AND),
    "left_shift": ("<<", _SHIFT),
    "right_shift": (">>", _SHIFT),
    "add": ("+", _SUM),
    "subtract": ("-", _SUM),
    "multiply": ("*", _PRODUCT),
    "divide": ("/", _PRODUCT),
    "floor_divide": ("//", _PRODUCT),
    "remainder": ("%", _PRODUCT),
    "negative": ("-", _SIGN),
    "positive": ("+", _SIGN),
    "invert": ("~", _SIGN),
    "power": ("**", _POWER),
}


class _Written(NamedTuple):
    text: str
    precedence: int = _ATOM

    def at(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def text(tree: Expression) -> str:
    """Return the text that parses to this tree."""
    return bottom_up(tree, _written).text


def _written(node: Expression, arguments: Sequence[_Written]) -> _Written:
    if isinstance(node, Name):
        return _Written(node.name if node.channel is None else f"{node.name}[{node.channel!r}]")
    if isinstance(node, Number):
        digits = repr(node.value)
        return _Written(digits, _SIGN if digits.startswith("-") else _ATOM)
    first, *others = (each.text for each in arguments)
    if node.function == "isin":
        return _Written(f"isin({first}, [{', '.join(others)}])")
    symbol, level = _OPERATORS.get(node.function, ("", _ATOM))
    # A sign before a number would be read as part of that number.
    if not symbol or (level == _SIGN and isinstance(node.arguments[0], Number)):
        return _Written(f"{node.function}({', '.join([first, *others])})")
    if not others:
        return _Written(symbol + arguments[0].at(level), level)
    sides = {_COMPARE: (_SHIFT, _SHIFT), _POWER: (_ATOM, _SIGN)}.get(level, (level, level + 1))
    return _Written(f"{arguments[0].at(sides[0])} {symbol} {arguments[1].at(sides[1])}", level)


def is_short(written: str) -> bool:
    """Return whether an expression's text is short enough to be parsed."""
    return (
        len(written) <= _MOST_CHARACTERS_IN_ALL
        and len(_LISTED_NUMBER.sub("", written)) <= MOST_CHARACTERS
    )


def is_within_limits(tree: Expression) -> bool:
    """Return whether the tree is small enough for its text to be parsed."""
    if isinstance(tree, Call) and (tree.depth > MOST_DEPTH or tree.size > _MOST_CHARACTERS_IN_ALL):
        return False
    calls = (node for node in nodes(tree) if isinstance(node, Call))
    return all(len(call.arguments) <= 1 + MOST_VALUES for call in calls) and is_short(text(tree))

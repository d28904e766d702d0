"""Read an expression from text. Python's parser finds its structure, but nothing is ever run."""

import ast
import functools
import math
import re
import warnings
from collections.abc import Iterable

from pipeline.core.expressions import (
    FUNCTIONS,
    MOST_CHARACTERS,
    MOST_DEPTH,
    MOST_VALUES,
    Call,
    Expression,
    Name,
    Number,
    is_short,
    is_within_limits,
    names,
)
from pipeline.errors import InvalidValueError, suggest
from pipeline.util.text import printable

_CONSTANTS = {"pi": math.pi, "nan": math.nan, "inf": math.inf, "true": 1, "false": 0}
_MODULES = ("np", "numpy")
_ALIASES = {
    "abs": "absolute",
    "min": "minimum",
    "max": "maximum",
    "round": "rint",
    "pow": "power",
    "mod": "remainder",
    "ln": "log",
    "true_divide": "divide",
    "bitwise_not": "invert",
    **{f"a{name}": f"arc{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()},
}
_STATISTICS = "mean average median sum std var percentile quantile minimum maximum".split()
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Invert: "invert",
    ast.Not: "logical_not",
    ast.And: "logical_and",
    ast.Or: "logical_or",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}

# What a paper or a word processor has in place of Python's signs.
_TYPOGRAPHY = {
    **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}\N{HYPHEN}", "-"),
    **dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}", "*"),
    **dict.fromkeys("\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '"'),
    **dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'"),
    "\N{ASTERISK OPERATOR}": "*",
    "\N{DIVISION SIGN}": "/",
    "\N{LESS-THAN OR EQUAL TO}": "<=",
    "\N{GREATER-THAN OR EQUAL TO}": ">=",
    "\N{NOT EQUAL TO}": "!=",
}
_STRING = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')""")
_MISTAKES = {
    r"\^": "^ is not an operator here. Write ** for a power, or bitwise_xor(a, b).",
    r"(?<![<>=!])=(?!=)": (
        "= is not an operator here. Write == to compare, give arguments without their names, and "
        "leave out any name for the result."
    ),
    r"&&|\|\||!(?!=)": "write and, or and not in place of &&, || and !.",
    "#": "an expression cannot have a comment. Remove the # and what follows it.",
}
_TOO_LARGE = (
    f"it is too large. The limits are {MOST_CHARACTERS:,} characters, {MOST_DEPTH} operations "
    f"inside one another, and {MOST_VALUES:,} values for isin. Split it into several steps."
)


def parse(text: str, what: str) -> Expression:
    """Return the tree of `text`. Each error starts with `what`."""
    try:
        return _parse(text)
    except InvalidValueError as error:
        raise InvalidValueError(f"{what} {_shown(text)}: {error}") from None


def _parse(text: str) -> Expression:
    if not is_short(text):
        raise InvalidValueError(_TOO_LARGE)
    source = _plain(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            syntax = ast.parse(source, mode="eval")
        tree = _Translator(source.encode()).tree(syntax.body)
    except (RecursionError, MemoryError):
        raise InvalidValueError(_TOO_LARGE) from None
    except InvalidValueError:
        raise
    except (SyntaxError, ValueError) as error:
        if "too many nested" in str(error):
            raise InvalidValueError(_TOO_LARGE) from None
        raise InvalidValueError(
            "it cannot be read. Write a formula such as (image - dark) / flat, with * for each "
            'product, and image["Alexa 488"] for a channel whose name is not a plain word.'
        ) from None
    if not is_within_limits(tree):
        raise InvalidValueError(_TOO_LARGE)
    if not names(tree):
        raise InvalidValueError("it uses no image. Write image for the current one: image * 2.")
    return tree


def _plain(text: str) -> str:
    """Return the text on one line and with Python's signs. Refuse the usual mistakes."""
    parts = _STRING.split(text)  # the odd parts are channels' names, which stay as they are
    parts[::2] = [re.sub(r"\s", " ", p).translate(str.maketrans(_TYPOGRAPHY)) for p in parts[::2]]
    source = "".join(parts).strip()
    code = _STRING.sub('""', source)
    if code.count("(") != code.count(")") or code.count("[") != code.count("]"):
        raise InvalidValueError(
            "its brackets do not match. YAML and shells can cut an expression at a comma or a "
            "space, so put quotes around it there."
        )
    for pattern, advice in _MISTAKES.items():
        if re.search(pattern, code):
            raise InvalidValueError(advice)
    return source


class _Translator:
    """Turns Python's syntax tree into ours."""

    def __init__(self, source: bytes) -> None:
        self.source = source  # one line, whose offsets Python counts in bytes

    def tree(self, node: ast.expr) -> Expression:
        match node:
            case ast.Constant(int() | float() as value):
                return Number(value)
            case ast.Name(name) if name in _CONSTANTS:
                return Number(_CONSTANTS[name])
            case ast.Attribute(ast.Name(module), name) if module in _MODULES and name in _CONSTANTS:
                return Number(_CONSTANTS[name])
            case ast.Name():
                return Name(self._written(node))  # Python's own spelling turns µ into a Greek mu
            case ast.Subscript(ast.Name() as image, index):
                return Name(self._written(image), self._channel(index))
            case ast.UnaryOp(sign, operand):
                argument = self.tree(operand)
                if isinstance(argument, Number) and isinstance(sign, ast.USub | ast.UAdd):
                    return Number(-argument.value) if isinstance(sign, ast.USub) else argument
                return Call(_OPERATORS[type(sign)], (argument,))
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return Call(_OPERATORS[type(sign)], (self.tree(left), self.tree(right)))
            case ast.BoolOp(sign, operands):
                return _chained(_OPERATORS[type(sign)], map(self.tree, operands))
            case ast.Compare(ops=signs) if all(type(sign) in _OPERATORS for sign in signs):
                return self._comparison(node)
            case ast.Call(ast.Name(name), arguments, []):
                return self._call(name, arguments)
            case ast.Call(ast.Attribute(ast.Name(module), name), arguments, []) if (
                module in _MODULES
            ):
                return self._call(name, arguments)
            case ast.Call(ast.Attribute(attr=name)) if _ALIASES.get(name, name) in _STATISTICS:
                raise _not_pixelwise(name)
        advice = {
            ast.IfExp: "Write where(condition, a, b).",
            ast.Compare: "Compare with == or with isin(image, [1, 2]).",
            ast.Constant: 'For a channel, write image["name"].',
        }.get(type(node), "Use names, numbers, operators and functions such as sqrt(image).")
        raise InvalidValueError(f"{_shown(self._written(node))} is not allowed. {advice}")

    def _written(self, node: ast.expr) -> str:
        return self.source[node.col_offset : node.end_col_offset].decode()

    def _channel(self, index: ast.expr) -> int | str:
        match index:
            case ast.Constant(str() | int() as channel) if not isinstance(channel, bool):
                return channel
            case ast.UnaryOp(ast.USub(), ast.Constant(int() as from_the_end)):
                return -from_the_end
        raise InvalidValueError(
            'square brackets choose one channel, as in image[0] or image["Alexa 488"]. To choose '
            "pixels, write where(condition, image)."
        )

    def _comparison(self, node: ast.Compare) -> Expression:
        sides = [node.left, *node.comparators]
        for side in sides:
            if isinstance(side, ast.BinOp) and isinstance(side.op, ast.BitAnd | ast.BitOr):
                before, after = self.source[: side.col_offset], self.source[side.end_col_offset :]
                if not (before.rstrip().endswith(b"(") and after.lstrip().startswith(b")")):
                    raise InvalidValueError(
                        "& and | need brackets beside a comparison. Write (a > 1) & (b < 2) to "
                        "combine conditions, or (qa & 8) > 0 to test a bit."
                    )
        trees = [self.tree(side) for side in sides]
        pairs = zip(node.ops, trees, trees[1:], strict=False)
        return _chained("logical_and", (Call(_OPERATORS[type(op)], (a, b)) for op, a, b in pairs))

    def _call(self, name: str, arguments: list[ast.expr]) -> Expression:
        function = _ALIASES.get(name, name)
        if function in _STATISTICS and (function not in FUNCTIONS or len(arguments) == 1):
            raise _not_pixelwise(name)
        if function not in FUNCTIONS:
            known = sorted([*FUNCTIONS, *_ALIASES])
            raise InvalidValueError(f"there is no function {name!r}. {suggest(name, known)}")
        match function, arguments:
            case "isin", [first, ast.List(values) | ast.Tuple(values) | ast.Set(values)]:
                arguments = [first, *values]
            case "minimum" | "maximum", [_, _, *_]:
                return _chained(function, map(self.tree, arguments))
        return Call(function, tuple(map(self.tree, arguments)))


def _chained(function: str, operands: Iterable[Expression]) -> Expression:
    return functools.reduce(lambda left, right: Call(function, (left, right)), operands)


def _not_pixelwise(name: str) -> InvalidValueError:
    return InvalidValueError(
        f"an expression sees one pixel at a time, so it cannot take the {name} of an image. Use "
        "stats for the number, normalize to rescale by percentiles, or project along an axis."
    )


def _shown(text: str) -> str:
    return f"`{printable(text if len(text) <= 80 else text[:77] + '...')}`"

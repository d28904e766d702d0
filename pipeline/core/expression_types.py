"""What an expression gives: its dtype, and whether that holds intensities, labels or a mask."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.core.content import Channel, Kind
from pipeline.core.dtypes import DType, holds
from pipeline.core.expressions import (
    FUNCTIONS,
    Call,
    Expression,
    Name,
    Number,
    bottom_up,
    branches,
    nodes,
    text,
)
from pipeline.errors import InvalidValueError

_MASK = Channel(np.dtype("uint8"), "mask", is_filtered=True, is_thresholded=True)
_ON_MASKS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
_ON_INTEGERS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "power": operator.pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
}


class Typed(NamedTuple):
    channel: Channel
    selected: Name | None  # the first operand whose values the result keeps, if it only selects
    makes_holes: bool  # whether it has a `where` with two arguments
    is_reproducible: bool  # whether a CPU and a GPU give the same bits


class _Checked(NamedTuple):
    tree: Expression
    kind: Kind
    is_integer: bool


def result_of(
    tree: Expression, operands: Mapping[Name, Channel], work: DType, *, has_nodata: bool
) -> Typed:
    """Return what the expression gives, or refuse it if it makes no sense for these operands."""
    tree, kind, _ = _checked(tree, operands)
    choices = branches(tree)
    channel, selected = _selection(choices, operands), None
    may_lose_a_value = not has_nodata and leaves_holes(tree)
    if channel and not (may_lose_a_value and kind == "intensity" and channel.dtype.kind != "f"):
        selected = next(each for each in choices if isinstance(each, Name))
    else:
        channel = _MASK if kind == "mask" else Channel(work, is_filtered=True, is_exact=False)
    calls = [node for node in nodes(tree) if isinstance(node, Call)]
    return Typed(
        channel,
        selected,
        makes_holes=any(call.function == "where" and len(call.arguments) == 2 for call in calls),
        is_reproducible=all(FUNCTIONS[call.function].is_reproducible for call in calls),
    )


def resolved(tree: Expression, operands: Mapping[Name, Channel]) -> Expression:
    """Return the tree with its constants worked out, and `& | ~` on masks as logical functions."""
    return _checked(tree, operands).tree


def fits(dtype: DType, value: float) -> bool:
    """Return whether `dtype` holds `value`. A float may round it, but not to infinity."""
    if dtype.kind != "f":
        return holds(dtype, value)
    return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)


def _selection(choices: Sequence[Expression], operands: Mapping[Name, Channel]) -> Channel | None:
    """Return the channel of a choice among operands of one kind and constants that suit them."""
    channels = [operands[each] for each in choices if isinstance(each, Name)]
    if len({each.kind for each in channels}) != 1 or any(isinstance(c, Call) for c in choices):
        return None
    dtype, kind = np.result_type(*(each.dtype for each in channels)), channels[0].kind
    numbers = [each.value for each in choices if isinstance(each, Number)]
    if not all(value in (0, 1) if kind == "mask" else fits(dtype, value) for value in numbers):
        return None
    return Channel(
        dtype,
        kind,
        gain=min((each.gain for each in channels), key=abs),
        is_filtered=True,
        is_thresholded=kind == "mask" or any(each.is_thresholded for each in channels),
        is_exact=all(each.is_exact for each in channels),
    )


def leaves_holes(tree: Expression) -> bool:
    """Return whether a `where` with two arguments is among the calls that choose the result."""
    match tree:
        case Call("where", (_, _)):
            return True
        case Call("where", (_, *choices)) | Call("fill", (*choices,)):
            return any(map(leaves_holes, choices))
    return False


def _checked(tree: Expression, operands: Mapping[Name, Channel]) -> _Checked:
    def visit(node: Expression, arguments: Sequence[_Checked]) -> _Checked:
        if isinstance(node, Name):
            kind = operands[node].kind
            return _Checked(node, kind, kind == "mask" or operands[node].dtype.kind != "f")
        if isinstance(node, Number):
            is_integer = isinstance(node.value, int) and -(2**63) <= node.value < 2**64
            return _Checked(node, "intensity", is_integer)
        checked = _checked_call(node, arguments)
        values = [each.tree.value for each in arguments if isinstance(each.tree, Number)]
        is_ufunc = isinstance(getattr(np, node.function, None), np.ufunc)
        if is_ufunc and len(values) == len(arguments):
            return visit(Number(_constant(node.function, values)), ())
        return checked

    return bottom_up(tree, visit)


def _checked_call(call: Call, arguments: Sequence[_Checked]) -> _Checked:
    function, trees = call.function, tuple(each.tree for each in arguments)
    group, tree = FUNCTIONS[function].group, Call(function, trees)
    if group == "selection":
        choices = arguments[function == "where" :]
        is_labels = any(each.kind == "labels" for each in choices)
        kind: Kind = "mask" if _are_masks(choices) else "labels" if is_labels else "intensity"
        return _Checked(tree, kind, all(each.is_integer for each in choices))
    if group == "arithmetic":
        for written, each in zip(call.arguments, arguments, strict=True):
            if each.kind == "labels":
                raise InvalidValueError(
                    f"{_quoted(call)} does arithmetic on {_quoted(written)}, whose values are "
                    "labels or a palette's indices. Use comparisons, isin or where. If they are "
                    "measurements, give --categorical no (categorical=False in Python)."
                )
        return _Checked(tree, "intensity", False)
    if group != "bitwise":
        return _Checked(tree, "mask", True)
    if function in _ON_MASKS and _are_masks(arguments):
        return _Checked(Call(_ON_MASKS[function], trees), "mask", True)
    if function == "invert":
        raise InvalidValueError(
            f"~ inverts a mask, and {_quoted(call.arguments[0])} is not one. To find the zeros of "
            "an image, write image == 0."
        )
    for written, each in zip(call.arguments, arguments, strict=True):
        if not each.is_integer:
            raise InvalidValueError(
                f"{_quoted(call)} needs masks or integers, and {_quoted(written)} is a float. To "
                "combine conditions, make a mask of each, as in (a > 0) & (b > 0)."
            )
    return _Checked(tree, "intensity", True)


def _are_masks(arguments: Sequence[_Checked]) -> bool:
    """Return whether these are masks. Beside a mask, 0 and 1 count as false and true."""
    others = [each.tree for each in arguments if each.kind != "mask"]
    are_truths = all(isinstance(each, Number) and each.value in (0, 1) for each in others)
    return are_truths and len(others) < len(arguments)


def _constant(function: str, values: Sequence[float]) -> float:
    """Apply a ufunc to constants in float64, or exactly if they are integers of a modest size."""
    if function in _ON_INTEGERS and all(isinstance(value, int) for value in values):
        if function not in ("power", "left_shift", "right_shift") or 0 <= values[1] <= 64:
            return _ON_INTEGERS[function](*values)
        if function != "power":
            raise InvalidValueError(f"a number cannot be shifted by {values[1]}. Use 0 to 64 bits.")
    with np.errstate(all="ignore"):
        result = getattr(np, function)(*map(float, values))
    return int(result) if result.dtype == bool else float(result)


def _quoted(tree: Expression) -> str:
    written = text(tree)
    return f"`{written}`" if len(written) <= 60 else f"`{written[:57]}...`"


def may_have_holes(tree: Expression, holed: Collection[Name]) -> bool:
    """Whether a hole can reach the result, if the operands in `holed` have some."""

    def visit(node: Expression, found: Sequence[bool]) -> bool:
        match node:
            case Call("isnan" | "isfinite"):
                return False
            case Call("fill"):
                return all(found)
            case Call("where", [_, _]):
                return True
            case Number(value):
                return bool(holed) and value != value
        return node in holed or any(found)

    return bottom_up(tree, visit)


def may_fill_holes(tree: Expression, name: Name) -> bool:
    """Whether the result can have a value where this operand has a hole."""

    def is_always_a_hole(node: Expression, found: Sequence[bool]) -> bool:
        match node:
            case Call("isnan" | "isfinite"):
                return False
            case Call("fill"):
                return all(found)
            case Call("where"):
                return found[0] or all(found[1:])
        return node == name or any(found)

    return not bottom_up(tree, is_always_a_hole)

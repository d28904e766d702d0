"""Expressions as text and as trees, and the types of their results."""

import math
import pickle
import random
import warnings

import numpy as np
import pytest

from pipeline.core.content import Channel
from pipeline.core.expression_types import result_of
from pipeline.core.expressions import (
    FUNCTIONS,
    Call,
    Name,
    Number,
    is_within_limits,
    names,
    substituted,
    text,
)
from pipeline.errors import InvalidValueError
from pipeline.steps import expression_text

A, B = Name("a"), Name("b")
LEAVES = [A, B, Name("µm"), Name("a", -1), Name("a", 'it\'s "5\N{MINUS SIGN}A" ^ (#\n')]
NUMBERS = [Number(n) for n in (0, -1, 2**64 - 1, 1.0, -0.0, 1e-30, math.nan, -math.inf)]
CHANNELS = {
    Name("u8"): Channel(np.dtype("u1")),
    Name("i16"): Channel(np.dtype("i2")),
    Name("half"): Channel(np.dtype("f2")),
    Name("ids"): Channel(np.dtype("u4"), "labels"),
    Name("m"): Channel(np.dtype("u1"), "mask"),
}


def parse(written):
    return expression_text.parse(written, "calc: expression")


def typed(written, has_nodata=False):
    return result_of(parse(written), CHANNELS, np.dtype("f4"), has_nodata=has_nodata)


def random_tree(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES + NUMBERS)
    usual = "power negative subtract divide less logical_not logical_and bitwise_or".split()
    function = rng.choice([*FUNCTIONS, *usual * 10])
    arguments = [random_tree(rng, rng.randrange(depth)) for _ in range(FUNCTIONS[function].least)]
    listed = rng.sample(NUMBERS, rng.randrange(4)) if function == "isin" else []
    return Call(function, (*arguments, *listed))


def test_the_text_of_any_tree_parses_back_to_it():
    rng = random.Random(0)
    for tree in filter(names, (random_tree(rng, 6) for _ in range(1500))):
        for same in (parse(text(tree)), pickle.loads(pickle.dumps(tree))):
            assert (same, hash(same)) == (tree, hash(tree)), text(tree)


@pytest.mark.parametrize(
    ("written", "usual"),
    [
        ("((a)-b)/(b*2)", "(a - b) / (b * 2)"),
        ("-a**-2 + (-2)**a", "-a ** -2 + (-2) ** a"),
        ("0<a<=5", "0 < a and a <= 5"),
        ("0 < (a & 8) < 9", "0 < (a & 8) and (a & 8) < 9"),
        (" a >> 3\n & 1\n", "a >> 3 & 1"),
        ("np.abs(asin(a)) * np.inf", "absolute(arcsin(a)) * inf"),
        ("max(a, b, true, False)", "maximum(maximum(maximum(a, b), 1), 0)"),
        ("isin(a, (1, -2))", "isin(a, [1, -2])"),
        (
            "a[“Alexa 488”] \N{MINUS SIGN} 2 \N{MULTIPLICATION SIGN} b ≥ 1",
            "a['Alexa 488'] - 2 * b >= 1",
        ),
        ("a * 9**9**9", "a * 9 ** 9 ** 9"),
        ("1or a", "1 or a"),
    ],
)
def test_other_spellings_give_the_usual_one(written, usual):
    with warnings.catch_warnings(action="error"):
        assert text(parse(written)) == usual


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("a ^ 2", r"\*\* for a power"),
        ("a > 1 & b < 2", "need brackets"),
        ("(a > 1) | b < (2)", "need brackets"),
        ("where(a > 1", "quotes"),
        ("sqr(a)", "Did you mean 'sqrt'"),
        ("a - mean(a)", "stats.*normalize.*project"),
        ("a / max(a)", "stats"),
        ("a / a.max()", "stats"),
        ("b = a + 1", "=="),
        ("a && b", "write and"),
        ("a # first\n + b", "comment"),
        ("clip(a, 1)", "takes 3 arguments, not 2"),
        ("where(a)", "takes 2 arguments or 3, not 1"),
        ("isin(a, [b])", "list of numbers"),
        ("a[a > 1]", "one channel"),
        ("a if b else 0", "where"),
        ("a in [1]", "isin"),
        ("a.real", "not allowed"),
        ("a + 1j", "not allowed"),
        ("1 + pi", "no image"),
        ("", "cannot be read"),
        ("2a", "cannot be read"),
        ("a\0", "cannot be read"),
        ("a + \ud800", "cannot be read"),
        pytest.param("-" * 1990 + "a", "too large", id="signs"),
        pytest.param("a+" * 990 + "a", "too large", id="sum"),
        pytest.param("(" * 900 + "a" + ")" * 900, "too large", id="brackets"),
        pytest.param("(0<" * 24 + "a" + "<1)" * 24, "too large", id="chains"),
        pytest.param("a" * 2001, "too large", id="name"),
    ],
)
def test_a_mistake_is_explained(written, advice):
    with pytest.raises(InvalidValueError, match=f"^calc: expression .*{advice}"):
        parse(written)


def test_the_limits_are_those_of_the_parser():
    def nested(depth):
        return Call("sqrt", (nested(depth - 1),)) if depth else A

    def listing(count):
        return Call("isin", (A, *(Number(-(2**62) + i) for i in range(count))))

    for inside, outside in [
        (nested(50), nested(51)),
        (listing(10_000), listing(10_001)),
        (Name("a" * 2000), Name("a" * 2001)),
    ]:
        assert is_within_limits(inside) and parse(text(inside)) == inside
        assert not is_within_limits(outside)
        with pytest.raises(InvalidValueError, match="too large"):
            parse(text(outside))


def test_a_shared_subtree_is_visited_once():
    tree = Call("subtract", (B, A))
    for _ in range(45):
        tree = Call("add", (tree, tree))
    assert names(tree) == (B, A)
    assert names(substituted(tree, {A: B, B: A})) == (A, B)
    assert tree in {tree} and not is_within_limits(tree)


@pytest.mark.parametrize(
    ("written", "dtype", "kind", "selected"),
    [
        ("u8 + 1", "f4", "intensity", None),
        ("m * 2", "f4", "intensity", None),
        ("ids >> 3 & (1 << 2)", "f4", "intensity", None),
        ("~m & (ids == 3) | isnan(half)", "u1", "mask", None),
        ("where(m, u8 > 1, 0)", "u1", "mask", None),
        ("ids", "u4", "labels", "ids"),
        ("where(m, 0, where(m, u8, i16))", "i2", "intensity", "u8"),
        ("where(m, u8, 2**8 - 1)", "u1", "intensity", "u8"),
        ("fill(half, 0.1)", "f2", "intensity", "half"),
        ("where(m, ids)", "u4", "labels", "ids"),
        ("where(m, u8)", "f4", "intensity", None),
        ("where(m, u8, -1)", "f4", "intensity", None),
        ("where(m, half, 1e6)", "f4", "intensity", None),
        ("where(m, u8, ids)", "f4", "intensity", None),
        ("where(m, m, 5)", "f4", "intensity", None),
        ("where(m, 1, 0)", "f4", "intensity", None),
    ],
)
def test_the_type_of_the_result(written, dtype, kind, selected):
    channel, name, *_ = typed(written)
    assert (channel.dtype, channel.kind, name) == (dtype, kind, selected and Name(selected))
    assert channel.is_filtered and channel.is_thresholded == (kind == "mask")
    assert channel.is_exact == (kind == "mask" or bool(selected))


def test_holes_and_reproducibility():
    assert typed("where(m, u8)", has_nodata=True).channel.dtype == "u1"
    assert typed("1 + where(m, u8)").makes_holes and not typed("where(m, u8, 0)").makes_holes
    assert typed("sqrt(u8) / 3").is_reproducible and not typed("log(u8) > 1").is_reproducible


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("ids + 1", "--categorical no"),
        ("sqrt(where(m, ids, 0))", "categorical=False"),
        ("half & 1", "`half` is a float"),
        ("(u8 + 1) >> 1", "is a float"),
        ("u8 & 1.5", "is a float"),
        ("~u8", "image == 0"),
        ("u8 & 1 << 10**12", "0 to 64"),
    ],
)
def test_what_makes_no_sense_is_refused(written, advice):
    with pytest.raises(InvalidValueError, match=advice):
        typed(written)

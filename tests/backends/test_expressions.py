"""Expressions on both devices, against NumPy in float64 and against Python's exact integers."""

import operator
import random
import tracemalloc

import numpy as np
import pytest
from cuda_compiler import assert_no_spills, compile_for
from reference import assert_same_bits

import pipeline as pl
from pipeline.backends.cuda.expressions import View, plan
from pipeline.backends.expression_program import Operand, program_of
from pipeline.backends.expressions import evaluate
from pipeline.core.content import Channel
from pipeline.core.dtypes import FLOAT32, working_float
from pipeline.core.expression_types import result_of
from pipeline.core.expressions import FUNCTIONS, Call, Name, Number, names, text
from pipeline.steps.expression_text import parse

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
NAN = np.nan
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 7.25, 1e-40, -1e-40, 1e30, np.inf, -np.inf, NAN]
ON_FLOATS = [name for name, each in FUNCTIONS.items() if each.group != "bitwise"]


def run(tree, device="cpu", *, holes=False, channels=None, dtype=None, **arrays):
    tree = parse(tree, "test") if isinstance(tree, str) else tree
    typed = {Name(name): Channel(array.dtype) for name, array in arrays.items()}
    typed |= {Name(name): channel for name, channel in (channels or {}).items()}
    work = np.result_type(*(working_float(each.dtype) for each in typed.values()))
    usual = work if holes else result_of(tree, typed, work, has_nodata=False).channel.dtype
    operands = {Name(name): on(device, array) for name, array in arrays.items()}
    result = evaluate(tree, operands, typed, work, np.dtype(dtype or usual), has_holes=holes)
    assert result.flags.c_contiguous and result.dtype == (dtype or usual)
    return result if device == "cpu" else result.get()


def on(device, array):
    """Return a read-only view, or a copy on the GPU that is a view with gaps, read backwards."""
    if device == "cpu":
        return np.broadcast_to(array, array.shape)
    import cupy

    return cupy.asarray(np.pad(array[::-1], 1))[(slice(1, -1),) * array.ndim][::-1]


def reference(tree, arrays, holes):
    if not isinstance(tree, Call):
        return np.float64(tree.value if isinstance(tree, Number) else arrays[tree.name])
    values = [reference(each, arrays, holes) for each in tree.arguments]
    own = {
        "where": lambda mask, a, b=NAN: np.where(mask, a, b),
        "fill": lambda a, b: np.where(np.isnan(a), b, a),
        "isin": lambda x, *listed: np.isin(x, listed),
    }
    with np.errstate(all="ignore"):
        result = np.float64((own.get(tree.function) or getattr(np, tree.function))(*values))
    if tree.function in ("minimum", "maximum", "fmin", "fmax", "clip"):
        result = result + 0.0
    if holes and tree.function not in ("isnan", "isfinite", "fill"):
        for value in values[: 1 if tree.function == "where" else None]:
            result = np.where(np.isnan(value), NAN, result)
    return result


def call_of(function):
    listed = map(Number, [*range(-1, 9), 0.5] if function == "isin" else [])
    return Call(function, (*map(Name, "abc"[: FUNCTIONS[function].least]), *listed))


def special_values(dtype):
    return dict(zip("abc", np.ix_(*[np.array(SPECIAL, dtype)] * 3), strict=True))


def any_function(functions):
    """Return one tree that gives the function whose position is the operand `which`."""
    trees = [call_of(function) for function in functions]

    def among(low, high):
        if high - low == 1:
            return trees[low]
        middle = (low + high) // 2
        is_low = Call("less", (Name("which"), Number(middle)))
        return Call("where", (is_low, among(low, middle), among(middle, high)))

    return among(0, len(trees))


def random_tree(rng, depth):
    if depth == 0:
        return rng.choice([*map(Name, "abc"), Number(rng.choice([0, 1, 2, -3, 0.5, 300]))])
    exact = [name for name in ON_FLOATS if FUNCTIONS[name].is_reproducible]
    function = rng.choice(exact + ["where", "fill", "greater"] * 6)
    count = rng.choice([2, 3]) if function == "where" else FUNCTIONS[function].least
    arguments = [random_tree(rng, rng.randrange(depth)) for _ in range(count)]
    listed = map(Number, range(rng.choice([0, 2, 12]) if function == "isin" else 0))
    return Call(function, (*arguments, *listed))


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_function_on_special_values(dtype, holes):
    arrays = special_values(dtype)
    for tree in map(call_of, ON_FLOATS):
        result = run(tree, holes=holes, dtype=dtype, **arrays)
        with np.errstate(over="ignore"):
            expected = np.broadcast_to(reference(tree, arrays, holes), result.shape).astype(dtype)
        np.testing.assert_allclose(result, expected, 1e-6, 1e-44, err_msg=tree.function)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_function_agrees_between_the_devices(dtype):
    arrays = {name: array[None] for name, array in special_values(dtype).items()}
    arrays["which"] = np.arange(len(ON_FLOATS), dtype="u1").reshape(-1, 1, 1, 1)
    results = [run(any_function(ON_FLOATS), device, **arrays) for device in ("gpu", "cpu")]
    normal = np.ix_(*[[i for i, value in enumerate(SPECIAL) if abs(value) != 1e-40]] * 3)
    for function, gpu, cpu in zip(ON_FLOATS, *results, strict=True):
        if FUNCTIONS[function].is_reproducible:
            assert_same_bits(gpu, cpu)
        else:
            np.testing.assert_allclose(gpu[normal], cpu[normal], 1e-5, 1e-37, err_msg=function)


@pytest.mark.parametrize("holes", [False, True])
def test_random_trees(device, holes):
    rng, numbers = random.Random(1), np.random.default_rng(1)
    arrays = {
        "a": numbers.choice([NAN, 0, 1, 2, -1.5, 300], (3, 4, 5)),
        "b": numbers.integers(0, 4, (1, 4, 5), "u1"),
        "c": numbers.integers(-3, 3, (3, 1, 5), "i4"),
    }
    for _ in range(600 if device == "cpu" else 3):
        tree = random_tree(rng, 5)
        result = run(tree, device, holes=holes, dtype="f8", **arrays)
        expected = np.broadcast_to(reference(tree, arrays, holes), result.shape)
        np.testing.assert_array_equal(result, expected, text(tree))


def test_flat_field_has_the_bits_of_float32_arithmetic(device):
    rng = np.random.default_rng(2)
    image = rng.integers(0, 2**16, (3, 1030, 1040), "u2")[:, 3:, 5:-2]
    dark, flat = rng.random((2, 1, *image.shape[1:]), "f4")
    result = run("(image - dark) / flat * 3 + 1", device, image=image, dark=dark, flat=flat)
    assert_same_bits(result, (image - dark) / flat * 3 + 1)


@pytest.mark.parametrize("shape", [(1,), (0, 4), (70_001,), (2, 70_001), (5, 1, 300, 77, 3)])
def test_any_shape(device, shape):
    a = np.random.default_rng(3).integers(0, 256, shape, "u1")
    b = a[..., :1]
    assert_same_bits(run("a - b", device, a=a, b=b), a.astype("f4") - b)


def test_the_result_is_new_and_the_temporaries_are_small():
    a = np.ones((2000, 2000), "u1")
    assert not np.shares_memory(run("a", a=a), a)
    tracemalloc.start()
    result = run(" + ".join(f"sqrt(a + {i})" for i in range(20)) + " > 1", a=a)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.nbytes + 2e6


def test_blocks_change_nothing():
    a, b = np.random.default_rng(4).random((2, 300), "f4") * 9
    b[::2] = 0.5
    formula = "a ** b + arctan2(a, b) * exp(a) - log1p(b)"
    alone = [run(formula, a=a[i : i + 1], b=b[i : i + 1]) for i in range(len(a))]
    assert_same_bits(np.concatenate(alone), run(formula, a=a[::-1], b=b[::-1])[::-1])


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "u8", "f2", "f4", "f8"])
def test_an_order_comparison_with_a_constant_is_exact(dtype):
    if dtype[0] == "f":
        pixels = [0.1, 0.7, 0, 2048, np.finfo(dtype).max, np.inf, -np.inf, NAN]
    else:
        pixels = [np.iinfo(dtype).min, 0, 2, 3, np.iinfo(dtype).max - 1, np.iinfo(dtype).max]
    a = np.array(pixels, dtype)
    signs = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
    for bound in (0.1, 0.7, 2.5, -1, 255, 2**63 - 2, 2**64 - 2, 1e-60, -1e60, 1e60, np.inf, NAN):
        for sign, compare in signs.items():
            assert list(run(f"a {sign} {bound}", a=a)) == [compare(x, bound) for x in a.tolist()]
            assert list(run(f"{bound} {sign} a", a=a)) == [compare(bound, x) for x in a.tolist()]


def test_greater_is_threshold_and_equal_finds_the_stored_value(device):
    a = np.array([0.1, np.nextafter(np.float32(0.1), 0), 0, np.inf], "f4")
    assert_same_bits(run("a > 0.1", device, a=a), pl.apply(a, "threshold:value=0.1", device="cpu"))
    for formula in ("a == 0.1", "not a != 1 / 10", "isin(a, [0.1, 1e60, 1e-60])"):
        assert list(run(formula, device, a=a)) == [1, 0, 0, 0]
    assert list(run("a == 0.1", device, a=np.array([0.1, 1], "f2"))) == [1, 0]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("a == 2**64 - 2 or a == -1 or a == 0.5", [0, 0, 1, 0]),
        ("a > b", [0, 0, 0, 1]),
        ("(a & 1) > 0", [1, 1, 0, 1]),
        ("(a & -2 | 1) == b", [1, 1, 1, 0]),
        ("(a >> 60 << 1) + (a >> b) + (a << 64)", [0, 0, 30, 30]),
        ("isin(a, [9007199254740992, 18446744073709551615, -1])", [0, 0, 0, 1]),
        ("where(a < b, a, where(a == b, 7, 2**64 - 3))", [7, 7, 2**64 - 2, 2**64 - 3]),
    ],
)
def test_64_bit_integers_are_exact(device, formula, expected):
    a = np.array([3, 2**53 + 1, 2**64 - 2, 2**64 - 1], "u8")
    b = np.array([3, 2**53 + 1, 2**64 - 1, 2**64 - 2], "u8")
    assert run(formula, device, a=a, b=b).tolist() == expected


def test_long_lists(device):
    a = np.arange(-50, 40_000, dtype="i4")
    first, second = list(range(0, 30_000, 3)), list(range(-20, 9))
    result = run(f"isin(a, {first}) or isin(a, {second})", device, a=a)
    np.testing.assert_array_equal(result, np.isin(a, first + second))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "u8"])
def test_lists_at_the_ends_of_a_dtype(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a = np.array([low, low + 1, 0, 5, high - 1, high], dtype)
    for listed in (range(high - 11, high + 1), range(low, low + 12), [low, *range(1, 12), high]):
        assert list(run(f"isin(a, {list(listed)})", a=a)) == [x in listed for x in a.tolist()]


def test_more_constants_than_a_kernel_has_arguments(device):
    lists = [list(range(start, start + 16, 2)) for start in range(0, 16 * 64, 16)]
    groups = (" or ".join(f"isin(a, {each})" for each in lists[i::4]) for i in range(4))
    a = np.arange(1100, dtype="u2")
    result = run(" or ".join(f"({group})" for group in groups), device, a=a)
    np.testing.assert_array_equal(result, (a % 2 == 0) & (a < 1024))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("qa >> 1 & 1", [1, NAN, 0, 1]),
        ("~m | ((qa & 4) > 0)", [1, NAN, 0, NAN]),
        ("where(m, qa, nan)", [NAN, NAN, 1, NAN]),
        ("where(isnan(qa), m, qa & 3)", [2, 1, 1, 3]),
        ("where(m, qa & 3, 7)", [7, NAN, 1, NAN]),
        ("fill(qa & 3, m)", [2, 1, 1, 3]),
        ("isnan(qa > 1e9)", [0, 1, 0, 0]),
    ],
)
def test_integers_with_holes_arrive_as_floats(device, formula, expected):
    channels = {"qa": Channel(np.dtype("u2")), "m": Channel(np.dtype("u1"), "mask")}
    qa, m = np.array([[6, NAN, 1, 3], [0, 1, 1, NAN]], "f4")
    result = run(formula, device, holes=True, channels=channels, qa=qa, m=m)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", ["u1", "i8"])
def test_unrounded_values_are_rounded_and_clipped_to_an_integer_result(device, dtype):
    a, limits = np.array([0.5, 1.5, 2.6, -1e30, 1e30, NAN]), np.iinfo(dtype)
    result = run("a", device, channels={"a": Channel(np.dtype(dtype), is_exact=False)}, a=a)
    assert result.tolist() == [0, 2, 3, limits.min, limits.max, 0]


def kernel_of(tree, source, result, shape=(3, 50, 70), holes=False):
    tree, source = parse(tree, "test") if isinstance(tree, str) else tree, np.dtype(source)
    operands = tuple(Operand(name, Channel(source), source) for name in names(tree))
    program = program_of(tree, operands, working_float(source), np.dtype(result), holes)
    return plan(program, shape, [View(0, (80_000, 800, 8))] * len(operands)).kernel


@pytest.mark.parametrize(("dtype", "architecture"), [("f4", "sm_90"), ("f8", "sm_75")])
def test_every_function_compiles(dtype, architecture):
    compile_for(kernel_of(any_function(ON_FLOATS), dtype, dtype, holes=True), architecture)


@pytest.mark.parametrize(
    ("formula", "source", "result", "shape"),
    [
        ("(a - b) / c", "u2", "f4", (3, 50, 70)),
        ("a > 1", "f2", "u1", (2**16, 2**16, 70)),
        ("bitwise_xor(a << b, a >> b) & 5 | c", "i8", "f2", (1, 1, 70)),
        (f"where(isin(a >> 1, {list(range(20))}), a, 0)", "u8", "u8", (3, 50, 70)),
    ],
)
def test_the_usual_kernels_keep_their_values_in_registers(formula, source, result, shape):
    report = compile_for(kernel_of(formula, source, result, shape), "sm_90")
    assert_no_spills(report)
    assert " 0 bytes stack frame" in report


def test_another_constant_needs_no_other_kernel():
    first, second = (kernel_of(f"a * {x} > {y}", FLOAT32, "u1") for x, y in [(3, 3), (0.1, -7)])
    assert first == second

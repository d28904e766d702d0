"""Rank and morphology steps are exact, with every algorithm and every dtype."""

import itertools
import tracemalloc

import generate
import numpy as np
import pytest
from marks import slow_except
from reference import DTYPES, MODES, RANK_STEPS, assert_same_bits
from scipy import ndimage

import pipeline as pl
from pipeline.backends.network import network

DISK = np.hypot(*np.ogrid[-9:10, -9:10]) <= 9
# Between them, these reach each algorithm of each back end.
CASES = {
    "small median": ("median", {"size": 3}),
    "even median": ("median", {"size": [4, 6]}),
    "large box": ("percentile", {"q": 80, "size": [17, 20]}),
    "large disk": ("median", {"footprint": DISK}),
    "long line": ("median", {"size": [1, 251]}),
    "small minimum": ("minimum", {"size": 3}),
    "large maximum": ("maximum", {"size": [12, 37]}),
    "opening by a disk": ("opening", {"footprint": DISK}),
    "closing by an even box": ("closing", {"size": [18, 4]}),
}


def assert_exact(device, image, name, given):
    result = pl.apply(image, [{name: given}], device=device)
    assert result.dtype == image.dtype
    exact = RANK_STEPS[name](image, list(range(image.ndim)), **given)
    np.testing.assert_array_equal(result, exact)
    return result


@pytest.mark.parametrize("dtype", slow_except(DTYPES, "uint16", "float32"))
@pytest.mark.parametrize("case", CASES)
def test_values_pass_through_exactly(device, case, dtype):
    image = generate.image((43, 70), dtype)
    if image.dtype.kind == "f":
        image[1, 2], image[40, 60], image[20, 3] = np.nan, np.inf, -np.inf
    else:
        image[::9, ::7], image[4::9, ::5] = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert_exact(device, image, *CASES[case])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_modes_and_tiles(device, case, mode):
    name, given = CASES[case]
    given = given | {"mode": mode, "cval": 2}
    assert_exact(device, generate.image((2, 3), "uint8"), name, given)
    image = generate.image((50, 90), "int16") // 9000  # few values, so many ties
    whole = assert_exact(device, image, name, given)
    tiled = getattr(pl.open(image), name)(**given).compute(device=device, tile=(25, 40))
    assert_same_bits(tiled, whole)


@pytest.mark.parametrize("case", CASES)
def test_zeros_and_subnormals(device, case):
    image = np.random.default_rng(0).choice(np.float32([-1e-44, -0.0, 0, 0, 3e-45]), (30, 40))
    result = assert_exact(device, image, *CASES[case])
    assert not np.signbit(result[result == 0]).any()


@pytest.mark.parametrize("name", RANK_STEPS)
def test_the_reference_here_is_scipys(name):
    image = generate.image((12, 15), "float64")
    scipys = {"opening": ndimage.grey_opening, "closing": ndimage.grey_closing}.get(name)
    scipys = scipys or getattr(ndimage, name if "tophat" in name else f"{name}_filter")
    q = [35] if name == "percentile" else []
    for window in ({"size": (4, 3)}, {"footprint": generate.mask((4, 5), zeros=0.4) != 0}):
        ours = RANK_STEPS[name](image, [0, 1], q=35, **window)
        np.testing.assert_array_equal(ours, scipys(image, *q, **window))


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int8"])
@pytest.mark.parametrize("name", ["white_tophat", "black_tophat"])
def test_a_tophat_is_exact_and_clips_where_it_overflows(device, name, dtype, tmp_path):
    image = generate.image((12, 20), dtype)
    smooth = RANK_STEPS["opening" if name == "white_tophat" else "closing"](image, [0, 1], size=3)
    exact = abs(image.astype(object) - smooth.astype(object))
    report = getattr(pl.open(image), name)(3).save(tmp_path / "a.zarr", device=device)
    most = np.iinfo(dtype).max
    assert generate.load(tmp_path / "a.zarr").tolist() == np.minimum(exact, most).tolist()
    assert report.clipped == (exact > most).sum()


def test_large_integers_survive_a_change_of_mode(device):
    image = generate.image((9, 12), "uint64")
    exact = RANK_STEPS["median"](
        RANK_STEPS["maximum"](image, [0, 1], size=2, mode="wrap"), [0, 1], size=3
    )
    chain = pl.open(image).maximum(2, mode="wrap").median(3)
    assert_same_bits(chain.compute(device=device, tile=4), exact)


def test_an_edge_constant_that_the_dtype_cannot_hold(device):
    image = np.array([5, 6, 7], "uint8")
    step = "minimum:size=3,mode=constant,cval=-1.5"
    assert pl.apply(image, step, dtype="float32", device=device).tolist() == [-1.5, 5, -1.5]
    assert pl.apply(image, step, device=device).tolist() == [0, 5, 0]


def test_a_huge_median_takes_little_memory(device):
    image = generate.image((128, 128), "uint8")
    pl.apply(image[:2, :2], "median:size=101", device=device)
    tracemalloc.start()
    result = pl.apply(image, "median:size=101", device=device)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    padded = np.pad(image, 50, "symmetric")
    for y, x in itertools.product((0, 31, 64, 127), repeat=2):
        assert result[y, x] == np.median(padded[y : y + 101, x : x + 101])


@pytest.mark.parametrize("rank", range(9))
def test_a_network_is_right_for_every_input_of_zeros_and_ones(rank):
    """Which proves it right for all inputs."""
    inputs = (np.arange(2**18)[:, None] >> np.arange(18) & 1).astype("u1").reshape(-1, 6, 3)
    net, values = network(np.ones((1, 3, 3), bool), rank, 4), []
    for kind, of in net.nodes:
        pick = {"min": np.minimum, "max": np.maximum}.get(kind)
        values.append(pick(values[of[0]], values[of[1]]) if pick else inputs[:, of[0], of[2]])
    for y, node in enumerate(net.outputs):
        assert np.array_equal(values[node], inputs[:, y : y + 3].sum(axis=(1, 2)) >= 9 - rank)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("minimum:size=3,mode=constant,cval=inf", [2**60 + 1] * 3),
        ("maximum:size=3,mode=constant,cval=-inf", [2**60 + 1] * 3),
        (f"median:size=3,mode=constant,cval={2**63 - 1}", [2**60 + 1] * 3),
        (f"maximum:size=3,mode=constant,cval={2**63 - 1}", [2**63 - 1, 2**60 + 1, 2**63 - 1]),
    ],
)
def test_an_edge_constant_at_the_limit_keeps_large_integers_exact(device, step, expected):
    assert pl.apply(np.full(3, 2**60 + 1), step, device=device).tolist() == expected

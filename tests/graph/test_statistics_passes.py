"""Whole-image statistics, from shuffled blocks, against NumPy and scikit-image."""

import functools
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from cuda_compiler import assert_no_spills, compile_for
from marks import slow, slow_except

from pipeline.backends import histograms
from pipeline.backends.cuda.histograms import plan
from pipeline.backends.queries import Distances, Extent, Intervals, Keys
from pipeline.core.geometry import slices, whole
from pipeline.errors import InvalidValueError
from pipeline.graph import Reduction
from pipeline.graph.statistics import (
    THRESHOLDS,
    AutoThreshold,
    Histogram,
    Percentiles,
    Population,
    Summary,
    memory,
)
from pipeline.graph.statistics.criteria import yen

filters = pytest.importorskip("skimage.filters")

DTYPES = slow_except(
    ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"], "u1", "i2", "i8", "f2", "f4"
)
PERCENTILES = (0, 1, 33.3, 50, 99.8, 100)


def on(device, image):
    return image if device == "cpu" else pytest.importorskip("cupy").asarray(image)


def run(reduction, image, device="cpu", seed=0, cuts=1, passes=None):
    """Run it on random blocks in a random order, two to a tile. `passes` collects the scans."""
    rng, resident = np.random.default_rng(seed), on(device, image)

    def scan(each, receive):
        each = pickle.loads(pickle.dumps(each))
        ends = [sorted({0, n, *rng.integers(0, n + 1, cuts).tolist()}) for n in image.shape]
        boxes = list(itertools.product(*([*map(range, e, e[1:])] for e in ends)))
        boxes = [boxes[at] for at in rng.permutation(len(boxes))]
        for at in range(0, len(boxes), 2):
            parts = (each.partial(resident[slices(box)], box) for box in boxes[at : at + 2])
            receive(pickle.loads(pickle.dumps(functools.reduce(each.merge, parts))))
        if passes is not None:
            passes.append(each)

    return reduction.run(scan)


def population(image, per=(), logical=None, nodata=None):
    return Population(image.shape, per, image.dtype, np.dtype(logical or image.dtype), nodata)


def cells(dtype, shape=(2, 40, 50), seed=0):
    """A dim background and a brighter foreground, with negative values if the type has them."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    image = np.where(rng.random(shape) < 0.3, rng.normal(150, 25, shape), rng.gamma(6, 6, shape))
    image = image.clip(0, 250) - 125 * (dtype.kind != "u")
    return (image * (1 if dtype.itemsize == 1 else 37)).astype(dtype)


def any_bits(dtype, shape=(2, 40, 50)):
    """Every kind of value, with NaN and subnormal numbers but no infinities."""
    dtype = np.dtype(dtype)
    image = np.random.default_rng(1).integers(0, 256, (*shape, dtype.itemsize), "u1").view(dtype)
    return np.where(np.isinf(image), dtype.type(0), image)[..., 0]


def valid(image, nodata=None):
    values = image[image == image]
    return values if nodata is None else values[values != nodata]


def expected_threshold(values, method):
    values = values[np.isfinite(values)]
    wide = values.astype("f8" if values.dtype.kind == "f" else "i8")
    return getattr(filters, f"threshold_{method}")(wide)


def assert_summary(found, at, values, percentiles=PERCENTILES):
    assert found["count"][at] == values.size
    assert (found["min"][at].item(), found["max"][at].item()) == (values.min(), values.max())
    wide = values.astype("f8")
    assert np.array_equal(found["percentiles"][at], np.percentile(wide, percentiles))
    assert found["mean"][at] == pytest.approx(wide.mean(), rel=1e-12, abs=1e-12 * wide.std())
    assert found["std"][at] == pytest.approx(wide.std(), rel=1e-9)


def assert_thresholds(found, values, method):
    tolerance = 1e-6 * np.ptp(values[np.isfinite(values)].astype("f8")) if method == "li" else 0
    assert found == pytest.approx(expected_threshold(values, method), rel=0, abs=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_summary_is_numpys(dtype, device):
    image = cells(dtype)
    nodata, passes = image[0, 0, 0].item(), []
    summary = Summary(population(image, (0,), nodata=nodata), PERCENTILES)
    found = run(summary, image, device, passes=passes)
    assert len(passes) == summary.passes == max(image.itemsize // 2, 1)
    for channel, plane in enumerate(image):
        assert_summary(found, channel, valid(plane, nodata))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.filterwarnings("ignore:invalid value")  # signalling NaNs
def test_percentiles_and_extremes_are_exact_for_any_bits(dtype, device):
    image, percentiles = any_bits(dtype), tuple(np.linspace(0, 100, 13))
    values = valid(image)
    found = run(Percentiles(population(image), percentiles), image, device)
    assert np.array_equal(found, np.percentile(values.astype("f8"), percentiles))
    found = run(Summary(population(image), ()), image, device)
    assert (found["min"].item(), found["max"].item()) == (values.min().item(), values.max().item())
    assert (found["count"], found["percentiles"].shape) == (values.size, (0,))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("bins", "limits"),
    [(64, None), (1, None), (10, (20, 120)), (3, (7, 7)), ((-np.inf, 3, 3, 40, 99.5, 111), None)],
)
def test_a_histogram_is_numpys(dtype, bins, limits, device):
    image, passes = cells(dtype), []
    if image.dtype.kind == "f":
        image[0, 0, :3] = np.nan, np.inf, -np.inf
    histogram = Histogram(population(image, (0,)), bins, limits)
    counts, edges = run(histogram, image, device, passes=passes)
    planes = [plane[np.isfinite(plane)].astype("f8") for plane in image]
    assert np.array_equal(edges, np.histogram_bin_edges(np.concatenate(planes), bins, limits))
    assert np.array_equal(counts, [np.histogram(plane, edges)[0] for plane in planes])
    assert (counts.dtype, edges.dtype, len(passes)) == ("i8", "f8", histogram.passes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", THRESHOLDS)
def test_a_threshold_is_scikit_images(dtype, method, device):
    image, passes = cells(dtype), []
    image[1] = image.max() - (image[1] - image.min())  # the long tail is on the other side
    if image.dtype.kind == "f":
        image[0, 0, :3] = np.nan, np.inf, -np.inf
    threshold = AutoThreshold(population(image, (0,)), method)
    found = run(threshold, image, device, passes=passes)
    assert len(passes) == threshold.passes
    for each, plane in zip(found, image, strict=True):
        assert_thresholds(each, plane, method)


@pytest.mark.parametrize("method", THRESHOLDS)
def test_integers_with_a_vast_range_are_thresholded_as_floats(method, device):
    image = cells("i8") * 10**9
    found = run(AutoThreshold(population(image), method), image, device)
    assert_thresholds(found, image.astype("f8"), method)


def test_yen_is_not_misled_by_rounding_in_a_huge_image():
    bins = np.arange(20_000)
    counts = (1e9 * np.exp(-(((bins - 500) / 200) ** 2)) + 1e6 * np.exp(-bins / 1000) + 1) // 1
    shares = counts / counts.sum()

    def correlation(part):
        return -np.log(((part / part.sum()) ** 2).sum())

    best = max(bins[1::10], key=lambda at: correlation(shares[:at]) + correlation(shares[at:]))
    assert abs(yen(bins, counts.astype("i8")) - best) <= 10


@pytest.mark.parametrize("outlier", [1e4, 1e9, 3e38, -50, -1e9, None])
@pytest.mark.parametrize("shape", [(7, 9), (300, 400)])
def test_li_on_floats_copes_with_outliers(outlier, shape, device):
    image = cells("f4", shape) / 9999
    if outlier:
        image[3, 3] = outlier
    threshold = AutoThreshold(population(image), "li")
    found = run(threshold, image, device)
    assert_thresholds(found, image, "li")
    assert found == run(threshold, image, device, seed=1, cuts=2)


def test_li_stops_where_scikit_image_does_on_floats_with_few_levels(device):
    for seed in range(5):
        image = cells("u1", seed=seed).astype("f4") / 255
        assert_thresholds(run(AutoThreshold(population(image), "li"), image, device), image, "li")


@pytest.mark.parametrize(("logical", "dtype"), [("i2", "f4"), slow("u1", "f4"), slow("u4", "f8")])
def test_integers_that_arrive_as_floats_are_still_integers(logical, dtype, device):
    image, passes = cells(logical).astype(dtype), []
    image[:, 5:20] = np.nan
    nodata = image[0, 0, 0].item()
    pixels, values = population(image, (), logical, nodata), valid(image, nodata).astype(logical)
    assert_summary(run(Summary(pixels, PERCENTILES), image, device, passes=passes), (), values)
    assert len(passes) == max(values.itemsize // 2, 1)
    for method in THRESHOLDS:
        assert_thresholds(run(AutoThreshold(pixels, method), image, device), values, method)


@pytest.mark.parametrize("dtype", ["i2", "i8", "f4"])
def test_empty_and_constant_groups(dtype, device):
    image = np.stack([np.full((9, 9), 7, dtype), np.full((9, 9), 3, dtype)])
    pixels = population(image, (0,), nodata=7)
    found = run(Summary(pixels, (50,)), image, device)
    expected = {"count": [0, 81], "std": [np.nan, 0], "percentiles": [[np.nan], [3]]}
    np.testing.assert_equal(found, dict.fromkeys(("min", "max", "mean"), (np.nan, 3)) | expected)
    for method in THRESHOLDS:
        np.testing.assert_equal(run(AutoThreshold(pixels, method), image, device), [np.nan, 3])
    np.testing.assert_equal(
        run(Histogram(pixels, 2), image, device), ([[0, 0], [0, 81]], [2.5, 3, 3.5])
    )


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_an_image_without_pixels(dtype):
    image = np.zeros((2, 0), dtype)
    pixels = population(image, (0,))
    assert run(Summary(pixels, (50,)), image)["count"].tolist() == [0, 0]
    assert np.isnan(run(AutoThreshold(pixels, "otsu"), image)).all()
    np.testing.assert_equal(run(Histogram(pixels, 2), image), (np.zeros((2, 2)), [0, 0.5, 1]))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_infinities_are_values(dtype, device):
    inf, nan = np.inf, np.nan
    image = np.array([[1, 2, inf], [-inf, 2, inf], [-inf, -inf, nan]], dtype)
    found = run(Summary(population(image, (0,)), (0, 50, 75)), image, device)
    expected = {
        "count": [3, 3, 2],
        "min": [1, -inf, -inf],
        "max": [inf, inf, -inf],
        "mean": [inf, nan, -inf],
        "std": [nan] * 3,
        "percentiles": [[1, 2, inf], [-inf, 2, inf], [-inf] * 3],
    }
    np.testing.assert_equal(found, expected)


def test_nodata_of_zero_takes_both_zeros_and_no_subnormal_numbers(device):
    image = np.array([0.0, -0.0, 1e-45, -1e-44, 1e-40], "f4")
    found = run(Summary(population(image, nodata=0), PERCENTILES), image, device)
    assert_summary(found, (), image[2:])


@pytest.mark.parametrize("nodata", [-1, 0.5, 256, np.nan, np.inf])
def test_nodata_that_no_pixel_can_have_leaves_nothing_out(nodata):
    image = np.arange(256, dtype="u1")
    assert run(Summary(population(image, nodata=nodata), ()), image)["count"] == 256


def test_a_small_spread_about_a_large_mean_does_not_cancel(device):
    noise = np.random.default_rng(0).integers(-99, 99, (300, 500)) / 1024
    image = 2.0**40 + noise
    found = run(Summary(population(image), ()), image, device, cuts=4)
    assert found["std"] == pytest.approx(noise.std(), rel=1e-10)


@pytest.mark.parametrize("per", [(2,), (2, 0), (0, 1, 2)])
def test_any_axes_can_be_the_groups(per, device):
    image = cells("f4", (3, 4, 2))
    found = run(Percentiles(population(image, per), (30,)), image, device)
    moved = np.moveaxis(image, per, range(len(per))).astype("f8")
    expected = np.percentile(moved.reshape(*moved.shape[: len(per)], -1), 30, axis=-1)
    assert np.array_equal(found, expected[..., None])


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4"])
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a.reshape(-1)[3:-2],
        lambda a: a[1:, 1:, 3:-1, 5:-2],
        lambda a: a[..., ::-3],
        lambda a: a[::-1, :, :, 1:4],
        lambda a: a.transpose(3, 1, 0, 2)[1:],
        lambda a: a[:1, :1, 7:8, 9:10],
    ],
)
def test_views_with_any_strides_are_cut_into_pieces(dtype, view, device, monkeypatch):
    monkeypatch.setattr(histograms, "MOST_INDEX", 300_000)
    image = cells(dtype, (3, 4, 101, 331))
    block = view(on(device, image))
    summary = Summary(population(block), PERCENTILES)
    found = summary.run(lambda each, receive: receive(each.partial(block, whole(block.shape))))
    assert_summary(found, (), view(image))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_a_gpu_counts_more_values_and_larger_sums_than_its_cache_holds(dtype):
    image = np.random.default_rng(0).uniform(-30_000, 30_000, 2**26).astype(dtype)
    image[2**24 + 999 : 2**25] = 12345.678
    pixels = population(image)
    for each in Percentiles(pixels, PERCENTILES), AutoThreshold(pixels, "li"):
        assert np.array_equal(run(each, image, "gpu"), run(each, image, "cpu"))
    np.testing.assert_equal(*(run(Histogram(pixels, 9999), image, each) for each in ("gpu", "cpu")))


def test_the_other_byte_order():
    image = cells("i2")
    swapped = image.astype(">i2")
    assert_summary(run(Summary(population(swapped), PERCENTILES), swapped), (), image)


@pytest.mark.parametrize(
    ("dtype", "make"),
    [
        ("u2", lambda pixels: Summary(pixels, (1, 99))),
        ("f4", lambda pixels: Summary(pixels, (1, 99))),
        ("f4", lambda pixels: AutoThreshold(pixels, "li")),
        ("u2", lambda pixels: Histogram(pixels, 8)),
    ],
)
def test_a_finished_group_keeps_no_tally(dtype, make, monkeypatch):
    monkeypatch.setattr("pipeline.graph.statistics.histogram._MOST_KEPT", 2**20)
    frame, frames, held = (
        (np.random.default_rng(0).random((1, 9999)) ** 9 * 6e4).astype(dtype),
        40,
        [],
    )

    def scan(each, receive):
        summary = each.partial(frame, whole(frame.shape))[(0,)]
        tracemalloc.start()
        for time in range(frames):
            receive({(time,): pickle.loads(pickle.dumps(summary))})
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()

    make(Population((frames, frame.size), (0,), frame.dtype, frame.dtype)).run(scan)
    assert max(held) < frames * 4000


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
def test_memory_covers_a_partial(dtype):
    image, peaks = (
        (np.random.default_rng(0).random((999, 999)) * 2**22).astype("i4").astype(dtype),
        [],
    )

    def scan(each, receive):
        each.partial(image[:1], whole((1, 999)))  # this compiles the loops
        tracemalloc.start()
        summary = each.partial(image, whole(image.shape))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        receive(summary)

    Summary(population(image), PERCENTILES).run(scan)
    AutoThreshold(population(image), "li").run(scan)
    assert max(peaks) <= memory(image.size, image.dtype)


def test_a_plain_reduction_takes_one_pass():
    assert (run(Total(), np.ones((5, 6))), Total().passes) == (30, 1)
    assert run(Total(), np.ones((0, 6))) is None


class Total(Reduction):
    def partial(self, block, box):
        return block.sum()

    def merge(self, one, other):
        return one + other


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (Summary, [(101,)]),
        (Percentiles, [(np.nan,)]),
        (Histogram, [0]),
        (Histogram, [(2, 1)]),
        (Histogram, [4, (0, np.inf)]),
        (AutoThreshold, ["mean"]),
    ],
)
def test_bad_arguments_are_refused(kind, arguments):
    with pytest.raises(InvalidValueError):
        kind(population(np.zeros(3)), *arguments)


KEYS, WIDE = Keys((0,), 0, 2**16), [Extent(), Intervals(4, (0, 1)), Distances(0, 0, 44)]


@pytest.mark.parametrize(
    ("query", "source", "dtype"),
    [
        *[(KEYS, *types) for types in [("u2", "u2"), ("f4", "i2"), ("f4", "f4")]],
        *[(query, "f4", "f4") for query in WIDE],
        *[slow(KEYS, each, each) for each in "u1 i1 i2 f2 u4 i4 u8 i8 f8".split()],
        *[slow(KEYS, *types) for types in [("f2", "u1"), ("f8", "u2"), ("f8", "i8")]],
        *[slow(query, each, each) for query in WIDE for each in "u4 i4 u8 i8 f8".split()],
        *[slow(query, "f8", "u4") for query in WIDE],
    ],
)
def test_the_kernels_compile_without_spills(query, source, dtype):
    source = np.dtype(source)
    launch, _ = plan(query, (9,), (source.itemsize,), source, np.dtype(dtype), source.type(1))
    report = compile_for(launch.kernel, "sm_90")
    assert_no_spills(report)
    assert " 0 bytes stack frame" in report

"""The kernels that work by the runs of a footprint, on seeded windows of every shape."""

import math

import generate
import numpy as np
import pytest
from marks import slow_except
from reference import MODES
from scipy import ndimage

import pipeline as pl
from pipeline.backends import cpu, runs
from pipeline.backends.padding import scalar
from pipeline.backends.passes import Pass
from pipeline.core.geometry import slices
from pipeline.core.primitives import Majority, NonFlat, Rank

CVAL = 3
NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
# name: (the image's shape, the window's, the kind of window, dtype)
CASES = {
    "disk": ((70, 150), (17, 21), "round", "uint16"),
    "ball": ((13, 18, 37), (5, 9, 8), "round", "float32"),
    "ring, colour": ((33, 41, 3), (24, 15, 1), "ring", "int8"),
    "scattered, channels between": ((9, 2, 14, 20), (6, 1, 7, 7), "scattered", "float64"),
    "longer than the image": ((3, 11), (190, 181), "round", "int64"),
    "one axis": ((700,), (260,), "scattered", "uint32"),
    "four axes": ((5, 6, 7, 8), (3, 4, 4, 5), "scattered", "uint8"),
}
cases = pytest.mark.parametrize("name", slow_except(CASES, "disk", "ball", "ring, colour"))


class Case:
    """An image, a window with any origin and mode, and the box of the result."""

    def __init__(self, name, dtype=None, levels=None):
        shape, taps, kind, own = CASES[name]
        index = list(CASES).index(name)
        self.rng, self.mode = np.random.default_rng(index), MODES[index % len(MODES)]
        self.image = generate.image(shape, dtype or own)
        if levels:
            some = np.append(self.image.flat[: levels - 1], scalar(math.inf, self.image.dtype))
            self.image = self.rng.choice(some, shape)
        if self.image.dtype.kind == "f":
            self.image = generate.with_specials(self.image)
        self.squares = sum(
            ((2 * i + 1 - n) / n) ** 2 for i, n in zip(np.indices(taps), taps, strict=True)
        )
        self.window = {
            "round": self.squares <= 1,
            "ring": abs(self.squares - 0.7) <= 0.3,
            "scattered": self.rng.random(taps) < 0.7,
        }[kind]
        self.taps, self.before = int(self.window.sum()), tuple(self.rng.integers(taps).tolist())
        self.box = tuple(range(n // 5 * (k > 1), n) for n, k in zip(shape, taps, strict=True))
        self.valid = (self.rng.random(shape) < 0.7) & (self.image == self.image)

    def as_pass(self, kind, *own):
        return Pass(
            kind(self.window, self.before, self.mode, CVAL, *own), self.image.shape, self.box
        )

    def windows(self, values, cval=CVAL):
        """Return the taps of each pixel's window, along a last axis."""
        pads = [(b, n - 1 - b) for b, n in zip(self.before, self.window.shape, strict=True)]
        mode = (
            {"mode": NUMPY_MODES[self.mode]}
            if self.mode in NUMPY_MODES
            else {"constant_values": cval}
        )
        view = np.lib.stride_tricks.sliding_window_view(
            np.pad(values, pads, **mode), self.window.shape
        )
        return view[slices(self.box)][..., self.window]

    def assert_among_valid(self, result, valid, choose):
        values, present = self.windows(self.image), self.windows(valid, True)
        expected = np.empty_like(result)
        for at in np.ndindex(result.shape):
            some = np.sort(values[at][present[at]])
            expected[at] = (
                result[at] if not len(some) else some[-1] if some[-1] != some[-1] else choose(some)
            )
        np.testing.assert_array_equal(result, expected)


@pytest.fixture
def backend(device, monkeypatch):
    """The back end, and functions that move an array to it and back.

    A GPU works as if it had little shared memory, and as if the image needed 64-bit indices.
    """
    if device == "cpu":
        yield cpu, np.asarray, np.asarray
        return
    import cupy

    from pipeline.backends.cuda import launch, tiles

    monkeypatch.setattr(launch, "most_shared_bytes", lambda _: 64 * 1024)
    monkeypatch.setattr(tiles, "MOST_INDEX", 0)
    with cupy.cuda.using_allocator(None):
        yield launch, cupy.asarray, cupy.asnumpy


@cases
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_ranks(backend, name, share):
    (kernels, there, back), case = backend, Case(name, levels=5 if "ring" in name else None)
    rank = round(share * (case.taps - 1))
    result, _ = kernels.rank([case.as_pass(Rank, rank)], there(case.image))
    ordered = np.sort(case.windows(case.image))
    expected = np.where(np.isnan(ordered[..., -1]), ordered[..., -1], ordered[..., rank])
    np.testing.assert_array_equal(back(result), expected, strict=True)


@cases
def test_non_flat(backend, name):
    (kernels, there, back), is_highest = backend, len(name) % 2 == 1
    case = Case(name, "float64" if "64" in CASES[name][-1] else "float32")
    heights = 90 * case.squares + (case.rng.random(case.window.shape) < 0.05)  # mostly symmetric
    result = kernels.non_flat(case.as_pass(NonFlat, heights, is_highest), there(case.image))
    sums = case.windows(case.image) + heights[case.window].astype(case.image.dtype)
    expected = sums.max(axis=-1) if is_highest else sums.min(axis=-1)
    np.testing.assert_array_equal(back(result), expected, strict=True)


@cases
@pytest.mark.parametrize(("levels", "has_holes"), [(4, True), (600, False)])
def test_majority(backend, name, levels, has_holes):
    def commonest(values):
        distinct, counts = np.unique(values, return_counts=True)
        return distinct[counts.argmax()]

    (kernels, there, back), case = backend, Case(name, levels=levels)
    valid = there(case.valid.view(np.uint8)) if has_holes else None
    result = kernels.majority(case.as_pass(Majority), there(case.image), valid)
    case.assert_among_valid(back(result), case.valid | (not has_holes), commonest)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_large_median_around_holes(device, dtype):
    image, valid = generate.holed((60, 150), dtype, 0)
    disk = np.hypot(*np.ogrid[-9:10, -9:10]) <= 9
    padded = np.pad(np.where(valid, image, np.nan), 9, "symmetric").astype("float64")
    windows = np.lib.stride_tricks.sliding_window_view(padded, disk.shape)[valid][:, disk]
    result = pl.apply(image, "median:radius=9", nodata=0, dtype="float32", device=device)
    np.testing.assert_allclose(result[valid], np.nanmedian(windows, axis=-1), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("step", "radius"), [("maximum", 4), ("median", 7)])
def test_an_image_of_many_pieces(device, step, radius):
    image = generate.image((700, 1301) if step == "maximum" else (190, 301), "int16")
    disk = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    expected = getattr(ndimage, f"{step}_filter")(image, footprint=disk)
    np.testing.assert_array_equal(pl.apply(image, f"{step}:{radius=}", device=device), expected)


@pytest.mark.parametrize("growth_cost", [0, 4, 30, 1000])
@pytest.mark.parametrize("name", CASES)
def test_the_look_ups_cover_exactly_the_window(name, growth_cost):
    window = Case(name).window
    own = runs.runs_of(window, runs.best_axis(window), runs.flat_strides(window.shape))
    entry, covered = {0}, set()
    for distance, offsets in runs.levels(own, growth_cost):
        entry |= {tap + distance for tap in entry}
        covered |= {offset + tap for offset in offsets.tolist() for tap in entry}
    assert covered == set(np.flatnonzero(window).tolist())


@pytest.mark.parametrize("radius", [5, 25, 100, 400])
def test_a_disk_takes_about_two_look_ups_for_each_row(radius):
    disk = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    levels = list(runs.levels(runs.runs_of(disk, 0, runs.flat_strides(disk.shape)), 6))
    look_ups, growths = sum(len(level.offsets) for level in levels), len(levels) - 1
    assert look_ups + 6 * growths <= 2 * len(disk) + 6 * math.log2(len(disk))

"""Projections and bins on both devices, against NumPy on the whole array."""

import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from array_cases import array_module, awkward_view, on_host, random_boxes
from cuda_compiler import assert_no_spills, compile_for
from marks import slow, slow_except
from reference import assert_same_bits

from pipeline.backends.binning import binned
from pipeline.backends.cuda import accumulation as on_gpu
from pipeline.backends.projection import Projector, passes, project, scratch_bytes, state_bytes
from pipeline.core.dtypes import working_float
from pipeline.core.geometry import ceil_div, cell_index, cells, slices, whole
from pipeline.errors import InvalidValueError

METHODS = ["max", "min", "mean", "sum", "median", "low-median"]
# A dtype, and whether NaN is a hole.
KINDS = [(dtype, False) for dtype in ("u1", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8")]
KINDS += [("f2", True), ("f4", True), ("f8", True)]
QUICK = [("max", "u2", False), ("mean", "f4", True), ("median", "f4", True)]
# Each variant compiles kernels of its own, so a method gets every third kind.
VARIANTS = [(method, *kind) for n, method in enumerate(METHODS) for kind in KINDS[n % 3 :: 3]]
VARIANTS += [variant for variant in QUICK if variant not in VARIANTS]


def random_image(shape, dtype, has_holes):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind != "f":
        image = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        return np.where(rng.random(shape) < 0.3, image % 5, image)
    image = rng.normal(size=shape) * 10.0 ** rng.integers(-3, 3, shape)
    for value in (0.0, -0.0, np.inf, -np.inf, np.nan):
        image[rng.random(shape) < (0.1 if value == 0 else 0.002)] = value
    if has_holes:
        image[rng.random(shape) < 0.3] = image[1] = image[..., 2] = np.nan
    return image.astype(dtype)


def result_dtype(method, image):
    return image.dtype if method in ("max", "min", "low-median") else working_float(image.dtype)


def reference(image, axis, method, has_holes):
    valid = np.sum(image == image, axis, keepdims=True)
    with warnings.catch_warnings(action="ignore"):
        if method == "low-median":
            result = np.take_along_axis(np.sort(image, axis), (valid - 1) // 2, axis)
        elif method in ("sum", "mean"):
            values = np.where(image == image, image, 0).astype("f8")
            result = np.cumsum(values, axis).take([-1], axis) / (valid if method == "mean" else 1)
        else:
            values = image.astype("f8") if method == "median" else image
            result = getattr(np, f"nan{method}")(values, axis, keepdims=True)
        if image.dtype.kind == "f":
            result[valid < (1 if has_holes else image.shape[axis])] = np.nan
        return result.squeeze(axis).astype(result_dtype(method, image))


def in_slabs(device, image, axis, method, has_holes, add):
    """Return what a `Projector` gives, if `add` hands it the image in each pass."""
    types, xp = (image.dtype, result_dtype(method, image)), array_module(device)
    projector = Projector(image.shape, axis, method, *types, xp, has_holes=has_holes)
    for left in reversed(range(passes(method, image.dtype))):
        add(projector)
        assert projector.end_pass() == (left > 0)
    return on_host(projector.result())


@pytest.mark.parametrize("variant", slow_except(VARIANTS, *QUICK), ids=str)
def test_every_axis_whole_and_in_slabs(device, variant):
    (method, dtype, has_holes), rng = variant, np.random.default_rng(1)
    image = random_image((6, 35, 70), dtype, has_holes)
    block = awkward_view(image, device)

    def add(projector):
        for box in random_boxes(rng, image.shape):
            projector.add(block[slices(box)], box)

    for axis in range(image.ndim):
        result = project(block, axis, method, result_dtype(method, image), has_holes=has_holes)
        assert result.flags.c_contiguous
        result = on_host(result)
        np.testing.assert_array_equal(
            result, reference(image, axis, method, has_holes), strict=True
        )
        assert in_slabs(device, image, axis, method, has_holes, add).tobytes() == result.tobytes()
    assert_same_bits(on_host(block), image)


@pytest.mark.parametrize("method", slow_except(METHODS, "mean", "median"))
@pytest.mark.parametrize("shape", [(1,), (3000,), (3000, 3), (2, 2100), (3, 2, 1, 4, 5)])
def test_odd_shapes(device, method, shape):
    image = np.random.default_rng(2).random(shape, "f4")
    for axis in range(image.ndim):
        result = project(awkward_view(image, device), axis, method, image.dtype, has_holes=True)
        assert_same_bits(on_host(result), reference(image, axis, method, True))


@pytest.mark.parametrize("method", slow_except(METHODS, "mean", "median"))
@pytest.mark.parametrize("has_holes", [slow(False), True])
def test_constant_slabs_from_several_threads(device, method, has_holes):
    image = np.random.default_rng(3).normal(size=(20, 4, 9)).astype("f4")
    image[5:12], image[12:, :, :3] = 0, np.nan
    block = awkward_view(image, device)

    def add_row(projector, y):
        row = range(y, y + 1)
        projector.add(block[:5, y : y + 1], (range(5), row, range(9)))
        projector.add_constant(0, (range(5, 12), row, range(9)))
        projector.add_constant(np.nan, (range(12, 20), row, range(3)))
        projector.add(block[12:, y : y + 1, 3:], (range(12, 20), row, range(3, 9)))

    def add(projector):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(add_row, [projector] * 4, range(4)))

    expected = on_host(project(block, 0, method, image.dtype, has_holes=has_holes))
    assert in_slabs(device, image, 0, method, has_holes, add).tobytes() == expected.tobytes()


def test_a_median_of_more_values_than_it_can_count_is_refused():
    dtype = np.dtype("uint8")
    with pytest.raises(InvalidValueError, match="at most 4,294,967,295"):
        Projector((2**32, 1), 0, "low-median", dtype, dtype, np, has_holes=False)


@pytest.mark.parametrize("variant", slow_except(VARIANTS, *QUICK), ids=str)
def test_bins(device, variant):
    method, dtype, has_holes = variant
    image = random_image((5, 8, 75), dtype, has_holes)
    block, dtype = awkward_view(image, device), result_dtype(method, image)
    for factors in [(2, 3, 7), (1, 100, 40), (1, 1, 25), (1, 1, 1)][: 4 if has_holes else 2]:
        expected = np.empty(tuple(map(ceil_div, image.shape, factors)), dtype)
        for box in cells(whole(image.shape), factors):
            line = image[slices(box)].ravel()
            expected[cell_index(box, factors)] = reference(line, 0, method, has_holes)
        result = on_host(binned(block, factors, method, dtype, has_holes=has_holes))
        compare = (
            np.testing.assert_allclose
            if method in ("sum", "mean")
            else np.testing.assert_array_equal
        )
        compare(result, expected, strict=True)
        part = binned(
            block[factors[0] :, :, factors[2] :], factors, method, dtype, has_holes=has_holes
        )
        assert_same_bits(on_host(part), result[1:, :, 1:])


@pytest.mark.parametrize("method", slow_except(METHODS, "median"))
@pytest.mark.parametrize("dtype", ["f4", slow("f8")])
def test_the_stated_memory_covers_what_is_allocated(method, dtype):
    image = random_image((4, 300, 400), dtype, True)

    def peak(function, *arguments, **options):
        function(*arguments, **options)
        tracemalloc.start()
        function(*arguments, **options)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most - 2**17

    def add(projector):
        projector.add(image, whole(image.shape))

    stated = scratch_bytes(method, image.shape, 0, image.dtype, "cpu")
    assert peak(project, image, 0, method, image.dtype, has_holes=True) <= stated
    stated = state_bytes(method, image.dtype) * image[0].size
    assert peak(in_slabs, "cpu", image, 0, method, True, add) <= stated


@pytest.mark.parametrize(
    ("method", "dtype", "architecture"),
    [
        ("median", "u2", "sm_90"),
        slow("median", "f8", "sm_75"),
        slow("max", "f2", "sm_90"),
        slow("min", "i8", "sm_120"),
        slow("sum", "u1", "sm_90"),
        slow("mean", "f2", "sm_90"),
    ],
)
def test_the_kernel_compiles(monkeypatch, method, dtype, architecture):
    kernels = set()

    def note(walk, slab, state):
        kernels.add(on_gpu.plan(walk, slab.dtype, state[0].dtype).kernel)

    monkeypatch.setattr("pipeline.backends.cpu.accumulation.accumulate", note)
    image = np.zeros((40, 40), dtype)
    for axis in range(2):
        types = image.dtype, result_dtype(method, image)
        projector = Projector(image.shape, axis, method, *types, np, has_holes=dtype[0] == "f")
        projector.add(image, whole(image.shape))
    assert len(kernels) == 2
    for kernel in kernels:
        assert_no_spills(compile_for(kernel, architecture))

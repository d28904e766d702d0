"""Affine sampling on both devices, against `scipy.ndimage.affine_transform` on the whole image."""

import dataclasses
import math
import tracemalloc

import numpy as np
import pytest
from array_cases import awkward_view, on_host, random_boxes
from cuda_compiler import assert_no_spills, compile_for
from marks import slow, slow_except
from reference import assert_same_bits
from scipy import ndimage

from pipeline.backends.cuda import interpolation as on_gpu
from pipeline.backends.interpolation import Sampling, sample
from pipeline.core.dtypes import FLOAT32, FLOAT64, working_float
from pipeline.core.geometry import contains, hull, shape_of, slices, whole

COS, SIN = math.cos(0.5), math.sin(0.5)
TURN = ((COS, -SIN), (SIN, COS))
DESKEW = ((1, 0, 0), (0, 1, 0), (-1.7, 0, 1))
OBLIQUE = ((0.9, 0.1, -0.2), (0.3, -0.7, 0.1), (0.1, 0.2, 0.6))
# The input's shape, the resampled axes, the matrix, the offset and the result's shape.
CASES = {
    "rotation": ((61, 70), (0, 1), TURN, (9.3, -20.1), (66, 83)),
    "deskew": ((11, 5, 40), (0, 1, 2), DESKEW, (0, 0, 0), (11, 5, 57)),
    "colour": ((2, 17, 19, 3), (1, 2), TURN, (3, -4), (2, 21, 20, 3)),
    "oblique": ((9, 10, 11), (0, 1, 2), OBLIQUE, (1, 5, -1), (10, 9, 18)),
    "only z": ((7, 4, 33), (0,), ((0.5,),), (-0.25,), (14, 4, 33)),
    "z and a shift": (
        (7, 4, 33),
        (0, 1, 2),
        ((0.5, 0, 0), (0, 1, 0), (0, 0, 1)),
        (0, 0, 2),
        (14, 4, 33),
    ),
    "channels between": ((6, 3, 9), (0, 2), ((0.5, 0), (0, -1.5)), (-0.5, 30), (13, 3, 40)),
    "small planes": ((40, 2, 3), (1, 2), TURN, (-0.5, 0.1), (40, 5, 4)),
    "one plane": ((1, 8, 9), (0, 1, 2), OBLIQUE, (0, 3, 0), (2, 8, 9)),
    "long": ((700,), (0,), ((0.3,),), (-30,), (2500,)),
    "whole numbers": ((8, 9), (0, 1), ((0, -1), (2, 0)), (9, -3), (8, 12)),
}


def case(name, order, outside, has_holes=False):
    shape, axes, matrix, offset, result = CASES[name]
    return Sampling(axes, matrix, offset, shape, order, outside, has_holes), result


def reference(sampling, image, shape):
    matrix, offset, axes = np.eye(image.ndim), np.zeros(image.ndim), list(sampling.axes)
    matrix[np.ix_(axes, axes)], offset[axes] = sampling.matrix, sampling.offset
    edge = {"mode": "mirror"} if sampling.outside is None else {"cval": sampling.outside}
    return ndimage.affine_transform(
        image.astype("f8"), matrix, offset, shape, order=sampling.order, **edge
    )


def sampled(device, sampling, image, shape, work, dtype):
    """Return the whole result, and check that random boxes have the same bits."""
    rng, block = np.random.default_rng(0), awkward_view(image, device)
    result = sample(sampling, block, whole(image.shape), whole(shape), work, dtype)
    assert result.flags.c_contiguous
    result = on_host(result)
    for box in random_boxes(rng, shape):
        held = sampling.required(box)
        assert contains(whole(image.shape), held)
        part = sample(sampling, block[slices(held)], held, box, work, dtype)
        assert_same_bits(on_host(part), result[slices(box)])
    assert_same_bits(on_host(block), image)
    return result


VARIANTS = [(name, order, edge) for name in CASES for order in (0, 1, 3) for edge in (None, -5.0)]
QUICK = [("rotation", 0, -5.0), ("deskew", 1, -5.0), ("colour", 3, None)]


@pytest.mark.parametrize("variant", slow_except(VARIANTS, *QUICK), ids=str)
def test_it_matches_scipy_in_any_boxes(device, variant):
    sampling, shape = case(*variant)
    dtype = np.dtype("float64" if sampling.order == 3 else "uint16")
    image = np.random.default_rng(1).uniform(0, 1000, sampling.shape).astype(dtype)
    work = working_float(dtype)
    result = sampled(device, sampling, image, shape, work, work)
    tolerance = {0: 0, 1: 1e-3, 3: 1e-8}[sampling.order]
    np.testing.assert_allclose(result, reference(sampling, image, shape), 0, tolerance)


@pytest.mark.parametrize("order", [0, slow(1)])
@pytest.mark.parametrize("outside", [slow(None), -5.0])
def test_edges_and_ties_fall_as_in_scipy(device, order, outside):
    """With tenths, many coordinates lie within a rounding error of an edge or a tie."""
    rng = np.random.default_rng(2)
    for _ in range(40):
        image = rng.integers(0, 1000, rng.integers(2, 9, 3)).astype("uint16")
        matrix = tuple(map(tuple, rng.integers(1, 9, (3, 3)) * rng.choice([-1, 1], (3, 3)) / 10))
        offset = tuple(rng.integers(-10, 50, 3) / 10)
        sampling = Sampling((0, 1, 2), matrix, offset, image.shape, order, outside)
        result = sampled(device, sampling, image, (7, 8, 9), FLOAT32, FLOAT32)
        np.testing.assert_allclose(result, reference(sampling, image, (7, 8, 9)), 0, 1e-3)


@pytest.mark.parametrize("dtype", slow_except(["int8", "float16", "int64", "uint64"], "uint64"))
def test_order_0_copies_values_exactly(device, dtype):
    (sampling, shape), dtype = case("rotation", 0, 7), np.dtype(dtype)
    count = math.prod(sampling.shape)
    values = np.random.default_rng(3).integers(0, 256, count * dtype.itemsize, "u1").view(dtype)
    indices = np.arange(count).reshape(sampling.shape)
    places = reference(dataclasses.replace(sampling, outside=-1), indices, shape).astype(int)
    result = sampled(device, sampling, values[indices], shape, working_float(dtype), dtype)
    assert_same_bits(result, np.where(places < 0, dtype.type(7), values[places]))


@pytest.mark.parametrize("dtype", slow_except(["uint16", "int8", "uint64"], "uint16"))
def test_integers_are_rounded_half_to_even(device, dtype):
    dtype, top = np.dtype(dtype), np.iinfo(dtype).max
    sampling = Sampling((0,), ((0.5,),), (0,), (6,), 1, 2.5)
    image = np.array([0, 1, 2, 3, top, top], dtype)
    result = sampled(device, sampling, image, (12,), working_float(dtype), dtype)
    assert np.delete(result, 7).tolist() == [0, 0, 1, 2, 2, 2, 3, top, top, top, 2]


@pytest.mark.parametrize("dtype", [slow("float16"), slow("uint8")])
def test_a_spline_in_float32(device, dtype):
    sampling, shape = case("rotation", 3, math.nan)
    image = np.random.default_rng(4).uniform(0, 255, sampling.shape).astype(dtype)
    result = sampled(device, sampling, image, shape, FLOAT32, FLOAT32)
    np.testing.assert_allclose(result, reference(sampling, image, shape), 0, 1e-3)


@pytest.mark.parametrize(
    ("name", "dtype"), [("rotation", "f4"), slow("oblique", "f2"), slow("only z", "f8")]
)
def test_linear_weights_skip_holes(device, name, dtype):
    (sampling, shape), rng = case(name, 1, None, has_holes=True), np.random.default_rng(5)
    holes = rng.random(sampling.shape) < 0.3
    image = np.where(holes, np.nan, rng.random(sampling.shape)).astype(dtype)
    work = working_float(image.dtype)
    sums, weights = (reference(sampling, each, shape) for each in (np.nan_to_num(image), ~holes))
    is_hole = reference(dataclasses.replace(sampling, order=0), holes, shape) == 1
    expected = sums / np.where(is_hole, np.nan, weights)
    np.testing.assert_allclose(
        sampled(device, sampling, image, shape, work, work), expected, 0, 1e-6
    )


@pytest.mark.slow
def test_a_spline_turns_linear_near_a_hole(device):
    sampling, shape = case("long", 3, None, has_holes=True)
    image = np.random.default_rng(6).random(sampling.shape)
    smooth, image[300] = reference(sampling, image, shape), np.nan
    linear = sampled(device, dataclasses.replace(sampling, order=1), image, shape, FLOAT64, FLOAT64)
    distance = abs(np.arange(2500) * 0.3 - 330)
    result = sampled(device, sampling, image, shape, FLOAT64, FLOAT64)
    assert_same_bits(result[distance < 23], linear[distance < 23])
    np.testing.assert_allclose(result[distance > 25], smooth[distance > 25], 0, 1e-10)
    assert np.isnan(result).tolist() == (distance < 0.5).tolist()


@pytest.mark.parametrize("name", ["deskew", "only z", "channels between", "whole numbers"])
@pytest.mark.parametrize("outside", [None, 0.0])
def test_the_required_box_is_tight(name, outside):
    """It can exceed that of the pixels read by the step from one result pixel to the next."""
    sampling, shape = case(name, 0, outside)
    places = [reference(sampling, each + 1, shape) - 1 for each in np.indices(sampling.shape)]
    for box in random_boxes(np.random.default_rng(7), shape):
        read = [each[slices(box)][each[slices(box)] >= 0].astype(int) for each in places]
        required = sampling.required(box)
        if read[0].size:
            least = tuple(range(each.min(), each.max() + 1) for each in read)
            assert hull(least, required) == required
            assert max(np.subtract(shape_of(required), shape_of(least))) <= 2
        else:
            assert not all(required)


@pytest.mark.parametrize("order", [1, slow(3)])
def test_memory_covers_what_is_allocated(order):
    image, box = np.ones((600, 700), "f4"), whole((500, 500))
    sampling = Sampling((0, 1), TURN, (250, 0), image.shape, order, None, True)
    sample(sampling, image, whole(image.shape), box, FLOAT32, FLOAT32)
    tracemalloc.start()
    sample(sampling, image, whole(image.shape), box, FLOAT32, FLOAT32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= sampling.memory(box, FLOAT32) + 2**18


@pytest.mark.parametrize(
    ("name", "order", "outside", "source", "dtype", "architecture"),
    [
        ("deskew", 1, 0, "u2", "u2", "sm_90"),
        slow("only z", 1, None, "u2", "u2", "sm_120"),
        slow("colour", 0, 0, "i8", "i8", "sm_75"),
        slow("rotation", 0, None, "f2", "f4", "sm_90"),
        slow("oblique", 1, None, "f2", "f4", "sm_90"),
        slow("oblique", 3, None, "f8", "f8", "sm_90"),
        slow("long", 1, 0, "u8", "u8", "sm_90"),
    ],
)
def test_the_kernel_compiles(monkeypatch, name, order, outside, source, dtype, architecture):
    def compile_instead(grid, block, work, outside):
        for lengths in (grid.lengths, (2**31,) * 3):
            wide = grid._replace(lengths=lengths)
            kernel = on_gpu.plan(wide, block.shape, block.dtype, work, outside).kernel
            assert_no_spills(compile_for(kernel, architecture))
        return np.empty(grid.shape, outside.dtype)

    monkeypatch.setattr("pipeline.backends.cpu.interpolation.interpolate", compile_instead)
    sampling, shape = case(name, order, outside, has_holes=source == "f2")
    image = np.zeros(sampling.shape, source)
    work = working_float(image.dtype)
    sample(sampling, image, whole(image.shape), whole(shape), work, np.dtype(dtype))

"""Each kernel on a GPU. This is the file to run under compute-sanitizer."""

import generate
import numpy as np
import pytest
from kernel_cases import CASES, RANKS_WITH_HOLES
from reference import assert_right, assert_same_bits
from scipy import ndimage

import pipeline as pl
from pipeline.backends import filter_block
from pipeline.backends.cuda import general, march, morphology, ranks, volume
from pipeline.backends.passes import dims_of
from pipeline.core.geometry import slices
from pipeline.steps import lower, parse_steps

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def cupy():
    """With no pool, each array is its own allocation, and a sanitizer sees an overrun."""
    import cupy

    with cupy.cuda.using_allocator(None):
        yield cupy


@pytest.mark.parametrize("name", CASES)
def test_whole_cropped_shifted_and_general_all_agree(name, cupy, monkeypatch):
    from pipeline.backends.cuda import launch

    shape, axes, dtype, steps, _ = CASES[name]
    image = generate.image(shape, dtype)
    whole = pl.apply(cupy.asarray(image), steps, axes=axes).get()
    assert_right(whole, image, steps, axes)

    (stage,) = lower(parse_steps(steps), axes, shape, image.dtype)
    want = tuple(range(n // 4, n - n // 5) if n > 4 else range(n) for n in shape)
    part, counts = filter_block(stage, image, "gpu", want=want, count=True)
    assert_same_bits(part, whole[slices(want)])
    if whole.dtype.kind != "f" and whole.itemsize <= 2:
        floats = np.rint(pl.apply(image, steps, axes=axes, dtype="float32", device="gpu"))
        assert (counts.clipped, counts.nans) == ((floats != whole)[slices(want)].sum(), 0)

    shifted = cupy.asarray(np.append(image.flat[:1], image))[1:].reshape(shape)
    assert_same_bits(pl.apply(shifted, steps, axes=axes).get(), whole)

    for cache in ("_remembered_schedule", "_remembered_rank", "fuses"):
        monkeypatch.setattr(launch, cache, getattr(launch, cache).__wrapped__)
    for module, planner in ((march, "plan"), (volume, "_plan"), (morphology, "_plan")):
        monkeypatch.setattr(module, planner, lambda *_: None)
    monkeypatch.setattr(
        ranks, "_single", lambda each, types, *_: general.rank(each.primitive, dims_of(each), types)
    )
    assert_same_bits(pl.apply(image, steps, axes=axes, device="gpu"), whole)


@pytest.mark.parametrize("name", RANKS_WITH_HOLES)
def test_the_network_for_holes_agrees_with_bisection(name, monkeypatch):
    from pipeline.backends.cuda import holes

    shape, axes, dtype, step = RANKS_WITH_HOLES[name]
    image, valid = generate.holed(shape, dtype, 7, 0)
    result = pl.apply(image, [step], axes=axes, nodata=7, device="gpu")
    assert_right(result, image, [step], axes, valid, result.dtype.type(7))

    monkeypatch.setattr(holes, "_remembered_network", lambda *_: None)
    assert_same_bits(pl.apply(image, [step], axes=axes, nodata=7, device="gpu"), result)


@pytest.mark.parametrize("step", ["white_tophat", "black_tophat", "opening"])
def test_fused_morphology_keeps_nan_infinity_and_the_sign_of_zero(step):
    values = np.array([-0.0, 0.0, 1e-42, 1, np.inf, -np.inf, np.nan], "float32")
    odds = [0.45, 0.45, 0.05, 0.047, 0.001, 0.001, 0.001]
    image = np.random.default_rng(0).choice(values, (60, 300), p=odds)
    on_gpu, on_cpu = (pl.apply(image, {step: {"size": 3}}, device=d) for d in ("gpu", "cpu"))
    assert_same_bits(on_gpu, on_cpu)


def test_branches_in_physical_units_are_scaled_before_they_are_added():
    image, spacing = generate.image((24, 30, 40), "float32"), {"z": 2.0, "y": 1.25, "x": 1.0}
    opened = pl.open(image, spacing={axis: f"{size}um" for axis, size in spacing.items()})
    result = opened.gaussian_laplace(sigma="2um").compute(device="gpu")
    sigmas = [2 / size for size in spacing.values()]
    expected = sum(
        ndimage.gaussian_filter(image.astype("float64"), sigmas, order) / size**2
        for order, size in zip(2 * np.eye(3, dtype=int), spacing.values(), strict=True)
    )
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * np.abs(image).max())

"""CuPy arrays in and out."""

import dask.array as da
import generate
import numpy as np
import pytest
from reference import assert_right, assert_same_bits

import pipeline as pl

pytestmark = pytest.mark.gpu
BLUR = [{"gaussian": {"sigma": 1}}]


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


def test_a_cupy_array_stays_on_its_gpu_and_stream(cupy):
    image = generate.image((900, 700))
    with cupy.cuda.Stream(non_blocking=True):
        result = pl.apply(cupy.asarray(image).T[::2], BLUR)
        assert isinstance(result, cupy.ndarray)
        assert_right(result.get(), image.T[::2], BLUR, "yx")
    with pytest.raises(ValueError, match="own GPU"):
        pl.apply(result, BLUR, device="cpu")


def test_blocks_stay_cupy_but_compute_and_save_reach_the_host(cupy, tmp_path):
    image = generate.image((50, 60), "uint16")
    whole = pl.apply(image, "gaussian:sigma=1,mode=wrap", device="gpu")
    for source in (cupy.asarray(image), da.from_array(cupy.asarray(image), 20)):
        blurred = pl.open(source).gaussian(1, mode="wrap")
        lazy = blurred.to_dask(tile=25)
        assert isinstance(lazy._meta, cupy.ndarray)
        assert_same_bits(lazy.compute().get(), whole)
        assert_same_bits(blurred.compute(), whole)
        blurred.save(tmp_path / "a.zarr", overwrite=True)
        assert_same_bits(generate.load(tmp_path / "a.zarr"), whole)


def test_a_numpy_array_too_large_for_the_gpu_is_tiled(cupy):
    image = generate.image((4000, 4000))
    whole = pl.apply(image, BLUR, device="gpu")
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.used_bytes() + image.nbytes * 3 // 2)
    try:
        assert_same_bits(pl.apply(image, BLUR, device="gpu"), whole)
    finally:
        pool.set_limit(size=0)


@pytest.mark.parametrize(
    ("shape", "step"),
    [
        ((2**32 + 5000,), {"uniform": {"size": 3}}),
        ((2**32 + 5000,), {"linear": {"scale": 0.5}}),
        ((66_000, 66_000), {"gaussian": {"sigma": 1}}),
        ((3, 40_000, 40_000), {"uniform": {"size": 3}}),
        ((1100, 2000, 2000), {"correlate": {"weights": generate.mask((2, 3, 2))}}),
        ((1100, 2000, 2000), {"correlate": {"weights": generate.mask((2, 1, 2))}}),
        ((1100, 2000, 2000), {"median": {"size": 3}}),
        ((66_000, 66_000), {"maximum": {"size": 11}}),
    ],
)
def test_blocks_of_more_than_four_billion_elements(cupy, shape, step):
    if cupy.cuda.Device().mem_info[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    image = cupy.empty(shape, "uint8")
    noise = cupy.asarray(generate.image((2**26 + 15,), "uint8"))
    for start in range(0, image.size, noise.size):
        image.ravel()[start : start + noise.size] = noise[: image.size - start]
    axes = "zyx"[-len(shape) :]
    result = pl.apply(image, [step], axes=axes)
    for flat in (0, 2**31, 2**32, image.size - 1):
        centre = np.unravel_index(flat, shape)
        box = tuple(
            slice(max(c - 20, 0), min(c + 20, n)) for c, n in zip(centre, shape, strict=True)
        )
        inner = tuple(
            slice(5 * (s.start > 0), -5 if s.stop < n else None)
            for s, n in zip(box, shape, strict=True)
        )
        crop = image[box].get()
        small = pl.apply(crop, [step], axes=axes, device="gpu")
        assert_right(small, crop, [step], axes)
        assert_same_bits(result[box].get()[inner], small[inner])

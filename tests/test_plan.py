import time

import numpy as np
import pytest
import zarr

import pipeline as pl


def empty(shape, chunks, **layout):
    return pl.open(zarr.create_array({}, shape=shape, chunks=chunks, dtype="uint16", **layout))


@pytest.mark.parametrize("seed", range(40))
def test_tiles_hold_whole_files_and_are_no_thinner_than_the_halo(seed):
    rng = np.random.default_rng(seed)
    shape, chunks = (tuple(rng.integers(low, n, 3).tolist()) for low, n in ((5, 900), (1, 130)))
    image = empty(shape, chunks).uniform(rng.integers(1, 90, 3))
    tile = tuple(rng.integers(1, 200, 3)) if seed % 2 else None
    plan = image.plan(device="cpu", tile=tile, memory="50GB")
    for lengths, length, chunk, halo in zip(
        plan._grid.lengths, shape, chunks, plan.halo, strict=True
    ):
        assert sum(lengths) == length
        assert all(piece % chunk == 0 for piece in lengths[:-1])
        assert len(lengths) == 1 or min(lengths) >= halo


def test_a_smaller_budget_gives_smaller_tiles():
    image = empty((512, 2048, 2048), (32, 128, 128)).gaussian(2)
    small, large = (image.plan(device="cpu", memory=size) for size in (2 * 10**8, 10**11))
    assert small.memory <= 2 * 10**8 < large.memory
    assert small.tiles > large.tiles


def test_a_job_that_cannot_fit_is_refused_with_the_figures():
    image = empty((512, 2048, 2048), (64, 256, 256)).gaussian(100)
    with pytest.raises(MemoryError, match=r"halo of 400x400x400 needs .* GB .* may use 1 GB"):
        image.plan(device="cpu", memory="1GB")


def test_a_huge_image_plans_at_once():
    image = empty((10**4, 10**5, 10**5), (64, 256, 256)).gaussian(2)
    image.plan(device="cpu")
    started = time.process_time()
    assert image.plan(device="cpu").tiles > 10**6
    assert time.process_time() - started < 2


def test_the_plan_prints_what_will_happen():
    text = str(empty((100, 100), (10, 10)).gaussian(2).plan(device="cpu", tile=25))
    for part in ("100x100 uint16", "gaussian:sigma=2", "8x8", "16 of 30x30", "cpu", "rounded up"):
        assert part in text

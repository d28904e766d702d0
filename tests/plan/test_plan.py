"""The planner's choice of tiles and route, its memory estimates, and what a plan prints."""

import math
import re

import numpy as np
import pytest
import zarr
from planning import on_gpus

import pipeline as pl
from pipeline.plan import ROUTES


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
        plan._main.grid.lengths, shape, chunks, plan.halo, strict=True
    ):
        assert sum(lengths) == length
        assert all(piece % chunk == 0 for piece in lengths[:-1])
        assert len(lengths) == 1 or min(lengths) >= halo


def test_a_smaller_budget_is_kept_by_decoding_more():
    image = empty((512, 2048, 2048), (32, 128, 128)).gaussian(2)
    small, large = (image.plan(device="cpu", memory=size) for size in (2 * 10**8, 10**11))
    assert small.memory <= 2 * 10**8 < large.memory
    assert small.decodes > large.decodes == 1


def test_a_job_that_cannot_fit_is_refused_with_the_figures():
    image = empty((512, 2048, 2048), (64, 256, 256)).uniform(801)
    with pytest.raises(MemoryError, match=r"halo of 400x400x400 needs .* GB .* may use 1 GB"):
        image.plan(device="cpu", memory="1GB")


@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (12_500, 64_000, 64_000)])
def test_memory_and_windows_stop_growing_with_the_image(shape):
    plan = empty(shape, (64, 256, 256)).gaussian(2).plan(device="cpu", memory="1TB")
    assert plan.memory < 30e9 and math.prod(plan._main.setting.window) <= 512
    assert plan.route == "overlap" and plan.decodes < 1.5


@pytest.mark.parametrize(("workers", "route"), [(1, "overlap"), (8, "overlap"), (256, "own-halo")])
def test_the_route_depends_on_the_workers(workers, route, monkeypatch):
    on_gpus(monkeypatch, workers)
    image = empty((8192, 8192, 8192), (64, 256, 256)).gaussian(2)
    assert image.plan().route == route and image.plan().tiles >= workers
    assert [image.plan(route=each).route for each in ROUTES[1:]] == ["overlap", "own-halo"]


def test_a_small_gpu_gets_small_tiles_or_a_refusal(monkeypatch):
    image = empty((512, 2048, 2048), (64, 256, 256)).gaussian(2)
    on_gpus(monkeypatch, 1, 10**9)
    assert 0 < image.plan().device_memory <= 10**9
    on_gpus(monkeypatch, 1, 10**7)
    with pytest.raises(
        MemoryError, match=r"needs \S+ MB of GPU memory, but a worker may use 10 MB"
    ):
        image.plan()


def test_gpu_memory_is_shared_by_the_workers_of_a_card(monkeypatch):
    from pipeline.clusters import gpus, workers

    card = workers.Answer("", 16, 10**11, gpus.Gpu("a card", 8 * 10**10, 8 * 10**10, "one"))
    monkeypatch.setattr(workers, "_ask_here", lambda *_: {"gpu 0": card, "gpu 1": card})
    image = empty((4096, 4096, 4096), (64, 256, 256)).gaussian(2)
    assert image.plan(gpu_memory="4GB").device_memory <= 2 * 10**9 < image.plan().device_memory
    with pytest.raises(MemoryError, match="of GPU memory"):
        image.plan(gpu_memory="10MB")
    with pytest.raises(ValueError, match="gpu_memory"):
        image.plan(gpu_memory="plenty")


def test_the_plan_prints_what_will_happen():
    text = str(empty((100, 100), (10, 10)).gaussian(2).plan(device="cpu", tile=25))
    assert re.search(r"an overhead of 119%\nroute .*\ndecodes +\d\.\d\d per chunk\nmemory", text)
    for part in ("100x100 uint16", "gaussian:sigma=2", "8x8", "16 of 30x30", "cpu", "rounded up"):
        assert part in text


@pytest.mark.parametrize("gpu_memory", [10**9, 3 * 10**9, 8 * 10**9, 64 * 10**9])
def test_every_core_has_chunks_to_encode_however_small_the_gpu(gpu_memory, monkeypatch):
    on_gpus(monkeypatch, 1, gpu_memory)
    setting = empty((1088, 4352, 4608), (64, 256, 256)).gaussian(2).plan()._main.setting
    batches = math.ceil(math.prod(setting.sub_tile) / math.prod(setting.write_batch))
    assert setting.tiles_at_once * setting.sub_tiles_at_once * batches >= setting.threads == 16

"""Moving pixels to a GPU and back: pinned copies, and running out of memory."""

import generate
import numpy as np
import pytest
from generate import load, store
from reference import assert_same_bits

import pipeline as pl
from pipeline.clusters import gpus
from pipeline.execution import planning
from pipeline.plan import sizing

pytestmark = pytest.mark.gpu
STEP = "uniform:size=5"


@pytest.fixture
def pool():
    import cupy

    pool = cupy.get_default_memory_pool()
    yield pool
    pool.set_limit(size=0)
    pool.free_all_blocks()


@pytest.mark.parametrize("tile", [None, (16, 300, 1024), (40, 512, 100)])
def test_pinned_to_pinned(tile, monkeypatch):
    import cupyx

    monkeypatch.setattr(sizing, "_GPU_SUB_TILE", 2**22)
    values, out = (cupyx.empty_pinned((40, 512, 1024), "uint16") for _ in range(2))
    values[...], out[...] = generate.image(values.shape, "uint16"), 7
    pl.open(values).uniform(5).compute(out=out, tile=tile)
    assert_same_bits(out, pl.apply(np.array(values), STEP))


@pytest.mark.parametrize("route", ["overlap", "own-halo"])
def test_a_job_goes_on_with_smaller_tiles_when_memory_runs_out(route, pool, tmp_path):
    values = generate.image((128, 512, 512))
    image = pl.open(store(tmp_path / "in.zarr", values, chunks=(16, 64, 64), compressors=None))
    expected = pl.apply(values, STEP)

    def leave(size):  # after the plan is made, as when another program takes the GPU
        def progress(done, total):
            if not done:
                pool.free_all_blocks()
                pool.set_limit(size=pool.total_bytes() + size)

        return {
            "progress": progress,
            "route": route,
            "tile": (64, 512, 512),
            "shards": (32, 128, 128),
        }

    image.uniform(5).save(tmp_path / "roomy.zarr", **leave(2**33))
    report = image.uniform(5).save(tmp_path / "out.zarr", **leave(2**25))
    assert report.out_of_gpu_memory and "smaller tiles" in str(report)
    assert_same_bits(load(tmp_path / "out.zarr"), expected)
    pool.set_limit(size=0)


def test_a_gpu_with_no_memory_at_all_gets_a_clear_error(pool, tmp_path):
    import cupy

    def refuse(size):
        raise cupy.cuda.memory.OutOfMemoryError(size, 0, 0)

    image = pl.open(generate.image((2048, 2048))).uniform(5)
    try:
        with pytest.raises(MemoryError, match="The GPU ran out of memory on a tile of 1024x1024"):
            image.save(tmp_path / "out.zarr", progress=lambda *_: cupy.cuda.set_allocator(refuse))
    finally:
        cupy.cuda.set_allocator(pool.malloc)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("route", ["overlap", "own-halo"])
def test_one_process_gives_each_gpu_its_threads(route, tmp_path, monkeypatch):
    """On a machine with one GPU, that GPU is listed twice."""
    if len(gpus.local_names()) == 1:
        monkeypatch.setattr(gpus, "local_names", lambda: ["gpu 0", "gpu 0 again"])
    monkeypatch.setattr(planning, "_WORTH_EVERY_GPU", 0)
    values = generate.image((40, 50, 60), "uint16")
    image = pl.open(store(tmp_path / "in.zarr", values, chunks=(10, 10, 10))).uniform(5)
    report = image.save(tmp_path / "out.zarr", tile=20, route=route)
    assert report.workers == len(gpus.local_names()) > 1
    assert_same_bits(load(tmp_path / "out.zarr"), pl.apply(values, STEP))


def test_the_stages_are_timed_and_marked_for_nsight(tmp_path, monkeypatch):
    import cupy

    marked = set()
    monkeypatch.setattr(cupy.cuda.nvtx, "RangePush", marked.add)
    monkeypatch.setattr(cupy.cuda.nvtx, "RangePop", lambda: None)
    source = store(tmp_path / "in.zarr", generate.image((40, 40)))
    report = pl.open(source).uniform(3).save(tmp_path / "out.zarr")
    assert marked == {"read", "upload", "kernel", "download", "encode", "write"}
    assert all(report.stage_seconds[stage] > 0 for stage in marked)


@pytest.mark.parametrize("name", ["out.zarr", "out.ome.zarr"])
def test_gpu_memory_caps_the_pool_for_the_job_alone(name, pool, tmp_path):
    values = generate.image((128, 512, 512))
    image = pl.open(store(tmp_path / "in.zarr", values, chunks=(16, 64, 64))).uniform(5)
    assert image.plan(name, gpu_memory="100MB").device_memory < 10**8 < image.plan().device_memory
    image.compute()  # which leaves the pool in pieces
    gpus.free_unused(0)
    before, sizes = pool.total_bytes(), []
    image.compute()
    report = image.save(
        tmp_path / name, gpu_memory="100MB", progress=lambda *_: sizes.append(pool.total_bytes())
    )
    assert before < max(sizes) <= before + 10**8 and not report.out_of_gpu_memory
    assert pool.get_limit() == 0
    assert_same_bits(pl.open(tmp_path / name).compute(), pl.apply(values, STEP))


def test_gpu_memory_holds_a_greedy_function_to_it(pool):
    import cupy

    image = pl.open(np.ones((64, 64))).map(lambda block: block + cupy.zeros(2**28)[0], check=False)
    with pytest.raises(MemoryError, match="ran out of memory"):
        image.compute(gpu_memory="100MB")
    assert (image.compute() == 1).all()

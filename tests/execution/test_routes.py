"""However a job is cut up, and wherever its halos come from, the pixels are the same."""

import itertools
import time

import dask.array as da
import generate
import numpy as np
import pytest
import zarr
from generate import load, store
from planning import cut_finely
from random_jobs import random_job
from reference import assert_right, assert_same_bits

import pipeline as pl
from pipeline.steps import parse_steps

ROUTES = ["overlap", "own-halo"]


def opened(source, steps, axes):
    image = pl.open(source, axes=axes)
    for step in parse_steps(steps):
        image = image._then(step)
    return image


@pytest.mark.parametrize("seed", generate.seeds(60, quick=5))
def test_every_way_gives_the_bits_of_the_whole_image(device, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    values, source, axes, steps, layout = random_job(rng, tmp_path)
    whole = pl.apply(values, steps, axes=axes, device=device)
    assert_right(whole, values, steps, axes)
    cut_finely(monkeypatch, rng)
    options = {"device": device, "tile": generate.tile(rng, values.shape)}
    stored, in_memory = (opened(each, steps, axes) for each in (source, values))
    for route in ROUTES:
        stored.save(tmp_path / f"{route}.zarr", route=route, **layout, **options)
        assert_same_bits(load(tmp_path / f"{route}.zarr"), whole)
        assert_same_bits(stored.compute(route=route, **options), whole)
        assert_same_bits(in_memory.compute(route=route, **options), whole)
    assert_same_bits(stored.to_dask(**options).compute(), whole)
    lazy = opened(da.from_array(values, generate.tile(rng, values.shape)), steps, axes)
    lazy.save(tmp_path / "lazy.zarr", **layout, **options)
    assert_same_bits(load(tmp_path / "lazy.zarr"), whole)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("route", ROUTES)
def test_the_plan_foretells_the_decodes(device, route, mode, tmp_path):
    source = store(tmp_path / "in.zarr", generate.image((24, 48, 45)), chunks=(8, 8, 8))
    image, options = pl.open(source).uniform(3, mode=mode), {"route": route, "tile": (8, 16, 16)}
    plan = image.plan(device=device, **options)
    report = image.save(tmp_path / "out.zarr", device=device, **options)
    assert report.decodes == pytest.approx(plan.decodes)
    if mode == "reflect":
        assert plan.decodes == pytest.approx(
            {"overlap": 1, "own-halo": 7 / 3 * (10 / 6) ** 2}[route]
        )


def test_the_overlap_route_takes_its_halos_from_map_overlap(tmp_path, monkeypatch):
    depths = []

    def spy(*arguments, map_overlap=da.map_overlap, **options):
        depths.append(options["depth"])
        return map_overlap(*arguments, **options)

    monkeypatch.setattr(da, "map_overlap", spy)
    image = pl.open(store(tmp_path / "in.zarr", generate.image((20, 20)))).uniform([3, 5])
    for route in ROUTES:
        image.save(tmp_path / f"{route}.zarr", route=route, tile=10)
        assert depths == [{0: 1, 1: 2}]


@pytest.mark.parametrize("layout", [{}, {"shards": (64, 64)}, {"zarr_format": 2}])
@pytest.mark.parametrize("route", ROUTES)
def test_absent_regions_cost_no_decoding_and_no_kernel(
    device, route, layout, tmp_path, monkeypatch
):
    from pipeline.execution.cpu import Cpu as site

    if device == "gpu":
        from pipeline.execution.gpu import Gpu as site
    parts, real = [], site.compute
    monkeypatch.setattr(site, "compute", lambda *given: parts.append(given[2]) or real(*given))
    values = np.full((128, 128), 3, "uint8")
    values[40, 40] = 200
    source = store(tmp_path / "in.zarr", values, chunks=(16, 16), fill_value=3, **layout)
    steps = [{"uniform": {"size": 3, "mode": "constant"}}]
    report = opened(source, steps, "yx").save(
        tmp_path / "out.zarr", device=device, route=route, tile=16, shards="none"
    )
    assert_right(load(tmp_path / "out.zarr"), values, steps, "yx")
    assert len(parts) == 9
    assert report.decodes * 64 == {"overlap": 1, "own-halo": 9}[route]
    assert zarr.open_array(tmp_path / "out.zarr").nchunks_initialized == 28 + 1  # the darker edge


def test_absent_pixels_are_counted_when_they_are_clipped(tmp_path):
    zarr.create_array(tmp_path / "in.zarr", shape=(30, 30), chunks=(5, 5), dtype="uint8")
    report = pl.open(tmp_path / "in.zarr").linear(offset=-1).save(tmp_path / "out.zarr", tile=10)
    assert report.clipped == 900


class Enough(Exception):
    pass


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (12_500, 64_000, 64_000)])
def test_terabytes_start_with_a_small_graph(shape, route, tmp_path, monkeypatch):
    sizes = []

    def spy(function, blocks, map_overlap=da.map_overlap, **options):
        sizes.append(blocks.npartitions)
        return map_overlap(function, blocks, **options)

    def stop(done, total):
        if done:
            raise Enough

    monkeypatch.setattr(da, "map_overlap", spy)
    array = zarr.create_array(tmp_path / "in.zarr", shape=shape, chunks=(64, 256, 256), dtype="u2")
    array[0, 0, 0] = 9
    with pytest.raises(pl.PipelineError, match="Enough"):
        pl.open(array).uniform(3).save(
            tmp_path / "out.zarr", route=route, memory="1GB", progress=stop, device="cpu"
        )
    assert len(sizes) == (route == "overlap") and sum(sizes) <= 512


def test_a_result_can_go_into_the_callers_array(device):
    values = generate.image((30, 40))
    image, out = pl.open(values).uniform(3), np.zeros((40, 30), "float32").T
    assert image.compute(out=out, tile=16, device=device) is out
    assert_right(out, values, [{"uniform": {"size": 3}}], "yx")
    for wrong, says in ((values[::-1], "shares memory"), (out.T, "30x40 float32"), ([], "NumPy")):
        with pytest.raises(pl.PipelineError, match=says):
            image.compute(out=wrong)


def test_a_route_that_cannot_be_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'own-halo'"):
        pl.open(np.ones(9)).plan(route="ownhalo")
    with pytest.raises(ValueError, match="overlap only"):
        pl.open(da.ones(9)).plan(route="own-halo")


def test_nothing_is_written_after_a_failure():
    calls = itertools.count()

    def slow(block):
        if next(calls) == 2:
            raise Enough
        time.sleep(0.1)
        return block + 1

    out = np.zeros((64, 64), "float32")
    with pytest.raises(pl.PipelineError, match="Enough"):
        pl.open(out.copy()).map(slow, check=False).compute(tile=8, out=out, device="cpu")
    written = out.sum()
    time.sleep(0.3)
    assert out.sum() == written < out.size / 2


def test_a_missing_folder_stands_for_all_its_chunks(tmp_path, monkeypatch):
    from pipeline.storage import files

    tried, real = [], files.opened
    monkeypatch.setattr(files, "opened", lambda path: tried.append(path) or real(path))
    array = zarr.create_array(tmp_path / "in.zarr", shape=(400,) * 3, chunks=(10,) * 3, dtype="u1")
    array[5, 5, 5] = 27
    pl.open(array).uniform(3).save(tmp_path / "out.zarr", tile=50, device="cpu")
    assert zarr.open_array(tmp_path / "out.zarr")[:20, :20, :20].sum() == 27
    assert len([path for path in tried if "/c/" in path]) < 1000  # of 64,000

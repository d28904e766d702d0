"""Any graph of ops gives the whole image's result, and the same bits however it is tiled."""

import generate
import numpy as np
import pytest
from generate import load, store
from planning import cut_finely, stage_everything
from random_graphs import is_lazy, random_graph
from reference import assert_same_bits

import pipeline as pl
from pipeline.storage.chunk_reader import ChunkReader


def check_every_way(image, expected, rng, folder, **options):
    whole = image.compute(tile=image.shape, **options)
    np.testing.assert_allclose(whole, expected, rtol=1e-9, atol=1e-9)
    for route in ["overlap"] if is_lazy(image) else ["overlap", "own-halo"]:
        tile, out = generate.tile(rng, image.shape), folder / f"{route}.zarr"
        assert_same_bits(image.compute(tile=tile, route=route, **options), whole)
        image.save(out, chunks=generate.tile(rng, image.shape), tile=1, route=route, **options)
        assert_same_bits(load(out), whole)
    lazy = image.to_dask(tile=generate.tile(rng, image.shape), **options)
    assert_same_bits(lazy.compute(), whole)


@pytest.mark.parametrize(("device", "seed"), generate.seeds_by_device(120, quick=6, on_gpu=16))
def test_every_tiling_of_a_random_graph(device, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    image, expected = random_graph(rng, tmp_path)
    cut_finely(monkeypatch, rng, least=4000 if device == "gpu" else 0)
    if rng.random() < 0.5:
        stage_everything(monkeypatch, piece=int(rng.choice([1000, 8000])))
    check_every_way(image, expected, rng, tmp_path, device=device)


@pytest.mark.parametrize("seed", generate.seeds(60, quick=8))
def test_a_random_graph_is_the_same_from_a_job_file_and_from_its_record(seed, cli, tmp_path):
    image, _ = random_graph(np.random.default_rng(2000 + seed), tmp_path, kinds=["store"])
    image.write_job("job.yaml", output="out.zarr")
    assert_same_bits(pl.read_job("job.yaml").compute(device="cpu"), image.compute(device="cpu"))
    image.save("out.zarr", device="cpu")
    assert "Skipped" in str(pl.read_job("job.yaml").save("out.zarr", resume=True))
    status, out, _ = cli("verify", "out.zarr")
    assert status == 0 and "No pixel was recomputed" not in out and "have been copied" not in out


@pytest.mark.parametrize("route", ["overlap", "own-halo"])
def test_two_branches_share_one_read_and_a_reduction_takes_one_pass(route, tmp_path, monkeypatch):
    values = generate.image((40, 40), "float64")
    raw = pl.open(store(tmp_path / "in.zarr", values, chunks=(10, 10)))
    pixels, read = [], ChunkReader.read
    monkeypatch.setattr(
        ChunkReader, "read", lambda *given: pixels.append(given[2].size) or read(*given)
    )
    detail = raw - raw.uniform(3)
    once = {"overlap": 40**2, "own-halo": 42**2}[route]
    detail.compute(tile=20, route=route, device="cpu")
    assert sum(pixels) == once
    detail.astype("int16").normalize().compute(tile=20, route=route, device="cpu")
    assert sum(pixels) == 3 * once


@pytest.mark.parametrize("seed", generate.seeds(6, quick=0))
def test_a_random_graph_on_a_cluster(client, seed, tmp_path):
    rng = np.random.default_rng(1000 + seed)
    check_every_way(*random_graph(rng, tmp_path), rng, tmp_path)

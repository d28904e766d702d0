"""Whole jobs whose chunks a GPU decodes and encodes. Other programs read what they write."""

import numpy as np
import pytest
import zarr
from chunk_cases import textured
from generate import load, store
from planning import codecs_on_the_gpu
from reference import assert_same_bits
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

import pipeline as pl
from pipeline.clusters import gpus

pytestmark = pytest.mark.gpu
CHUNKS = (16, 32, 48)
CODECS = {
    "lz4": BloscCodec(cname="lz4", shuffle="shuffle"),
    "lz4-bits": BloscCodec(cname="lz4", shuffle="bitshuffle"),
    "lz4-plain": BloscCodec(cname="lz4", shuffle="noshuffle"),
    "blosc-zstd": BloscCodec(cname="zstd", clevel=3, shuffle="shuffle"),
    "blosc-zstd-bits": BloscCodec(cname="zstd", clevel=1, shuffle="bitshuffle"),
    "zstd": ZstdCodec(level=1),
}


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    codecs_on_the_gpu(monkeypatch)
    monkeypatch.setattr("pipeline.execution.gpu._SHARE", 10**5)


def mixed(dtype, fill):
    """An image with edge chunks, chunks that hold only the fill value, and incompressible ones."""
    values = textured((40, 70, 110), dtype)
    if values.dtype.kind == "f":  # Whole numbers would shrink so far that the CPU gets them.
        values += np.random.default_rng(0).integers(0, 256, values.shape) / 256
    values[:16, :40] = fill
    noise = np.random.default_rng(0).integers(0, 256, (16, 32, 48 * values.itemsize), np.uint8)
    values[16:32, :32, :48] = np.where(np.isfinite(noise.view(dtype)), noise.view(dtype), 1)
    return values


def by_tensorstore(path, zarr_format):
    tensorstore = pytest.importorskip("tensorstore")
    driver = "zarr3" if zarr_format == 3 else "zarr"
    return (
        tensorstore.open({"driver": driver, "kvstore": f"file://{path}"}).result().read().result()
    )


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
@pytest.mark.parametrize("codec", CODECS)
def test_zarr_and_tensorstore_read_what_the_gpu_writes(codec, dtype, tmp_path, monkeypatch):
    if "zstd" in codec and not gpus.has_nvcomp():
        pytest.skip("needs nvCOMP")
    monkeypatch.setattr("pipeline.backends.cuda.codecs.size_check._MOST_EXCESS", np.inf)
    v2 = pl.storage.codecs.numcodecs_config(CODECS[codec].to_dict())
    layouts = [
        {"compressors": CODECS[codec], "fill_value": 9},
        {"compressors": [CODECS[codec], Crc32cCodec()], "shards": (32, 64, 96)},
        {"compressors": v2, "zarr_format": 2, "fill_value": None},
    ]
    for number, layout in enumerate(layouts):
        values, out = mixed(dtype, layout.get("fill_value") or 0), tmp_path / f"out{number}.zarr"
        image = pl.open(store(tmp_path / f"in{number}.zarr", values, chunks=CHUNKS, **layout))
        assert "encoded on the GPU" in str(image.plan())
        report = image.save(out, tile=(32, 64, 96))
        decoded, encoded = report.codecs.split(", ")
        assert decoded == f"decoded on the {'GPU' if 'lz4' in codec else 'CPU'}"
        assert "on the GPU and the rest on the CPU" in encoded
        assert_same_bits(load(out), values)
        assert_same_bits(by_tensorstore(out, layout.get("zarr_format", 3)), values)
        image.save(tmp_path / f"cpu{number}.zarr", device="cpu")
        by_cpu = zarr.open_array(tmp_path / f"cpu{number}.zarr")
        assert zarr.open_array(out).nchunks_initialized == by_cpu.nchunks_initialized


@pytest.mark.parametrize("route", ["overlap", "own-halo"])
def test_a_filter_and_its_pyramid_are_the_same_with_any_codecs(route, tmp_path):
    source = store(
        tmp_path / "in.zarr", mixed("uint16", 0), chunks=CHUNKS, compressors=CODECS["lz4"]
    )
    image = pl.open(source).maximum(3)[1:, 3:, 5:]
    report = image.save(tmp_path / "gpu.ome.zarr", levels=3, route=route, tile=(32, 64, 96))
    image.save(tmp_path / "cpu.ome.zarr", levels=3, device="cpu")
    assert report.codecs.count("GPU") == 2
    for level in "012":
        assert_same_bits(*(load(tmp_path / f"{name}.ome.zarr/{level}") for name in ("gpu", "cpu")))


@pytest.mark.parametrize("has_checksum", [False, True])
@pytest.mark.parametrize("damage", ["cut", "zeros", "header"])
def test_a_damaged_chunk_is_an_error_that_names_its_file(damage, has_checksum, tmp_path):
    compressors = [CODECS["lz4"], *[Crc32cCodec()] * has_checksum]
    source = store(tmp_path / "in.zarr", mixed("uint16", 0), chunks=CHUNKS, compressors=compressors)
    data = (file := tmp_path / "in.zarr/c/1/1/1").read_bytes()
    damaged = {
        "cut": data[:-9],
        "zeros": data[:40] + b"\xff" * 900 + data[940:],
        "header": data[:8] + bytes(4) + data[12:],
    }
    file.write_bytes(damaged[damage])
    with pytest.raises(pl.errors.ReadError, match="c/1/1/1"):
        pl.open(source).maximum(3).compute()


@pytest.mark.parametrize("shards", [None, (32, 64, 96)])
def test_the_cpu_encodes_all_that_the_gpu_would_make_too_large(shards, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.backends.cuda.codecs.size_check._MOST_EXCESS", 0)
    values, layout = mixed("uint16", 0), {"chunks": CHUNKS, "shards": shards}
    image = pl.open(store(tmp_path / "in.zarr", values, compressors=CODECS["lz4"], **layout))
    assert image.save(tmp_path / "out.zarr").codecs == "decoded on the GPU, encoded on the CPU"
    assert_same_bits(load(tmp_path / "out.zarr"), values)


def test_the_cpu_decodes_chunks_that_differ_from_the_rest(tmp_path):
    values = mixed("uint16", 0)
    source = store(tmp_path / "in.zarr", values, chunks=CHUNKS, compressors=CODECS["lz4"])
    store(tmp_path / "other.zarr", values, chunks=CHUNKS, compressors=CODECS["blosc-zstd"])
    (tmp_path / "other.zarr/c/1/1/1").replace(tmp_path / "in.zarr/c/1/1/1")
    assert_same_bits(pl.open(source).compute(), values)


@pytest.mark.parametrize(
    ("codec", "dtype", "chunks"),
    [
        ("lz4", "u2", (64, 128, 128)),
        ("blosc-zstd", "u2", (64, 128, 128)),
        ("blosc-zstd", "f4", (1, 250, 260)),  # Blosc's last block is just short of a full one.
    ],
)
def test_the_codecs_keep_to_the_planned_gpu_memory_and_give_it_back(
    codec, dtype, chunks, tmp_path, monkeypatch
):
    """The budget is what a card with 8 GB would have free."""
    import cupy

    if "zstd" in codec and not gpus.has_nvcomp():
        pytest.skip("needs nvCOMP")
    monkeypatch.setattr("pipeline.backends.cuda.codecs.size_check._MOST_EXCESS", np.inf)
    values = np.tile(np.random.default_rng(0).poisson(900, (64, 128, 128)).astype(dtype), (2, 8, 8))
    values = values[:, : 1024 // chunks[1] * chunks[1], : 1024 // chunks[2] * chunks[2]]
    source = store(tmp_path / "in.zarr", values, chunks=chunks, compressors=CODECS[codec])
    image, pool, sizes = pl.open(source).gaussian(2), cupy.get_default_memory_pool(), []
    planned = image.plan(gpu_memory="7.5GB").device_memory
    gpus.free_unused(0)
    held, used = pool.total_bytes(), pool.used_bytes()
    report = image.save(
        tmp_path / "out.zarr",
        gpu_memory="7.5GB",
        progress=lambda *_: sizes.append(pool.total_bytes()),
    )
    assert report.codecs.endswith("encoded on the GPU") and not report.out_of_gpu_memory
    assert values.nbytes < max(sizes) - held <= planned
    assert pool.used_bytes() - used < 2**20

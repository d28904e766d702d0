"""When the planner gives the decoding and the encoding to a GPU."""

import math

import pytest
import zarr
from planning import on_gpus
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

import pipeline as pl

LZ4, BLOSC_ZSTD = BloscCodec(cname="lz4"), BloscCodec(cname="zstd", clevel=3)


def planned(
    folder, codec, shape=(512, 2048, 2048), chunks=(64, 256, 256), name="out.zarr", shards=None
):
    array = zarr.create_array(
        folder / "in.zarr",
        shape=shape,
        chunks=chunks,
        shards=shards,
        dtype="u2",
        compressors=codec,
        overwrite=True,
    )
    return pl.open(array).gaussian(2).plan(name)


@pytest.mark.parametrize("name", ["out.zarr", "out.ome.zarr"])
@pytest.mark.parametrize(
    ("codec", "nvcomp", "row"),
    [
        (LZ4, False, "blosc-lz4 decoded on the GPU, blosc-lz4 encoded on the GPU"),
        (BLOSC_ZSTD, True, "blosc-zstd decoded on the CPU, blosc-zstd encoded on the GPU"),
        (BLOSC_ZSTD, False, "blosc-zstd decoded on the CPU, blosc-zstd encoded on the CPU"),
        (ZstdCodec(), True, "zstd decoded on the CPU, zstd encoded on the GPU"),
        (ZstdCodec(checksum=True), True, "zstd decoded on the CPU, zstd encoded on the CPU"),
        (GzipCodec(), True, "gzip decoded on the CPU, gzip encoded on the CPU"),
    ],
)
def test_the_plan_says_where_each_codec_runs(codec, nvcomp, row, name, tmp_path, monkeypatch):
    on_gpus(monkeypatch, 1, nvcomp=nvcomp)
    assert f"\ncodecs     {row}\n" in str(planned(tmp_path, codec, name=name))


@pytest.mark.parametrize("codec", [LZ4, BLOSC_ZSTD])
def test_a_card_with_8_gb_uses_smaller_batches(codec, tmp_path, monkeypatch):
    plans = []
    for usable in (64 * 10**9, 6 * 10**9):
        on_gpus(monkeypatch, 1, usable, nvcomp=True, cores=8)
        plans.append(planned(tmp_path, codec))
        assert "encoded on the GPU" in str(plans[-1]) and plans[-1].device_memory <= usable
    large, small = (math.prod(plan._main.setting.write_batch) for plan in plans)
    assert small < large


@pytest.mark.parametrize("codec", [LZ4, BLOSC_ZSTD])
def test_the_cpu_takes_over_where_the_gpu_would_lose(codec, tmp_path, monkeypatch):
    def is_on_gpu(memory=64 * 10**9, cores=16, **layout):
        on_gpus(monkeypatch, 1, memory, nvcomp=True, cores=cores)
        return "encoded on the GPU" in str(planned(tmp_path, codec, **layout))

    assert is_on_gpu()
    assert not is_on_gpu(memory=300 * 10**6)
    assert not is_on_gpu(cores=128)
    assert not is_on_gpu(shape=(64, 512, 512))


def test_passes_without_a_halo_give_each_thread_a_batch_of_a_tile(tmp_path, monkeypatch):
    on_gpus(monkeypatch, 1, cores=16)
    planned(tmp_path, LZ4)
    for each in pl.open(tmp_path / "in.zarr").normalize().plan()._passes:
        setting = each.setting
        batch = setting.write_batch if each.pass_.target else setting.read_batches[0]
        assert setting.gpu_decodes and math.prod(setting.tile) >= 16 * math.prod(batch)


def test_a_tiffs_predictor_counts_towards_the_memory_of_each_thread(tmp_path, monkeypatch):
    on_gpus(monkeypatch, 1, cores=16)
    image = pl.open(zarr.create_array({}, shape=(8192, 8192), chunks=(256, 256), dtype="uint16"))
    tiff, store = (image.plan(name, codec="zstd:1", chunks=512) for name in ("a.tif", "a.zarr"))
    setting = tiff._main.setting
    assert tiff.memory - store.memory >= setting.threads * 2 * math.prod(setting.write_batch)


def test_a_batch_writes_whole_shards_if_they_are_small_enough(tmp_path, monkeypatch):
    on_gpus(monkeypatch, 1, 64 * 10**9, cores=16)
    plan = planned(tmp_path, LZ4, (512, 1536, 2048), (32, 32, 32), shards=(256, 256, 256))
    assert [length % 256 for length in plan._main.setting.write_batch] == [0, 0, 0]


def test_the_cpu_encodes_zstd_chunks_that_nvcomp_cannot_take(tmp_path, monkeypatch):
    on_gpus(monkeypatch, 1, nvcomp=True)
    for chunks in ((256, 256, 256), (63, 255, 255)):
        assert "encoded on the CPU" in str(planned(tmp_path, ZstdCodec(), chunks=chunks))

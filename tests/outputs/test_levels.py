"""The smaller levels of an OME-Zarr output, from tiles on the device and from later passes."""

import itertools

import generate
import numpy as np
import pytest
import zarr
from generate import load, snapshot, stopped, store
from images import ome_attributes, ome_zarr, validated
from planning import cut_finely
from processes import python
from reference import assert_same_bits

import pipeline as pl
from pipeline.backends import binning


def stored_levels(path):
    return [
        load(path / each["path"]) for each in ome_attributes(path)["multiscales"][0]["datasets"]
    ]


def halved(level, shape, kind, nodata):
    """Make the next level pixel by pixel. Only a mask's last bins take what is left over."""
    factors = [n // m for n, m in zip(level.shape, shape, strict=True)]
    factors = [min(factor, 2) for factor in factors]
    result = np.empty(shape, level.dtype)
    for index in np.ndindex(shape):
        ends = zip(index, factors, shape, strict=True)
        last = None if kind == "mask" else 0
        pixels = level[
            *(slice(i * f, (i + 1) * f if i + 1 < m or last == 0 else None) for i, f, m in ends)
        ]
        valid = pixels[pixels != nodata].astype(float)
        if kind == "labels" or not valid.size:
            result[index] = pixels.flat[0]
        else:
            result[index] = valid.max() if kind == "mask" else np.rint(valid.mean())
    return result


@pytest.mark.parametrize(("device", "seed"), generate.seeds_by_device(60, quick=6, on_gpu=18))
def test_any_tiles_give_the_levels_of_the_whole_image(device, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    axes, kind = str(rng.choice(["yx", "yx", "zyx", "cyx"])), ["mean", "mask", "labels"][seed % 3]
    shape = tuple(int(rng.integers(17, 50) if a in "yx" else rng.integers(2, 6)) for a in axes)
    values, nodata = rng.integers(1, 200, shape, dtype="uint8"), [None, 0][seed % 2]
    values[tuple(slice(rng.integers(n + 1)) for n in shape)] = 0  # these chunks are absent
    chunks = tuple(int(rng.choice([1, 2, 3, 4]) if a in "zc" else rng.choice([3, 4])) for a in axes)
    source = store(tmp_path / "in.zarr", values, chunks=chunks)
    image = pl.open(source, axes=axes, nodata=nodata, categorical=kind == "labels").maximum(2)
    image = image.threshold(190) if kind == "mask" else image
    cut_finely(monkeypatch, rng)
    times = rng.choice([2, 4, 8], len(axes))
    tile, out = tuple(map(int, times * chunks)), tmp_path / "out.ome.zarr"
    report = image.save(out, levels=4, tile=tile, device=device)
    found = stored_levels(out)
    assert len(found) == 4
    assert_same_bits(found[0], image.compute(device=device))
    for before, level in itertools.pairwise(found):
        assert_same_bits(level, halved(before, level.shape, kind, report.nodata))


@pytest.mark.parametrize(("tile", "fused"), [(8, 0), (16, 1), (32, 2), (None, 3)])
def test_levels_come_from_tiles_that_line_up_with_their_chunks(device, tile, fused, tmp_path):
    image = pl.open(store(tmp_path / "in.zarr", generate.image((64, 64)), chunks=(8, 8))).uniform(3)
    options = {"levels": 4, "device": device}
    plan = str(image.plan("a.ome.zarr", tile=tile, **options))
    assert f"{fused} smaller level" in plan if fused else "smaller level" not in plan
    image.save(tmp_path / "a.ome.zarr", tile=tile, **options)
    image.save(tmp_path / "b.ome.zarr", tile=8, **options)
    for pair in zip(*(stored_levels(tmp_path / f"{n}.ome.zarr") for n in "ab"), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("tile", [16, 64])
def test_absent_regions_are_not_downsampled(tile, tmp_path, monkeypatch):
    array = zarr.create_array(tmp_path / "in.zarr", shape=(512, 512), chunks=(16, 16), dtype="u2")
    array[20:24, 20:24] = 640
    monkeypatch.setattr("pipeline.plan.sizing._CPU_SUB_TILE", 64**2)
    pixels, means = [], binning.means
    monkeypatch.setattr(
        binning, "means", lambda *given: pixels.append(given[0].size) or means(*given)
    )
    pl.open(array).save(out := tmp_path / "out.ome.zarr", levels=3, tile=tile, device="cpu")
    assert [level.sum() for level in stored_levels(out)] == [16 * 640, 4 * 640, 640]
    assert 0 < sum(pixels) < 512**2 / 4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
@pytest.mark.parametrize("factors", [(1, 2, 2), (2, 2, 2), (3, 1, 5), (4, 8, 8)])
def test_a_gpu_averages_integers_to_the_same_bits(dtype, factors):
    import cupy

    values, view = generate.image((9, 37, 50), dtype), np.s_[1:, 2:, :47]
    found = binning.means(cupy.asarray(values)[view], factors, None, None)
    assert_same_bits(found.get(), binning.means(values[view], factors, None, None))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_user_chooses_how_many_levels(cli, tmp_path, count):
    values = generate.image((40, 48), "uint8")
    ome_zarr("in.zarr", values, "yx", levels=3, labels=values // 64)
    assert cli("run", "in.zarr", "out.ome.zarr", "--levels", count, "--cluster", "none")[0] == 0
    validated("out.ome.zarr")
    for path in ("out.ome.zarr", "out.ome.zarr/labels/cells"):
        shapes = [level.shape for level in stored_levels(tmp_path / path)]
        assert shapes == [(40 >> n, 48 >> n) for n in range(count)]
    assert cli("verify", "out.ome.zarr")[0] == 0
    with pytest.raises(FileExistsError, match=f"levels {count}, not 4"):
        pl.open("in.zarr").save("out.ome.zarr", levels=4, resume=True)


@pytest.mark.parametrize(
    ("name", "count", "says"),
    [
        ("a.ome.zarr", 0, "levels"),
        ("a.ome.zarr", 6, "gives only 5"),
        ("a.zarr", 2, "levels is only for an output that ends in .ome.zarr"),
        ("a.png", 2, "not for"),
    ],
)
def test_levels_that_cannot_be_are_refused_before_any_work(name, count, says, tmp_path):
    with pytest.raises(ValueError, match=says):
        pl.open(np.ones((16, 16), "uint8")).save(tmp_path / name, levels=count)
    assert not snapshot(tmp_path)


def test_a_resumed_job_has_the_levels_of_an_unbroken_one(tmp_path):
    image = pl.open(store(tmp_path / "in.zarr", generate.image((64, 64)), chunks=(8, 8))).uniform(3)
    options = {"levels": 3, "tile": 16, "device": "cpu"}
    image.save(tmp_path / "a.ome.zarr", **options)
    stopped(image, tmp_path / "b.ome.zarr", 0.5, **options)
    next(tmp_path.glob(".b.ome.zarr.partial/array/1/c/*/*")).write_bytes(b"torn")
    assert image.save(tmp_path / "b.ome.zarr", resume=True, **options).resumed >= 0.5
    for pair in zip(*(stored_levels(tmp_path / f"{n}.ome.zarr") for n in "ab"), strict=True):
        assert_same_bits(*pair)


def test_levels_that_do_not_fit_in_memory_are_refused_before_any_tile(tmp_path):
    source = zarr.create_array(
        tmp_path / "in.zarr", shape=(256, 512, 512), chunks=(64, 256, 256), dtype="u2"
    )
    source[0, 0, 0], done = 1, []
    options = {"memory": "75MB", "device": "cpu", "progress": lambda pixels, _: done.append(pixels)}
    with pytest.raises(MemoryError):
        pl.open(source).save(tmp_path / "out.ome.zarr", levels=2, **options)
    assert not any(done) and [path.name for path in tmp_path.iterdir()] == ["in.zarr"]
    pl.open(source).save(tmp_path / "out.ome.zarr", levels=1, **options)


def test_levels_are_made_on_the_cpu_without_numba():
    """After a GPU's pass, loading it would take more time and memory than the levels do."""
    code = """
import sys, numpy as np
from pipeline.backends import binning
pixels = np.arange(35, dtype="uint16").reshape(5, 7)
for nodata in (None, 0):
    binning.means(pixels, (2, 2), nodata, None), binning.maxima(pixels, (2, 2), (2, 3), nodata)
print("numba" in sys.modules)
"""
    assert python("-c", code).stdout.strip() == "False"

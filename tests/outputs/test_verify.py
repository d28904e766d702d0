"""What an output records about itself, and `pipeline verify`."""

import os
import shutil
from pathlib import Path

import generate
import numpy as np
import pytest
import zarr
from generate import store

import pipeline as pl

IMAGE = generate.image((600, 700), "uint16")


@pytest.fixture
def made(cli):
    store("raw/in.zarr", IMAGE, chunks=(100, 100))
    image = pl.open("raw/in.zarr", spacing="0.5um").gaussian("1um")
    image.save("raw/out.zarr", tile=200, codec="zstd", device="cpu")
    return Path("raw/out.zarr")


def test_an_output_says_how_it_was_made(cli, made):
    record = zarr.open_array(made).attrs["halo_pipeline"]
    assert record["steps"][0]["gaussian"]["sigma"] == {"y": 2, "x": 2}
    assert record["input"]["path"] == str(Path("raw/in.zarr").resolve())
    assert record["software"]["halo-pipeline"] == pl.__version__
    assert record["software"]["numpy"] == np.__version__
    assert record["device"]["backend"] == "cpu"
    assert "gaussian sigma: y=2,x=2" in cli("info", made)[1]


def test_a_whole_output_passes_wherever_it_is_moved(cli, made):
    assert cli("verify", made)[0] == 0
    Path("raw").rename("moved")
    status, out, _ = cli("verify", "moved/out.zarr")
    assert status == 0 and "42 files" in out and "16 samples" in out
    shutil.copytree("moved/out.zarr", "alone.zarr")
    status, _, error = cli("verify", "alone.zarr")
    assert status == 2 and "--input" in error
    assert cli("verify", "alone.zarr", "--input", "moved/in.zarr")[0] == 0
    assert cli("verify", "alone.zarr", "--samples", 0)[0] == 0


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 99)])
def test_a_damaged_file_is_named(cli, made, harm):
    harm(made / "c/3/5")
    status, _, error = cli("verify", made, "--samples", 1)
    assert status == 1 and "out.zarr/c/3/5" in error


@pytest.mark.parametrize(
    "layout", [{}, {"codec": "blosc-lz4"}, {"codec": "gzip"}, {"shards": 200, "chunks": 100}]
)
def test_a_layout_of_our_choice_has_checksums(layout, tmp_path):
    pl.open(IMAGE).save(tmp_path / "a.zarr", **layout)
    flip_a_bit(tmp_path / "a.zarr/c/0/0")
    with pytest.raises(ValueError, match="checksum"):
        zarr.open_array(tmp_path / "a.zarr")[...]


def test_seams_are_found(cli, made):
    array = zarr.open_array(made)
    for y, x in np.ndindex(3, 4):  # tiles that were filtered with no halo
        tile = np.s_[200 * y : 200 * y + 200, 200 * x : 200 * x + 200]
        seamed = pl.apply(IMAGE[tile], "gaussian:sigma=2", device="cpu")
        array[tile] = np.where(np.indices(seamed.shape)[0] < 2, seamed, array[tile])
    status, _, error = cli("verify", made)
    assert status == 1 and "differ from the recomputed" in error


@pytest.mark.parametrize("seed", generate.seeds(30, quick=5))
def test_any_chain_is_recomputed_from_its_record(cli, device, seed):
    rng = np.random.default_rng(seed)
    axes, shape = generate.axes_and_shape(rng)
    values = generate.image(shape, rng.choice(["uint8", "int16", "float32", "float64"]), seed)
    steps = [generate.step(rng, axes, shape) for _ in range(rng.integers(1, 4))]
    steps += [{"threshold": {"value": 50}}] * (seed % 4 == 0)
    image = pl.open(store("in.zarr", values), axes=axes).apply(steps)
    image.save("out.zarr", device=device)
    status, out, error = cli("verify", "out.zarr")
    assert status == 0 and "recomputed 1 sample" in out, error


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_another_back_end_may_differ_by_rounding_but_no_more(cli, dtype):
    pl.open(store("in.zarr", IMAGE[:99, :99])).gaussian(2).save("out.zarr", dtype=dtype)
    array = zarr.open_array("out.zarr")
    array.attrs["halo_pipeline"] = array.attrs["halo_pipeline"] | {"device": {"backend": "gpu"}}
    exact = pl.apply(IMAGE[:99, :99], "gaussian:sigma=2", dtype="float64") * (1 + 5e-6)
    array[...] = exact if dtype == "float32" else np.rint(exact)
    assert cli("verify", "out.zarr")[0] == 0
    array[50, 50] += 4
    assert cli("verify", "out.zarr")[0] == 1


def test_large_weights_are_kept_beside_the_chunks(cli):
    weights = np.random.default_rng(0).random((70, 70)) / 4900
    pl.open(store("in.zarr", IMAGE[:99, :99])).convolve(weights).save("out.zarr")
    assert Path("out.zarr/zarr.json").stat().st_size < 4000
    assert cli("verify", "out.zarr")[0] == 0
    pl.open("in.zarr").save("out.zarr", overwrite=True)


def test_what_cannot_be_recomputed_is_said(cli):
    pl.open(store("in.zarr", IMAGE)).map(np.sqrt).save("a.zarr")
    pl.open(IMAGE).save("b.zarr")
    for name, cause in (("a.zarr", "a Python function"), ("b.zarr", "not a path")):
        status, out, _ = cli("verify", name)
        assert status == 0 and cause in out
